"""JetStream's side of one NATS connection: which subject is which call, acknowledgements and publishes."""

import re
from collections import deque
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Final, NamedTuple

from msgspec import json

from adapters.nats import headers
from adapters.nats.codec import Publish, digits_of, number_in
from adapters.nats.convert import without_reply
from adapters.nats.jetstream import consumer_api, stream_api, wire_format
from adapters.nats.jetstream.delivery import MAX_WAITING_BYTES, Push, ReplyWriter, start_pull, status
from adapters.nats.jetstream.service import Caller
from adapters.nats.jetstream.stream_config import read_extras
from adapters.nats.jetstream.wire_format import Answer, ApiError, Code, shown_name, unsupported
from adapters.nats.subscriptions import Subscription, Subscriptions
from adapters.transport.connection import Connection
from adapters.transport.text import id_text
from broker.api import ROUTED, ConsumerGroup, PublishResult, Stream
from broker.model.errors import Reason, Refused
from broker.model.message import Message

_API: Final = b"$JS.API."
_NEXT: Final = b"$JS.API.CONSUMER.MSG.NEXT."
_ACK: Final = b"$JS.ACK."
PREFIXES: Final = (_API, _ACK, b"$JS.FC.")

_ACK_TOKENS: Final = 9  # $JS.ACK.stream.consumer.count.sequence.delivery.time.lag
_ACK_NUMBERS: Final = 5
_DOT: Final = 46
_UNITS_MS: Final = {b"ms": 1, b"s": 1000, b"m": 60_000, b"h": 3_600_000}
_match_duration: Final = re.compile(rb"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)").fullmatch
_ANY: Final = 1 << 16
_LAST_OF_SUBJECT: Final = b"Nats-Expected-Last-Subject-Sequence"

_STREAM: Final = b"Nats-Expected-Stream"
_LAST_SEQUENCE: Final = b"Nats-Expected-Last-Sequence"
_LAST_ID: Final = b"Nats-Expected-Last-Msg-Id"
_BUILT: Final = frozenset({_STREAM, _LAST_SEQUENCE, _LAST_ID, _LAST_OF_SUBJECT})
_find_commands: Final = re.compile(
    rb"\r\n(Nats-(?:Expected-[\w-]+|Rollup|TTL|Incr|Batch-[\w-]+|Schedule(?:-[\w-]+)?)):[ \t]*([^\r\n]*?)[ \t]*(?=\r\n)"
).findall

Commands = dict[bytes, bytes]


class _Call(NamedTuple):
    serve: Callable[[Caller, list[str], bytes], Awaitable[Answer]]
    kind: str  # of its answer
    fewest_names: int
    most_names: int


_CALLS: Final = {
    "INFO": _Call(stream_api.account, "account_info", 0, 0),
    "STREAM.CREATE": _Call(stream_api.create, "stream_create", 1, 1),
    "STREAM.UPDATE": _Call(stream_api.update, "stream_update", 1, 1),
    "STREAM.DELETE": _Call(stream_api.delete, "stream_delete", 1, 1),
    "STREAM.INFO": _Call(stream_api.info, "stream_info", 1, 1),
    "STREAM.NAMES": _Call(stream_api.names, "stream_names", 0, 0),
    "STREAM.LIST": _Call(stream_api.infos, "stream_list", 0, 0),
    "STREAM.PURGE": _Call(stream_api.purge, "stream_purge", 1, 1),
    "STREAM.MSG.GET": _Call(stream_api.get_message, "stream_msg_get", 1, 1),
    "STREAM.MSG.DELETE": _Call(stream_api.delete_message, "stream_msg_delete", 1, 1),
    "CONSUMER.CREATE": _Call(consumer_api.create, "consumer_create", 1, _ANY),
    "CONSUMER.DURABLE.CREATE": _Call(consumer_api.create, "consumer_create", 2, 2),
    "CONSUMER.INFO": _Call(consumer_api.info, "consumer_info", 2, 2),
    "CONSUMER.DELETE": _Call(consumer_api.delete, "consumer_delete", 2, 2),
    "CONSUMER.NAMES": _Call(consumer_api.names, "consumer_names", 1, 1),
    "CONSUMER.LIST": _Call(consumer_api.infos, "consumer_list", 1, 1),
}


