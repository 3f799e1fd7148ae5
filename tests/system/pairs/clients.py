"""One real client for each protocol, all with the interface of `Client`.

    with CLIENTS["mqtt"](site) as publisher, CLIENTS["nats"](site) as subscriber:
        subscriber.subscribe("a")
        publisher.publish("a.b", Letter(b"hello", id="1"))
        assert subscriber.receive().body == b"hello"

Calls block, and topics are given as keys. Each client does what a program in its protocol would do, and no more.
"""

import asyncio
import base64
import contextlib
import http.client
import json
import queue
import secrets
import socket
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from urllib.parse import quote

import aio_pika
import nats
import paho.mqtt.client as paho
import proton
import stomp
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.adapters.amqp10 import clients as amqp10

TIMEOUT = 30
_SWAP = str.maketrans("/.", "./")


@dataclass
class Letter:
    """A message, sent or received. What it lacks is None."""

    body: bytes = b""
    id: str | None = None
    content_type: str | None = None
    expiry_ms: int | None = None
    headers: dict = field(default_factory=dict)
    correlation_id: str | bytes | None = None
    reply_to: str | None = None  # in the protocol's own spelling, like `address`
    address: str = field(default="", compare=False)  # the key, topic, destination or subject that it arrived by


class Client(ABC):
    def __init__(self, site):
        self._site = site
        self._inbox = queue.Queue()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._connect()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def receive(self, timeout=TIMEOUT):
        """The next message or reply. Raises queue.Empty."""
        return self._inbox.get(timeout=timeout)

    @abstractmethod
    def _connect(self): ...

    @abstractmethod
    def subscribe(self, prefix=""):
        """Hear all keys below `prefix`, from when this returns."""

    @abstractmethod
    def publish(self, key, letter):
        """Returns once the site has it."""

    @abstractmethod
    def open_replies(self):
        """An address for `Letter.reply_to`, whose messages come to `receive`."""

    @abstractmethod
    def reply(self, request, body): ...


def _given(**values):
    return {name.replace("_", "-"): str(value) for name, value in values.items() if value is not None}


def _number(text):
    return None if text is None else int(text)


class _AsyncClient(Client):
    def _start_loop(self):
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self._cleanup.callback(self._loop.close)
        self._cleanup.callback(thread.join)
        self._cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def _run(self, awaitable):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, TIMEOUT), self._loop).result()


class AmqpClient(_AsyncClient):
    def _connect(self):
        self._start_loop()
        connection = self._run(aio_pika.connect(host="127.0.0.1", port=self._site.port("amqp")))
        self._cleanup.callback(lambda: self._run(connection.close()))

        async def open_channel():
            return await connection.channel()

        self._channel = self._run(open_channel())

    def subscribe(self, prefix=""):
        self._run(self._consume().bind("amq.topic", f"{prefix}.#" if prefix else "#"))

    def publish(self, key, letter):
        self._send("amq.topic", key, letter)

    def open_replies(self):
        return self._consume().name

    def reply(self, request, body):
        self._send("", request.reply_to, Letter(body, correlation_id=request.correlation_id))

    def _consume(self):
        own = self._run(self._channel.declare_queue(exclusive=True))
        self._run(own.consume(self._heard, no_ack=True))
        return own

    def _send(self, exchange, key, letter):
        """The library makes up an id where there is none."""
        message = aio_pika.Message(
            letter.body,
            message_id=letter.id,
            content_type=letter.content_type,
            expiration=None if letter.expiry_ms is None else letter.expiry_ms / 1000,
            headers=letter.headers,
            correlation_id=letter.correlation_id,
            reply_to=letter.reply_to,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
        )
        self._run(self._run(self._channel.get_exchange(exchange, ensure=False)).publish(message, key, mandatory=False))

    async def _heard(self, m):
        expiry = None if m.expiration is None else round(m.expiration * 1000)
        self._inbox.put(
            Letter(m.body, m.message_id, m.content_type, expiry, m.headers, m.correlation_id, m.reply_to, m.routing_key)
        )


