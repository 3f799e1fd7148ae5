"""The MQTT server of a site."""

from collections.abc import Callable
from functools import partial

from msgspec import msgpack

from adapters.mqtt.convert import decode_neutral
from adapters.mqtt.properties import RESPONSE_TOPIC
from adapters.mqtt.server.connection import MqttConnection
from adapters.mqtt.server.registry import SessionRegistry
from adapters.mqtt.server.sessions import SHARE_RECORD, recall_sessions
from adapters.transport.connection import Connection, Handler
from broker.api import Broker
from broker.model import properties


class MqttServer:
    def __init__(self, broker: Broker) -> None:
        properties.register(properties.MQTT, decode_neutral)
        properties.register_reply_test(properties.MQTT, lambda raw: RESPONSE_TOPIC in raw)
        self._broker = broker
        self._started = broker.clock.now()
        self._registries: dict[str, SessionRegistry] = {}
        for recalled in recall_sessions(broker):
            self._find(recalled.vhost).restore(recalled)
        for key in broker.recall(SHARE_RECORD):
            vhost, queue = msgpack.decode(key, type=tuple[str, str])
            self._find(vhost).queues.restore_share(queue)

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return MqttConnection(connection, self._broker, vhost, self._find)

    def end_sessions(self, is_ended: Callable[[str, str], bool]) -> None:
        """`is_ended` is given the vhost and the user of each."""
        for vhost, registry in self._registries.items():
            registry.end_sessions(partial(is_ended, vhost))

    def close(self) -> None:
        for registry in self._registries.values():
            registry.close()

    def _find(self, vhost: str) -> SessionRegistry:
        if vhost not in self._registries:
            self._registries[vhost] = SessionRegistry(self._broker, vhost, self._started)
        return self._registries[vhost]
