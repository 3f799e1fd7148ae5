"""One client for each protocol and for the site link, each acting as a user. A refusal raises `Denied`.

Topics are given as keys. `hear` returns the next message as `Heard`, and raises `Denied` if the site ends the session.
"""

import base64
import contextlib
import http.client
import itertools
import json
import secrets
from typing import NamedTuple
from urllib.parse import quote

import pika
import proton

from adapters.site import codec, frames
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral, properties_of
from broker.model.reply_addresses import TOPIC_AS_QUEUE, reply_as_key
from tests.adapters.amqp10 import clients as amqp10
from tests.adapters.nats.server.raw import Raw as RawNats
from tests.adapters.stomp.server.clients import Raw as RawStomp
from tests.support.mqtt import V5, MqttClient, RefusedError
from tests.support.site_peer import Ended, SitePeer

PASSWORD = "secret"
TOPICS = "amq.topic"
PATIENCE = 30


class Denied(Exception):
    pass


class Heard(NamedTuple):
    body: bytes
    headers: dict
    reply: str | None = None  # in the protocol's own spelling, for `answer`


def unique():
    return "n" + secrets.token_hex(5)


def topic_of(key):
    return key.translate(str.maketrans("./*", "/.+"))


class Amqp:
    def __init__(self, site, user, vhost="/", password=PASSWORD):
        login = pika.PlainCredentials(user, password)
        with self.refusals():
            self.connection = pika.BlockingConnection(
                pika.ConnectionParameters("127.0.0.1", site.port("amqp"), vhost, login, heartbeat=0)
            )
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()

    @contextlib.contextmanager
    def refusals(self):
        try:
            yield
        except pika.exceptions.AMQPError as error:
            if not any(code in repr(error) for code in ("403", "530", "320")):
                raise
            raise Denied(repr(error)) from None

    def call(self, method, *args, **options):
        if self.channel.is_closed:
            self.channel = self.connection.channel()
            self.channel.confirm_delivery()
        with self.refusals():
            return getattr(self.channel, method)(*args, **options)

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        reply_to = reply and TOPIC_AS_QUEUE.decode() + reply
        self.call("basic_publish", exchange, key, body, pika.BasicProperties(headers=headers, reply_to=reply_to))

    def answer(self, request, body):
        self.publish("", request.reply, body)

    def listen(self, exchange, pattern):
        self.queue = self.call("queue_declare", "", exclusive=True).method.queue
        self.call("queue_bind", self.queue, exchange, pattern)
        self.consume(self.queue)

    def consume(self, queue):
        self._heard = []
        self.call("basic_consume", queue, lambda *delivery: self._heard.append(delivery[2:]), auto_ack=True)

    def hear(self):
        for _ in range(PATIENCE * 20):
            if self._heard:
                properties, body = self._heard.pop(0)
                return Heard(body, properties.headers or {}, properties.reply_to)
            with self.refusals():
                self.connection.process_data_events(0.05)
        raise AssertionError("no message came")

    def close(self):
        with contextlib.suppress(pika.exceptions.AMQPError):
            self.connection.close()


class Amqp10:
    def __init__(self, site, user, vhost="/", password=PASSWORD):
        self._cleanup = contextlib.ExitStack()
        with self.refusals():
            opening = amqp10.connected(site.port("amqp"), user, password, virtual_host=f"vhost:{vhost}")
            self.connection = self._cleanup.enter_context(opening)
            self._sender = self.connection.create_sender(None)

    @contextlib.contextmanager
    def refusals(self):
        try:
            yield
        except proton.ProtonException as error:
            if "unauthorized-access" not in str(error) and "resource-limit-exceeded" not in str(error):
                raise
            ended = getattr(error, "link", None)
            raise Denied(ended.remote_condition.description if ended else str(error)) from None

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        reply_to = reply and self._address(TOPICS, reply)
        self.send(amqp10.data(body, address=self._address(exchange, key), properties=headers, reply_to=reply_to))

    def answer(self, request, body):
        self.send(amqp10.data(body, address=request.reply))

    def listen(self, exchange, pattern):
        with self.refusals():
            self._receiver = self.connection.create_receiver(self._address(exchange, pattern), credit=10)

    def consume(self, queue):
        self.listen("", queue)

    def hear(self):
        with self.refusals():
            message = amqp10.take(self._receiver)
        return Heard(bytes(message.body), {**message.annotations, **(message.properties or {})}, message.reply_to)

    def close(self):
        self._cleanup.close()

    def _address(self, exchange, key):
        return (f"/exchanges/{exchange}/" if exchange else "/queues/") + quote(key, safe="")

    def send(self, message):
        with self.refusals():
            delivery = self._sender.send(message, error_states=[])
        if delivery.remote_state == proton.Delivery.REJECTED:
            assert delivery.remote.condition.name == "amqp:unauthorized-access"
            raise Denied(delivery.remote.condition.description)


