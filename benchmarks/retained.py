"""Many retained topics: their memory, a start after `kill -9`, reading them, and how long others wait meanwhile.

python -m benchmarks.retained [--count N] [--memory SIZE] [--folder PATH]
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.usage import cpu_seconds, peak_mib, written_bytes
from tests.adapters.mqtt.server import raw
from tests.support.site import Site
from tests.support.wait import wait_until

_WINDOW = 1000
_LONE_VALUES = 5000
_PER_PLANT = 1000


def _topic(number: int) -> str:
    return f"plant/{number // _PER_PLANT}/device/{number % _PER_PLANT}/temperature"


def _body(number: int) -> bytes:
    return b'{"device":%d,"celsius":21.5}' % number


def _loop_seconds(pid: int) -> float:
    """The CPU time of the main thread, on Linux."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def _ping(port: int, pid: int, parent: Connection) -> None:
    """Tells the longest wait for an answer, and the most CPU time that the loop used during one wait."""
    longest = busiest = 0.0
    with closing(raw.Raw(port).open("pinger")) as client:
        parent.send(None)
        while not parent.poll(0.005):
            began, used = time.perf_counter(), _loop_seconds(pid)
            client.send(raw.PING)
            client.expect(raw.PINGRESP)
            longest, busiest = max(longest, time.perf_counter() - began), max(busiest, _loop_seconds(pid) - used)
    parent.send((longest * 1000, busiest * 1000))


class Run:
    def __init__(self, site: Site, count: int) -> None:
        self.site = site
        self.count = count
        self.peak = self.busiest = 0.0

    @contextmanager
    def step(self, what: str, count: int, site: Site | None = None) -> Iterator[raw.Raw]:
        site, (ours, theirs) = site or self.site, multiprocessing.Pipe()
        pinger = multiprocessing.Process(target=_ping, args=(site.port("mqtt"), site.pid, theirs), daemon=True)
        pinger.start()
        ours.recv()
        began, cpu = time.perf_counter(), cpu_seconds(site.pid)
        with closing(raw.Raw(site.port("mqtt")).open("client")) as client:
            yield client
        seconds, cost = time.perf_counter() - began, (cpu_seconds(site.pid) - cpu) / count * 1e6
        ours.send(None)
        longest, busiest = ours.recv()
        pinger.join()
        self.peak, self.busiest = max(self.peak, peak_mib(site.pid)), max(self.busiest, busiest)
        print(
            f"{what}: {count:,} in {seconds:.2f} s at {cost:.0f} µs of CPU each; peak memory {peak_mib(site.pid):.0f}"
            f" MiB; a ping waited at most {longest:.0f} ms, and for {busiest:.0f} ms of the loop's CPU time",
            flush=True,
        )

    def retain(self, what: str, numbers: list[int], window: int = _WINDOW) -> None:
        with self.step(what, len(numbers)) as client:
            for start in range(0, len(numbers), window):
                part = numbers[start : start + window]
                client.send(*(raw.publish(_topic(n), _body(n), 1, i, retain=True) for i, n in enumerate(part, 1)))
                for _ in part:
                    if client.read() is None:
                        sys.exit(f"refused after {start:,} values")

    def subscribe(self, pattern: str, qos: int, numbers: range) -> None:
        due = set(numbers)
        with self.step(f"subscribe to {pattern} at QoS {qos}", len(numbers)) as client:
            client.subscribe(pattern, qos)
            while due:
                message = client.receive()
                words = message.topic.split(b"/")
                number = int(words[1]) * _PER_PLANT + int(words[3])
                if message.payload != _body(number) or not message.retain or number not in due:
                    sys.exit(f"got {message}")
                due.remove(number)
                if message.qos:
                    client.send(raw.ack(raw.PUBACK, message.packet_id))

    def federate(self, folder: Path) -> None:
        """An empty site asks for a tenth of the plants."""
        plants = range(max(self.count // _PER_PLANT // 10, 1))
        count, topics = min(len(plants) * _PER_PLANT, self.count), json.dumps([f"plant/{n}/#" for n in plants])
        routes = f'site: far\nremotes: {{hub: "crossdock://127.0.0.1:{self.site.port("http")}"}}\n'
        routes += f"federation: {{all: {{remote: hub, topic: {topics}, direction: pull}}}}\n"
        with (
            self.step("federate, at the sender", count),
            Site(folder, routes, ["mqtt", "http"]) as far,
            self.step("federate, at the receiver", count, far),
        ):
            wait_until(lambda: far.links()["all"]["moved"] >= count, 600, "the values to cross")


def measure(folder: Path, count: int = 1_000_000, memory: str = "512MiB") -> tuple[float, float, float]:
    """The peak in MiB, the seconds until the site is ready after a kill, and the longest wait in ms."""
    numbers = random.Random(0).sample(range(count), count)
    with Site(folder / "hub", f"store: store\nlimits: {{memory: {memory}}}\n", ["mqtt", "http"]) as site:
        run = Run(site, count)
        run.retain("retain, plant by plant", list(range(count)))
        run.retain("replace, in random order", numbers[: count // 10])
        written = written_bytes(site.pid)
        run.retain("replace, one at a time", random.Random(1).choices(numbers, k=_LONE_VALUES), 1)
        print(f"each of those wrote {(written_bytes(site.pid) - written) / _LONE_VALUES / 1000:.0f} KB to disk")
        site.kill()
        began = time.perf_counter()
        site.start()
        restart = time.perf_counter() - began
        print(f"ready {restart:.1f} s after a kill, at {cpu_seconds(site.pid):.1f} s of CPU")
        run.subscribe(_topic(7), 0, range(7, 8))
        run.subscribe("plant/+/device/7/+", 0, range(7, count, _PER_PLANT))
        for qos in (0, 1):
            run.subscribe("#", qos, range(count))
        run.federate(folder / "far")
        site.stop()
    return run.peak, restart, run.busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=1_000_000, help="topics (default: a million)")
    parser.add_argument("--memory", default="512MiB", help="`limits.memory` (default: 512MiB)")
    parser.add_argument("--folder", help="where to put the store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        measure(Path(folder), options.count, options.memory)


if __name__ == "__main__":
    main()
