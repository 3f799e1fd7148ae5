"""One connection to another MQTT broker: paho's client, fed from an asyncio transport.

paho never sees a real socket, so nothing blocks, no thread runs, and a read or a write serves many packets. It writes
the requests and reads their answers, but for PUBLISH and PUBACK: its decoders end the connection over a byte order mark
in a property or a reason code that it does not expect, and would do so again at every redelivery.
"""

import asyncio
import math
import socket
import ssl
from contextlib import suppress
from enum import Enum
from typing import Any, Final, Protocol, cast

from paho.mqtt.client import Client, ConnectFlags, DisconnectFlags
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.mqtt import codes
from adapters.mqtt.codec import Publish, TopicFilter, encode_ack, frame_at
from adapters.mqtt.codes import ProtocolError
from adapters.mqtt.remote.convert import read_publish
from adapters.transport.client import CONNECTION_LOST, cause_of, peer_text

_PINGREQ: Final = b"\xc0\x00"
_VERSION_REFUSALS: Final = (b"\x01", bytes([codes.UNSUPPORTED_VERSION]))
_GOODBYE_SECONDS: Final = 1.0
# What the kernel holds unsent is hidden from us, and on a slow line would look like silence.
_UNSENT_BYTES: Final = 128 << 10
# What these brokers' CONNACKs say by default.
_MOSQUITTO_ALIASES: Final = 10
_MOSQUITTO_WINDOW: Final = 20
_ARTEMIS_LIMITS: Final = (0xFFFF, codes.MAX_VARINT)


class Dialect(Enum):
    V5 = "MQTT 5"
    BRIDGE = "MQTT 3.1.1 with the bridge flag"
    PLAIN = "MQTT 3.1.1"


class DialectRefused(LinkError):
    pass


class HungUp(LinkError):
    """The peer ended the connection. `code` is that of its DISCONNECT, if it sent one."""

    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code


class ConnectionListener(Protocol):
    def received(self, publishes: list[Publish], acks: list[tuple[int, int]]) -> None:
        """All of one read. Each ack is a packet id and a reason code."""

    def writable(self) -> None: ...
    def ticked(self, has_progressed: bool) -> None: ...
    def lost(self, error: LinkError) -> None: ...


def reason_text(code: int) -> str:
    for kind in (PacketTypes.PUBACK, PacketTypes.SUBACK, PacketTypes.DISCONNECT):
        with suppress(KeyError, ValueError):
            return str(ReasonCode(kind, identifier=code)).lower()
    return f"reason code {code:#x}"


class _Pipe:
    """What paho takes for its socket."""

    def __init__(self) -> None:
        self.unread = b""
        self.written: list[bytes | bytearray] = []
        self.written_bytes = 0

    def recv(self, buffer_size: int) -> bytes:
        if not self.unread:
            raise BlockingIOError
        data, self.unread = self.unread[:buffer_size], self.unread[buffer_size:]
        return data

    def send(self, buffer: bytes | bytearray) -> int:
        self.written.append(buffer)
        self.written_bytes += len(buffer)
        return len(buffer)

    def close(self) -> None:
        """The transport is not paho's to close."""

    def fileno(self) -> int:
        return -1

    def setblocking(self, flag: bool) -> None:
        """It never blocks."""


class _PipedClient(Client):
    pipe: _Pipe

    def _create_socket(self) -> _Pipe:
        return self.pipe


class _Packed:
    """Stands in for paho's Properties, which are slow to build and would put the user's in another order."""

    def __init__(self, field: bytes) -> None:
        self._field = field

    def pack(self) -> bytes:
        return self._field