class Mqtt:
    qos = 1

    def __init__(self, site, user, vhost="/", password=PASSWORD, **options):
        user = user if vhost == "/" else f"{vhost}:{user}"
        try:
            self.client = MqttClient(site.port("mqtt"), version=V5, user=user, password=password, **options)
        except RefusedError as error:
            raise Denied(hex(error.code)) from None

    def publish(self, exchange, key, body=b"", headers=None, reply=None, retain=False):
        given = {"UserProperty": list((headers or {}).items()), "ResponseTopic": reply and topic_of(reply)}
        given = {name: value for name, value in given.items() if value}
        self._check(self.client.publish(topic_of(key), body, self.qos or 1, retain, **given))

    def answer(self, request, body):
        self._check(self.client.publish(request.reply, body))

    def listen(self, exchange, pattern):
        self._check(self.client.subscribe(topic_of(pattern), self.qos))

    def hear(self):
        message = self.client.receive()
        told = vars(message.properties)
        return Heard(message.payload, dict(told.get("UserProperty", ())), told.get("ResponseTopic"))

    def close(self):
        self.client.close()

    def _check(self, code):
        if code >= 0x80:
            # paho passes over the code of a PUBREC. It sends PUBREL, and learns that the site has no such message.
            assert code == 0x87 or (self.qos, code) == (2, 0x92)
            raise Denied("0x87")


class Mqtt0(Mqtt):
    qos = 0


class Mqtt2(Mqtt):
    qos = 2


class Stomp:
    def __init__(self, site, user, vhost="/", password=PASSWORD):
        self.raw, self._heard = RawStomp(site.port("stomp"), None), []
        self.raw.write(f"CONNECT\naccept-version:1.2\nhost:{vhost}\nlogin:{user}\npasscode:{password}\n\n\0")
        try:
            self._read()
        except Denied:
            self.close()
            raise

    def call(self, command, headers, body=b""):
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        self.raw.write(f"{command}\nreceipt:r\n{lines}\n".encode() + body + b"\0")
        while (frame := self._read()).command != "RECEIPT":
            self._heard.append(frame)

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        destination = f"/exchange/{exchange}/{key}" if exchange else f"/amq/queue/{key}"
        replies = {"reply-to": f"/topic/{reply}"} if reply else {}
        self.call("SEND", {"destination": destination, **(headers or {}), **replies}, body)

    def answer(self, request, body):
        self.call("SEND", {"destination": request.reply}, body)

    def listen(self, exchange, pattern, **headers):
        self.call("SUBSCRIBE", {"id": unique(), "destination": f"/exchange/{exchange}/{pattern}", **headers})

    def consume(self, queue):
        self.call("SUBSCRIBE", {"id": unique(), "destination": f"/amq/queue/{quote(queue, safe='')}"})

    def hear(self):
        frame = self._heard.pop(0) if self._heard else self._read()
        return Heard(frame.body, frame.headers, frame.headers.get("reply-to"))

    def close(self):
        self.raw.cut()

    def _read(self):
        frame = self.raw.read()
        if frame.command == "ERROR":
            assert self.raw.read() is None
            raise Denied(frame.headers["message"])
        return frame