class Amqp10Client(Client):
    def _connect(self):
        self._connection = self._cleanup.enter_context(amqp10.connected(self._site.port("amqp")))
        self._sender = self._connection.create_sender(None)

    def subscribe(self, prefix=""):
        self._receiver = self._connection.create_receiver(self._topic(f"{prefix}.#" if prefix else "#"), credit=100)

    def publish(self, key, letter):
        self._send(self._topic(key), letter)

    def open_replies(self):
        self._receiver = self._connection.create_receiver(None, credit=100, dynamic=True)
        return self._receiver.link.remote_source.address

    def reply(self, request, body):
        self._send(request.reply_to, Letter(body, correlation_id=request.correlation_id))

    def receive(self, timeout=TIMEOUT):
        try:
            m = self._receiver.receive(timeout)
        except proton.Timeout:
            raise queue.Empty from None
        self._receiver.accept()
        content_type = None if m.content_type in (None, "None") else str(m.content_type)  # Proton's word for none
        headers = {name: self._copy(value) for name, value in (m.properties or {}).items()}
        letter = Letter(bytes(m.body), m.id, content_type, round(m.ttl * 1000) or None, headers)
        letter.correlation_id, letter.reply_to = self._copy(m.correlation_id), m.reply_to
        letter.address = m.annotations["x-routing-key"]
        return letter

    def _copy(self, value):
        """Proton gives a binary as a view, valid only while its message lives."""
        return bytes(value) if isinstance(value, memoryview) else value

    def _topic(self, key):
        return "/exchanges/amq.topic/" + quote(key, safe="")

    def _send(self, address, letter):
        message = amqp10.data(letter.body, address=address, durable=True, id=letter.id, properties=letter.headers)
        message.correlation_id, message.reply_to = letter.correlation_id, letter.reply_to
        message.ttl = (letter.expiry_ms or 0) / 1000
        if letter.content_type:
            message.content_type = letter.content_type
        assert amqp10.send(self._sender, message) != proton.Delivery.REJECTED


class MqttClient(Client):
    def _connect(self):
        self._answers = queue.Queue()
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        client.on_connect = client.on_publish = lambda *event: self._answers.put(event[3])
        client.on_subscribe = lambda *event: self._answers.put(event[3][0])
        client.on_message = self._heard
        client.connect("127.0.0.1", self._site.port("mqtt"))
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.loop_start()
        self._cleanup.callback(client.loop_stop)
        self._cleanup.callback(client.disconnect)
        self._await_answer()

    def subscribe(self, prefix=""):
        self._subscribe(f"{prefix.translate(_SWAP)}/#" if prefix else "#")

    def publish(self, key, letter):
        self.publish_topic(key.translate(_SWAP), letter)

    def publish_topic(self, topic, letter):
        properties = Properties(PacketTypes.PUBLISH)
        correlation = letter.correlation_id
        fields = {
            "UserProperty": [*_given(message_id=letter.id).items(), *letter.headers.items()] or None,
            "ContentType": letter.content_type,
            "MessageExpiryInterval": None if letter.expiry_ms is None else letter.expiry_ms // 1000,
            "CorrelationData": correlation.encode() if isinstance(correlation, str) else correlation,
            "ResponseTopic": letter.reply_to,
        }
        for name, value in fields.items():
            if value is not None:
                setattr(properties, name, value)
        self._client.publish(topic, letter.body, qos=1, properties=properties)
        self._await_answer()

    def open_replies(self):
        topic = f"replies/v1.0/{secrets.token_hex(6)} x"  # with what other protocols must escape
        self._subscribe(topic)
        return topic

    def reply(self, request, body):
        self.publish_topic(request.reply_to, Letter(body, correlation_id=request.correlation_id))

    def _subscribe(self, pattern):
        self._client.subscribe(pattern, qos=1)
        self._await_answer()

    def _await_answer(self):
        code = self._answers.get(timeout=TIMEOUT)
        assert not code.is_failure, code

    def _heard(self, _client, _data, message):
        fields = vars(message.properties)
        headers, seconds = dict(fields.get("UserProperty", ())), fields.get("MessageExpiryInterval")
        correlation = fields.get("CorrelationData")
        with contextlib.suppress(UnicodeDecodeError):
            correlation = correlation and correlation.decode()
        letter = Letter(message.payload, headers.pop("message-id", None), fields.get("ContentType"), None, headers)
        letter.expiry_ms = None if seconds is None else seconds * 1000
        letter.correlation_id, letter.reply_to, letter.address = correlation, fields.get("ResponseTopic"), message.topic
        self._inbox.put(letter)


class StompClient(Client, stomp.ConnectionListener):
    _NOT_HEADERS = ("subscription", "message-id", "content-length", "redelivered", "persistent", "priority", "ack")

    def _connect(self):
        self._answers = queue.Queue()
        self._connection = stomp.Connection12([("127.0.0.1", self._site.port("stomp"))], auto_decode=False, vhost="/")
        self._connection.set_listener("", self)
        self._connection.connect()
        self._cleanup.callback(self._connection.disconnect)
        self._await_answer("CONNECTED")

    def subscribe(self, prefix=""):
        destination = self._topic(f"{prefix}.#" if prefix else "#")
        self._connection.subscribe(destination, secrets.token_hex(4), receipt="subscribed")
        self._await_answer("RECEIPT")

    def publish(self, key, letter):
        self._send(self._topic(key), letter)

    def open_replies(self):
        return "/temp-queue/replies"

    def reply(self, request, body):
        self._send(request.reply_to, Letter(body, correlation_id=request.correlation_id))

    def on_connected(self, frame):
        self._answers.put(frame)

    on_receipt = on_error = on_connected

    def on_message(self, frame):
        headers = {name: value for name, value in frame.headers.items() if name not in self._NOT_HEADERS}
        take = headers.pop
        letter = Letter(frame.body, take("amqp-message-id", None), take("content-type", None), None, headers)
        letter.expiry_ms, letter.address = _number(take("expiration", None)), take("destination")
        letter.correlation_id, letter.reply_to = take("correlation-id", None), take("reply-to", None)
        self._inbox.put(letter)

    def _topic(self, key):
        return "/topic/" + key.replace("%", "%25").replace("/", "%2F")

    def _send(self, destination, letter):
        headers = letter.headers | _given(
            amqp_message_id=letter.id,
            expiration=letter.expiry_ms,
            correlation_id=letter.correlation_id,
            reply_to=letter.reply_to,
            persistent="true",
            receipt="sent",
        )
        self._connection.send(destination, letter.body, letter.content_type, headers)
        self._await_answer("RECEIPT")

    def _await_answer(self, command):
        frame = self._answers.get(timeout=TIMEOUT)
        assert frame.cmd == command, frame


