"""Persistent MQTT QoS 1 to very many sessions: CPU for each copy, memory, and how long another client waits."""

import argparse
import resource
import selectors
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import drive, mqtt
from benchmarks.usage import cpu_seconds, longest_wait, peak_mib
from tests.adapters.mqtt.server import raw
from tests.support.build import PROJECT
from tests.support.peers import Mosquitto
from tests.support.site import Site

_TOPIC, _SIZE = "all", 16
_PACKET = len(raw.publish(_TOPIC, bytes(_SIZE), 1))
_ID_AT = _PACKET - _SIZE - 2
# Sessions, messages, and whether the devices are connected
_WORK = {"absent": (1000, 3000, False), "wide": (10_000, 400, False), "present": (1000, 1000, True)}


def _join(port: int, number: int) -> socket.socket:
    device = socket.create_connection(("127.0.0.1", port))
    device.sendall(raw.connect(f"device-{number}", clean=False, keep_alive=0) + raw.subscribe(_TOPIC, 1))
    return device


def _receive(devices: list[socket.socket], publisher: mqtt.Publisher, count: int) -> None:
    """Each acknowledges all that it gets."""
    with selectors.DefaultSelector() as selector:
        for device in devices:
            selector.register(device, selectors.EVENT_READ, bytearray())
        publisher.fill(count)
        publisher.socket.sendall(publisher.unsent)
        publisher.unsent.clear()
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


def _measure(broker: Site | Mosquitto, sessions: int, count: int, are_present: bool) -> str:
    port, devices = broker.port("mqtt"), []
    with ExitStack() as cleanup:
        for first in range(0, sessions, 100):
            for device in [_join(port, number) for number in range(first, first + 100)]:
                assert len(device.recv(9, socket.MSG_WAITALL)) == 9  # CONNACK and SUBACK
                devices.append(cleanup.enter_context(device)) if are_present else device.close()
        publisher = cleanup.enter_context(mqtt.Publisher(port, _TOPIC, qos=1, size=_SIZE, window=count))
        with raw.Raw(port).open("other").socket as other, longest_wait(lambda: _ping(other)) as waits:
            cpu, began = cpu_seconds(broker.pid), time.perf_counter()
            if are_present:
                _receive(devices, publisher, count)
            drive(publisher, None, count)
            seconds, cost = time.perf_counter() - began, (cpu_seconds(broker.pid) - cpu) / (sessions * count) * 1e6
    return f"{seconds:.1f} | {cost:.1f} | {peak_mib(broker.pid):.0f} | {max(waits) * 1000:.0f}"


def _ping(client: socket.socket) -> None:
    client.sendall(raw.PING)
    client.recv(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_WORK), default=list(_WORK))
    parser.add_argument("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for the stores")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Work | Broker | Seconds | CPU µs a copy | Peak MiB | Longest wait, ms |\n|---|---|---|---|---|---|")
    for name in options.only:
        sessions, count, are_present = _WORK[name]
        work = f"{count:,} messages to {sessions:,} {'connected' if are_present else 'absent'} sessions"
        with tempfile.TemporaryDirectory(dir=options.out) as folder:
            with Site(Path(folder).resolve() / "site", "site: bench", ("mqtt", "http")) as site:
                print(f"| {work} | crossdock | {_measure(site, *_WORK[name])} |", flush=True)
            with Mosquitto(Path(folder).resolve() / "peer", "max_inflight_messages 1024") as peer:
                print(f"| | Mosquitto | {_measure(peer, *_WORK[name])} |", flush=True)


if __name__ == "__main__":
    main()
