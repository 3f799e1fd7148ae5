"""How far a link has read a JetStream stream, and what the stream removed before the link had it.

The server moves a consumer past removed messages without a word, so gaps are found from sequence numbers. That is exact
for a consumer that gets every message. A gap before one with a filter may have held only other subjects.
"""

import time
from collections import OrderedDict
from collections.abc import Collection
from typing import Final

from msgspec import Struct, msgpack

from adapters.link.checkpoints import LocalSite
from adapters.link.specs import SourceSpec
from adapters.nats.remote.jetstream_api import JetStreamInfo
from adapters.nats.subjects import covers
from broker.model.stream_settings import MISSED

PERHAPS_MISSED: Final = "perhaps removed before it was read"
SUPERSEDED: Final = "superseded"
_NOTICE_SECONDS: Final = 3600
_NEARLY_FULL: Final = 0.9


class _Checkpoint(Struct, array_like=True):
    created: str  # tells the stream from an earlier one of its name
    done: int  # nothing up to this sequence number is still to be moved
    seen: int = -1  # all up to this one was received or accounted for; -1 if that is not known
    held: int = 0  # how many were received and not settled
    skipped: int = 0  # sequence numbers that deliveries have passed over since the stream was last inspected
    missed: int = 0
    since: int = 0  # nothing that is still to be moved was stored before this time, in nanoseconds
    holes_to: int = 0  # up to here the stream had holes before the link first came


class StreamReconnectState:
    """What a link keeps from one source to the next, and need not store."""

    def __init__(self) -> None:
        # Sequence numbers and times of what was settled lately, for when the acknowledgement is lost.
        self.settled: OrderedDict[tuple[int, int], None] = OrderedDict()
        self.caught_up_at = 0  # in nanoseconds
        self.notice, self.noticed_at = "", 0.0


