"""One connection of a real client, for each protocol. Any call may raise, and the caller then connects anew.

`send` returns once a whole batch is confirmed. `take` gives what has arrived, after a short wait if that is nothing.
`settle` acknowledges what was taken, and returns once that is stored. Where a protocol has no answer to an
acknowledgement, a confirmed publish to BARRIER follows it on the same connection: commits are in order.
"""

import asyncio
import contextlib
import json
import queue
import socket
import time

import amqp
import nats
import paho.mqtt.client as paho
import stomp
from nats.js.api import ConsumerConfig
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.adapters.stomp.server.clients import cut_off
from tests.soak.ledger import Arrival
from tests.support.web import request

HOST = "127.0.0.1"
BARRIER = "barrier"
_PREFETCH = 200
_WAIT = 0.5


class RefusedError(Exception):
    """The server said no, or hung up."""


class Client:
    """`address` is a queue, topic or stream. `patience` is how many seconds an answer may take."""

    resends = True  # as a publisher
    acknowledges = True  # as a reader

    def __init__(self, port, address, patience):
        self.port, self.address, self.patience = port, address, patience
        self.cleanup = contextlib.ExitStack()
        self._inbox = []

    def connect(self):
        """HTTP needs no more."""

    def subscribe(self, position):
        """`position` is the last that was read, if the address is a stream."""

    def take(self):
        with contextlib.suppress(TimeoutError):
            self._until(lambda: self._inbox, _WAIT)
        self._taken, self._inbox = self._inbox, []
        return [self._arrival(message) for message in self._taken]

    def settle(self):
        """Some readers have nothing to acknowledge."""

    def _until(self, is_done, seconds=None):
        deadline = time.monotonic() + (seconds or self.patience)
        while not is_done():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._read(left)
        with contextlib.suppress(TimeoutError):
            while self._inbox and len(self._inbox) < _PREFETCH:
                before = len(self._inbox)
                self._read(0.005)
                if len(self._inbox) == before:
                    break


class Amqp(Client):
    def connect(self):
        waits = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), self.patience)
        self._connection = amqp.Connection(f"{HOST}:{self.port}", **waits)
        self.cleanup.callback(self._connection.collect)
        self._connection.connect()
        self._channel = self._connection.channel()
        self._channel.confirm_select()
        self._channel.events["basic_ack"].add(self._confirmed)
        self._channel.events["basic_nack"].add(self._refused)
        self._tag, self._unconfirmed = 0, set()

    def declare(self, name):
        self._channel.queue_declare(name, durable=True, auto_delete=False)

    def send(self, batch, address=None):
        for id_, body in batch:
            self._tag += 1
            self._unconfirmed.add(self._tag)
            message = amqp.Message(body, delivery_mode=2, **({"message_id": id_} if id_ else {}))
            self._channel.basic_publish(message, routing_key=address or self.address)
        self._until(lambda: not self._unconfirmed)

    def subscribe(self, position):
        self._channel.basic_qos(0, _PREFETCH, False)
        self._channel.basic_consume(self.address, callback=lambda message: self._inbox.append(message))

    def settle(self):
        self._channel.basic_ack(self._taken[-1].delivery_tag, multiple=True)
        self.send([(None, b"")], BARRIER)

    def _confirmed(self, tag, multiple):
        self._unconfirmed = {each for each in self._unconfirmed if each > tag or (each < tag and not multiple)}

    def _refused(self, *_):
        raise RefusedError("basic.nack")

    def _read(self, seconds):
        self._connection.drain_events(seconds)

    def _arrival(self, message):
        return Arrival(message.body, message.properties.get("message_id"))


class Mqtt(Client):
    qos = 1

    def connect(self):
        self._client = client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, self._client_id(), protocol=paho.MQTTv5, manual_ack=True
        )
        self._answers = []
        client.connect_timeout = self.patience
        client.max_inflight_messages = 0
        client.on_connect = client.on_publish = lambda *event: self._answers.append(event[3])
        client.on_subscribe = lambda *event: self._answers.append(event[3][0])
        client.on_message = lambda *event: self._inbox.append(event[2])
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = 86_400 if self._client_id() else 0
        client.connect(HOST, self.port, clean_start=not self._client_id(), properties=properties)
        self.cleanup.callback(client.socket().close)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._await_answers(1)

    def send(self, batch, address=None):
        for id_, body in batch:
            properties = Properties(PacketTypes.PUBLISH)
            if id_:
                properties.UserProperty = ("message-id", id_)
            self._client.publish(address or self.address, body, self.qos, properties=properties)
        self._await_answers(len(batch))

    def _client_id(self):
        return ""

    def _await_answers(self, count):
        self._until(lambda: len(self._answers) >= count)
        answers, self._answers = self._answers, []
        if any(code.is_failure for code in answers):
            raise RefusedError(answers)

    def _read(self, seconds):
        if code := self._client.loop(seconds):
            raise RefusedError(code)


class MqttAtMostOnce(Mqtt):
    qos = 0
    resends = False


class MqttSession(Mqtt):
    def subscribe(self, position):
        self._client.subscribe(self.address, qos=1)
        self._await_answers(1)

    def settle(self):
        for message in self._taken:
            self._client.ack(message.mid, message.qos)
        self.send([(None, b"")], BARRIER)

    def _client_id(self):
        return f"reader-{self.address}"

    def _arrival(self, message):
        return Arrival(message.payload)


class Device(MqttSession):
    def __init__(self, port, address, patience, number):
        super().__init__(port, address, patience)
        self._number = number

    def _client_id(self):
        return f"device-{self._number}"


