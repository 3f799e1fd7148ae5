"""One connection to another MQTT broker.

paho writes the requests and reads their answers, but for PUBLISH and PUBACK: its decoders end the connection over a
byte order mark in a property or a reason code that it does not expect, and would do so again at every redelivery.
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
from adapters.mqtt.remote.descriptor import MqttOptions
from adapters.mqtt.remote.library import PackedProperties, Pipe, PipedClient
from adapters.transport.client import CONNECTION_LOST, ClientConnection, Goodbyes, Owner, cause_of, peer_text

_PINGREQ: Final = b"\xc0\x00"
_VERSION_REFUSALS: Final = (b"\x01", bytes([codes.UNSUPPORTED_VERSION]))
# A ping or an acknowledgement cannot overtake what the kernel holds unsent, so that is kept short.
_UNSENT_BYTES: Final = 128 << 10
_FELL_BACK: Final = (
    "the remote speaks only MQTT 3.1.1, which carries no ids or headers and reports no refusal;"
    " `version: 3.1.1` accepts that"
)
# What these brokers' CONNACKs say by default.
_MOSQUITTO_ALIASES: Final = 10
_MOSQUITTO_WINDOW: Final = 20
_ARTEMIS_LIMITS: Final = (0xFFFF, codes.MAX_VARINT)


class MqttDialect(Enum):
    """The versions of MQTT that we can speak, the best first."""

    V5 = "MQTT 5"
    BRIDGE = "MQTT 3.1.1 with the bridge flag"
    PLAIN = "MQTT 3.1.1"


class DialectRefused(LinkError):
    """The broker said that it does not speak this version."""


class HungUp(LinkError):
    """The peer ended the connection. `code` is that of its DISCONNECT, if it sent one."""

    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code


class MqttOwner(Owner, Protocol):
    """The session that uses a connection."""

    def received(self, publishes: list[Publish], acks: list[tuple[int, int]]) -> None:
        """All of one read. Each ack is a packet id and a reason code."""

    def writable(self) -> None: ...
    def ticked(self) -> None:
        """Called at each heartbeat."""


def reason_text(code: int) -> str:
    for kind in (PacketTypes.PUBACK, PacketTypes.SUBACK, PacketTypes.DISCONNECT):
        with suppress(KeyError, ValueError):
            return str(ReasonCode(kind, identifier=code)).lower()
    return f"reason code {code:#x}"


class MqttClient(ClientConnection[MqttOwner]):
    """A connection in one dialect. Await `open`, then `start` it. Until then what follows the CONNACK stays unread.

    `window` is the Receive Maximum to ask for, or 0 to name none.
    """

    def __init__(
        self, remote: Remote, url: RemoteUrl, goodbyes: Goodbyes, client_id: str, dialect: MqttDialect, window: int
    ) -> None:
        super().__init__(remote, url, goodbyes)
        self.dialect = dialect
        self.is_v5 = dialect is MqttDialect.V5
        self.has_sent_connect = self.has_session = False
        self.is_writable = True
        self.patience = max(remote.timeout, 3 * remote.heartbeat)
        self._greeting: asyncio.Future[None] = self._loop.create_future()
        self._connack: Properties | None = None
        self._window = window
        self._requests: dict[int, asyncio.Future[int]] = {}
        self._chunks: list[bytes] = []
        self._missing = 0  # bytes of the packet that the chunks begin
        self._is_flush_due = False
        self._progressed_at = self._loop.time()
        self._is_receiving = False  # messages or a part of one, since the last beat; answers may be behind them
        self._verdict: LinkError | None = None  # paho's callbacks only record it, since they run inside its locks
        self._pipe = Pipe()
        self._client = self._make_client(client_id)

    def connack(self, name: str, default: int) -> int:
        """A property of the CONNACK, by paho's name."""
        return int(getattr(self._connack, name, default))

    def connack_text(self, name: str) -> str:
        return str(getattr(self._connack, name, ""))

    @property
    def warning(self) -> str:
        """For the status of every link on this connection."""
        return _FELL_BACK if MqttOptions.of(self.remote).version is None and not self.is_v5 else ""

    @property
    def may_be_mosquitto(self) -> bool:
        """MQTT has no field for a broker's name. Few others know the bridge flag, or have the same defaults."""
        if not self.is_v5:
            return self.dialect is MqttDialect.BRIDGE
        aliases, window = self.connack("TopicAliasMaximum", 0), self.connack("ReceiveMaximum", 0)
        return aliases == _MOSQUITTO_ALIASES or window == _MOSQUITTO_WINDOW

    @property
    def has_identifiers(self) -> bool:
        """Whether a message says which subscription it came by. Artemis names all that match, on each copy."""
        is_artemis = (self.connack("TopicAliasMaximum", 0), self.connack("MaximumPacketSize", 0)) == _ARTEMIS_LIMITS
        return self.is_v5 and bool(self.connack("SubscriptionIdentifierAvailable", 1)) and not is_artemis

    def start(self, owner: MqttOwner) -> None:
        self.check()
        self.owner, interval = owner, self.remote.heartbeat
        self.set_reading(True)
        beat_every = min(interval, self.connack("ServerKeepAlive", 0) / 2 or interval)
        self._heartbeat.start(beat_every=beat_every, silent_after=2 * interval, dead_after=self.patience)
        self._read(b"")

    def publish(self, topic: bytes, body: bytes, qos: int, retain: bool, properties: bytes) -> int:
        """Returns the packet id. `properties` has its length in front. Follow with `flush`."""
        packed = cast(Properties, PackedProperties(properties))
        return self._client.publish(topic.decode(), body, qos, retain, packed).mid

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
        if self.error is None:
            self.write(b"".join(written))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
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
        self.has_sent_connect = True

    async def _log_in(self) -> None:
        await self.wait_for(self._greeting)

    def _read(self, data: bytes) -> None:
        if self.error is not None:
            return
        self._chunks.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            self._is_receiving = True
            return
        publishes: list[Publish] = []
        acks: list[tuple[int, int]] = []
        try:
            self._parse(b"".join(self._chunks), publishes, acks)
        except ProtocolError as error:
            self._verdict = LinkError(f"it does not speak MQTT properly: {error.text}")
        if publishes:
            self._is_receiving = True
        if self.owner is not None and (publishes or acks):
            self.owner.received(publishes, acks)
        if self._verdict is not None:
            self.fail(self._verdict)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        if self.owner is not None:
            self.owner.writable()

    def _parse(self, data: bytes, publishes: list[Publish], acks: list[tuple[int, int]]) -> None:
        at, size, missing = 0, len(data), 0
        while at < size and self._verdict is None:
            first, is_greeted = data[at], self._greeting.done()
            kind = first >> 4
            if is_greeted and self.owner is None:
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
        client = PipedClient(
            CallbackAPIVersion.VERSION2,
            client_id,
            None if self.is_v5 else False,
            protocol=MQTTProtocolVersion.MQTTv5 if self.is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
        )
        client.pipe = self._pipe
        client.max_inflight_messages = 0  # the outbox counts, by the broker's Receive Maximum
        if self.dialect is MqttDialect.BRIDGE:
            client.enable_bridge_mode()
        if self.url.user is not None or self.url.password is not None:
            client.username_pw_set(self.url.user or "", self.url.password)
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        return client

    def _on_connect(self, _: Client, __: Any, flags: ConnectFlags, code: ReasonCode, given: Properties | None) -> None:
        if code.is_failure:
            self._verdict = LinkError(f"the login was refused: {_explained(code, given)}")
        elif not self._greeting.done():
            self.has_session, self._connack = flags.session_present, given
            self._greeting.set_result(None)

    def _on_disconnect(
        self, _: Client, __: Any, flags: DisconnectFlags, code: ReasonCode, given: Properties | None
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._verdict = HungUp(f"the remote closed the connection: {_explained(code, given)}", code.value)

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

    def _beat(self) -> None:
        """In place of paho's keep-alive, which gives up on a slow line when its ping waits behind a large message."""
        now, is_receiving, self._is_receiving = self._loop.time(), self._is_receiving, False
        if is_receiving or not self._heartbeat.is_listening:
            self._progressed_at = now
        if self._requests and now - self._progressed_at > self.patience:
            self.fail(LinkError(f"no answer to a subscription for {self.patience:g} s"))
            return
        if self._transport is not None and not self._transport.get_write_buffer_size():
            self._pipe.send(_PINGREQ)
            self.flush()
        if self.owner is not None and is_receiving:
            self.owner.progressed()
        if self.owner is not None:
            self.owner.ticked()

    def _check_backlog(self) -> bool:
        if is_draining := super()._check_backlog():
            self._progressed_at = self._loop.time()
        return is_draining

    def _say_goodbye(self) -> None:
        """The peer hangs up first: closing over unread bytes resets the connection, and may lose our last acks."""
        self._client.disconnect()
        self.write(b"".join(self._pipe.written))

    def _on_end(self) -> None:
        self._chunks = []
        for future in self._requests.values():
            if not future.done():
                future.set_result(codes.FAILURE)

    def _explain_loss(self, cause: Exception | None) -> LinkError:
        return LinkError(cause_of(cause)) if isinstance(cause, ssl.SSLError) else HungUp(CONNECTION_LOST)


def _explained(code: ReasonCode, given: Properties | None) -> str:
    reason, elsewhere = getattr(given, "ReasonString", ""), getattr(given, "ServerReference", "")
    if elsewhere:
        reason = f"{reason}; see {elsewhere}".removeprefix("; ")
    return str(code).lower() + (f" ({peer_text(reason)})" if reason else "")
