"""JetStream's side of one NATS connection: which subject is which call, acknowledgements and publishes."""

import re
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple

from msgspec import Struct, json

from adapters.nats.codec import Publish
from adapters.nats.jetstream import consumer_api, publishing, stream_api, wire_format
from adapters.nats.jetstream.delivery import Push, start_pull
from adapters.nats.jetstream.errors import ApiError, Code, unsupported
from adapters.nats.jetstream.replies import MAX_WAITING_BYTES, ReplyWriter, status
from adapters.nats.jetstream.service import Caller, JetStreamService
from adapters.nats.jetstream.wire_format import Answer
from adapters.nats.subscriptions import Subscription, Subscriptions
from adapters.transport.connection import Connection
from broker.api import ConsumerGroup, Session, Stream
from broker.model.errors import Reason, Refused
from broker.model.message import Message

_API: Final = b"$JS.API."
_NEXT: Final = b"$JS.API.CONSUMER.MSG.NEXT."
_ACK: Final = b"$JS.ACK."
PREFIXES: Final = (_API, _ACK, b"$JS.FC.")

_ACK_TOKENS: Final = 9  # $JS.ACK.stream.consumer.count.sequence.delivery.time.lag
_UNITS_MS: Final = {b"ms": 1, b"s": 1000, b"m": 60_000, b"h": 3_600_000}
_match_duration: Final = re.compile(rb"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)").fullmatch
_ANY: Final = 1 << 16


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


class _Nak(Struct):
    delay: wire_format.Nanoseconds = 0


class JetStreamClient:
    """Serves what one connection publishes to `$JS.` subjects, and to subjects that a stream takes."""

    def __init__(
        self,
        service: JetStreamService,
        connection: Connection,
        session: Session,
        subscriptions: Subscriptions,
        refuse: Callable[[Publish, Refused], None],
    ) -> None:
        self.replies = ReplyWriter(connection, session, subscriptions)
        self._service = service
        self._connection = connection
        self._session = session
        self._subscriptions = subscriptions
        self._refuse = refuse
        self._caller = Caller(service, session)
        self._in_turn: deque[tuple[Publish, Message]] | None = None  # behind a publish that waits for a look-up

    def subscribed(self, subscription: Subscription) -> None:
        self._service.subscribed(subscription, self.replies)

    def unsubscribed(self, subscription: Subscription) -> None:
        self._service.unsubscribed(subscription, self.replies)

    def obey(self, publish: Publish) -> None:
        """A publish to one of `PREFIXES`. It is routed nowhere, and the rights to the stream decide on it."""
        subject = publish.subject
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
        commands = publishing.commands_in(publish.headers)
        if self._in_turn is not None:  # only when postponed publishes are let go together
            self._in_turn.append((publish, message))
        elif publishing.LAST_OF_SUBJECT in commands:
            self._session.check_publish(message)
            self._in_turn = deque([(publish, message)])
            self._connection.hold(self._store_in_turn(self._in_turn))
        elif commands or publish.reply:
            stream = publishing.choose(streams, commands)
            publishing.store(self.replies, self._service.broker.drops, publish, message, stream, commands, 0)
            self._keep_replies_few()
        else:
            return False
        return True

    async def _store_in_turn(self, waiting: deque[tuple[Publish, Message]]) -> None:
        session, drops = self._session, self._service.broker.drops
        while waiting:
            publish, message = waiting.popleft()
            commands = publishing.commands_in(publish.headers)
            try:
                if streams := session.streams.receivers(message):
                    stream = publishing.choose(streams, commands)
                    last = await stream.last_of(message.key) if publishing.LAST_OF_SUBJECT in commands else 0
                    if stream in session.streams.receivers(message):
                        publishing.store(self.replies, drops, publish, message, stream, commands, last)
                        continue
                drops.count("unroutable")
                self.replies.answer(publish.reply, b"", status("503"))
            except Refused as refusal:
                self._refuse(publish, refusal)
        self._in_turn = None
        self._keep_replies_few()

    async def _call(self, publish: Publish) -> None:
        if self.replies.waiting_bytes:  # so it sees what this client was told, or is about to be
            await self._session.stored()
        subject = publish.subject[len(_API) :].decode(errors="replace")
        self.replies.answer(publish.reply, await _answer(self._caller, subject, publish.body))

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
            encoder, now = self._service.encoder_of(consumer), self._service.broker.clock.now()
            start_pull(encoder, self.replies, self._subscriptions.matching(reply), reply, body, now)

    def _settle(self, tokens: list[bytes], publish: Publish) -> None:
        is_whole = len(tokens) == _ACK_TOKENS and tokens[5].isdigit()
        consumer = self._consumer(tokens[2:4] if is_whole else [])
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
    return wire_format.milliseconds(wire_format.read_request(text, _Nak).delay) if text else 0
