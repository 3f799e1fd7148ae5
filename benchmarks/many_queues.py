"""A site with very many queues or absent MQTT sessions: its memory, its start, and how long others must wait."""

import argparse
import json
import socket
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pika

from benchmarks.load import Publisher, drive, mqtt
from benchmarks.stalls import Pinger
from benchmarks.usage import cpu_seconds, peak_mib, resident_mib
from tests.adapters.mqtt.server import raw
from tests.support.site import Site

_REQUESTS = [
    ("GET", "/v1/status"),
    ("GET", "/metrics"),
    ("GET", "/api/overview"),
    ("GET", "/api/queues?page=1&sort=messages"),
    ("GET", "/api/queues"),
    ("GET", "/api/bindings?page=1"),
    ("GET", "/api/definitions"),
    ("GET", "/v1/parked"),
    ("POST", "/v1/reload"),
]
_IDLE_SECONDS = 11
_AT_ONCE = 50

Figures = dict[str, dict[str, float]]  # for each step, its figures by their units


class _Trial:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.figures: Figures = {}

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        pid = self.site.pid
        with Pinger(pid, self.site.port("mqtt")) as pinger:
            used = cpu_seconds(pid)
            yield
            used = cpu_seconds(pid) - used
        self._note(name, used, {"ms longest wait": pinger.longest_ms})

    def restart(self, name: str) -> None:
        self.site.kill()
        began = time.perf_counter()
        self.site.start()
        self._note(name, cpu_seconds(self.site.pid), {"s until ready": time.perf_counter() - began})

    def idle(self) -> None:
        """Without pings, which would cost more than the rest."""
        time.sleep(_IDLE_SECONDS)  # a new site takes its samples more often
        used = cpu_seconds(self.site.pid)
        time.sleep(_IDLE_SECONDS)
        self._note(f"Idle for {_IDLE_SECONDS} s", cpu_seconds(self.site.pid) - used, {})

    def ask(self, method: str, path: str, body: bytes | None = None) -> None:
        """The answer is not decoded, which would hold up the pings."""
        request = urllib.request.Request(f"http://127.0.0.1:{self.site.port('http')}{path}", body, method=method)
        request.add_header("Content-Type", "application/json")
        with self.step(f"{method} {path}"), urllib.request.urlopen(request, timeout=300) as answer:
            while answer.read(1 << 16):
                pass

    def expect(self, queues: int, messages: int) -> None:
        overview = self.site.http("GET", "/api/overview", timeout=60).json()
        found = overview["object_totals"]["queues"], overview["queue_totals"]["messages"]
        assert found == (queues, messages), found

    def channel(self) -> "pika.adapters.blocking_connection.BlockingChannel":
        return pika.BlockingConnection(pika.ConnectionParameters(port=self.site.port("amqp"), heartbeat=0)).channel()

    def _note(self, name: str, cpu: float, more: dict[str, float]) -> None:
        pid = self.site.pid
        self.figures[name] = {"s of CPU": cpu, **more, "MiB": resident_mib(pid), "MiB at the peak": peak_mib(pid)}
        shown = (f"{value:.{2 if unit[0] == 's' else 0}f} {unit}" for unit, value in self.figures[name].items())
        print(f"  {name}: {', '.join(shown)}", flush=True)


def _definitions(count: int, arguments: dict[str, int]) -> bytes:
    names = [f"device.{number}" for number in range(count)]
    return json.dumps(
        {
            "exchanges": [{"vhost": "/", "name": "all", "type": "fanout", "durable": True}],
            "queues": [{"vhost": "/", "name": name, "durable": True, "arguments": arguments} for name in names],
            "bindings": [{"vhost": "/", "source": "all", "destination": name} for name in names],
        }
    ).encode()


def _broadcast(trial: _Trial, name: str, count: int) -> None:
    with Publisher(trial.site.port("amqp"), "", exchange="all") as publisher, trial.step(name):
        drive(publisher, None, count)


def queues(folder: Path, count: int = 100_000) -> Figures:
    """Durable queues, each bound to one fanout exchange."""
    with Site(folder, "") as site:
        trial = _Trial(site)
        trial.ask("POST", "/api/definitions", _definitions(count, {}))
        trial.restart("Start, all empty")
        _broadcast(trial, "One message to all", 1)
        _broadcast(trial, "Three more", 3)
        trial.restart("Start, with four in each")
        trial.expect(count, 4 * count)
        for path in ("/v1/links", "/metrics", "/v1/parked", "/v1/routes"):  # each loads its part of the program
            site.http("GET", path)
        trial.idle()
        for method, path in _REQUESTS:
            trial.ask(method, path)
        trial.ask("DELETE", "/api/exchanges/%2F/all")
        return trial.figures