class Nats:
    def __init__(self, site, user, vhost="/", password=PASSWORD):
        login = {"user": user if vhost == "/" else f"{vhost}:{user}", "pass": password}
        hello = json.dumps({"verbose": False, "headers": True, **login}).encode()
        self.raw, self._heard = RawNats(site.port("nats"), b"CONNECT %b\r\n" % hello), []
        try:
            self._call(b"")
        except Denied:
            self.close()
            raise

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        block = "".join(["NATS/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in (headers or {}).items()), "\r\n"])
        self._call(
            f"HPUB {key} {reply or ''} {len(block)} {len(block) + len(body)}\r\n{block}".encode() + body + b"\r\n"
        )

    def answer(self, request, body):
        self.publish(TOPICS, request.reply, body)

    def listen(self, exchange, pattern):
        self._call(f"SUB {pattern.replace('#', '>')} {unique()}\r\n".encode())

    def hear(self):
        while not self._heard:
            self._read()
        return self._heard.pop(0)

    def close(self):
        self.raw.close()

    def _call(self, data):
        self.raw.send(data + b"PING\r\n")
        while self._read() != "PONG":
            pass

    def _read(self):
        verb, *words = self.raw.file.readline().decode().split()
        if verb == "-ERR":
            raise Denied(" ".join(words))
        if verb.endswith("MSG"):
            data, sizes = self.raw.file.read(int(words[-1]) + 2)[:-2], 1 + (verb == "HMSG")
            split = int(words[-2]) if verb == "HMSG" else 0
            pairs = (line.partition(":") for line in data[:split].decode().split("\r\n")[1:] if line)
            headers = {name: value.strip() for name, _, value in pairs}
            self._heard.append(Heard(data[split:], headers, words[2] if len(words) > 2 + sizes else None))
        return verb


class Http:
    def __init__(self, site, user, vhost="/", password=PASSWORD):
        self._site, self._auth, self._query = site, (user, password), f"vhost={quote(vhost, safe='')}"
        self._connection = self._events = self._queue = None

    def post(self, path, query="", body=b"", headers=None):
        response = self._site.http("POST", f"{path}?{self._query}{query}", body, headers, self._auth)
        self._check(response.status, response.body)
        return response.json()

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        headers = {f"X-Header-{name}": value for name, value in (headers or {}).items()}
        headers |= {"Reply-To": f"/v1/topics/{topic_of(reply)}"} if reply else {}
        place = (
            (f"/v1/exchanges/{exchange}", f"&key={quote(key)}") if exchange else (f"/v1/queues/{quote(key, '')}", "")
        )
        self.post(*place, body, headers)

    def answer(self, request, body):
        self.publish("", request.reply, body)

    def listen(self, exchange, pattern):
        self._connection = http.client.HTTPConnection("127.0.0.1", self._site.port("http"), timeout=PATIENCE)
        login = {"Authorization": "Basic " + base64.b64encode(":".join(self._auth).encode()).decode()}
        self._connection.request("GET", f"/v1/exchanges/{exchange}?{self._query}&key={quote(pattern)}", None, login)
        self._events = self._connection.getresponse()
        if self._events.status != 200:
            self._check(self._events.status, self._events.read())

    def consume(self, queue):
        self._queue, self._pulled = queue, []
        self._pull(0)

    def hear(self):
        if self._queue is not None:
            if not self._pulled:
                self._pull(PATIENCE - 5)
            event = self._pulled.pop(0)
        else:
            event = json.loads(next(line for line in self._events if line.startswith(b"data:"))[5:])
        if "error" in event:
            assert self._events.read().strip() == b""
            raise Denied(event["error"])
        return Heard(event["body"].encode(), event.get("headers", {}), event.get("reply_to"))

    def close(self):
        if self._connection is not None:
            self._events.close()
            self._connection.close()

    def _pull(self, wait):
        path = f"/v1/queues/{quote(self._queue, '')}"
        pulled = self.post(f"{path}/pull", f"&wait={wait}&max=100")
        self._pulled += pulled["messages"]
        if pulled["lease"]:
            self.post(f"{path}/ack", body={"lease": pulled["lease"]})

    def _check(self, status, body):
        if status in (401, 403, 503):
            raise Denied(json.loads(body)["error"])
        assert status < 300, body


class Link:
    """Speaks the site protocol by hand, as a site that is named like its user."""

    def __init__(self, site, user, vhost="/", password=PASSWORD, name=None, links=()):
        self.name, self.link, self._heard = name or user, unique(), []
        self._peer, self._serials = SitePeer.dial(site, self.name), itertools.count(1)
        self.tell = self._peer.tell
        try:
            with self.refusals():
                self._peer.hello(user, password, vhost, unique(), links)
        except Denied:
            self.close()
            raise

    @contextlib.contextmanager
    def refusals(self):
        try:
            yield
        except Ended as error:
            raise Denied(str(error)) from None

    def publish(self, exchange, key, body=b"", headers=None, reply=None):
        properties = encode_neutral(Properties(headers=headers or {}, reply_key=(reply or "").encode()))
        self.send(
            self.offer(exchange or None, None if exchange else key), Message("", key.encode(), body, 0, properties)
        )

    def offer(self, exchange, queue=None, federating=None, stamp=None):
        with self.refusals():
            return self._peer.offer(queue, exchange, self.link, unique(), federating, stamp)

    def send(self, channel, *messages):
        unanswered = {next(self._serials): message for message in messages}
        self._peer.batch(channel, unanswered)
        while unanswered:
            answer = self.expect(frames.Answer)
            counted = answer.counted
            taken = list(unanswered)[:counted] if isinstance(counted, int) else codec.serials_from(counted)
            for serial in {*taken, *(nack.serial for nack in answer.nacks)}:
                del unanswered[serial]
            for nack in answer.nacks:
                if "refused" in nack.text:
                    raise Denied(nack.text)

    def answer(self, request, body):
        self.publish(TOPICS, request.reply, body)

    def listen(self, exchange, pattern):
        self.request(None, exchange, [pattern.encode()])

    def consume(self, queue):
        self.request(queue, None, [])

    def request(self, queue, exchange, keys, federating=None):
        with self.refusals():
            return self._peer.request(queue, exchange, keys, self.link, federating)

    def hear(self):
        while not self._heard:
            self._heard += self.expect(frames.Batch).messages
            self.tell(self._peer.channel, frames.Answer(0, len(self._heard)))
        self.last = self._heard.pop(0)
        properties = properties_of(self.last)
        return Heard(self.last.body, properties.headers, reply_as_key(properties).decode() or None)

    def expect(self, kind):
        with self.refusals():
            return self._peer.expect(kind)

    def close(self):
        self._peer.socket.close()


ACTORS = {
    "amqp": Amqp,
    "mqtt": Mqtt,
    "mqtt-qos0": Mqtt0,
    "mqtt-qos2": Mqtt2,
    "amqp10": Amqp10,
    "stomp": Stomp,
    "nats": Nats,
    "http": Http,
    "link": Link,
}
EVERY = tuple(ACTORS)
WITH_QUEUES = ("amqp", "amqp10", "stomp", "http", "link")