class StreamProgress:
    """One source's position in its stream, and its count of missed messages. It goes on from the stored checkpoint."""

    def __init__(self, local_site: LocalSite, remote: str, spec: SourceSpec, state: StreamReconnectState) -> None:
        self.sees_all = False  # the consumer gets every message of the stream
        self._local_site = local_site
        self._stream = spec.stream
        self._place = f"link {spec.link!r}"
        self._name = f"jetstream {spec.lasting_name} {remote} {spec.stream}"
        self._filter = b""
        self._wants_all = False
        self._seen_at = 0
        self._saved: tuple[int, ...] = ()
        self._state = state
        stored = local_site.checkpoints.get(self._name)
        self.is_known = stored is not None
        self._mark = _Checkpoint("", 0) if stored is None else msgpack.decode(stored, type=_Checkpoint)

    @property
    def missed(self) -> int:
        return self._mark.missed

    @property
    def has_skipped(self) -> bool:
        return self._mark.skipped > 0

    def notice(self) -> str:
        return self._state.notice if time.monotonic() - self._state.noticed_at < _NOTICE_SECONDS else ""

    def next_in(self, stream: JetStreamInfo) -> int | None:
        """Where a new consumer goes on. None if this is not the stream that the link has read."""
        mark = self._mark
        return mark.done + 1 if mark.created == stream.created and mark.done <= stream.state.last_seq else None

    def go_on_after(self, stream: JetStreamInfo, done: int) -> None:
        """Before a consumer is deleted to be made anew."""
        self._mark.created, self._mark.done, self.is_known = stream.created, done, True
        self._store()

    def open(
        self,
        stream: JetStreamInfo,
        filter: bytes,
        wants_all: bool,
        is_new: bool,
        delivered: int,
        resent: Collection[int],
    ) -> None:
        """Counts what went while the link was away. `wants_all` is about what the consumer brings.

        `is_new` says that the consumer had to be made, `delivered` is its position, and `resent` were unacknowledged.
        """
        mark, state = self._mark, stream.state
        self._filter, self._wants_all = filter, wants_all
        self._take_config(stream)
        if self.is_known and is_new and self.next_in(stream) is None:
            self._count(mark.held, MISSED)
            self._tell(f"the stream {self._stream!r} was made anew, and what the link had not read of the old is lost")
            mark = self._mark = _Checkpoint(stream.created, 0, 0, missed=mark.missed)
        if mark.seen < 0:
            mark.seen = mark.done if self.is_known and self.sees_all else max(delivered, state.first_seq - 1)
            mark.holes_to, mark.since = state.last_seq if state.num_deleted else 0, time.time_ns()
        elif self.sees_all and mark.skipped:
            self._judge(stream, mark.skipped)
        retention = stream.config.retention
        has_lost_interest = is_new and self.is_known and retention == "interest"
        # Where acknowledging removes a message, our own last acknowledgements can be ahead of the checkpoint.
        if retention == "limits" or has_lost_interest or self._is_at_a_limit(stream):
            gone = state.first_seq - 1
            held = min(mark.held - sum(sequence <= mark.seen for sequence in resent), gone - mark.done)
            unread = gone - mark.seen - sum(mark.seen < sequence <= gone for sequence in resent)
            self._judge(stream, max(held, 0) + max(unread, 0), has_lost_interest)
        mark.created, mark.skipped, self.is_known = stream.created, 0, True
        mark.seen, self._seen_at = max(min(mark.seen, state.last_seq), state.first_seq - 1, delivered), mark.since

    def received(self, sequence: int, stamp: int) -> None:
        mark = self._mark
        if sequence > mark.seen:
            if sequence > mark.seen + 1 and self.sees_all:
                mark.skipped += max(sequence - 1 - max(mark.seen, mark.holes_to), 0)
            mark.seen, self._seen_at = sequence, stamp

    def inspect(self, stream: JetStreamInfo, was_behind: bool, is_caught_up: bool) -> None:
        """Only once all that the consumer had delivered by the time of `stream` has been received."""
        mark, state = self._mark, stream.state
        self._take_config(stream)  # with more subjects than before, skipping is normal
        if self.sees_all or was_behind:
            self._judge(stream, max(state.first_seq - 1 - mark.seen, 0) + (mark.skipped if self.sees_all else 0))
        mark.seen, mark.skipped = max(mark.seen, state.first_seq - 1), 0
        if is_caught_up and not self.sees_all:
            mark.seen = max(mark.seen, state.last_seq)

    def caught_up(self) -> None:
        """Nothing waits and nothing is held."""
        if not self._mark.skipped:
            self._state.caught_up_at = time.time_ns()

    def save(self, done: int, held: int, oldest: int | None) -> None:
        """Moves the checkpoint. `oldest` is when the stream stored the first of those held."""
        mark = self._mark
        mark.done, mark.held = done, held
        if not mark.skipped:
            mark.since = max(self._seen_at, self._state.caught_up_at) if oldest is None else oldest
        self._store()

    def _store(self) -> None:
        mark = self._mark
        if (facts := (mark.done, mark.seen, mark.held, mark.skipped, mark.missed)) != self._saved:
            self._saved = facts
            self._local_site.checkpoints.set(self._name, msgpack.encode(mark))

    def _take_config(self, stream: JetStreamInfo) -> None:
        config = stream.config
        if config.mirror is not None:  # it keeps its origin's numbers, also where it leaves messages out
            self.sees_all = not (self._filter or config.mirror.filter_subject or config.mirror.subject_transforms)
        elif self._filter:
            is_plain = bool(config.subjects) and not config.sources and config.subject_transform is None
            self.sees_all = is_plain and all(covers(self._filter, subject.encode()) for subject in config.subjects)
        else:
            self.sees_all = True

    def _judge(self, stream: JetStreamInfo, count: int, has_lost_interest: bool = False) -> None:
        """Some streams remove messages in their daily work: for a newer one, or when another consumer is done."""
        config = stream.config
        replaces = config.max_msgs_per_subject == 1 or config.allow_rollup_hdrs or config.allow_msg_schedules
        is_routine = replaces or (config.retention != "limits" and not self.sees_all)
        if count <= 0:
            return
        if is_routine and not (has_lost_interest or self._is_at_a_limit(stream)):
            if self.sees_all:
                self._local_site.drops.count(SUPERSEDED, number=count)
            return
        is_certain = self.sees_all and self._wants_all and not is_routine and self._mark.seen >= self._mark.holes_to
        self._count(count, MISSED if is_certain else PERHAPS_MISSED)
        doubt = "" if is_certain else ", not all of which may have been for the link"
        self._tell(
            f"the stream {self._stream!r} removed messages before they were read: {self.missed} in all{doubt};"
            " let it keep them for longer"
        )

    def _is_at_a_limit(self, stream: JetStreamInfo) -> bool:
        config, state = stream.config, stream.state
        if 0 < config.max_age < time.time_ns() - max(self._mark.since, self._state.caught_up_at):
            return True
        fills = ((state.messages, config.max_msgs), (state.bytes, config.max_bytes))
        return config.discard == "old" and any(0 < limit * _NEARLY_FULL <= used for used, limit in fills)

    def _count(self, count: int, cause: str) -> None:
        if count:
            self._mark.missed += count
            self._local_site.drops.count(cause, self._place, count)

    def _tell(self, notice: str) -> None:
        self._state.notice, self._state.noticed_at = notice, time.monotonic()