def _subscribe(port: int, numbers: range) -> None:
    devices = [socket.create_connection(("127.0.0.1", port)) for _ in numbers]
    for number, device in zip(numbers, devices, strict=True):
        own = raw.subscribe(f"devices/{number}/commands/#", 1)
        device.sendall(raw.connect(f"device-{number}", clean=False) + raw.subscribe("all", 1) + own)
    for device in devices:
        with device:
            assert len(device.recv(14, socket.MSG_WAITALL)) == 14  # CONNACK and two SUBACKs
            device.sendall(raw.packet(raw.DISCONNECT << 4))
            device.recv(1)  # the site closes first, so that no port of ours must wait


def sessions(folder: Path, count: int = 100_000) -> Figures:
    """Absent MQTT sessions, each subscribed to a topic for all and to a filter of its own."""
    with Site(folder, "") as site:
        trial = _Trial(site)
        with trial.step("Connect, subscribe and leave"):
            for first in range(0, count, _AT_ONCE):
                _subscribe(site.port("mqtt"), range(first, min(first + _AT_ONCE, count)))
        trial.restart("Start, all empty")
        with closing(raw.Raw(site.port("mqtt")).open("sender").socket) as sender, trial.step("A message to each"):
            sender.settimeout(120)
            for first in range(0, count, 1000):
                some = range(first, min(first + 1000, count))
                packets = [raw.publish(f"devices/{each}/commands/a", bytes(16), 1, each % 1000 + 1) for each in some]
                sender.sendall(b"".join(packets))
                sender.makefile("rb").read(4 * len(some))
        for name, number in (("One message to all", 1), ("Three more", 3)):
            with mqtt.Publisher(site.port("mqtt"), "all", qos=1, size=16) as publisher, trial.step(name):
                drive(publisher, None, number)
        trial.restart("Start, with five in each")
        trial.expect(count, 5 * count)
        site.http("POST", "/v1/reload")  # the first loads the parser
        trial.ask("POST", "/v1/reload")
        return trial.figures


def chores(folder: Path, count: int = 100_000) -> Figures:
    """Other work that is as long as something is large."""
    with Site(folder, "") as site:
        trial = _Trial(site)
        channel = trial.channel()
        with Publisher(site.port("amqp"), "deep", size=16) as publisher:
            drive(publisher, None, 20 * count)
        channel.basic_consume("deep", lambda *_: None)
        while site.http("GET", "/api/queues/%2F/deep").json()["messages_unacknowledged"] < count:
            channel.connection.process_data_events(1)
        held = site.http("GET", "/api/queues/%2F/deep").json()["messages_unacknowledged"]
        with trial.step(f"Close a connection that holds {held:,} messages"):
            channel.connection._impl._transport._sock.shutdown(socket.SHUT_RDWR)
            while site.http("GET", "/api/queues/%2F/deep").json()["messages_unacknowledged"]:
                time.sleep(0.2)
        trial.ask("DELETE", "/api/queues/%2F/deep/contents")
        trial.ask("DELETE", "/api/queues/%2F/deep")
        channel = trial.channel()
        for _ in range(count // 5):
            channel.queue_declare("", exclusive=True)
        with trial.step(f"Close a connection with {count // 5:,} exclusive queues"):
            channel.connection.close()
            _until_none(site, "object_totals", "queues")
        site.http("POST", "/api/definitions", json.loads(_definitions(count, {"x-message-ttl": 5000})), timeout=300)
        _broadcast(trial, "One message to all, with a time to live", 1)
        with trial.step("It expires in all"):
            _until_none(site, "queue_totals", "messages")
        return trial.figures


def _until_none(site: Site, group: str, what: str) -> None:
    while site.http("GET", "/api/overview", timeout=60).json()[group][what]:
        time.sleep(1)


def main() -> None:
    trials = {trial.__name__: trial for trial in (queues, sessions, chores)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queues", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", choices=list(trials), default=list(trials))
    options = parser.parse_args()
    for name in options.only:
        print(f"{name}: {options.queues:,}")
        with tempfile.TemporaryDirectory() as folder:
            trials[name](Path(folder), options.queues)


if __name__ == "__main__":
    main()
