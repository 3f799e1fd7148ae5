"""A link's durable consumer on a stream, how far it has read, and what the stream removed before the link had it.

The server moves a consumer past removed messages without a word, so gaps are found from sequence numbers. That is exact
for a consumer that gets every message. A gap before one with a filter may have held only other subjects.
"""

import re
import time
from collections import OrderedDict
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from msgspec import Struct, msgpack

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import LinkError
from adapters.link.specs import SourceSpec
from adapters.nats.remote.end import ReconnectState
from adapters.nats.remote.jetstream_api import TOO_MANY_PENDING, ApiRefusal, ConsumerInfo, JetStreamApi, JetStreamInfo
from adapters.nats.subjects import EVERYTHING, common_filter, covers, subjects_for
from broker.model.stream_settings import MISSED, Start, StartAt

PERHAPS_MISSED: Final = "perhaps removed before it was read"
SUPERSEDED: Final = "superseded"
_NOTICE_SECONDS: Final = 3600
_NEARLY_FULL: Final = 0.9
_NANOSECONDS: Final = 10**9
_HEARTBEATS_PER_ACK_WAIT: Final = 6
_RECALL_SECONDS: Final = 0.1
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_UNFIT_IN_NAME: Final = re.compile(r"[^A-Za-z0-9-]")
_find_limit: Final = re.compile(r"limit of (\d+)").search
# Someone else may have set these. Without them the server applies only its own limits.
_UNSET: Final = ("headers_only", "backoff", "inactive_threshold", "max_batch", "max_bytes", "max_expires")
_MOST_SCHEDULES: Final = 100_000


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

    def open(self, stream: JetStreamInfo, consumer: "DurableConsumer", delivered: int, resent: Collection[int]) -> None:
        """Counts what went while the link was away.

        `delivered` is the consumer's position, and `resent` were unacknowledged.
        """
        mark, state = self._mark, stream.state
        self._filter, self._wants_all = consumer.filter, consumer.is_exact
        self._take_config(stream)
        if self.is_known and consumer.is_new and self.next_in(stream) is None:
            self._count(mark.held, MISSED)
            self._tell(f"the stream {self._stream!r} was made anew, and what the link had not read of the old is lost")
            mark = self._mark = _Checkpoint(stream.created, 0, 0, missed=mark.missed)
        if mark.seen < 0:
            mark.seen = mark.done if self.is_known and self.sees_all else max(delivered, state.first_seq - 1)
            mark.holes_to, mark.since = state.last_seq if state.num_deleted else 0, time.time_ns()
        elif self.sees_all and mark.skipped:
            self._judge(stream, mark.skipped)
        retention = stream.config.retention
        has_lost_interest = consumer.is_new and self.is_known and retention == "interest"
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


def consumer_name(site: str, link: str) -> str:
    parts = (_UNFIT_IN_NAME.sub(lambda found: "".join(f"={b:02X}" for b in found[0].encode()), p) for p in (site, link))
    return "_".join(["crossdock", *parts])


