"""Persistent MQTT QoS 1 to very many sessions: CPU for each copy, memory, and how long another client waits."""

import argparse
import resource
import selectors
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import drive, mqtt
from benchmarks.stalls import Pinger
from benchmarks.usage import cpu_seconds, peak_mib
from tests.adapters.mqtt.server import raw
from tests.support.build import PROJECT
from tests.support.peers import Mosquitto
from tests.support.site import Site

_TOPIC, _SIZE = "all", 16
_PACKET = len(raw.publish(_TOPIC, bytes(_SIZE), 1))
_ID_AT = _PACKET - _SIZE - 2


class Work(NamedTuple):
    sessions: int
    messages: int  # from each publisher
    are_present: bool = False
    publishers: int = 1
    memory: str = "512MiB"

    def __str__(self) -> str:
        sent = f"{self.messages:,} messages" if self.publishers == 1 else f"{self.publishers:,} times {self.messages:,}"
        return f"{sent} to {self.sessions:,} {'connected' if self.are_present else 'absent'} sessions, {self.memory}"


class Figures(NamedTuple):
    seconds: float
    cpu_us_per_copy: float
    peak_mib: float
    longest_wait_ms: float


WORK = {
    "absent": Work(1000, 3000),
    "small": Work(1000, 3000, memory="128MiB"),
    "wide": Work(10_000, 400),
    "ten": Work(1500, 1000, publishers=10),
    "crowd": Work(1500, 5, publishers=1000),
    "present": Work(1000, 1000, True),
}


def _join(port: int, number: int) -> socket.socket:
    device = socket.create_connection(("127.0.0.1", port))
    device.sendall(raw.connect(f"device-{number}", clean=False, keep_alive=0) + raw.subscribe(_TOPIC, 1))
    return device


def _receive(devices: list[socket.socket], count: int) -> None:
    """Each acknowledges all that it gets."""
    with selectors.DefaultSelector() as selector:
        for device in devices:
            selector.register(device, selectors.EVENT_READ, bytearray())
        missing = len(devices) * count
        while missing:
            events = selector.select(60)
            assert events, f"{missing} copies did not arrive"
            for key, _ in events:
                unread = key.data
                unread += key.fileobj.recv(1 << 16)
                whole = len(unread) // _PACKET
                acks, end = bytearray(b"\x40\2\0\0") * whole, whole * _PACKET
                acks[2::4], acks[3::4] = unread[_ID_AT:end:_PACKET], unread[_ID_AT + 1 : end : _PACKET]
                key.fileobj.sendall(acks)
                del unread[:end]
                missing -= whole


def _measure(broker: Site | Mosquitto, work: Work) -> Figures:
    port, devices, count = broker.port("mqtt"), [], work.messages
    with ExitStack() as cleanup:
        for first in range(0, work.sessions, 100):
            for device in [_join(port, number) for number in range(first, first + 100)]:
                assert len(device.recv(9, socket.MSG_WAITALL)) == 9  # CONNACK and SUBACK
                devices.append(cleanup.enter_context(device)) if work.are_present else device.close()
        publishers = [
            cleanup.enter_context(mqtt.Publisher(port, _TOPIC, qos=1, size=_SIZE, window=count))
            for _ in range(work.publishers)
        ]
        with Pinger(broker.pid, port) as pinger:
            cpu, began = cpu_seconds(broker.pid), time.perf_counter()
            for publisher in publishers:
                publisher.fill(count)
                publisher.socket.sendall(publisher.unsent)
                publisher.unsent.clear()
            if work.are_present:
                _receive(devices, count)
            for publisher in publishers:
                drive(publisher, None, count, 300)
            seconds, cpu = time.perf_counter() - began, cpu_seconds(broker.pid) - cpu
    copies = work.sessions * count * work.publishers
    return Figures(seconds, cpu / copies * 1e6, peak_mib(broker.pid), pinger.longest_ms)


def measure(folder: Path, work: Work, is_peer: bool = False) -> Figures:
    """Of crossdock, or of its peer Mosquitto."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if is_peer:
        with Mosquitto(folder.resolve() / "peer", "max_inflight_messages 1024", "newest") as peer:
            return _measure(peer, work)
    with Site(folder.resolve() / "site", f"limits: {{memory: {work.memory}}}", ("mqtt", "http")) as site:
        return _measure(site, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for the stores")
    parser.add_argument("--no-peer", action="store_true", help="leave out Mosquitto")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| Work | Broker | Seconds | CPU µs a copy | Peak MiB | Longest wait, ms |\n|---|---|---|---|---|---|")
    for name in options.only:
        for is_peer in (False,) if options.no_peer else (False, True):
            with tempfile.TemporaryDirectory(dir=options.out) as folder:
                figures = measure(Path(folder), WORK[name], is_peer)
            who = "| Mosquitto" if is_peer else f"{WORK[name]} | crossdock"
            print("| {} | {:.1f} | {:.2f} | {:.0f} | {:.0f} |".format(who, *figures), flush=True)


if __name__ == "__main__":
    main()
