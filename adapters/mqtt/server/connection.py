"""One client's connection: the handshake, the packets that follow it, and the ways it ends."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from adapters.mqtt import codec, codes, properties
from adapters.mqtt.codec import Connect, Publish, decode_ack, decode_publish, frame_at
from adapters.mqtt.codes import MAX_STRING, MAX_VARINT, NEVER_EXPIRES, PROTOCOL_ERROR, V5, V31, V311, ProtocolError
from adapters.mqtt.convert import to_message
from adapters.mqtt.fields import Reader
from adapters.mqtt.properties import MAX_PROPERTY_BYTES, PropertySet, decode_properties
from adapters.mqtt.server.publishing import RECEIVE_MAXIMUM, RESERVED_TOPIC, Publishing
from adapters.mqtt.server.registry import SessionRegistry
from adapters.mqtt.server.sessions import ClientSession, Lifetime, Will, session_name
from adapters.mqtt.server.subscriptions import Subscriptions
from adapters.mqtt.server.writer import MAX_ALIASES, ClientLimits, PublishWriter
from adapters.mqtt.topics import is_system, key_of
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from broker.api import Broker, Session
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials

MAX_CLIENT_ID: Final = 1024
MAX_CONTROL_PACKET: Final = 512 << 10

_PUBLISH_HEADROOM: Final = MAX_STRING + MAX_PROPERTY_BYTES + 8
_PUBACK_FIRST: Final = codes.PUBACK << 4
_UNANSWERED_BYTES: Final = 256 << 10
_LAST_ANSWERS_SECONDS: Final = 5.0
_NOT_FROM_CLIENTS: Final = (0, codes.CONNACK, codes.SUBACK, codes.UNSUBACK, codes.PINGRESP, codes.AUTH)
_LOGIN_CODES: Final = {Reason.LOGIN: codes.BAD_LOGIN, Reason.BUSY: codes.UNAVAILABLE}
_CLOSE_CODES: Final = {
    CloseReason.SILENT: codes.KEEP_ALIVE_TIMEOUT,
    CloseReason.EXPIRED: codes.NOT_AUTHORIZED,
    CloseReason.REVOKED: codes.NOT_AUTHORIZED,
    CloseReason.DISMISSED: codes.ADMINISTRATIVE_ACTION,
    CloseReason.STALLED: codes.QUOTA_EXCEEDED,
    CloseReason.SHUTDOWN: codes.SHUTTING_DOWN,
}


class _AcceptedClient:
    """The parts of a connection whose CONNECT was accepted."""

    def __init__(self, core: Session, session: ClientSession, writer: PublishWriter) -> None:
        self.core = core
        self.session = session
        self.writer = writer
        self.publishing = Publishing(core, session, writer)
        self.subscriptions = Subscriptions(core, session, writer)
        self.deliveries = self.subscriptions.deliveries


class MqttConnection:
    """The MQTT side of one client's connection."""

    def __init__(
        self, connection: Connection, broker: Broker, vhost: str, find: Callable[[str], SessionRegistry]
    ) -> None:
        self._connection = connection
        self._broker = broker
        self._vhost = vhost
        self._find = find
        self._level = V311
        self._limits: ClientLimits | None = None
        self._client: _AcceptedClient | None = None
        self._is_greeted = False  # it has its CONNACK
        self._has_ended = False
        self._largest_publish = broker.limits.message_size + _PUBLISH_HEADROOM

    # For the connection

    def parse(self, data: bytes) -> int:
        client = self._client
        try:
            if client is None:
                return self._parse_connect(data)
            used = self._parse_packets(data, client)
        except (ProtocolError, Refused) as error:
            self.end(error.code if isinstance(error, ProtocolError) else codes.NOT_AUTHORIZED, error.text)
        else:
            client.publishing.flush()
            client.deliveries.flush()
            if client.publishing.pending.size + client.writer.pending.size > _UNANSWERED_BYTES:
                self._connection.hold(self._broker.stored())
            return used
        return len(data)

    def congested(self, on: bool) -> None:
        if not on and self._client is not None:
            self._client.subscriptions.writable()

    def blocked(self, reason: str) -> None:
        """MQTT has no way to say so: the answers just come later."""

    def beat(self) -> None:
        """In MQTT only the client beats."""

    def expelled(self, reason: CloseReason) -> None:
        is_shutdown = reason is CloseReason.SHUTDOWN
        if not self._has_ended:
            self._leave(is_shutdown)
            if self._is_greeted:
                self._say_goodbye(_CLOSE_CODES[reason], self._connection.farewell)

    def closed(self) -> None:
        self._leave(False)

    def end(self, code: int, reason: str) -> None:
        """Leave the session at once. The connection closes when what was taken from it has been answered."""
        if self._has_ended:
            return
        client = self._client
        self._leave(False)
        if client is not None and client.publishing.pending.size:
            self._connection.set_deadline(_LAST_ANSWERS_SECONDS)
            self._connection.hold_until_stored(lambda: self._close(code, reason))
        else:
            self._close(code, reason)

    # The handshake

    def _parse_connect(self, data: bytes) -> int:
        if data[0] != codes.CONNECT << 4:
            raise ProtocolError(PROTOCOL_ERROR, f"it began with {data[:8]!r}, which is no MQTT CONNECT")
        start, end = frame_at(data, 0)
        _check_size(end - start, MAX_CONTROL_PACKET)
        if not start or end > len(data):
            self._connection.wanted = end
            return 0
        reader = Reader(data, start, end)
        self._level, is_bridge = codec.decode_level(reader)
        connect = codec.decode_connect(reader, self._level, is_bridge)
        self._limits = ClientLimits(connect)
        _check_connect(connect)
        self._connection.hold(self._admit(connect, self._limits))
        return end

    async def _admit(self, connect: Connect, limits: ClientLimits) -> None:
        user = None if connect.user is None else connect.user.decode()
        client_id = connect.client_id or b"auto-" + secrets.token_hex(12).encode()
        login = Credentials(user, connect.password, self._connection.address, self._connection.certificate)
        try:
            core = await self._broker.log_in(login, self._vhost, client_id.decode())
        except Refused as refusal:
            self.end(_LOGIN_CODES.get(refusal.reason, codes.NOT_AUTHORIZED), refusal.text)
            return
        try:
            if not self._connection.is_closed:
                self._connection.serve(core, "mqtt", client_id.decode())
                await self._open_session(connect, limits, core, client_id)
        except (ProtocolError, Refused) as error:
            self.end(error.code if isinstance(error, ProtocolError) else codes.NOT_AUTHORIZED, error.text)
        finally:
            if self._client is None:
                core.close()

    async def _open_session(self, connect: Connect, limits: ClientLimits, core: Session, client_id: bytes) -> None:
        name = session_name(core.identity.user, client_id.decode())
        will = None if connect.will is None else _will_of(connect.will, name, core.max_message_size)
        if will is not None:
            bucket = core.login.publishing
            while bucket is not None and not self._connection.is_closed and (seconds := bucket.wait()):
                await asyncio.sleep(seconds)
            if self._connection.is_closed:
                return
            try:
                core.vouch_for(will.message)
            except Refused as refusal:
                raise ProtocolError(codes.NOT_AUTHORIZED, f"the will was refused: {refusal.text}") from None
        if connect.level == V5:
            expiry = connect.properties.numbers.get(properties.SESSION_EXPIRY, 0)
        else:
            expiry = 0 if connect.clean_start else NEVER_EXPIRES
        registry = self._find(core.vhost_name)
        had_session = name in registry.sessions
        session, is_present = registry.admit(name, connect.clean_start, Lifetime(expiry, will), self)
        client = self._client = _AcceptedClient(core, session, PublishWriter(self._connection, registry, limits, name))
        if had_session or session.is_persistent:
            await core.stored()
        if self._has_ended:
            return
        told = PropertySet(
            {
                properties.RECEIVE_MAXIMUM: RECEIVE_MAXIMUM,
                properties.TOPIC_ALIAS_MAXIMUM: MAX_ALIASES,
                properties.MAXIMUM_PACKET_SIZE: min(core.max_message_size, MAX_VARINT),
            },
            {} if connect.client_id else {properties.ASSIGNED_CLIENT_ID: client_id},
        )
        self._connection.send(codec.encode_connack(connect.level, codes.SUCCESS, is_present, told))
        self._connection.established(dead_after=connect.keep_alive * 1.5)
        self._is_greeted = True
        client.subscriptions.resume()
        core.login.on_new_rights = lambda: core.regrant(session.queue) if session.queue else None

    # The packets after it

    def _parse_packets(self, data: bytes, client: _AcceptedClient) -> int:
        connection, level, publishing, deliveries = self._connection, self._level, client.publishing, client.deliveries
        at, available = 0, len(data)
        while at < available and not connection.is_held:
            first = data[at]
            is_publish = first >> 4 == codes.PUBLISH
            start, end = frame_at(data, at)
            if end - start > MAX_CONTROL_PACKET or end - start > self._largest_publish:
                _check_size(end - start, self._largest_publish if is_publish else MAX_CONTROL_PACKET)
            if not start or end > available:
                connection.wanted = max(end - at, 0)
                break
            if is_publish:
                publishing.receive(decode_publish(data, first, start, end, level))
            elif first == _PUBACK_FIRST:
                packet_id, code = decode_ack(data, start, end, level)
                deliveries.acknowledged(packet_id, code)
            elif not self._act(client, first, data, start, end):
                break
            at = end
        return at

    def _act(self, client: _AcceptedClient, first: int, data: bytes, start: int, end: int) -> bool:
        """False if the packet must be offered again."""
        kind, level = first >> 4, self._level
        if kind in _NOT_FROM_CLIENTS or kind == codes.CONNECT:
            raise ProtocolError(PROTOCOL_ERROR, f"a packet of type {kind} is out of place here")
        codec.check_flags(first, level)
        if kind == codes.PUBACK:
            client.deliveries.acknowledged(*decode_ack(data, start, end, level))
        elif kind == codes.PUBREC:
            client.deliveries.recorded(*decode_ack(data, start, end, level))
        elif kind == codes.PUBREL:
            client.publishing.release(decode_ack(data, start, end, level)[0])
        elif kind == codes.PUBCOMP:
            client.deliveries.completed(decode_ack(data, start, end, level)[0])
        elif kind == codes.SUBSCRIBE:
            return client.subscriptions.subscribe(codec.decode_subscribe(Reader(data, start, end), level))
        elif kind == codes.UNSUBSCRIBE:
            client.subscriptions.unsubscribe(*codec.decode_unsubscribe(Reader(data, start, end), level))
        elif kind == codes.PINGREQ:
            Reader(data, start, end).finish("PINGREQ")
            self._connection.send(codec.PINGRESP_PACKET)
        else:
            return self._disconnect(client.session, *codec.decode_disconnect(Reader(data, start, end), level))
        return True

    def _disconnect(self, session: ClientSession, code: int, expiry: int | None) -> bool:
        lifetime = session.lifetime
        if expiry and not lifetime.expiry:
            raise ProtocolError(PROTOCOL_ERROR, "a session without an expiry at CONNECT cannot be given one")
        will = None if code == codes.SUCCESS else lifetime.will
        session.set_lifetime(replace(lifetime, expiry=lifetime.expiry if expiry is None else expiry, will=will))
        if self._connection.wait_for_postponed():
            return False
        self.end(codes.SUCCESS, "")
        return True

    # The end

    def _leave(self, is_shutdown: bool) -> None:
        client, had_ended, self._has_ended = self._client, self._has_ended, True
        if client is not None and not had_ended:
            client.publishing.flush()
            client.subscriptions.close()
            client.core.close()
            client.writer.registry.leave(client.session, is_shutdown)

    def _close(self, code: int, reason: str) -> None:
        if code != codes.SUCCESS:
            self._say_goodbye(code, reason)
        who = "" if self._client is None else f"MQTT session {self._client.session.name!r}: "
        self._connection.close("" if code == codes.SUCCESS else who + reason)

    def _say_goodbye(self, code: int, reason: str) -> None:
        reason = reason if self._limits is None else self._limits.fitting(reason)
        if not self._is_greeted:
            code = codes.UNAVAILABLE if code == codes.TAKEN_OVER else code
            if packet := codec.encode_connack(self._level, code, False, codec.explain(reason)):
                self._connection.send(packet)
        elif self._level == V5:
            self._connection.send(codec.encode_disconnect(code, reason))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ProtocolError(codes.TOO_LARGE, f"a packet has {size} bytes, and the limit is {limit}")


