"""JetStream's side of one NATS connection."""

import re
from collections import deque
from collections.abc import Callable
from typing import Final

from msgspec import Struct

from adapters.nats.codec import Publish
from adapters.nats.jetstream import api, publishing, wire_format
from adapters.nats.jetstream.caller import Caller
from adapters.nats.jetstream.errors import ApiError, Code
from adapters.nats.jetstream.pulling import start_pull
from adapters.nats.jetstream.pushing import Push
from adapters.nats.jetstream.replies import MAX_WAITING_BYTES, Outbox, status
from adapters.nats.jetstream.service import Service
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


class _Nak(Struct):
    delay: wire_format.Nanoseconds = 0


class Client:
    def __init__(
        self,
        service: Service,
        connection: Connection,
        session: Session,
        subscriptions: Subscriptions,
        refuse: Callable[[Publish, Refused], None],
    ) -> None:
        self.outbox = Outbox(connection, session, subscriptions)
        self._service = service
        self._connection = connection
        self._session = session
        self._subscriptions = subscriptions
        self._refuse = refuse
        self._caller = Caller(service, session)
        self._in_turn: deque[tuple[Publish, Message]] | None = None  # behind a publish that waits for a look-up

    def subscribed(self, subscription: Subscription) -> None:
        self._service.subscribed(subscription, self.outbox)

    def unsubscribed(self, subscription: Subscription) -> None:
        self._service.unsubscribed(subscription, self.outbox)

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
            self.outbox.answer(publish.reply, b"", status(f"400 Bad Request - {error.description}"))
        except Refused as refusal:
            if refusal.reason is Reason.NOT_FOUND:
                self.outbox.answer(publish.reply, b"", status("503"))
            elif publish.reply:
                self.outbox.answer(publish.reply, b"", status(f"403 Permissions Violation: {refusal.text}"))
            else:
                self._refuse(publish, refusal)
        self._keep_outbox_small()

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
            publishing.store(self.outbox, self._service.broker.drops, publish, message, stream, commands, 0)
            self._keep_outbox_small()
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
                        publishing.store(self.outbox, drops, publish, message, stream, commands, last)
                        continue
                drops.count("unroutable")
                self.outbox.answer(publish.reply, b"", status("503"))
            except Refused as refusal:
                self._refuse(publish, refusal)
        self._in_turn = None
        self._keep_outbox_small()

    async def _call(self, publish: Publish) -> None:
        if self.outbox.waiting_bytes:  # so it sees what this client was told, or is about to be
            await self._session.stored()
        subject = publish.subject[len(_API) :].decode(errors="replace")
        self.outbox.answer(publish.reply, await api.answer(self._caller, subject, publish.body))

    def _keep_outbox_small(self) -> None:
        if self.outbox.waiting_bytes > MAX_WAITING_BYTES and not self._connection.is_held:
            self._connection.hold(self._session.stored())

    def _consumer(self, names: list[bytes]) -> ConsumerGroup:
        if len(names) == 2:
            stream = self._caller.open(names[0].decode(errors="replace"))
            if consumer := self._service.consumers.of(stream).get(names[1].decode(errors="replace")):
                return consumer
        raise Refused(Reason.NOT_FOUND, "no such consumer")

    def _pull(self, consumer: ConsumerGroup, reply: bytes, body: bytes) -> None:
        if reply:
            form, now = self._service.form_of(consumer), self._service.broker.clock.now()
            start_pull(form, self.outbox, self._subscriptions.matching(reply), reply, body, now)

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
            self.outbox.answer(publish.reply, b"")


def _delay_ms(text: bytes) -> int:
    if duration := _match_duration(text):
        return int(float(duration[1]) * _UNITS_MS[duration[2]])
    return wire_format.milliseconds(wire_format.read_request(text, _Nak).delay) if text else 0
