"""The server of each protocol that runs over a plain connection or a WebSocket."""

from adapters.amqp.server import AmqpServer
from adapters.mqtt.server import MqttServer
from adapters.nats.server import NatsServer
from adapters.stomp.server import StompServer
from adapters.transport.tcp import Server
from broker.core import Broker
from gateway.routes.model import Protocol


def make_servers(broker: Broker) -> dict[Protocol, Server]:
    """All of them, listened for or not: each decodes the messages and keeps the sessions that its clients left."""
    return {
        Protocol.AMQP: AmqpServer(broker),
        Protocol.MQTT: MqttServer(broker),
        Protocol.STOMP: StompServer(broker),
        Protocol.NATS: NatsServer(broker),
    }
