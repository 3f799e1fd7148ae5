"""Loops that run the clients: for a count, for a time, or at a fixed rate."""

import select
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.load.clients import Client, LoadError, Receiver, Sender

_REST_SECONDS = 0.0002


class Pair(NamedTuple):
    """A publisher and the one consumer of its messages. At most `window` are between them, so no broker must drop."""

    publisher: Sender
    consumer: Receiver
    window: int

    def fill(self, limit: int) -> None:
        self.publisher.fill(min(limit, self.consumer.received + self.window))

    def has_moved(self, count: int) -> bool:
        return min(self.publisher.confirmed, self.consumer.received) >= count and not self.consumer.unsent


@contextmanager
def comparing_bodies(pairs: Sequence[Pair]) -> Iterator[None]:
    """Elsewhere only the numbers are checked: at full speed, comparing would slow the fastest brokers' clients."""
    for pair in pairs:
        pair.consumer.fillers = pair.publisher.fillers
    yield
    for pair in pairs:
        pair.consumer.fillers = None


def _turn(clients: Sequence[Client], timeout: float) -> list[Client] | None:
    """Write, wait and read. Returns the clients that read, or None if nothing happened."""
    writing = [client for client in clients if client.unsent]
    for client in writing:
        client.write()
    blocked = [client for client in writing if client.unsent]
    # After a write there may be more to queue up, or nothing left to wait for.
    readable, writable, _ = select.select(clients, blocked, [], 0 if len(blocked) < len(writing) else timeout)
    for client in readable:
        client.read()
    return readable if readable or writable or len(blocked) < len(writing) else None


def _unblocked(clients: Sequence[Client]) -> Sequence[Client]:
    for client in clients:
        if client.socket.gettimeout() != 0:
            client.socket.setblocking(False)
    return clients


def _clients(pairs: Sequence[Pair]) -> Sequence[Client]:
    return _unblocked([client for pair in pairs for client in (pair.publisher, pair.consumer)])


def _silence(pairs: Sequence[Pair], patience: float) -> LoadError:
    missing = sum(pair.publisher.sent - pair.consumer.received for pair in pairs)
    unconfirmed = sum(pair.publisher.sent - pair.publisher.confirmed for pair in pairs)
    return LoadError(f"nothing moved for {patience:g} s, with {missing} lost or stuck and {unconfirmed} unconfirmed")


def drive(publisher: Sender | None, consumer: Receiver | None, count: int, patience: float = 60) -> float:
    """Seconds until `count` messages in all are confirmed and received. Fails after `patience` seconds of silence."""
    clients = _unblocked([client for client in (publisher, consumer) if client is not None])
    began = time.perf_counter()
    while True:
        if publisher is not None:
            publisher.fill(count)
        is_done = (not publisher or publisher.confirmed >= count) and (not consumer or consumer.received >= count)
        if is_done and not any(client.unsent for client in clients):
            return time.perf_counter() - began
        if _turn(clients, patience) is None:
            confirmed, received = publisher and publisher.confirmed, consumer and consumer.received
            raise LoadError(f"nothing moved for {patience:g} s, with {confirmed} confirmed and {received} received")


def flood(pairs: Sequence[Pair], seconds: float, patience: float = 20, gather: bool = False) -> int:
    """Send as fast as the windows allow, then wait for all that was sent. Returns how many that was.

    With `gather` the clients rest a moment when little has arrived. Otherwise a broker that writes each message by
    itself would wake them for each, which costs it more than the message does.
    """
    clients, before = _clients(pairs), sum(pair.publisher.sent for pair in pairs)
    deadline, few = time.perf_counter() + seconds, sum(pair.window for pair in pairs) // 20
    while True:
        for pair in pairs:
            pair.fill(pair.publisher.sent + pair.window)
        received = sum(pair.consumer.received for pair in pairs) if gather else 0
        if _turn(clients, patience) is None:
            raise _silence(pairs, patience)
        if gather and 0 < sum(pair.consumer.received for pair in pairs) - received < few:
            time.sleep(_REST_SECONDS)
        if time.perf_counter() >= deadline:
            break
    while not all(pair.has_moved(pair.publisher.sent) for pair in pairs):
        if _turn(clients, patience) is None:
            raise _silence(pairs, patience)
    return sum(pair.publisher.sent for pair in pairs) - before


def one_by_one(pair: Pair, seconds: float) -> int:
    """Each message is sent once the one before is confirmed and received. Returns how many there were."""
    before, deadline = pair.publisher.sent, time.perf_counter() + seconds
    while pair.publisher.sent == before or time.perf_counter() < deadline:
        drive(pair.publisher, pair.consumer, pair.publisher.sent + 1)
    return pair.publisher.sent - before


def pace(pairs: Sequence[Pair], rate: float, seconds: float, patience: float = 20) -> list[float]:
    """Each message's seconds from when it was due to be sent until it arrived, so a stall counts for all it delays.

    The pairs take turns, and together send `rate` messages a second.
    """
    clients, width = _clients(pairs), len(pairs)
    each = max(1, round(rate * seconds / width))
    first = [pair.publisher.sent for pair in pairs]
    timed = [0] * width
    places: dict[Client, int] = {pair.consumer: place for place, pair in enumerate(pairs)}
    delays: list[float] = []
    behind: set[int] = set()
    released, began = 0, time.perf_counter()
    heard = began
    while len(delays) < each * width or not all(pair.has_moved(pair.publisher.sent) for pair in pairs):
        due = min(each * width, int((time.perf_counter() - began) * rate) + 1)
        behind.update(turn % width for turn in range(released, due))
        released = due
        for place in list(behind):
            limit = first[place] + (due - place + width - 1) // width
            pairs[place].fill(limit)
            if pairs[place].publisher.sent == limit:
                behind.remove(place)
        pause = began + due / rate - time.perf_counter() if due < each * width else patience
        readers = _turn(clients, max(0, pause))
        now = time.perf_counter()
        if readers:
            heard = now
        elif now - heard >= patience:
            raise _silence(pairs, patience)
        for place in (places[reader] for reader in readers or () if reader in places):
            arrived = pairs[place].consumer.received - first[place]
            delays += [now - began - (turn * width + place) / rate for turn in range(timed[place], arrived)]
            timed[place] = arrived
    return delays
