"""The calls to JetStream's API that links make."""

import asyncio
import itertools
from typing import Any, Final, TypeVar

from msgspec import DecodeError, Struct, field, json

from adapters.link.contract import LinkError
from adapters.nats.codec import Publish
from adapters.nats.remote.connection import NatsClient, publish_bytes
from adapters.transport.client import peer_text

T = TypeVar("T")

CONSUMER_NOT_FOUND: Final = 10014
TOO_MANY_PENDING: Final = 10121
_STREAM_NOT_FOUND: Final = 10059


class ApiError(Struct, frozen=True):
    code: int = 0
    err_code: int = 0
    description: str = ""

    @property
    def cause(self) -> str:
        return f"JetStream says: {peer_text(self.description)}"


class ApiAnswer(Struct, frozen=True):
    """The answer to any call, or to a publish, which then has a `stream`."""

    error: ApiError | None = None
    stream: str = ""


class ApiRefusal(LinkError):
    def __init__(self, error: ApiError) -> None:
        super().__init__(error.cause)
        self.error = error


class StreamOrigin(Struct, frozen=True):
    """Where a stream that copies another takes its messages from."""

    filter_subject: str = ""
    subject_transforms: list[Any] | None = None


class StreamConfig(Struct, frozen=True):
    subjects: list[str] = []
    retention: str = "limits"
    no_ack: bool = False
    discard: str = "old"
    max_age: int = 0  # in nanoseconds
    max_msgs: int = -1
    max_bytes: int = -1
    max_msgs_per_subject: int = -1
    allow_rollup_hdrs: bool = False
    allow_msg_schedules: bool = False
    mirror: StreamOrigin | None = None
    sources: list[StreamOrigin] | None = None
    subject_transform: Any = None

    @property
    def may_hold_schedules(self) -> bool:
        return self.allow_msg_schedules or self.mirror is not None or bool(self.sources)


class StreamState(Struct, frozen=True):
    first_seq: int = 0
    last_seq: int = 0
    messages: int = 0
    bytes: int = 0
    num_deleted: int = 0
    consumer_count: int = 0


class JetStreamInfo(Struct, frozen=True):
    config: StreamConfig
    state: StreamState
    created: str


class SequencePair(Struct, frozen=True):
    consumer_seq: int = 0
    stream_seq: int = 0


class ConsumerInfo(Struct, frozen=True):
    config: dict[str, Any]
    delivered: SequencePair = field(default_factory=SequencePair)
    ack_floor: SequencePair = field(default_factory=SequencePair)
    num_ack_pending: int = 0
    num_waiting: int = 0
    num_pending: int = 0
    paused: bool = False


decode_answer: Final = json.Decoder(ApiAnswer).decode


class JetStreamApi:
    """JetStream's API for one stream. Every call raises LinkError."""

    def __init__(self, connection: NatsClient, stream: str) -> None:
        self.stream = stream
        self._connection = connection
        self._numbers = itertools.count()
        self._waiting: dict[bytes, asyncio.Future[Any]] = {}
        connection.subscribe(connection.inbox + b".api.*", self._answered)

    async def stream_info(self) -> JetStreamInfo:
        return await self._call(f"STREAM.INFO.{self.stream}", None, JetStreamInfo)

    async def consumer_info(self, name: str) -> ConsumerInfo | None:
        try:
            return await self._call(f"CONSUMER.INFO.{self.stream}.{name}", None, ConsumerInfo)
        except ApiRefusal as refusal:
            if refusal.error.err_code != CONSUMER_NOT_FOUND:
                raise
        return None

    async def set_consumer(self, name: str, config: dict[str, Any]) -> ConsumerInfo:
        """Creates it or changes it."""
        request = {"stream_name": self.stream, "config": {**config, "durable_name": name}}
        return await self._call(f"CONSUMER.DURABLE.CREATE.{self.stream}.{name}", request, ConsumerInfo)

    async def delete_consumer(self, name: str) -> None:
        await self._call(f"CONSUMER.DELETE.{self.stream}.{name}", None, ApiAnswer)

    async def _call(self, call: str, request: object, kind: type[T]) -> T:
        connection = self._connection
        reply = b"%b.api.%d" % (connection.inbox, next(self._numbers))
        waiting = self._waiting[reply] = asyncio.get_running_loop().create_future()
        body = b"" if request is None else json.encode(request)
        connection.write(publish_bytes(f"$JS.API.{call}".encode(), reply, body=body))
        try:
            await connection.wait_behind_messages(waiting)
        finally:
            del self._waiting[reply]
        answer: bytes = waiting.result()
        if not answer:  # the status "no responders"
            raise LinkError("JetStream is not enabled there, or not ready")
        try:
            error = decode_answer(answer).error
            if error is None:
                return json.decode(answer, type=kind)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            raise LinkError("JetStream's answer cannot be read") from None
        if error.err_code == _STREAM_NOT_FOUND:
            raise LinkError(f"the stream {self.stream!r} does not exist")
        raise ApiRefusal(error)

    def _answered(self, answer: Publish) -> None:
        waiting = self._waiting.get(answer.subject)
        if waiting is not None and not waiting.done():
            waiting.set_result(answer.body)