def _check_connect(connect: Connect) -> None:
    strings = connect.properties.strings
    if properties.AUTHENTICATION_METHOD in strings:
        raise ProtocolError(codes.BAD_AUTHENTICATION_METHOD, "only a user name and a password are accepted")
    if properties.AUTHENTICATION_DATA in strings:
        raise ProtocolError(PROTOCOL_ERROR, "there is authentication data but no method")
    if len(connect.client_id) > MAX_CLIENT_ID:
        raise ProtocolError(codes.INVALID_CLIENT_ID, f"the client id is longer than {MAX_CLIENT_ID} bytes")
    if not connect.client_id and (connect.level == V31 or (connect.level == V311 and not connect.clean_start)):
        raise ProtocolError(codes.INVALID_CLIENT_ID, "MQTT 3.1, and a persistent session of 3.1.1, need a client id")


def _will_of(will: Publish, sender: str, size_limit: int) -> Will:
    key = key_of(will.topic, "the will's topic")
    if is_system(key):
        raise ProtocolError(codes.NOT_AUTHORIZED, RESERVED_TOPIC)
    if len(will.body) > size_limit:
        raise ProtocolError(codes.TOO_LARGE, f"the will has {len(will.body)} bytes, and the limit is {size_limit}")
    given = decode_properties(will.properties, properties.OF_WILL)
    delay = given.take(properties.WILL_DELAY)
    return Will(to_message(will, key, sender, given), delay)