class MqttClient(asyncio.Protocol):
    """Await `accepted`, then `start` it. Until then what follows the CONNACK stays unread.

    `window` is the Receive Maximum to ask for, or 0 to name none.
    """

    _transport: asyncio.Transport

    def __init__(self, remote: Remote, url: RemoteUrl, client_id: str, dialect: Dialect, window: int) -> None:
        self.url = url
        self.dialect = dialect
        self.is_v5 = dialect is Dialect.V5
        self.has_session = False
        self.is_writable = True
        self.patience = max(remote.timeout, 3 * remote.heartbeat)
        self.error: LinkError | None = None  # why it ended
        self._loop = asyncio.get_running_loop()
        self._greeting: asyncio.Future[None] = self._loop.create_future()
        self._gone = asyncio.Event()
        self._told: Properties | None = None
        self._window = window
        self._heartbeat = remote.heartbeat
        self._listener: ConnectionListener | None = None
        self._requests: dict[int, asyncio.Future[int]] = {}
        self._chunks: list[bytes] = []
        self._missing = 0  # bytes of the packet that the chunks begin
        self._is_reading = True
        self._is_flush_due = False
        self._heard_at = self._progressed_at = self._loop.time()
        self._is_receiving = False  # messages or a part of one, since the last tick; answers may be behind them
        self._unsent = self._sent = 0  # at the last tick
        self._timer: asyncio.TimerHandle | None = None
        self._verdict: LinkError | None = None  # paho's callbacks only note things, since they run inside its locks
        self._pipe = _Pipe()
        self._client = self._make_client(client_id)

    def told(self, name: str, default: int) -> int:
        """A property of the CONNACK, by paho's name."""
        return int(getattr(self._told, name, default))

    def told_text(self, name: str) -> str:
        return str(getattr(self._told, name, ""))

    @property
    def may_be_mosquitto(self) -> bool:
        """MQTT has no field for a broker's name. Few others know the bridge flag, or have the same defaults."""
        if not self.is_v5:
            return self.dialect is Dialect.BRIDGE
        aliases, window = self.told("TopicAliasMaximum", 0), self.told("ReceiveMaximum", 0)
        return aliases == _MOSQUITTO_ALIASES or window == _MOSQUITTO_WINDOW

    @property
    def has_identifiers(self) -> bool:
        """Whether a message says which subscription it came by. Artemis names all that match, on each copy."""
        is_artemis = (self.told("TopicAliasMaximum", 0), self.told("MaximumPacketSize", 0)) == _ARTEMIS_LIMITS
        return self.is_v5 and bool(self.told("SubscriptionIdentifierAvailable", 1)) and not is_artemis

    @property
    def is_silent(self) -> bool:
        return self._is_reading and self._loop.time() - self._heard_at > 2 * self._heartbeat

    async def accepted(self) -> None:
        await self._greeting
        if self.error is not None:
            raise self.error

    def start(self, listener: ConnectionListener) -> None:
        if self.error is not None:
            raise self.error
        self._listener = listener
        self.set_reading(True)
        self._timer = self._loop.call_later(self._tick_seconds(), self._tick)
        self.data_received(b"")

    def publish(self, topic: bytes, body: bytes, qos: int, retain: bool, properties: bytes) -> int:
        """Returns the packet id. `properties` has its length in front. Follow with `flush`."""
        return self._client.publish(topic.decode(), body, qos, retain, cast(Properties, _Packed(properties))).mid

    def acknowledge(self, packet_id: int, qos: int) -> None:
        self._pipe.send(encode_ack(codes.PUBACK if qos == 1 else codes.PUBREC, packet_id))
        self._flush_soon()

    def subscribe(self, topic_filter: TopicFilter, identifier: int = 0) -> asyncio.Future[int]:
        """The future gets the granted QoS or a reason code. Look at `error` before trusting it."""
        if not self.is_v5:
            return self._request(self._client.subscribe(topic_filter.text.decode(), topic_filter.qos)[1])
        options = SubscribeOptions(
            topic_filter.qos, topic_filter.no_local, topic_filter.keeps_retain, topic_filter.retain_handling
        )
        asked = Properties(PacketTypes.SUBSCRIBE)  # type: ignore[no-untyped-call]
        if identifier and self.has_identifiers:
            asked.SubscriptionIdentifier = identifier
        return self._request(self._client.subscribe(topic_filter.text.decode(), options=options, properties=asked)[1])

    def unsubscribe(self, text: bytes) -> asyncio.Future[int]:
        return self._request(self._client.unsubscribe(text.decode())[1])

    def flush(self) -> None:
        self._is_flush_due = False
        self._client.drop_out_messages()  # sending again is the runner's job
        written, self._pipe.written = self._pipe.written, []
        if written and self.error is None and not self._transport.is_closing():
            self._transport.write(b"".join(written))

    def set_reading(self, on: bool) -> None:
        if on != self._is_reading and not self._transport.is_closing():
            self._is_reading, self._heard_at = on, self._loop.time()
            (self._transport.resume_reading if on else self._transport.pause_reading)()

    def abort(self, error: LinkError) -> None:
        self._transport.abort()
        self._end(error)

    def close(self, error: LinkError) -> None:
        """The peer hangs up first: closing over unread bytes resets the connection, and may lose our last acks."""
        if self.error is None:
            self._client.disconnect()
            self.flush()
            self.set_reading(True)
            self._end(error)
            self._timer = self._loop.call_later(_GOODBYE_SECONDS, self._transport.abort)

    async def closed(self) -> None:
        await self._gone.wait()

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        with suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        keep_alive = min(math.ceil(self.patience), 0xFFFF)
        if self.is_v5:
            asked = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            asked.SessionExpiryInterval = codes.NEVER_EXPIRES
            # No Maximum Packet Size: a broker discards what exceeds it, and such a message should be parked.
            if self._window:
                asked.ReceiveMaximum = self._window
            self._client.connect(self.url.host, self.url.port, keep_alive, clean_start=False, properties=asked)
        else:
            self._client.connect(self.url.host, self.url.port, keep_alive)
        self.flush()

    def data_received(self, data: bytes) -> None:
        if self.error is not None:
            return
        self._heard_at = self._loop.time()
        self._chunks.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            self._is_receiving = True
            return
        publishes: list[Publish] = []
        acks: list[tuple[int, int]] = []
        try:
            self._read(b"".join(self._chunks), publishes, acks)
        except ProtocolError as error:
            self._verdict = LinkError(f"it does not speak MQTT properly: {error.text}")
        if publishes:
            self._is_receiving = True
        if self._listener is not None and (publishes or acks):
            self._listener.received(publishes, acks)
        if self._verdict is not None:
            self.abort(self._verdict)

    def connection_lost(self, error: Exception | None) -> None:
        self._end(LinkError(cause_of(error)) if isinstance(error, ssl.SSLError) else HungUp(CONNECTION_LOST))
        if self._timer is not None:
            self._timer.cancel()
        self._gone.set()

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        if self._listener is not None:
            self._listener.writable()

    def _read(self, data: bytes, publishes: list[Publish], acks: list[tuple[int, int]]) -> None:
        at, size, missing = 0, len(data), 0
        while at < size and self._verdict is None:
            first, is_greeted = data[at], self._greeting.done()
            kind = first >> 4
            if is_greeted and self._listener is None:
                self.set_reading(False)
                break
            if not is_greeted and kind not in (codes.CONNACK, codes.DISCONNECT):
                raise ProtocolError(codes.PROTOCOL_ERROR, "its first packet is no CONNACK")
            start, end = frame_at(data, at)
            if not end or end > size:
                missing = end - size
                break
            if kind == codes.PUBLISH:
                publishes.append(read_publish(data, first, start, end, self.is_v5))
            elif kind == codes.PUBACK and end - start >= 2:
                acks.append((data[start] << 8 | data[start + 1], data[start + 2] if end - start > 2 else 0))
            elif kind == codes.PUBREL and end - start >= 2:
                self._pipe.send(encode_ack(codes.PUBCOMP, data[start] << 8 | data[start + 1]))
                self._flush_soon()
            elif kind == codes.CONNACK and not is_greeted and data[start:end][1:2] in _VERSION_REFUSALS:
                self._verdict = DialectRefused(f"it does not take {self.dialect.value}")
            else:
                self._pipe.unread = data[at:end]
                if self._client.loop_read() and self._verdict is None:
                    raise ProtocolError(codes.MALFORMED, f"a packet of type {kind} cannot be read")
            at = end
        self._chunks, self._missing = [data[at:]] if at < size else [], missing

    def _make_client(self, client_id: str) -> Client:
        client = _PipedClient(
            CallbackAPIVersion.VERSION2,
            client_id,
            None if self.is_v5 else False,
            protocol=MQTTProtocolVersion.MQTTv5 if self.is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
        )
        client.pipe = self._pipe
        client.max_inflight_messages = 0  # the outbox counts, by the broker's Receive Maximum
        if self.dialect is Dialect.BRIDGE:
            client.enable_bridge_mode()
        if self.url.user is not None or self.url.password is not None:
            client.username_pw_set(self.url.user or "", self.url.password)
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        return client

    def _on_connect(self, _: Client, __: Any, flags: ConnectFlags, code: ReasonCode, told: Properties | None) -> None:
        if code.is_failure:
            self._verdict = LinkError(f"the login was refused: {_explained(code, told)}")
        elif not self._greeting.done():
            self.has_session, self._told = flags.session_present, told
            self._greeting.set_result(None)

    def _on_disconnect(
        self, _: Client, __: Any, flags: DisconnectFlags, code: ReasonCode, told: Properties | None
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._verdict = HungUp(f"the remote closed the connection: {_explained(code, told)}", code.value)

    def _on_answer(self, _: Client, __: Any, packet_id: int, results: list[ReasonCode], ___: Any) -> None:
        future = self._requests.pop(packet_id, None)
        if future is not None and not future.done():
            future.set_result(results[0].value if results else codes.SUCCESS)

    def _request(self, packet_id: int | None) -> asyncio.Future[int]:
        future: asyncio.Future[int] = self._loop.create_future()
        if packet_id is None or self.error is not None:
            future.set_result(codes.FAILURE)
        else:
            self._requests[packet_id] = future
            self._progressed_at = self._loop.time()
            self._flush_soon()
        return future

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self.flush)

    def _tick_seconds(self) -> float:
        return min(self._heartbeat, self.told("ServerKeepAlive", 0) / 2 or self._heartbeat)

    def _tick(self) -> None:
        """In place of paho's keep-alive, which gives up on a slow line when its ping waits behind a large message."""
        now, unsent = self._loop.time(), self._transport.get_write_buffer_size()
        sent = self._pipe.written_bytes - sum(map(len, self._pipe.written)) - unsent
        is_sending = self._unsent > 0 and sent > self._sent
        has_progressed = is_sending or self._is_receiving
        if is_sending:
            self._heard_at = now
        if has_progressed or not self._is_reading:
            self._progressed_at = now
        if self._is_reading and now - self._heard_at > self.patience:
            self.abort(LinkError(f"no answer to heartbeats for {self.patience:g} s"))
            return
        if self._requests and now - self._progressed_at > self.patience:
            self.abort(LinkError(f"no answer to a subscription for {self.patience:g} s"))
            return
        self._is_receiving, self._unsent, self._sent = False, unsent, sent
        self._timer = self._loop.call_later(self._tick_seconds(), self._tick)
        if not unsent:
            self._pipe.send(_PINGREQ)
            self.flush()
        if self._listener is not None:
            self._listener.ticked(has_progressed)

    def _end(self, error: LinkError) -> None:
        if self.error is not None:
            return
        self.error, self._chunks = error, []
        if self._timer is not None:
            self._timer.cancel()
        if not self._greeting.done():
            self._greeting.set_result(None)
        for future in self._requests.values():
            if not future.done():
                future.set_result(codes.FAILURE)
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.lost(error)


def _explained(code: ReasonCode, told: Properties | None) -> str:
    reason, elsewhere = getattr(told, "ReasonString", ""), getattr(told, "ServerReference", "")
    if elsewhere:
        reason = f"{reason}; see {elsewhere}".removeprefix("; ")
    return str(code).lower() + (f" ({peer_text(reason)})" if reason else "")
