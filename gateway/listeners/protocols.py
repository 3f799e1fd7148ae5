"""The server of each protocol that runs over a plain connection or a WebSocket."""

from adapters.amqp.server.server import AmqpServer
from adapters.amqp10.server import Amqp10Server
from adapters.mqtt.server.server import MqttServer
from adapters.nats.server.server import NatsServer
from adapters.rabbit_stream.server import StreamServer
from adapters.stomp.server.server import StompServer
from adapters.transport.tcp import Server
from broker.api import Broker
from gateway.routes.model import Protocol


def make_servers(broker: Broker) -> dict[Protocol, Server]:
    """Every server, listened for or not: each decodes the messages and keeps the sessions that its clients left."""
    return {
        Protocol.AMQP: Amqp10Server(broker, AmqpServer(broker)),
        Protocol.MQTT: MqttServer(broker),
        Protocol.STOMP: StompServer(broker),
        Protocol.NATS: NatsServer(broker),
        Protocol.STREAM: StreamServer(broker),
    }