async def _answer(caller: Caller, subject: str, body: bytes) -> bytes:
    """`subject` is what follows `$JS.API.`."""
    calls, shown = caller.service.calls[caller.session.vhost_name], {}
    try:
        call, names = _find(subject)
        shown["type"] = f"io.nats.jetstream.api.v1.{call.kind}_response"
        return json.encode(shown | await call.serve(caller, names, body))
    except (ApiError, Refused) as error:
        calls["errors"] += 1
        return json.encode(shown | {"error": (error if isinstance(error, ApiError) else ApiError.of(error)).shown()})
    finally:
        calls["total"] += 1


def _find(subject: str) -> tuple[_Call, list[str]]:
    tokens = subject.split(".")
    for length in (1, 2, 3):
        call, names = _CALLS.get(".".join(tokens[:length])), tokens[length:]
        if call is not None and call.fewest_names <= len(names) <= call.most_names:
            return call, names
    raise unsupported(Code.BAD_REQUEST, f"the call $JS.API.{subject[:200]}")


class JetStreamClient:
    """Serves what one connection publishes to `$JS.` subjects, and to subjects that a stream takes."""

    def __init__(
        self,
        caller: Caller,
        connection: Connection,
        subscriptions: Subscriptions,
        refuse: Callable[[Publish, Refused], None],
    ) -> None:
        self.replies = ReplyWriter(connection, caller.session, subscriptions)
        self._service = caller.service
        self._connection = connection
        self._session = caller.session
        self._refuse = refuse
        self._caller = caller
        self._in_turn: deque[tuple[Publish, Message]] | None = None  # behind a publish that waits for a look-up
        # Of the stream that was last published to.
        self._name = ""
        self._config = self._answer_start = b""
        self._is_silent = False
        # The consumer that was last acknowledged to, and its subjects up to the numbers.
        self._acknowledged: ConsumerGroup | None = None
        self._ack_start = b""

    def subscribed(self, subscription: Subscription) -> None:
        self._service.subscribed(subscription, self.replies)

    def unsubscribed(self, subscription: Subscription) -> None:
        self._service.unsubscribed(subscription, self.replies)

    def obey(self, publish: Publish) -> None:
        """A publish to one of `PREFIXES`. It is routed nowhere, and the rights to the stream decide on it."""
        subject = publish.subject
        if self._acknowledges_again(subject, publish):
            return
        if subject.startswith(_API) and not subject.startswith(_NEXT):
            self._connection.hold(self._call(publish))
            return
        tokens = subject.split(b".")
        try:
            if subject.startswith(_ACK):
                self._settle(tokens, publish)
            elif subject.startswith(_NEXT):
                self._pull(self._consumer(tokens[5:]), publish.reply, publish.body)
            else:
                for member in self._consumer(tokens[2:4]).members:
                    if isinstance(member, Push) and member.question == subject:
                        member.answered()
        except ApiError as error:
            self.replies.answer(publish.reply, b"", status(f"400 Bad Request - {error.description}"))
        except Refused as refusal:
            if refusal.reason is Reason.NOT_FOUND:
                self.replies.answer(publish.reply, b"", status("503"))
            elif publish.reply:
                self.replies.answer(publish.reply, b"", status(f"403 Permissions Violation: {refusal.text}"))
            else:
                self._refuse(publish, refusal)
        self._keep_replies_few()

    def store(self, publish: Publish, message: Message, streams: list[Stream]) -> bool:
        """False if it is an ordinary publish after all. Raises Refused."""
        commands = _commands_in(publish.headers)
        if self._in_turn is not None:  # only when postponed publishes are let go together
            self._in_turn.append((publish, message))
        elif _LAST_OF_SUBJECT in commands:
            self._session.check_publish(message)
            self._in_turn = deque([(publish, message)])
            self._connection.hold(self._store_in_turn(self._in_turn))
        elif commands or publish.reply:
            stream = _choose(streams, commands)
            self._append(publish, message, stream, commands, 0)
            self._keep_replies_few()
        else:
            return False
        return True

    async def _store_in_turn(self, waiting: deque[tuple[Publish, Message]]) -> None:
        session, drops = self._session, self._service.broker.drops
        while waiting:
            publish, message = waiting.popleft()
            commands = _commands_in(publish.headers)
            try:
                if streams := session.streams.receivers(message):
                    stream = _choose(streams, commands)
                    last = await stream.last_of(message.key) if _LAST_OF_SUBJECT in commands else 0
                    if stream in session.streams.receivers(message):
                        self._append(publish, message, stream, commands, last)
                        continue
                drops.count("unroutable")
                self.replies.answer(publish.reply, b"", status("503"))
            except Refused as refusal:
                self._refuse(publish, refusal)
        self._in_turn = None
        self._keep_replies_few()

    def _append(self, publish: Publish, message: Message, stream: Stream, commands: Commands, last: int) -> None:
        """`last` is the sequence number of the last message on its subject, if that is asked about. Raises Refused."""
        session, replies, drops = self._session, self.replies, self._service.broker.drops
        if stream.config is not self._config or stream.name != self._name:
            self._config, self._name, self._is_silent = stream.config, stream.name, read_extras(stream.config).no_ack
            self._answer_start = b'{"stream":%b,"seq":' % json.encode(shown_name(stream.name))
        reply = b"" if self._is_silent else publish.reply
        if reply and session.streams.is_sole_receiver(message):
            message.properties = without_reply(message.properties)  # nobody else is to answer
        try:
            sequence = _check(replies, message, stream, commands, last) if commands else 0
            is_new = False
            if sequence:
                drops.count("duplicate")
            else:
                receipt = session.streams.publish(message, stream)
                sequence, is_new = receipt.sequence, receipt.outcome is ROUTED
                if not is_new and receipt.outcome is not PublishResult.DUPLICATE:
                    raise _why_refused(message, stream, session.why_refused(""))
        except ApiError as error:
            if error.code not in (Code.NOT_STORED, Code.MESSAGE_TOO_LARGE):  # the core has counted those
                drops.count("refused for its JetStream headers", "" if reply else f"stream {stream.name!r}")
            replies.answer(reply, json.encode({"error": error.shown(), "stream": shown_name(stream.name), "seq": 0}))
            return
        if reply:
            mark = b"" if is_new else b',"duplicate":true'
            replies.answer(reply, b"%b%b%b}" % (self._answer_start, digits_of(sequence), mark))

    async def _call(self, publish: Publish) -> None:
        if self.replies.waiting_bytes:  # so it sees what this client was told, or is about to be
            await self._session.stored()
        subject = publish.subject[len(_API) :].decode(errors="replace")
        answer = await _answer(self._caller, subject, publish.body)
        while subject.startswith("STREAM.MSG.GET.") and (room := self._connection.output_room.wait(answer)) is not None:
            del answer
            await room
            answer = await _answer(self._caller, subject, publish.body)
        self.replies.answer(publish.reply, answer)

    def _keep_replies_few(self) -> None:
        if self.replies.waiting_bytes > MAX_WAITING_BYTES and not self._connection.is_held:
            self._connection.hold(self._session.stored())

    def _consumer(self, names: list[bytes]) -> ConsumerGroup:
        if len(names) == 2:
            stream = self._caller.open(names[0].decode(errors="replace"))
            if consumer := self._service.consumers.of(stream).get(names[1].decode(errors="replace")):
                return consumer
        raise Refused(Reason.NOT_FOUND, "no such consumer")

    def _pull(self, consumer: ConsumerGroup, reply: bytes, body: bytes) -> None:
        if reply:
            start_pull(self._service.encoder_of(consumer), self.replies, reply, body, self._service.broker.clock.now())

    def _acknowledges_again(self, subject: bytes, publish: Publish) -> bool:
        """The usual acknowledgement, to the same consumer as the last. Any other is left to `_settle`."""
        consumer, start, body = self._acknowledged, self._ack_start, publish.body
        if consumer is None or consumer.is_closed or subject[: len(start)] != start:
            return False
        if (body and body != b"+ACK") or publish.reply or not self.replies.may_read(consumer.stream.name):
            return False
        dots = first = end = 0
        for at in range(len(start), len(subject)):
            if subject[at] == _DOT:
                dots += 1
                first, end = at + 1 if dots == 1 else first, at if dots == 2 else end
        sequence = number_in(subject, first, end)
        if dots != _ACK_NUMBERS - 1 or sequence < 0:
            return False
        consumer.acknowledge(sequence)
        return True

    def _settle(self, tokens: list[bytes], publish: Publish) -> None:
        is_whole = len(tokens) == _ACK_TOKENS and tokens[5].isdigit()
        consumer = self._consumer(tokens[2:4] if is_whole else [])
        self._acknowledged, self._ack_start = consumer, b".".join([*tokens[:4], b""])
        sequence, (verb, _, rest) = int(tokens[5]), publish.body.partition(b" ")
        if verb in (b"", b"+ACK", b"+OK", b"+NXT"):
            consumer.acknowledge(sequence)
        elif verb == b"-NAK":
            consumer.retry(sequence, _delay_ms(rest.strip()))
        elif verb == b"+WPI":
            consumer.extend(sequence)
        elif verb == b"+TERM":
            consumer.reject(sequence)
        else:
            raise ApiError(Code.BAD_REQUEST, "an acknowledgement is +ACK, -NAK, +WPI, +TERM or +NXT")
        if verb == b"+NXT":
            self._pull(consumer, publish.reply, rest)
        elif publish.reply:
            self.replies.answer(publish.reply, b"")


