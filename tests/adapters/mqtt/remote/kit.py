"""Mosquitto, in MQTT 5 and 3.1.1."""

import queue
import subprocess

from tests.adapters.link.kit import Kit, Letter
from tests.adapters.link.rig import new_name
from tests.support.mqtt import V5, MqttClient
from tests.support.peers import StockMosquitto

USER, PASSWORD = "gateway", "s3cret"
MAX_PACKET = 200_000


class Mqtt5(Kit):
    name = "mqtt5"
    server_name = "mosquitto_with_logins"
    max_body = MAX_PACKET
    holds_backlog = False
    version = "5"

    def __init__(self, server):
        super().__init__(server)
        self._publisher = None
        self._subscribers = {}
        self._arrived = {}
        self._client_ids = {}

    @classmethod
    def make_server(cls, folder):
        passwords = folder / "passwords"
        # All else is as by default. Without persistence, a restart would end the sessions of link and reader alike.
        settings = ["allow_anonymous false", f"password_file {passwords}", "persistence true"]
        server = StockMosquitto(folder, "\n".join([*settings, f"max_packet_size {MAX_PACKET}"]))
        subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, USER, PASSWORD], check=True)
        return server

    def url(self, port, password=None):
        return f"mqtt://{USER}:{password or PASSWORD}@127.0.0.1:{port}"

    def remote(self):
        """For the place that was prepared last."""
        return {"version": self.version, "client_id": [*self._client_ids.values()][-1]}

    def source(self, name):
        self._client_ids[name] = new_name()
        return {"topic": f"{name}/#"}

    def put(self, name, letters):
        self._publisher = self._publisher or self._connect()
        numbers = []
        for letter in letters:
            pairs = [("message-id", letter.id)] if letter.id else []
            pairs += [(header, str(value)) for header, value in letter.headers.items()]
            given = {"UserProperty": pairs, "ContentType": letter.content_type} if self.carries_ids else {}
            numbers.append(self._publisher.send(f"{name}/ok", letter.body, **{k: v for k, v in given.items() if v}))
            if len(numbers) == 10_000:  # packet ids come round again
                self._await_answers(numbers)
        self._await_answers(numbers)

    def delete_source(self, name):
        self._connect(self._client_ids[name]).close()
        return True

    def destination(self, name):
        self._client_ids[name] = new_name()
        self._arrived[name] = []
        self._listen(name).subscribe(f"{name}/ok")
        return {"topic": "{key}"}

    def refusing_destination(self, name):
        return {**self.destination(name), "unroutable": "park"}

    def take(self, name):
        self._collect(name)
        letters, self._arrived[name] = self._arrived[name], []
        return letters

    def reconnect(self):
        self.close()
        for name in self._subscribers:
            self._collect(name)
            self._listen(name)

    def close(self):
        for client in filter(None, [self._publisher, *self._subscribers.values()]):
            client.close()
        self._publisher = None

    def _connect(self, client_id=None, **options):
        return MqttClient(self.port, client_id, version=V5, user=USER, password=PASSWORD, **options)

    def _await_answers(self, numbers):
        while numbers:
            assert self._publisher.wait_for_answer(numbers.pop()) == 0

    def _listen(self, name):
        self._subscribers[name] = self._connect(f"reader-{name}", clean=False, ReceiveMaximum=1000)
        return self._subscribers[name]

    def _collect(self, name):
        while True:
            try:
                message = self._subscribers[name].messages.get_nowait()
            except queue.Empty:
                return
            headers = dict(getattr(message.properties, "UserProperty", ()))
            content_type = getattr(message.properties, "ContentType", None)
            self._arrived[name].append(Letter(message.payload, headers.pop("message-id", None), headers, content_type))


class Mqtt311(Mqtt5):
    name = "mqtt311"
    version = "3.1.1"
    carries_ids = False
    header_values = "none"

    def refusing_destination(self, name):
        return None
