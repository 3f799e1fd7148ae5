"""The demo's devices, on paho-mqtt, and its consumer, on aiormq."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from typing import Final

import aiormq
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from gateway.cli.demo.sites import LOOPBACK

_QUEUE: Final = "readings"
_PAUSE_SECONDS: Final = 0.02
_RECONNECT_SECONDS: Final = 0.1


class Device(threading.Thread):
    """Publishes numbered readings at QoS 1. One that was not acknowledged is sent again, with the same message id."""

    def __init__(self, name: str, port: int) -> None:
        super().__init__(name=name, daemon=True)
        self.sent = 0  # and acknowledged
        self.should_finish = False  # once the reading in hand is acknowledged
        self.should_give_up = False
        self._port = port
        self._client: paho.Client | None = None

    def run(self) -> None:
        while not self.should_finish:
            body = json.dumps({"device": self.name, "number": self.sent, "celsius": round(random.gauss(21, 2), 1)})
            while not self._publish(body):
                if self.should_give_up:
                    return
                self._client = None
                time.sleep(_RECONNECT_SECONDS)
            self.sent += 1
            time.sleep(_PAUSE_SECONDS)
        if self._client is not None:
            self._client.disconnect()

    def _publish(self, body: str) -> bool:
        if self._client is None:
            self._client = paho.Client(CallbackAPIVersion.VERSION2, self.name, protocol=paho.MQTTv5)
            try:
                self._client.connect(LOOPBACK, self._port)
            except OSError:
                return False
        client, is_accepted = self._client, []
        client.on_publish = lambda _client, _data, _number, code, _properties: is_accepted.append(not code.is_failure)
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.UserProperty = ("message-id", str(self.sent))
        client.publish(f"sensors/{self.name}/temperature", body, qos=1, properties=properties)
        while not is_accepted and not self.should_give_up and client.loop(0.1) == paho.MQTT_ERR_SUCCESS:
            pass
        return any(is_accepted)


class CountingConsumer:
    """Counts every delivery as it comes, and filters nothing."""

    _connection: aiormq.abc.AbstractConnection
    _channel: aiormq.abc.AbstractChannel

    def __init__(self, url: str) -> None:
        self.deliveries: Counter[tuple[str, int]] = Counter()
        self.received = 0
        self.out_of_order = 0
        self._url = url
        self._latest: dict[str, int] = {}
        self._unacknowledged = 0
        self._tag = ""

    async def attach(self) -> None:
        async with asyncio.timeout(30):
            self._connection = await aiormq.connect(self._url)
        self._channel = await self._connection.channel()
        await self._channel.basic_qos(prefetch_count=200)
        self._tag = (await self._channel.basic_consume(_QUEUE, self._take)).consumer_tag or ""

    async def waiting(self) -> int:
        return (await self._channel.queue_declare(_QUEUE, durable=True)).message_count or 0

    async def detach(self) -> None:
        """In good order: AMQP delivers again whatever has no stored acknowledgement."""
        tag, self._tag = self._tag, ""
        if not tag:
            return
        await self._channel.basic_cancel(tag)
        await asyncio.sleep(0.05)
        while self._unacknowledged:
            await asyncio.sleep(0.01)
        await self.waiting()  # answered once all before it is stored
        await self._connection.close()

    async def _take(self, message: aiormq.abc.DeliveredMessage) -> None:
        reading = json.loads(message.body)
        device, number = reading["device"], reading["number"]
        self.received += 1
        self.deliveries[device, number] += 1
        self.out_of_order += number < self._latest.get(device, 0)
        self._latest[device] = max(number, self._latest.get(device, 0))
        self._unacknowledged += 1
        try:
            await self._channel.basic_ack(message.delivery_tag or 0)
        finally:
            self._unacknowledged -= 1
