"""What was confirmed to each publisher, what reached each reader, and whether that keeps the promise."""

import hashlib
from collections import Counter
from typing import NamedTuple

HARMS = ("lost", "repeated", "reordered", "renamed", "damaged")
_EXAMPLES = 5


class Promise(NamedTuple):
    path: str
    words: str
    allows: tuple = ()


BETWEEN_SITES = Promise("site to site, or within a site", "exactly once, in order")
TO_DEVICES = Promise("site to devices that vanish", "exactly once, in order")
FROM_A_BROKER = Promise("other broker to site", "exactly once, with an id", ("reordered",))
TO_JETSTREAM = Promise("site to JetStream", "exactly once", ("reordered",))
TO_ANOTHER = Promise("site to other broker or HTTP", "at least once, same id", ("repeated", "reordered"))
UNCONFIRMED = Promise("core NATS, MQTT QoS 0", "at most once", ("lost", "reordered"))
PROMISES = (BETWEEN_SITES, TO_DEVICES, FROM_A_BROKER, TO_JETSTREAM, TO_ANOTHER, UNCONFIRMED)


class Arrival(NamedTuple):
    body: bytes
    id: str | None = None
    position: int | None = None  # in a stream


class Large(NamedTuple):
    """Which of an outbox's messages are large, by their numbers."""

    first: int
    every: int
    size: int


class Outbox:
    """One publisher's messages, numbered from 0. Each batch is sent until it is confirmed, before the next.

    With `has_ids` a resend is the same message under the same id, and the path must drop it. Without, each try has
    its own body, so a resend may arrive beside the first try but cannot be mistaken for a link's repeat, nor hide one.
    """

    def __init__(self, name, has_ids, size=None, large=None):
        self.name, self.has_ids, self._size, self.large = name, has_ids, size, large
        self.sent = self.confirmed = self.resent = 0
        self._last_try = []  # by number

    @property
    def large_confirmed(self):
        return len(range(self.large.first, self.confirmed, self.large.every)) if self.large else 0

    def batch(self, size):
        """The (id, body) pairs to send now: those that are unconfirmed, or else `size` new ones."""
        if self.sent == self.confirmed:
            self._last_try += [0] * size
            self.sent += size
        else:
            self.resent += self.sent - self.confirmed
            if not self.has_ids:
                self._last_try[self.confirmed :] = [self._last_try[-1] + 1] * (self.sent - self.confirmed)
        numbers = range(self.confirmed, self.sent)
        return [(f"{self.name}-{n}" if self.has_ids else None, self._body(n, self._last_try[n])) for n in numbers]

    def confirm(self):
        self.confirmed = self.sent

    def identify(self, body):
        """The number and the try of a body, or None if no such body was sent."""
        try:
            number, attempt = map(int, body.split(b" ")[1:3])
            was_sent = 0 <= attempt <= self._last_try[number] and body == self._body(number, attempt)
        except (ValueError, IndexError):
            return None
        return (number, attempt) if was_sent else None

    def _body(self, number, attempt):
        head = f"{self.name} {number} {attempt} ".encode()
        size = self._size or (16_384 if number % 200 == 199 else 240)
        if self.large and number % self.large.every == self.large.first:
            size = self.large.size
        return head + hashlib.shake_128(head).hexdigest(size // 2).encode()


class Tally:
    """What one reader got of an outbox's messages.

    A message that comes again is the reader's own redelivery in two cases only. From a stream, it has the same
    position. From a queue, it was last delivered on a connection that broke before the acknowledgement was known to be
    stored, which excuses one more delivery. Anything else is a repeat.
    """

    def __init__(self, name, promise, outbox):
        self.name, self.promise, self.outbox = name, promise, outbox
        self.redelivered = 0
        self.highest = -1
        self.last_position = 0
        self._numbers = set()
        self._first = {}  # the id and position of each (number, try)
        self._held, self._in_doubt = [], Counter()
        self._harms, self._examples = Counter(), {}

    @property
    def arrived(self):
        return len(self._numbers)

    @property
    def is_complete(self):
        if "lost" in self.promise.allows:
            return True
        return self.arrived >= self.outbox.confirmed

    def receive(self, arrival):
        self.last_position = max(self.last_position, arrival.position or 0)
        copy = self.outbox.identify(arrival.body)
        if copy is None:
            self._note("damaged", arrival.body[:40])
            return
        number = copy[0]
        self._held.append(copy)
        if copy in self._first:
            self._judge_again(copy, arrival)
            return
        self._first[copy] = arrival.id, arrival.position
        if number not in self._numbers:
            self._numbers.add(number)
            if number < self.highest:
                self._note("reordered", f"{number} after {self.highest}")
            self.highest = max(self.highest, number)

    def settled(self):
        """The acknowledgements of all that was received on this connection are stored."""
        self._held.clear()

    def disconnected(self):
        self._in_doubt.update(self._held)
        self._held.clear()

    def harms(self):
        return self._harms + Counter(lost=len(self._lost()))

    def breaches(self):
        examples = self._examples | {"lost": self._lost()[:_EXAMPLES]}
        found = [
            f"{self.name}: {count} {harm}, such as {', '.join(map(str, examples[harm]))}"
            for harm, count in self.harms().items()
            if harm not in self.promise.allows
        ]
        return found if self.arrived else [*found, f"{self.name}: carried nothing"]

    def _judge_again(self, copy, arrival):
        first_id, first_position = self._first[copy]
        if self.promise is TO_ANOTHER and (arrival.id is None or arrival.id != first_id):
            self._note("renamed", f"{copy[0]} from {first_id} to {arrival.id}")
        if arrival.position is not None:
            is_redelivery = arrival.position == first_position
        elif is_redelivery := self._in_doubt[copy] > 0:
            self._in_doubt[copy] -= 1
        if is_redelivery:
            self.redelivered += 1
        else:
            self._note("repeated", copy[0])

    def _lost(self):
        return [number for number in range(self.outbox.confirmed) if number not in self._numbers]

    def _note(self, harm, example):
        self._harms[harm] += 1
        if self._harms[harm] <= _EXAMPLES:
            self._examples.setdefault(harm, []).append(example)
