"""RabbitMQ over AMQP 0-9-1: a quorum queue, an exchange with classic queues behind it, and a stream."""

import contextlib

import pika

from tests.adapters.link.kit import Kit, Letter
from tests.support import amqp
from tests.support.install import version_of
from tests.support.peers import RabbitMQ

IS_RABBITMQ_3 = version_of("rabbitmq").startswith("3.")


class Rabbit(Kit):
    server_name = "rabbitmq"
    is_heavy = True
    header_values = "typed"
    login_refused = "ACCESS_REFUSED - Login was refused"

    def __init__(self, server):
        super().__init__(server)
        self._cleanup = contextlib.ExitStack()
        self._channel = self._publisher = None
        self._inboxes = {}

    @classmethod
    def make_server(cls, folder):
        return RabbitMQ(folder)

    @property
    def channel(self):
        if self._channel is None or self._channel.is_closed:
            self._channel = self._cleanup.enter_context(amqp.channel(self.server))
        return self._channel

    def url(self, port, password=None):
        return f"amqp://admin:{password or 'admin'}@127.0.0.1:{port}"

    def declare(self, name, kind="classic", **arguments):
        named = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        self.channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind, **named})

    def publish(self, exchange, key, letters):
        if self._publisher is None:
            self._publisher = self.channel.connection.channel()
            self._publisher.tx_select()
        for letter in letters:
            properties = pika.BasicProperties(
                letter.content_type, headers=letter.headers or None, delivery_mode=2, message_id=letter.id
            )
            self._publisher.basic_publish(exchange, key, letter.body, properties)
        self._publisher.tx_commit()

    def put(self, name, letters):
        self.publish("", name, letters)

    def take(self, name):
        if name not in self._inboxes:
            self._inboxes[name] = self._subscribe(name)
        inbox, last = self._inboxes[name], -1
        while len(inbox) > last:
            last = len(inbox)
            self.channel.connection.process_data_events(0.01)
        taken = inbox[:]
        inbox.clear()
        for tag, _ in taken:
            self.channel.basic_ack(tag)
        if taken:
            self.channel.basic_qos(prefetch_count=5000)  # its answer shows that the acknowledgements have arrived
        return [letter for _, letter in taken]

    def reconnect(self):
        self.close()

    def close(self):
        with contextlib.suppress(pika.exceptions.AMQPError):
            self._cleanup.close()
        self._channel = self._publisher = None
        self._inboxes.clear()

    def _subscribe(self, name, arguments=None):
        inbox = []

        def receive(_, method, properties, body):
            letter = Letter(body, properties.message_id, properties.headers or {}, properties.content_type)
            inbox.append((method.delivery_tag, letter))

        self.channel.basic_qos(prefetch_count=5000)
        self.channel.basic_consume(name, receive, arguments=arguments)
        return inbox


class RabbitQueue(Rabbit):
    name = "rabbitmq-queue"
    max_body = None if IS_RABBITMQ_3 else 16 << 20  # RabbitMQ 3 takes 128 MiB

    def source(self, name):
        self.declare(name, "quorum")
        return {"queue": name}

    def delete_source(self, name):
        self.channel.queue_delete(name)
        return True

    def destination(self, name):
        return self.source(name)


class RabbitExchange(Rabbit):
    name = "rabbitmq-exchange"

    def source(self, name):
        self.channel.exchange_declare(name, "topic", durable=True)
        return {"exchange": name, "key": f"{name}.*"}

    def put(self, name, letters):
        self.publish(name, f"{name}.ok", letters)

    def destination(self, name):
        self.channel.exchange_declare(name, "topic", durable=True)
        self.declare(name)
        self.channel.queue_bind(name, name, f"{name}.ok")
        return {"exchange": name, "key": "{key}"}

    def refusing_destination(self, name):
        return self.destination(name)


class RabbitStream(Rabbit):
    name = "rabbitmq-stream"
    lost_headers = ("list", "table", "price")  # it cannot keep them as they are

    def __init__(self, server):
        super().__init__(server)
        self._offsets = {}

    def source(self, name):
        self.declare(name, "stream")
        return {"stream": name}

    def delete_source(self, name):
        self.channel.queue_delete(name)
        return True

    def destination(self, name):
        return self.source(name)

    def put(self, name, letters):
        """RabbitMQ 3 delivers a whole chunk, whatever the prefetch, so there the chunks are kept small."""
        step = 10 if IS_RABBITMQ_3 else max(len(letters), 1)
        for first in range(0, len(letters), step):
            super().put(name, letters[first : first + step])

    def take(self, name):
        letters = super().take(name)
        if letters:
            self._offsets[name] = letters[-1].headers["x-stream-offset"] + 1
        return letters

    def _subscribe(self, name, arguments=None):
        return super()._subscribe(name, {"x-stream-offset": self._offsets.get(name, 0)})
