"""ActiveMQ Classic, Artemis and RabbitMQ's STOMP, through a plain socket."""

import select
import socket

from adapters.stomp.codec import V1_2, Decoder, Frame, encode
from tests.adapters.link.kit import Kit, Letter
from tests.support.activemq import ActiveMQ
from tests.support.artemis import Artemis

_AS_QUEUE_AT_ARTEMIS = {"subscription-type": "ANYCAST", "consumer-window-size": "-1"}


class Speaker:
    """Pipelines, and keeps the MESSAGE frames that it reads by subscription."""

    def __init__(self, port, user="admin"):
        self.socket = socket.create_connection(("127.0.0.1", port), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.messages = {}
        self._decoder, self._unread, self._answers = Decoder(32 << 20, V1_2), b"", 0
        self.call([Frame("CONNECT", {"accept-version": V1_2, "host": "/", "login": user, "passcode": user})])

    def call(self, frames):
        for start in range(0, len(frames), 500):
            batch, self._answers = frames[start : start + 500], 0
            asking = [Frame(f.command, {**f.headers, "receipt": f"r{n}"}, f.body) for n, f in enumerate(batch)]
            self.socket.sendall(b"".join(encode(frame, V1_2) for frame in asking))
            while self._answers < len(batch):
                self._read()

    def take(self, subscription):
        while select.select([self.socket], [], [], 0)[0]:
            self._read()
        return self.messages.pop(subscription, [])

    def close(self):
        self.socket.close()

    def _read(self):
        data = self.socket.recv(1 << 20)
        assert data, "the broker closed the connection"
        data, position = self._unread + data, 0
        while frame := self._decoder.read(data, position):
            position = self._decoder.position
            assert frame.command != "ERROR", frame
            if frame.command == "MESSAGE":
                self.messages.setdefault(frame.headers["subscription"], []).append(frame)
            else:
                self._answers += 1
        self._unread = data[self._decoder.position :]


class _StompKit(Kit):
    is_heavy = True
    prefix = "/queue/"
    user = "admin"

    def __init__(self, server):
        super().__init__(server)
        self.speaker = Speaker(self.port, self.user)
        self._subscribed = set()

    @property
    def port(self):
        return self.server.port("stomp")

    def url(self, port, password=None):
        return f"stomp://{self.user}:{password or self.user}@127.0.0.1:{port}"

    def source(self, name):
        return {"destination": self.prefix + name}

    def put(self, name, letters):
        self.speaker.call([Frame("SEND", self._headers(name, letter), letter.body) for letter in letters])

    def destination(self, name):
        return {"destination": f"/queue/{name}"}

    def frames(self, name):
        """What has reached the queue. The broker has the acknowledgements before this returns."""
        if name not in self._subscribed:
            self._subscribed.add(name)
            headers = {"destination": f"/queue/{name}", "id": name, "ack": "client", **_AS_QUEUE_AT_ARTEMIS}
            self.speaker.call([Frame("SUBSCRIBE", headers)])
        frames = self.speaker.take(name)
        if frames:
            self.speaker.call([Frame("ACK", {"id": frames[-1].headers["ack"]})])
        return frames

    def take(self, name):
        return [
            Letter(f.body, f.headers.get("amqp-message-id"), f.headers, f.headers.get("content-type"))
            for f in self.frames(name)
        ]

    def reconnect(self):
        self.speaker.close()
        self.speaker, self._subscribed = Speaker(self.port, self.user), set()

    def close(self):
        self.speaker.close()

    def _headers(self, name, letter):
        known = {"amqp-message-id": letter.id, "content-type": letter.content_type}
        given = {header: value for header, value in known.items() if value}
        return {"destination": self.prefix + name, "persistent": "true", **given, **letter.headers}


class ActiveMqKit(_StompKit):
    name = server_name = "activemq"
    max_body = ActiveMQ.MAX_FRAME

    @classmethod
    def make_server(cls, folder):
        return ActiveMQ(folder)


class ActiveMqTopicKit(ActiveMqKit):
    """Also the older version of the protocol."""

    name = "activemqtopic"
    prefix = "/topic/"
    is_destination = False

    def remote(self):
        return {"version": "1.1"}


class ArtemisKit(_StompKit):
    """It sends as any STOMP client would, without saying whether it means a queue or a topic."""

    name = server_name = "artemis"
    user = "guest"
    runs_in_ci = False

    @classmethod
    def make_server(cls, folder):
        return Artemis(folder)


class ArtemisTopicKit(ArtemisKit):
    """Also the older version of the protocol, and a bare name."""

    name = "artemistopic"
    prefix = ""
    is_destination = False

    def remote(self):
        return {"version": "1.1"}

    def source(self, name):
        return {"destination": name, "destination_type": "topic"}


class RabbitStompKit(_StompKit):
    name = "rabbitstomp"
    server_name = "rabbitmq"
    max_body = 4 << 20

    def delete_source(self, name):
        assert self.server.api("DELETE", f"/api/queues/%2F/{name}").status == 204
        return True


class RabbitStompTopicKit(_StompKit):
    name = "rabbitstomptopic"
    server_name = "rabbitmq"
    prefix = "/topic/"
    is_destination = False
