"""A link's durable consumer on a stream: made, kept as the route file says, and made again if it is deleted."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from adapters.link.contract import LinkError
from adapters.link.specs import SourceSpec
from adapters.nats.remote.end import ReconnectState
from adapters.nats.remote.jetstream_api import TOO_MANY_PENDING, ApiRefusal, ConsumerInfo, JetStreamApi, JetStreamInfo
from adapters.nats.remote.jetstream_position import StreamProgress
from adapters.nats.subjects import EVERYTHING, common_filter, subjects_for
from broker.model.stream_settings import Start, StartAt

_NANOSECONDS: Final = 10**9
_HEARTBEATS_PER_ACK_WAIT: Final = 6
_RECALL_SECONDS: Final = 0.1
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_UNFIT_IN_NAME: Final = re.compile(r"[^A-Za-z0-9-]")
_find_limit: Final = re.compile(r"limit of (\d+)").search
# Someone else may have set these. Without them the server applies only its own limits.
_UNSET: Final = ("headers_only", "backoff", "inactive_threshold", "max_batch", "max_bytes", "max_expires")
_MOST_SCHEDULES: Final = 100_000


def consumer_name(site: str, link: str) -> str:
    parts = (_UNFIT_IN_NAME.sub(lambda found: "".join(f"={b:02X}" for b in found[0].encode()), p) for p in (site, link))
    return "_".join(["crossdock", *parts])


class DurableConsumer:
    """The JetStream consumer through which one link reads."""

    stream: JetStreamInfo
    _config: dict[str, Any]

    def __init__(self, state: ReconnectState, spec: SourceSpec, api: JetStreamApi, progress: StreamProgress) -> None:
        self.name = consumer_name(state.local_site.site, spec.lasting_name)
        subjects, is_exact = subjects_for(spec.keys)
        self.is_exact = is_exact and len(subjects) == 1  # else it brings messages that the link does not want
        self.filter = b"" if (common := common_filter(subjects)) == EVERYTHING else common
        self.is_new = False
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
