"""A pika channel with short ways to set a scene, and a client on a bare socket for what no library would send."""

import contextlib
import socket
import uuid
import warnings

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from adapters.amqp import frames
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from tests.support.wait import wait_until


def unique(stem="t"):
    return f"{stem}.{uuid.uuid4().hex[:12]}"


def url(broker):
    return f"amqp://admin:admin@127.0.0.1:{broker.port('amqp')}/"


def connect(broker, login=("admin", "admin"), **options):
    credentials = pika.PlainCredentials(*login)
    parameters = pika.ConnectionParameters("127.0.0.1", broker.port("amqp"), credentials=credentials, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # It is what most applications use.
        return pika.BlockingConnection(parameters)


def x_arguments(**arguments):
    return {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}


class Delivery:
    def __init__(self, method, properties, body):
        self.method, self.properties, self.body = method, properties, body
        self.tag, self.headers = method.delivery_tag, properties.headers


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


class Channel:
    """Passes on what it does not have to the pika channel."""

    def __init__(self, connection, confirms=True):
        self.connection = connection
        self._channel = connection.channel()
        if confirms:
            self._channel.confirm_delivery()

    def __getattr__(self, name):
        return getattr(self._channel, name)

    def another(self, confirms=True):
        return Channel(self.connection, confirms)

    def queue(self, **arguments):
        """`queue(max_length=1)` declares a durable queue with `x-max-length`."""
        return self.queue_declare(unique("q"), durable=True, arguments=x_arguments(**arguments)).method.queue

    def exchange(self, kind, **options):
        name = unique("x")
        self.exchange_declare(name, kind, **options)
        return name

    def bound_queue(self, exchange, key="", arguments=None):
        queue = self.queue()
        self.queue_bind(queue, exchange, key, arguments)
        return queue

    def publish(self, key, *bodies, exchange="", mandatory=False, **properties):
        for body in bodies or [b""]:
            self.basic_publish(exchange, key, body, pika.BasicProperties(**properties), mandatory)

    def count(self, queue):
        return self.queue_declare(queue, passive=True).method.message_count

    def wait_for_count(self, queue, count):
        wait_until(lambda: self.count(queue) == count, what=f"{count} messages", show=lambda: self.count(queue))

    def take(self, queue, auto_ack=True):
        """Waits for one message."""

        def get():
            found = self.basic_get(queue, auto_ack)
            return found[0] and Delivery(*found)

        return wait_until(get, what=f"a message in {queue}")

    def drain(self, queue):
        found = iter(lambda: self.basic_get(queue, True), (None, None, None))
        return [body for _, _, body in found]

    def listen(self, queue, **options):
        """A list that `wait` fills."""
        received = []
        self.basic_consume(queue, lambda _, *delivery: received.append(Delivery(*delivery)), **options)
        return received

    def wait(self, condition):
        wait_until(lambda: self.connection.process_data_events(0) or condition())

    def sync(self):
        """A round trip, after which the broker has read all that was sent before."""
        self.exchange_declare("amq.direct", passive=True)
        self.connection.process_data_events(0)

    @contextlib.contextmanager
    def refused(self, code, text=""):
        """Yields a new channel, which the broker must close; from 500 up, with its connection."""
        channel = self.another(confirms=False)
        with pytest.raises(ConnectionClosedByBroker if code >= 500 else ChannelClosedByBroker) as caught:
            yield channel
            channel.sync()
        assert caught.value.reply_code == code, caught.value
        assert text in caught.value.reply_text


class Bare:
    def __init__(self, broker, receive_buffer=0):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(30)
        self.socket.connect(("127.0.0.1", broker.port("amqp")))
        self.file = self.socket.makefile("rb")
        self.write = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def log_in(self, mechanism=b"PLAIN", response=b"\0admin\0admin"):
        self.write(frames.PROTOCOL_HEADER)
        self.greeting = self.expect(Method.CONNECTION_START)
        capabilities = dict.fromkeys(("connection.blocked", "authentication_failure_close"), True)
        self.send(0, Method.CONNECTION_START_OK, {"capabilities": capabilities}, mechanism, response, b"en_US")
        return self

    def open(self, channel_max=16, frame_max=frames.MAX_FRAME, heartbeat=0):
        self.log_in().expect(Method.CONNECTION_TUNE)
        self.send(0, Method.CONNECTION_TUNE_OK, channel_max, frame_max, heartbeat)
        self.send(0, Method.CONNECTION_OPEN, "/", b"", False)
        self.expect(Method.CONNECTION_OPEN_OK)
        self.send(1, Method.CHANNEL_OPEN, b"")
        self.expect(Method.CHANNEL_OPEN_OK)
        return self

    def send(self, channel, method, *values):
        self.write(encode_method(channel, method, *values))

    def frame(self):
        start = self.file.read(frames.START_BYTES)
        assert start, "the broker closed the connection"
        kind, _, size = frames.START.unpack(start)
        return kind, self.file.read(size + 1)[:-1]

    def method(self):
        """The next method and its arguments, passing over other frames."""
        while (frame := self.frame())[0] != frames.METHOD:
            pass
        return method_of(frame[1]), decode_arguments(method_of(frame[1]), frame[1])

    def expect(self, wanted):
        method, arguments = self.method()
        assert method is wanted, (method, arguments)
        return arguments

    def expect_close(self, code):
        found, text, _ = self.expect(Method.CONNECTION_CLOSE if code >= 500 else Method.CHANNEL_CLOSE)
        assert found == code, text
        return text.decode()

    def is_silent(self):
        """Nothing has arrived. Call it only when all that was expected has been read."""
        self.socket.settimeout(0)
        try:
            return not self.file.peek(1)
        finally:
            self.socket.settimeout(30)


def publish_frames(key, body=b"", properties=b"\0\0", channel=1, frame_max=frames.MAX_FRAME, exchange=""):
    parts = [encode_method(channel, Method.BASIC_PUBLISH, exchange, key.encode(), False, False)]
    frames.add_content(parts, channel, properties, body, frame_max)
    return b"".join(parts)
