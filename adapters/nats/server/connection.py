"""One client's NATS connection: login and commands."""

import secrets
from functools import partial
from typing import Final

from adapters.nats import codec
from adapters.nats.codec import Command, Ping, Pong, ProtocolError, Publish, Subscribe, Unsubscribe, UsualPublish
from adapters.nats.convert import to_message
from adapters.nats.jetstream.client import PREFIXES, JetStreamClient
from adapters.nats.jetstream.service import Caller, JetStreamService
from adapters.nats.options import Connect
from adapters.nats.subjects import is_literal, to_pattern
from adapters.nats.subscriptions import ServerContext, Subscriptions
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from broker.api import Broker, PublishResult, Session, Streams
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials
from broker.model.message import Message
from broker.model.properties import NATS
from broker.model.settings import TOPIC_EXCHANGE

PING_SECONDS: Final = 120.0

_UNANSWERED_PINGS: Final = 2
_DOLLAR: Final = ord("$")
_UNROUTABLE: Final = PublishResult.UNROUTABLE


class NatsConnection:
    """The NATS side of one client's connection."""

    _session: Session
    _streams: Streams
    _subscriptions: Subscriptions
    _jetstream: JetStreamClient

    def __init__(
        self, broker: Broker, context: ServerContext, service: JetStreamService, connection: Connection, vhost: str
    ) -> None:
        self._broker = broker
        self._context = context
        self._service = service
        self._connection = connection
        self._vhost = vhost
        self._options = Connect()
        self._sender = ""
        self._is_logged_in = False
        self._has_published = False  # since the last PING
        self._usual = UsualPublish()
        self._takes_usual = False  # nothing is to be done about such a publish but to pass it on

    def parse(self, data: bytes) -> int:
        connection, used, size, max_payload = self._connection, 0, len(data), self._broker.limits.message_size
        usual = self._usual
        try:
            while used < size and not connection.is_held:
                if self._takes_usual and not connection.must_postpone and (end := usual.read(data, used, max_payload)):
                    self._publish_usual(usual.subject, usual.body)
                    used = end
                    continue
                command, end = codec.decode(data, used, max_payload)
                if type(command) is Publish and self._is_logged_in:
                    if command.subject[0] == _DOLLAR and command.subject.startswith(PREFIXES):
                        self._has_published = True
                        self._acknowledge()
                        self._jetstream.obey(command)  # also while blocked: reading or purging adds no message
                    elif connection.must_postpone and connection.must_wait(partial(self._obstacle, command)):
                        connection.postpone(partial(self._publish, command), end - used)
                    else:
                        self._publish(command)
                elif command is None:
                    connection.wanted = end - used
                    break
                elif not self._handle(command):
                    break
                used = end
        except ProtocolError as error:
            self._end(error.text, str(error))
        usual.body = b""
        return used

    def congested(self, on: bool) -> None:
        """Only streams wait for a NATS subscriber, and they look at the connection before each delivery."""
        if not on and self._is_logged_in:
            self._jetstream.replies.wake()

    def blocked(self, reason: str) -> None:
        """NATS has no way to say so."""

    def beat(self) -> None:
        self._connection.send(codec.PING)

    def expelled(self, reason: CloseReason) -> None:
        # At shutdown an error would keep clients from reconnecting.
        if reason is CloseReason.SILENT:
            self._send_error("Stale Connection" if self._is_logged_in else "Authentication Timeout")
        elif reason is CloseReason.STALLED:
            self._send_error(f"Stale Connection: {reason.value}")
        elif reason is CloseReason.EXPIRED:
            self._send_error("User Authentication Expired")
        elif reason is CloseReason.REVOKED:
            self._send_error("User Authentication Revoked")

    def closed(self) -> None:
        if self._is_logged_in:
            self._subscriptions.close()
            self._session.close()

    def _handle(self, command: Command) -> bool:
        """False leaves the command to be offered again."""
        if isinstance(command, Pong):
            return True
        if not self._is_logged_in:
            # As on nats-server, a client that needs no login may leave CONNECT out.
            self._connection.hold(self._log_in(command if isinstance(command, Connect) else Connect()))
            return False
        if self._connection.wait_for_postponed():
            return False
        if isinstance(command, Ping):
            if self._has_published:
                # Clients take the PONG to mean that all before it has arrived.
                self._has_published = False
                self._connection.hold(self._session.stored())
                return False
            self._connection.send(codec.PONG)
        elif isinstance(command, Subscribe):
            self._subscribe(command)
        elif isinstance(command, Unsubscribe):
            self._subscriptions.unsubscribe(command.sid, command.after)
            # A client that drains takes the next PONG to mean that nothing more is on its way.
            self._has_published = self._has_published or bool(self._jetstream.replies.waiting_bytes)
            self._acknowledge()
        elif isinstance(command, Connect):
            self._options = command
            self._sender = "" if command.echo else f"nats:{secrets.token_urlsafe(9)}"
            self._takes_usual = not command.verbose
            self._subscriptions.takes_headers, self._subscriptions.muted_sender = command.headers, self._sender
            self._acknowledge()
        return True

    async def _log_in(self, connect: Connect) -> None:
        secret = (connect.password or connect.auth_token).encode()
        login = Credentials(connect.user or None, secret, self._connection.address, self._connection.certificate)
        try:
            self._session = await self._broker.log_in(login, self._vhost)
        except Refused as refusal:
            is_busy = refusal.reason is Reason.BUSY
            self._end(f"Server Busy: {refusal.text}" if is_busy else "Authorization Violation", refusal.text)
            return
        self._connection.serve(self._session, "nats", connect.name)
        self._streams = self._session.streams
        self._subscriptions = Subscriptions(self._context, self._connection, self._session)
        caller = Caller(self._service, self._session)
        self._jetstream = JetStreamClient(caller, self._connection, self._subscriptions, self._refuse)
        self._subscriptions.watcher = self._jetstream
        self._is_logged_in = True
        self._connection.established(PING_SECONDS, PING_SECONDS * (_UNANSWERED_PINGS + 1), beat_is_question=True)

    def _obstacle(self, publish: Publish) -> str:
        try:
            return self._session.obstacle(to_message(publish, self._sender))
        except Refused:  # publishing it says why
            return ""

    def _publish_usual(self, subject: bytes, body: bytes) -> None:
        self._has_published = True
        message = Message(TOPIC_EXCHANGE, subject, body, NATS)
        if self._sender:
            message.sender = self._sender
        try:
            self._session.publish(message)
        except Refused as refusal:
            self._refuse(Publish(subject, b"", b"", body), refusal)

    def _publish(self, publish: Publish) -> None:
        options = self._options
        if options.pedantic and not is_literal(publish.subject):
            self._context.drops.count("invalid subject")
            self._send_error("Invalid Publish Subject")
            return
        if publish.reply:
            self._context.close_spent()  # or they would pass for responders
        self._has_published = True
        try:
            message = to_message(publish, self._sender)
            if options.verbose:
                self._session.check_publish(message)  # +OK goes ahead of the client's own copy of the message
                self._connection.send(codec.OK)
            streams = self._streams.receivers(message) if message.properties else None  # a reply subject or headers
            if streams and self._jetstream.store(publish, message, streams):
                return
            outcome = self._session.publish(message)
        except Refused as refusal:
            self._refuse(publish, refusal)
            return
        if outcome is _UNROUTABLE and publish.reply and options.no_responders:
            self._subscriptions.tell_no_responders(publish.reply)

    def _refuse(self, publish: Publish, refusal: Refused) -> None:
        self._context.drops.count("not authorized", f"the NATS client at {self._connection.address}")
        if refusal.reason is Reason.REPLY_ADDRESS:
            self._deny("Publish with Reply of", publish.reply)
        else:
            self._deny("Publish to", publish.subject)

    def _subscribe(self, command: Subscribe) -> None:
        pattern = to_pattern(command.subject)
        if pattern is None:
            self._send_error("Invalid Subject")
            return
        try:
            if self._subscriptions.subscribe(command.sid, pattern, command.group):
                self._acknowledge()
            else:
                self._send_error("maximum subscriptions exceeded")
        except Refused as refusal:
            if refusal.reason is Reason.TOO_LARGE:
                self._send_error(f"Invalid Subject: {refusal.text}")
            else:
                self._deny("Subscription to", command.subject)

    def _acknowledge(self) -> None:
        if self._options.verbose:
            self._connection.send(codec.OK)

    def _deny(self, action: str, subject: bytes) -> None:
        self._send_error(f'Permissions Violation for {action} "{subject.decode(errors="replace")}"')

    def _send_error(self, text: str) -> None:
        self._connection.send(codec.encode_error(text))

    def _end(self, text: str, cause: str) -> None:
        self._send_error(text)
        self._connection.close(f"NATS: {cause}")