class Stomp(Client, stomp.ConnectionListener):
    def connect(self):
        self._frames, self._awaited = queue.SimpleQueue(), 1
        self._connection = stomp.Connection12(
            [(HOST, self.port)], auto_decode=False, vhost="/", reconnect_attempts_max=1, reconnect_sleep_initial=0
        )
        self._connection.set_listener("", self)
        self.cleanup.callback(cut_off, self._connection)
        self._connection.connect()
        self._until(lambda: not self._awaited)

    def send(self, batch, address=None):
        for id_, body in batch:
            self._awaited += 1
            headers = {"persistent": "true", "receipt": str(self._awaited)} | ({"amqp-message-id": id_} if id_ else {})
            self._connection.send(address or self.address, body, headers=headers)
        self._until(lambda: not self._awaited)

    def subscribe(self, position):
        self._awaited += 1
        headers = {"prefetch-count": _PREFETCH, "receipt": "subscribed"}
        self._connection.subscribe(self.address, "1", ack="client", headers=headers)
        self._until(lambda: not self._awaited)

    def settle(self):
        self._connection.ack(self._taken[-1].headers["ack"])
        self.send([(None, b"")], f"/amq/queue/{BARRIER}")

    def on_message(self, frame):
        self._frames.put(frame)

    on_connected = on_receipt = on_error = on_message

    def on_disconnected(self):
        self._frames.put(None)

    def _read(self, seconds):
        try:
            frame = self._frames.get(timeout=seconds)
        except queue.Empty:
            return
        if frame is None or frame.cmd == "ERROR":
            raise RefusedError(frame)
        if frame.cmd == "MESSAGE":
            self._inbox.append(frame)
        else:
            self._awaited -= 1

    def _arrival(self, frame):
        return Arrival(frame.body)


class _Nats(Client):
    def connect(self):
        async def ignore(_):
            """The call that fails says so too."""

        self._runner = self.cleanup.enter_context(asyncio.Runner())
        self._client = nats.NATS()
        self.cleanup.callback(lambda: self._run(self._client.close()))
        options = {"allow_reconnect": False, "connect_timeout": self.patience, "error_cb": ignore}
        self._run(self._client.connect(f"nats://{HOST}:{self.port}", **options))
        self._streams = self._client.jetstream(timeout=self.patience)

    def _run(self, call):
        return self._runner.run(asyncio.wait_for(call, self.patience + _WAIT))


class CoreNats(_Nats):
    acknowledges = False

    def subscribe(self, position):
        async def hear(message):
            self._inbox.append(message)

        self._run(self._client.subscribe(self.address, cb=hear))
        self._run(self._client.flush())

    def _read(self, seconds):
        self._run(asyncio.sleep(seconds))
        if self._client.is_closed:
            raise RefusedError("closed")

    def _arrival(self, message):
        return Arrival(message.data)


class JetStream(_Nats):
    def declare(self, name):
        self._run(self._streams.add_stream(name=name, subjects=[name], duplicate_window=600, max_age=600))

    def send(self, batch):
        async def publish():
            calls = (self._streams.publish(self.address, body, headers={"Nats-Msg-Id": id_}) for id_, body in batch)
            await asyncio.gather(*calls)

        self._run(publish())

    def subscribe(self, position):
        config = ConsumerConfig(ack_policy="all", ack_wait=2, max_ack_pending=_PREFETCH)
        self._pulls = self._run(self._streams.pull_subscribe("", "reader", self.address, config))
        self._next = position + 1

    def take(self):
        try:
            fetched = self._run(self._pulls.fetch(_PREFETCH, _WAIT))
        except TimeoutError:
            self._run(self._client.flush(self.patience))
            return []
        # What a broken connection held comes again only after `ack_wait`, so leave later ones until it has.
        self._taken = []
        for message in fetched:
            if message.metadata.sequence.stream <= self._next:
                self._next = max(self._next, message.metadata.sequence.stream + 1)
                self._taken.append(message)
        return [Arrival(message.data, position=message.metadata.sequence.stream) for message in self._taken]

    def settle(self):
        self._run(max(self._taken, key=lambda message: message.metadata.sequence.stream).ack_sync(self.patience))


class Http(Client):
    def send(self, batch):
        lines = (json.dumps({"body": body.decode()} | ({"id": id_} if id_ else {})) for id_, body in batch)
        headers = {"Content-Type": "application/x-ndjson"}
        self._call("POST", f"/v1/queues/{self.address}?batch=messages", "\n".join(lines), headers)

    def take(self):
        self._pulled = self._call(
            "POST", f"/v1/queues/{self.address}/pull?max={_PREFETCH}&wait=1&lease={self.patience}"
        )
        return [Arrival(message["body"].encode()) for message in self._pulled["messages"]]

    def settle(self):
        receipts = [message["receipt"] for message in self._pulled["messages"]]
        self._call("POST", f"/v1/queues/{self.address}/ack", {"receipts": receipts})

    def _call(self, method, path, body=None, headers=None):
        response = request(self.port, method, path, body, headers, None, self.patience + 1)
        if response.status >= 300:
            raise RefusedError(response.status, response.body)
        return response.json()


class HttpStream(Http):
    def subscribe(self, position):
        self._position = position

    def take(self):
        path = f"/v1/streams/{self.address}/messages?start={self._position + 1}&max=1000"
        messages = self._call("GET", path)["messages"]
        if messages:
            self._position = messages[-1]["sequence"]
        else:
            time.sleep(2 * _WAIT)
        return [Arrival(message["body"].encode(), position=message["sequence"]) for message in messages]

    def settle(self):
        """A stream keeps no account of this reader."""