class NatsClient(_AsyncClient):
    """NATS has no expiry."""

    def _connect(self):
        self._start_loop()
        url = f"nats://127.0.0.1:{self._site.port('nats')}"
        self._client = self._run(nats.connect(url, allow_reconnect=False, connect_timeout=TIMEOUT))
        self._cleanup.callback(lambda: self._run(self._client.close()))

    def subscribe(self, prefix=""):
        self._subscribe(f"{prefix}.>" if prefix else ">")

    def publish(self, key, letter):
        known = _given(Nats_Msg_Id=letter.id, Content_Type=letter.content_type, Correlation_Id=letter.correlation_id)
        self._run(self._client.publish(key, letter.body, letter.reply_to or "", known | letter.headers or None))
        self._flush()

    def open_replies(self):
        subject = self._client.new_inbox()
        self._subscribe(subject)
        return subject

    def reply(self, request, body):
        self.publish(request.reply_to, Letter(body))

    def _subscribe(self, subject):
        self._run(self._client.subscribe(subject, cb=self._heard))
        self._flush()

    def _flush(self):
        for _ in range(2):  # the first PING overtakes what the library has buffered
            self._run(self._client.flush(TIMEOUT))

    async def _heard(self, message):
        headers = dict(message.headers or {})
        take = headers.pop
        letter = Letter(message.data, take("Nats-Msg-Id", None), take("Content-Type", None), None, headers)
        letter.correlation_id, letter.reply_to = take("Correlation-Id", None), message.reply or None
        letter.address = message.subject
        self._inbox.put(letter)


class HttpClient(Client):
    """Subscribes by Server-Sent Events. Header names arrive in lower case."""

    def _connect(self):
        """Each call makes its own connection."""

    def subscribe(self, prefix=""):
        self._listen(f"{self._topic(prefix)}/%23" if prefix else "/v1/topics/%23")

    def publish(self, key, letter):
        self._post(self._topic(key), letter)

    def open_replies(self):
        path = self._topic(f"replies.{secrets.token_hex(6)}")
        self._listen(path)
        return path

    def reply(self, request, body):
        self._post(
            f"/v1/queues/{quote(request.reply_to, safe='')}", Letter(body, correlation_id=request.correlation_id)
        )

    def _topic(self, key):
        return "/v1/topics/" + quote(key.translate(_SWAP))

    def _post(self, path, letter):
        headers = {f"X-Header-{quote(name)}": value for name, value in letter.headers.items()} | _given(
            Idempotency_Key=letter.id,
            Content_Type=letter.content_type,
            Expiration=letter.expiry_ms,
            Correlation_Id=letter.correlation_id,
            Reply_To=letter.reply_to,
        )
        response = self._site.http("POST", path, letter.body, {name: text.encode() for name, text in headers.items()})
        assert response.status == 202, response

    def _listen(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self._site.port("http"), timeout=TIMEOUT)
        self._cleanup.callback(connection.close)
        connection.request("GET", path)
        carrier = connection.sock
        response = connection.getresponse()
        assert response.status == 200, response.read()
        carrier.settimeout(None)
        thread = threading.Thread(target=self._read_events, args=(response,), daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(_shut, carrier)

    def _read_events(self, response):
        with response, contextlib.suppress(OSError, http.client.IncompleteRead):
            for line in response:
                if line.startswith(b"data:") and line.endswith(b"\n"):
                    self._heard(json.loads(line[5:]))

    def _heard(self, event):
        body = event["body"].encode() if "body" in event else base64.b64decode(event["body_base64"])
        letter = Letter(body, event.get("id"), event.get("content_type"), event.get("expiration"))
        letter.headers, letter.address = event.get("headers", {}), event.get("topic", "")
        letter.correlation_id, letter.reply_to = event.get("correlation_id"), event.get("reply_to")
        self._inbox.put(letter)


def _shut(carrier):
    with contextlib.suppress(OSError):
        carrier.shutdown(socket.SHUT_RDWR)


CLIENTS = {"amqp": AmqpClient, "mqtt": MqttClient, "stomp": StompClient, "nats": NatsClient, "http": HttpClient}
# With those that have no listener of their own name.
EVERY_CLIENT = CLIENTS | {"amqp10": Amqp10Client}
