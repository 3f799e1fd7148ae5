"""A link's durable consumer on a stream: made, kept as the route file says, and made again if it is deleted."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from msgspec import Struct, msgpack

from adapters.ends.contract import WayDown
from adapters.ends.specs import SourceSpec, Start, StartAt
from adapters.nats.remote_api import Api, ConsumerInfo, StreamInfo
from adapters.nats.remote_end import Server
from adapters.nats.remote_subjects import EVERYTHING, common_filter, subjects_for

_NANOSECONDS: Final = 10**9
_HEARTBEATS_PER_ACK_WAIT: Final = 6
_RECALL_SECONDS: Final = 0.1
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_UNFIT_IN_NAME: Final = re.compile(r"[^A-Za-z0-9-]")


class _Bookmark(Struct, array_like=True):
    created: str  # tells the stream from an earlier one of its name
    done: int  # nothing up to this sequence number is still to be moved


def consumer_name(site: str, link: str) -> str:
    parts = (_UNFIT_IN_NAME.sub(lambda found: "".join(f"={b:02X}" for b in found[0].encode()), p) for p in (site, link))
    return "_".join(["crossdock", *parts])


class Consumer:
    _stream: StreamInfo
    _config: dict[str, Any]

    def __init__(self, server: Server, spec: SourceSpec, api: Api) -> None:
        self.name = consumer_name(server.home.site, spec.link)
        subjects, is_exact = subjects_for(spec.keys)
        self.is_exact = is_exact and len(subjects) == 1  # else it brings messages that the link does not want
        self._filter = common_filter(subjects)
        self._spec = spec
        self._api = api
        self._ack_wait = server.remote.heartbeat * _HEARTBEATS_PER_ACK_WAIT
        self._bookmarks = server.home.bookmarks
        self._bookmark_name = f"jetstream {spec.link} {server.remote.name} {api.stream}"
        self._done = -1

    async def prepare(self) -> ConsumerInfo:
        self._stream = await self._api.stream_info()
        if self._stream.config.retention == "workqueue" and not self.is_exact:
            raise WayDown("a work queue needs a single `subject`: what the link passed over would be deleted")
        info = await self._api.consumer_info(self.name)
        if info is None:
            return await self._create(self._first_position())
        self._config = {**info.config, **self._settings()}
        if info.config.get("filter_subject", "") == self._config["filter_subject"]:
            return await self.resume()
        # Some servers accept a new filter and then misapply it, so the consumer is replaced.
        if self._stream.config.retention == "interest":
            raise WayDown(f"the consumer {self.name} has another subject; delete it once its messages can go")
        done = info.ack_floor.stream_seq if info.num_ack_pending else info.delivered.stream_seq
        self.note_done(max(done, info.config.get("opt_start_seq", 1) - 1))
        await self._api.delete_consumer(self.name)
        return await self._create(self._first_position())

    async def info(self) -> ConsumerInfo:
        info = await self._api.consumer_info(self.name)
        if info is None:
            raise WayDown(f"the consumer {self.name} was deleted")
        return info

    async def recall(self) -> None:
        """Until `resume`, it soon sends again what is unacknowledged, and nothing new."""
        hurry = {"ack_wait": int(_RECALL_SECONDS * _NANOSECONDS), "max_ack_pending": 1}
        await self._api.set_consumer(self.name, self._config | hurry)

    async def resume(self) -> ConsumerInfo:
        return await self._api.set_consumer(self.name, self._config)

    def note_done(self, sequence: int) -> None:
        if sequence != self._done:
            self._done = sequence
            self._bookmarks.set(self._bookmark_name, msgpack.encode(_Bookmark(self._stream.created, sequence)))

    async def _create(self, position: dict[str, Any]) -> ConsumerInfo:
        info = await self._api.set_consumer(self.name, position | self._settings())
        self._config = info.config
        return info

    def _settings(self) -> dict[str, Any]:
        return {
            "filter_subject": "" if self._filter == EVERYTHING else self._filter.decode(),
            "ack_policy": "explicit",
            "ack_wait": int(self._ack_wait * _NANOSECONDS),
            "max_ack_pending": self._spec.window,
            "max_deliver": -1,
        }

    def _first_position(self) -> dict[str, Any]:
        stored = self._bookmarks.get(self._bookmark_name)
        if self._stream.config.retention == "workqueue":
            return _position(Start(StartAt.FIRST))  # it allows no other
        if stored is None:
            return _position(self._spec.start)
        bookmark = msgpack.decode(stored, type=_Bookmark)
        is_same = bookmark.created == self._stream.created and bookmark.done <= self._stream.state.last_seq
        return _position(Start(StartAt.SEQUENCE, bookmark.done + 1) if is_same else Start(StartAt.FIRST))


def _position(start: Start) -> dict[str, Any]:
    if start.at is StartAt.SEQUENCE:
        return {"deliver_policy": "by_start_sequence", "opt_start_seq": max(start.value, 1)}
    if start.at in (StartAt.TIME, StartAt.AGO):
        span = timedelta(milliseconds=start.value)
        time = _EPOCH + span if start.at is StartAt.TIME else max(datetime.now(UTC) - span, _EPOCH)
        return {"deliver_policy": "by_start_time", "opt_start_time": time.isoformat()}
    return {"deliver_policy": {StartAt.FIRST: "all", StartAt.LAST: "last", StartAt.NEXT: "new"}[start.at]}
