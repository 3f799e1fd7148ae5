"""A site with one MQTT remote, and a broker played by the test, for answers that no real one gives on demand."""

import contextlib
import socket
import textwrap

from tests.adapters.link.rig import new_name
from tests.adapters.mqtt.server import raw
from tests.gateway.links.pairs import link_of
from tests.support.mqtt import V5, MqttClient

CONNECT, SUBSCRIBE, PINGREQ = 1, 8, 12


def routes(port, shovels, remote="", more="", site=None):
    """`shovels` maps a name to the inside of its braces. The remote is called `far`."""
    retry = "retry: {first: 20ms, max: 100ms, attempts: 3}"
    lines = [
        f"site: {site or new_name()}",
        f'remotes: {{far: {{url: "mqtt://127.0.0.1:{port}", {remote}}}}}',
        "shovels:",
    ]
    lines += [f"  {name}: {{{text}, {retry}}}" for name, text in shovels.items()]
    return "\n".join([*lines, textwrap.dedent(more)])


def pull(topic, queue, more=""):
    topics = [topic] if isinstance(topic, str) else topic
    return f"from: {{remote: far, topic: {topics}{more}}}, to: {{queue: {queue}}}"


def push(topic, more=""):
    return f'from: {{topic: "{topic}"}}, to: {{remote: far, topic: "{{key}}"{more}}}'


def running(site):
    for name, link in site.links().items():
        if link["state"] != "paused":
            link_of(site, name, state="running")
    return site


def client_of(broker, topic=None, version=V5):
    client = MqttClient(broker.port("mqtt"), version=version, prepare=lambda paho: paho.max_inflight_messages_set(20))
    if topic:
        client.subscribe(topic, retainAsPublished=True)
    return client


def publish_all(client, topic, bodies, **options):
    for number in [client.send(topic, body, **options) for body in bodies]:
        assert client.wait_for_answer(number) < 0x80


class Call(raw.Raw):
    """The broker's side of one connection."""

    def __init__(self, accepted):
        self.socket = accepted
        accepted.settimeout(30)
        self._input = accepted.makefile("rb")
        self.hello = self.expect(CONNECT)
        self.marked_level = self.hello[6]
        self.level = self.marked_level & 127

    def read(self):
        while (found := super().read()) and found[0] >> 4 == PINGREQ:
            self.send(raw.packet(raw.PINGRESP << 4))
        return found

    def welcome(self, told=b"", has_session=False):
        self.send(raw.packet(raw.CONNACK << 4, bytes([has_session, 0]), raw.listed(self.level, told)))
        return self

    def grant(self, code=1):
        self.send(raw.packet(raw.SUBACK << 4, self.expect(SUBSCRIBE)[:2], raw.listed(self.level, b""), bytes([code])))
        return self

    def answer(self, delivery, code=0):
        self.send(raw.ack(raw.PUBACK, delivery.packet_id, bytes([code]) if code else b""))

    def expect_nothing(self):
        """Until two heartbeats have passed."""
        for _ in range(2):
            assert raw.Raw.read(self)[0] >> 4 == PINGREQ
            self.send(raw.packet(raw.PINGRESP << 4))


class PlayedBroker:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(30)
        self.port = self._listener.getsockname()[1]
        self._calls = []

    def accept(self):
        self._calls.append(Call(self._listener.accept()[0]))
        return self._calls[-1]

    def close(self):
        self._listener.close()
        for call in self._calls:
            call.close()


def burst(port, topic, bodies, login=None):
    """At QoS 1, as fast as the broker reads. Returns once it has confirmed them all."""
    with contextlib.closing(raw.Raw(port).open(new_name(), login=login)) as publisher:
        for first in range(0, len(bodies), 5000):
            part = bodies[first : first + 5000]
            publisher.send(*(raw.publish(topic, body, 1, number) for number, body in enumerate(part, 1)))
            for _ in part:
                publisher.expect(raw.PUBACK)


def resume(site, link):
    assert site.http("POST", f"/v1/links/{link}/resume").status == 200


def problems(site):
    """The texts of all that `status --strict` fails for."""
    return "\n".join(problem["text"] for problem in site.http("GET", "/v1/status").json()["problems"])
