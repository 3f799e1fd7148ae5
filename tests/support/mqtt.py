"""A paho-mqtt client whose calls wait for their answers."""

import contextlib
import queue
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

V31, V311, V5 = paho.MQTTv31, paho.MQTTv311, paho.MQTTv5
TIMEOUT = 30


class RefusedError(Exception):
    """The CONNACK said no. paho gives the codes of older versions in MQTT 5's numbers."""

    def __init__(self, code: int) -> None:
        super().__init__(f"the connection was refused with code {code:#x}")
        self.code = code


def properties(packet_type: int, values: Mapping[str, Any]) -> Properties | None:
    """By paho's names, as in `{"ContentType": "text/plain", "UserProperty": [("a", "b")]}`."""
    if not values:
        return None
    result = Properties(packet_type)
    for name, value in values.items():
        setattr(result, name, value)
    return result


class MqttClient:
    """Connects when made, and never reconnects. Keywords with capitals are MQTT 5 properties, by paho's names.

    `clean=False` asks for a session that lasts (in MQTT 5 for an hour, unless `SessionExpiryInterval` is given).
    `will` holds the arguments of a `publish`. `prepare` gets the paho client before it connects.
    """

    def __init__(
        self,
        port: int,
        client_id: str | None = None,
        *,
        version: int = V311,
        clean: bool = True,
        user: str | None = None,
        password: str | None = None,
        keep_alive: int = 120,
        will: Mapping[str, Any] | None = None,
        manual_ack: bool = False,
        websocket_path: str | None = None,
        prepare: Callable[[paho.Client], object] | None = None,
        **asked: Any,
    ) -> None:
        self.client_id = f"test-{secrets.token_hex(6)}" if client_id is None else client_id
        self.version = version
        self.messages: queue.Queue[paho.MQTTMessage] = queue.Queue()
        self._changed = threading.Condition()
        self._answers: dict[int | str, Any] = {}
        self.paho = client = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            self.client_id,
            None if version == V5 else clean,
            protocol=version,
            transport="websockets" if websocket_path else "tcp",
            reconnect_on_failure=False,
            manual_ack=manual_ack,
        )
        client.on_connect = lambda _c, _u, flags, code, told: self._note("connect", (flags, code.value, told))
        client.on_disconnect = lambda _c, _u, flags, code, _p: self._note("end", (flags, code.value))
        client.on_publish = lambda _c, _u, mid, code, _p: self._note(mid, code.value)
        client.on_subscribe = lambda _c, _u, mid, codes, _p: self._note(mid, [code.value for code in codes])
        client.on_unsubscribe = client.on_subscribe
        client.on_message = lambda _c, _u, message: self.messages.put(message)
        if websocket_path:
            client.ws_set_options(websocket_path)
        if user is not None:
            client.username_pw_set(user, password)
        if will:
            capitals = {name: value for name, value in will.items() if name[0].isupper()}
            plain = {name: value for name, value in will.items() if name not in capitals}
            client.will_set(**plain, properties=properties(PacketTypes.WILLMESSAGE, capitals))
        if prepare:
            prepare(client)
        options = {}
        if version == V5:
            asked = asked if clean else {"SessionExpiryInterval": 3600, **asked}
            options = {"clean_start": clean, "properties": properties(PacketTypes.CONNECT, asked)}
        client.connect("127.0.0.1", port, keep_alive, **options)
        client.loop_start()
        try:
            flags, code, self.told = self._wait("connect")
            if code:
                raise RefusedError(code)
        except BaseException:
            self.close()
            raise
        self.session_present = flags.session_present

    def publish(self, topic: str, payload: bytes | str = b"", qos: int = 1, retain: bool = False, **given: Any) -> int:
        """Returns the reason code. Raises ConnectionError if the connection ends first."""
        return self.wait_for_answer(self.send(topic, payload, qos, retain, **given))

    def send(self, topic: str, payload: bytes | str = b"", qos: int = 1, retain: bool = False, **given: Any) -> int:
        """Publish without waiting. Returns a number for `wait_for_answer`."""
        return self.paho.publish(topic, payload, qos, retain, properties(PacketTypes.PUBLISH, given)).mid

    def wait_for_answer(self, number: int) -> Any:
        return self._wait(number)

    def subscribe(self, topic: str, qos: int = 1, identifier: int | None = None, **options: Any) -> int:
        """Returns the granted QoS or the reason code. `options` are those of paho's SubscribeOptions."""
        if self.version != V5:
            return self._wait(self.paho.subscribe(topic, qos)[1])[0]
        given = properties(PacketTypes.SUBSCRIBE, {"SubscriptionIdentifier": identifier} if identifier else {})
        return self._wait(self.paho.subscribe(topic, options=SubscribeOptions(qos, **options), properties=given)[1])[0]

    def unsubscribe(self, topic: str) -> list[int]:
        return self._wait(self.paho.unsubscribe(topic)[1])

    def receive(self, timeout: float = TIMEOUT) -> paho.MQTTMessage:
        try:
            return self.messages.get(timeout=timeout)
        except queue.Empty:
            raise AssertionError(f"{self.client_id} got no message in {timeout:g} s") from None

    def payloads(self, count: int) -> list[bytes]:
        return [self.receive().payload for _ in range(count)]

    def ack(self, message: paho.MQTTMessage) -> None:
        self.paho.ack(message.mid, message.qos)

    def wait_for_end(self) -> int | None:
        """The reason code of the server's DISCONNECT, or None if it just closed."""
        flags, code = self._wait("end", keep=True)
        return code if flags.is_disconnect_packet_from_server else None

    def cut(self) -> None:
        """End the connection without a DISCONNECT."""
        if connection := self.paho.socket():
            with contextlib.suppress(OSError):
                getattr(connection, "_socket", connection).shutdown(2)
        self.wait_for_end()
        self.paho.loop_stop()

    def close(self, reason: Any = None, **given: Any) -> None:
        self.paho.disconnect(reason, properties(PacketTypes.DISCONNECT, given))
        self.paho.loop_stop()
        # paho closes its wake-up sockets only when collected, and cannot use descriptors above 1023.
        self.paho._reset_sockets()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note(self, name: int | str, answer: Any) -> None:
        with self._changed:
            self._answers.setdefault(name, answer)
            self._changed.notify_all()

    def _wait(self, name: Any, keep: bool = False) -> Any:
        with self._changed:
            has_come = self._changed.wait_for(lambda: name in self._answers or "end" in self._answers, TIMEOUT)
            assert has_come, f"{self.client_id} waited {TIMEOUT} s for {name!r}"
            if name not in self._answers:
                raise ConnectionError(f"the connection of {self.client_id} ended")
            return self._answers[name] if keep else self._answers.pop(name)


def retained_at(site, pattern):
    """What a new subscriber is given, by topic."""
    with MqttClient(site.port("mqtt")) as client:
        client.subscribe(pattern)
        client.subscribe("$end")
        client.publish("$end")
        found = {}
        while (message := client.receive()).topic != "$end":
            if message.retain:
                found[message.topic] = message.payload
        return found