def _delay_ms(text: bytes) -> int:
    if duration := _match_duration(text):
        return int(float(duration[1]) * _UNITS_MS[duration[2]])
    return wire_format.milliseconds(wire_format.read_request(text, wire_format.Nak).delay) if text else 0


def _commands_in(block: bytes) -> Commands:
    if not block or headers.sole_id(block):
        return {}
    return {name: value for name, value in _find_commands(block) if value}


def _choose(streams: list[Stream], commands: Commands) -> Stream:
    """The one that answers. Only those that were declared elsewhere can share a subject with another."""
    if len(streams) == 1:
        return streams[0]
    expected = commands.get(_STREAM)
    return min(streams, key=lambda each: (_token(each.name) != expected, not each.config, each.name))


def _check(replies: ReplyWriter, message: Message, stream: Stream, commands: Commands, last_of_subject: int) -> int:
    """The sequence number of the original if this is a retry, whose conditions were met at that time; else 0."""
    replies.session.check_publish(message)  # the answers tell of the stream
    for name in commands.keys() - _BUILT:
        raise unsupported(Code.ROLLUP if name == b"Nats-Rollup" else Code.BAD_REQUEST, f"the header {name.decode()}")
    if _STREAM in commands and commands[_STREAM] != _token(stream.name):
        raise ApiError(Code.WRONG_STREAM, "expected stream does not match")
    if len(commands) == (_STREAM in commands):
        return 0
    if original := replies.session.streams.repeats(message, stream):
        return original
    for name, actual in ((_LAST_OF_SUBJECT, last_of_subject), (_LAST_SEQUENCE, stream.last)):
        if name in commands and commands[name] != b"%d" % actual:
            raise ApiError(Code.WRONG_LAST_SEQUENCE, f"wrong last sequence: {actual}")
    if _LAST_ID in commands and headers.id_of(commands[_LAST_ID]) != stream.last_id:
        told = f": {id_text(stream.last_id)}" if replies.may_read(stream.name) else ""
        raise ApiError(Code.WRONG_LAST_ID, f"wrong last msg ID{told}")
    return 0


def _why_refused(message: Message, stream: Stream, cause: str) -> ApiError:
    settings = stream.settings
    if settings.max_message_size is not None and len(message.body) > settings.max_message_size:
        return ApiError(Code.MESSAGE_TOO_LARGE, "message size exceeds maximum allowed")
    if stream.has_room(message):
        return ApiError(Code.NOT_STORED, cause or "another queue or stream that takes the subject is full")
    is_too_long = settings.discard_new and settings.max_length is not None and stream.count >= settings.max_length
    return ApiError(Code.NOT_STORED, f"maximum {'messages' if is_too_long else 'bytes'} exceeded")


@lru_cache(1024)
def _token(name: str) -> bytes:
    return shown_name(name).encode()
