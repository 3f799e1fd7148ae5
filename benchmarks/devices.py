"""Many MQTT devices with persistent sessions: memory, one QoS 1 broadcast, and their return after `kill -9`.

Run as `python -m benchmarks.devices`. It exits with 1 if a target is missed.
"""

import argparse
import json
import resource
import selectors
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from tests.adapters.mqtt.server import raw
from tests.support.site import Site

MOST_MIB = 300
RECONNECT_SECONDS = 30
BROADCAST_SECONDS = 1

_BROADCASTS = 3
_CONNECTING_AT_ONCE = 1000
_PATIENCE_SECONDS = 120
_ROUTES = "users: {device: {password: secret}}"
_LOGIN = ("device", "secret")
_BODY = bytes(256)


class Fleet:
    """Devices on plain sockets, cheap enough that the site is what is measured."""

    def __init__(self, port: int, size: int) -> None:
        self._port = port
        self._size = size
        self._sockets: list[socket.socket] = []
        self._selector = selectors.DefaultSelector()

    def connect(self, is_first_time: bool) -> None:
        """Each has a will and two subscriptions. It subscribes only the first time, and later needs its session."""
        suback = b"\x90\3\0\1\1"
        expected = b"\x20\2\0\0" + suback * 2 if is_first_time else b"\x20\2\1\0"
        for first in range(0, self._size, _CONNECTING_AT_ONCE):
            numbers = range(first, min(first + _CONNECTING_AT_ONCE, self._size))
            for number in numbers:
                will = (f"status/{number}", "offline", 1)
                hello = raw.connect(f"device-{number}", clean=False, keep_alive=600, will=will, login=_LOGIN)
                if is_first_time:
                    hello += raw.subscribe("commands/all", 1) + raw.subscribe(f"commands/{number}/#", 1)
                device = socket.create_connection(("127.0.0.1", self._port))
                device.sendall(hello)
                self._sockets.append(device)
                self._selector.register(device, selectors.EVENT_READ)
            if any(answer != expected for answer in self._collect(len(numbers), len(expected)).values()):
                sys.exit("a device was refused, or its session was lost")

    def receive(self, body: bytes) -> Callable[[], None]:
        """Wait until every device has this broadcast. Returns what acknowledges it."""
        packets = self._collect(self._size, len(raw.publish("commands/all", body, 1)))

        def acknowledge() -> None:
            for device, packet in packets.items():
                message = raw.delivery(packet[0], packet[raw.read_varint(packet, 1)[1] :], 4)
                if (message.payload, message.qos) != (body, 1):
                    sys.exit(f"a device got {message}")
                device.sendall(raw.ack(raw.PUBACK, message.packet_id) + raw.PING)
            self._collect(self._size, len(raw.PING))

        return acknowledge

    def close(self) -> None:
        while self._sockets:
            self._selector.unregister(self._sockets[-1])
            self._sockets.pop().close()

    def _collect(self, devices: int, size: int) -> dict[socket.socket, bytes]:
        received: dict[socket.socket, bytes] = {}
        while devices:
            events = self._selector.select(_PATIENCE_SECONDS)
            if not events:
                sys.exit(f"{devices} devices heard nothing for {_PATIENCE_SECONDS} s")
            for key, _ in events:
                device = key.fileobj
                assert isinstance(device, socket.socket)
                data = device.recv(4096)
                if not data:
                    sys.exit("the site closed a device's connection")
                received[device] = received.get(device, b"") + data
                devices -= len(received[device]) >= size
        return received


def _cpu_seconds(site: Site) -> float:
    return float(sum(psutil.Process(site.pid).cpu_times()[:2]))


def _mib(site: Site) -> int:
    return int(psutil.Process(site.pid).memory_info().rss >> 20)


@contextmanager
def _timed(site: Site, results: list[dict[str, float]]) -> Iterator[None]:
    cpu, start = _cpu_seconds(site) if site.is_running else 0, time.monotonic()
    yield
    results.append({"seconds": round(time.monotonic() - start, 2), "site_cpu": round(_cpu_seconds(site) - cpu, 2)})


def _broadcast(site: Site, fleet: Fleet, results: list[dict[str, float]], memory: list[int]) -> None:
    with closing(raw.Raw(site.port("mqtt")).open("operator", login=_LOGIN)) as operator:
        for _ in range(_BROADCASTS):
            body = b"%d" % len(results) + _BODY
            with _timed(site, results):
                operator.publish("commands/all", body, 1)
                acknowledge = fleet.receive(body)
            operator.expect(raw.PUBACK)
            memory.append(_mib(site))
            acknowledge()
            # Its answer follows the commit of the acknowledgements.
            operator.publish("nobody", qos=1)
            operator.expect(raw.PUBACK)


def measure(site: Site, devices: int) -> bool:
    joins: list[dict[str, float]] = []
    broadcasts: list[dict[str, float]] = []
    memory: list[int] = []
    with closing(Fleet(site.port("mqtt"), devices)) as fleet:
        with _timed(site, joins):
            fleet.connect(is_first_time=True)
        _broadcast(site, fleet, broadcasts, memory)
        site.kill()
        fleet.close()
        with _timed(site, joins):
            site.start()
            fleet.connect(is_first_time=False)
        _broadcast(site, fleet, broadcasts, memory)
        site.kill()
    is_met = (
        max(memory) <= MOST_MIB
        and joins[1]["seconds"] <= RECONNECT_SECONDS
        and max(result["seconds"] for result in broadcasts) <= BROADCAST_SECONDS
    )
    figures = {"mib": max(memory), "first_connect": joins[0], "restart_and_reconnect": joins[1]}
    print(json.dumps({"devices": devices, **figures, "broadcasts": broadcasts, "targets_met": is_met}))
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    devices = parser.parse_args().devices
    needed, (_, most_files) = devices + 100, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most_files < needed:
        sys.exit(f"{devices} devices need {needed} open files, and `ulimit -Hn` is {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most_files))
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), _ROUTES, ("mqtt", "http")) as site:
        sys.exit(not measure(site, devices))


if __name__ == "__main__":
    main()