class DurableConsumer:
    """The consumer through which one link reads: made, kept as the route file says, and made again if it is deleted."""

    stream: JetStreamInfo
    _config: dict[str, Any]

    def __init__(self, state: ReconnectState, spec: SourceSpec, api: JetStreamApi, progress: StreamProgress) -> None:
        self.name = consumer_name(state.local_site.site, spec.lasting_name)
        subjects, is_exact = subjects_for(spec.keys)
        self.is_exact = is_exact and len(subjects) == 1  # else it brings messages that the link does not want
        self.filter = b"" if (common := common_filter(subjects)) == EVERYTHING else common
        self.is_new = False  # it had to be made
        self.max_pending = spec.window
        self.max_batch = spec.window
        self.inactive_seconds = 0.0  # after which the server deletes it, if the stream has such a limit
        self._spec = spec
        self._api = api
        self._progress = progress
        self._ack_wait = state.remote.heartbeat * _HEARTBEATS_PER_ACK_WAIT

    @property
    def keeps_schedules(self) -> bool:
        """Whether schedules must stay unacknowledged, since this stream would remove them before they are due."""
        return self.stream.config.allow_msg_schedules and self.stream.config.retention != "limits"

    async def prepare(self) -> ConsumerInfo:
        stream = self.stream = await self._api.stream_info()
        if stream.config.retention == "workqueue" and not self.is_exact:
            raise LinkError("a work queue needs a single `subject`: what the link passed over would be deleted")
        if self.keeps_schedules:
            self.max_pending += _MOST_SCHEDULES
        info = await self._api.consumer_info(self.name)
        if info is None:
            self.is_new = True
            return await self._create()
        self._config = {name: value for name, value in info.config.items() if name not in _UNSET} | self._settings()
        gives_up = info.config.get("max_deliver", -1) > 0
        if self._has_our_filter(info) and (not gives_up or stream.config.retention == "interest"):
            return await self.resume()
        # Some servers accept a new filter and then misapply it, and none goes back to a message that it gave up on.
        if stream.config.retention == "interest":
            raise LinkError(f"the consumer {self.name} has another subject; delete it once its messages can go")
        if not (gives_up and self._progress.next_in(stream)):
            done = info.ack_floor.stream_seq if info.num_ack_pending else info.delivered.stream_seq
            self._progress.go_on_after(stream, max(done, info.config.get("opt_start_seq", 1) - 1))
        await self._api.delete_consumer(self.name)
        return await self._create()

    async def info(self) -> ConsumerInfo:
        info = await self._api.consumer_info(self.name)
        if info is None:
            raise LinkError(f"the consumer {self.name} was deleted")
        if info.config.get("headers_only") or info.config.get("max_deliver", -1) > 0 or not self._has_our_filter(info):
            raise LinkError(f"the consumer {self.name} was changed at the server so that it would lose messages")
        return info

    async def recall(self) -> None:
        """Until `resume`, it soon sends again what is unacknowledged, and nothing new."""
        hurry = {"ack_wait": int(_RECALL_SECONDS * _NANOSECONDS), "max_ack_pending": 1}
        await self._api.set_consumer(self.name, self._config | hurry)

    async def resume(self) -> ConsumerInfo:
        """The server, the account and the stream may each limit what is pending. A refusal names one of the limits."""
        while True:
            try:
                info = await self._api.set_consumer(self.name, self._config | {"max_ack_pending": self.max_pending})
                break
            except ApiRefusal as refusal:
                found = _find_limit(refusal.error.description) if refusal.error.err_code == TOO_MANY_PENDING else None
                if found is None or not 0 < int(found[1]) < self.max_pending:
                    raise
                self.max_pending = int(found[1])
        self._config = info.config
        self.max_batch = info.config.get("max_batch") or self.max_pending
        self.inactive_seconds = info.config.get("inactive_threshold", 0) / _NANOSECONDS
        return info

    async def _create(self) -> ConsumerInfo:
        self._config = _position(self._start()) | self._settings()
        return await self.resume()

    def _has_our_filter(self, info: ConsumerInfo) -> bool:
        return info.config.get("filter_subject", "") == self.filter.decode() and not info.config.get("filter_subjects")

    def _settings(self) -> dict[str, Any]:
        return {
            "filter_subject": self.filter.decode(),
            "ack_policy": "explicit",
            "ack_wait": int(self._ack_wait * _NANOSECONDS),
            "max_deliver": -1,
        }

    def _start(self) -> Start:
        if self.stream.config.retention == "workqueue":
            return Start(StartAt.FIRST)  # it allows no other
        if not self._progress.is_known:
            return self._spec.start
        sequence = self._progress.next_in(self.stream)
        return Start(StartAt.FIRST) if sequence is None else Start(StartAt.SEQUENCE, sequence)


def _position(start: Start) -> dict[str, Any]:
    if start.at is StartAt.SEQUENCE:
        return {"deliver_policy": "by_start_sequence", "opt_start_seq": max(start.value, 1)}
    if start.at in (StartAt.TIME, StartAt.AGO):
        span = timedelta(milliseconds=start.value_ms)
        time = _EPOCH + span if start.at is StartAt.TIME else max(datetime.now(UTC) - span, _EPOCH)
        return {"deliver_policy": "by_start_time", "opt_start_time": time.isoformat()}
    return {"deliver_policy": {StartAt.FIRST: "all", StartAt.LAST: "last", StartAt.NEXT: "new"}[start.at]}
