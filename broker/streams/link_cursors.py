"""Where each link stands in the stream that it reads, stored with the commits that move it."""

import logging
from collections.abc import Callable
from typing import Final

from msgspec import Struct, msgpack

from broker.model.history import History
from broker.model.stream_settings import MISSED, ReaderInfo
from broker.runtime.context import Context
from broker.streams.stream import Stream

log = logging.getLogger("crossdock.links")

CURSOR_RECORD: Final = "stream cursor"
_NOTICE_MS: Final = 3_600_000


class CursorRecord(Struct):
    stream: str = ""  # its name
    id: str = ""  # of the stream of that name that was read last; "" if none was there yet
    next: int = 1
    claimed: list[tuple[int, int]] = []  # runs of sequence numbers that were sent and are not settled
    missed: int = 0
    is_retired: bool = False  # its link has left the route file; it may come back
    began: int = 0  # where it started in that stream


class LinkCursor:
    """One link's place in a stream. What it sends is claimed first, and is sent again until it is settled."""

    def __init__(self, context: Context, vhost: str, owner: str, record: CursorRecord) -> None:
        self.owner = owner
        self.stream_name = record.stream
        self.stream: Stream | None = None
        self.next = record.next
        self.claimed: dict[int, None] = {at: None for first, last in record.claimed for at in range(first, last + 1)}
        self.missed = record.missed
        self._began = record.began
        self._id = record.id
        self._is_retired = record.is_retired
        self._context = context
        self._key = msgpack.encode((vhost, owner))
        self._notice, self._noticed_at = "", 0

    def begin(self, name: str, stream: Stream | None, sequence: int) -> None:
        """In a stream that it has not read. One that is yet to be made will be read from its beginning."""
        self._leave()
        self.stream_name, self._id = name, "" if stream is None else stream.id
        self.next, self._began, self.claimed = sequence, sequence, {}
        self._save()

    def follow(self, stream: Stream | None) -> bool:
        """Go on in whichever stream has the name now. False if the place, and so what was claimed, is void."""
        if self._is_retired:
            self._is_retired = False
            self._save()
        is_same = self._id == ("" if stream is None else stream.id)
        if not is_same:
            if self.stream is not None:
                self._miss(max(self.stream.last + 1 - self.next, 0), self.stream)
            if self._id:
                self._note(f"the stream {self.stream_name!r} was deleted; its successor is read from the beginning")
            self.begin(self.stream_name, stream, 1)
        if stream is not None:
            self.stream = stream
            stream.readers.add(self._describe)
            if stream.first > self.next:
                self._miss(stream.first - self.next, stream)
                self.next = stream.first
        return is_same

    def claim(self, sequences: list[int], following: int) -> None:
        for sequence in sequences:
            self.claimed[sequence] = None
        self.next = max(self.next, following)
        self._save()

    def settle(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self.claimed.pop(sequence, None)
        self._save()

    def give_up(self, sequences: list[int]) -> None:
        """They were claimed, and removed before they could be sent again. Their first sending may have arrived."""
        if sequences and self.stream is not None:
            self.settle(sequences)
            self._miss(len(sequences), self.stream)

    def retire(self) -> None:
        if not self._is_retired:
            self._is_retired = True
            self._leave()
            self._save()

    def hand_over(self, vhost: str, owner: str) -> None:
        self._context.records.put(CURSOR_RECORD, self._key, None)
        self.owner, self._key = owner, msgpack.encode((vhost, owner))
        self._save()

    def show_in(self, stream: Stream | None) -> None:
        """At start-up, so that the lag of a site that is away is seen."""
        if stream is not None and stream.id == self._id and not self._is_retired:
            self.stream = stream
            stream.readers.add(self._describe)

    def backlog_in(self, stream: Stream) -> tuple[int, int]:
        """How many messages are unread or unsettled, and the age of the oldest."""
        count = stream.count_from(self.next) + len(self.claimed)
        return count, stream.age_ms(next(iter(self.claimed), self.next)) if count else 0

    def history_in(self, stream: Stream) -> History:
        done = min(self.claimed, default=self.next) - 1
        return History(f"{stream.id} {self._began}", stream.spans(stream.last), stream.spans(done))

    def notice(self) -> str:
        return self._notice if self._context.clock.now() - self._noticed_at < _NOTICE_MS else ""

    def _leave(self) -> None:
        if self.stream is not None:
            self.stream.readers.discard(self._describe)
            self.stream = None

    def _miss(self, count: int, stream: Stream) -> None:
        if count:
            self.missed += count
            self._context.drops.count(MISSED, f"link {self.owner.removeprefix('/')!r} from {stream.place}", count)
            self._notice = f"the stream {stream.name!r} removed messages before they were read: {self.missed} in all"
            self._noticed_at = self._context.clock.now()
            self._save()

    def _note(self, text: str) -> None:
        log.warning("link %s: %s", self.owner.removeprefix("/"), text)
        self._notice, self._noticed_at = text, self._context.clock.now()

    def _describe(self) -> ReaderInfo:
        assert self.stream is not None
        lag, missed = self.stream.count_from(self.next), self.missed + max(self.stream.first - self.next, 0)
        return ReaderInfo(self.owner.removeprefix("/"), "shovel", self.next, lag, len(self.claimed), True, missed)

    def _save(self) -> None:
        self._context.records.put_later(CURSOR_RECORD, self._key, self._encode)

    def _encode(self) -> bytes:
        runs = _runs(list(self.claimed))
        record = CursorRecord(self.stream_name, self._id, self.next, runs, self.missed, self._is_retired, self._began)
        return msgpack.encode(record)


def _runs(rising: list[int]) -> list[tuple[int, int]]:
    if rising and rising[-1] - rising[0] == len(rising) - 1:
        return [(rising[0], rising[-1])]
    runs: list[tuple[int, int]] = []
    for number in rising:
        if runs and runs[-1][1] == number - 1:
            runs[-1] = runs[-1][0], number
        else:
            runs.append((number, number))
    return runs


class LinkCursors:
    """Those of one vhost, by their links' names as claimants: SITE/NAME, with no site for this one's."""

    def __init__(self, context: Context, vhost: str) -> None:
        self._context = context
        self._vhost = vhost
        self._by_owner: dict[str, LinkCursor] = {}

    def of(self, owner: str, stored: CursorRecord | None = None) -> LinkCursor:
        if owner not in self._by_owner:
            self._by_owner[owner] = LinkCursor(self._context, self._vhost, owner, stored or CursorRecord())
        return self._by_owner[owner]

    def rename(self, old: str, new: str) -> None:
        """A place that the new owner has already is given up."""
        if old in self._by_owner:
            if new in self._by_owner:
                self._by_owner[new].retire()
            self._by_owner[new] = cursor = self._by_owner.pop(old)
            cursor.hand_over(self._vhost, new)

    def delete(self, owner: str) -> None:
        if owner in self._by_owner:
            self._by_owner.pop(owner).retire()
            self._context.records.put(CURSOR_RECORD, msgpack.encode((self._vhost, owner)), None)

    def all(self) -> list[LinkCursor]:
        return list(self._by_owner.values())

    def retire(self, is_gone: Callable[[str, str], bool]) -> None:
        """`is_gone` gets the stream and the owner. They keep their places, but no longer count as readers."""
        for owner, cursor in self._by_owner.items():
            if is_gone(cursor.stream_name, owner):
                cursor.retire()
