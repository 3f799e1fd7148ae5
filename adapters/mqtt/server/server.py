"""The MQTT server of a site."""

from collections.abc import Callable
from functools import partial

from msgspec import msgpack

from adapters.mqtt.convert import decode_neutral
from adapters.mqtt.properties import RESPONSE_TOPIC
from adapters.mqtt.server.connection import MqttConnection
from adapters.mqtt.server.registry import SessionRegistry
from adapters.mqtt.server.session_queues import SHARE_RECORD
from adapters.mqtt.server.sessions import recall_sessions
from adapters.mqtt.server.sys_topics import SysTopics
from adapters.transport.connection import Connection, Handler
from broker.api import Broker
from broker.model import properties


class MqttServer:
    def __init__(self, broker: Broker) -> None:
        properties.register(properties.MQTT, decode_neutral)
        properties.register_reply_test(properties.MQTT, lambda raw: RESPONSE_TOPIC in raw)
        self._broker = broker
        self._started = broker.clock.now()
        self._registries: dict[str, tuple[SessionRegistry, SysTopics]] = {}
        for session in recall_sessions(broker):
            self._find(session.vhost)[0].restore(session)
        for key in broker.recall(SHARE_RECORD):
            vhost, queue = msgpack.decode(key, type=tuple[str, str])
            self._find(vhost)[0].queues.restore_share(queue)

    def accept(self, connection: Connection, vhost: str) -> Handler:
        return MqttConnection(connection, self._broker, vhost, self._find)

    def end_sessions(self, is_ended: Callable[[str, str], bool]) -> None:
        """`is_ended` is given the vhost and the user of each."""
        for vhost, (registry, _) in self._registries.items():
            registry.end_sessions(partial(is_ended, vhost))

    def close(self) -> None:
        for registry, _ in self._registries.values():
            registry.close()

    def _find(self, vhost: str) -> tuple[SessionRegistry, SysTopics]:
        if vhost not in self._registries:
            registry = SessionRegistry(self._broker, vhost)
            self._registries[vhost] = registry, SysTopics(registry, self._started)
        return self._registries[vhost]
