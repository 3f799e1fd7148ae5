"""Durable, confirmed messages across a link between two sites, beside a shovel between two RabbitMQ nodes."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.usage import cpu_seconds
from tests.support.line import Line
from tests.support.peers import RabbitMQ
from tests.support.site import Site
from tests.support.wait import wait_until

_WINDOW = 8192  # in flight on the link, for both: crossdock's default, and eight times the shovel's


def _port_toward(port: int, delay: float, cleanup: ExitStack) -> int:
    return cleanup.enter_context(Line(port, delay=delay)).port if delay else port


def _sites(folder: Path, delay: float, cleanup: ExitStack) -> tuple[Site, Site]:
    far = cleanup.enter_context(Site(folder / "far", "site: far"))
    routes = f"""
        site: near
        remotes: {{far: "crossdock://127.0.0.1:{_port_toward(far.port("http"), delay, cleanup)}"}}
        shovels: {{move: {{from: {{queue: out}}, to: {{remote: far, queue: in}}, window: {_WINDOW}}}}}
    """
    near = cleanup.enter_context(Site(folder / "near", routes))
    wait_until(lambda: near.links()["move"]["state"] == "running")
    return near, far


def _rabbits(folder: Path, delay: float, cleanup: ExitStack) -> tuple[RabbitMQ, RabbitMQ]:
    near, far = (cleanup.enter_context(RabbitMQ(folder / f"rabbit-{name}")) for name in ("near", "far"))
    shovel = {
        "src-uri": "amqp://",
        "src-queue": "out",
        "src-prefetch-count": _WINDOW,
        "dest-uri": f"amqp://admin:admin@127.0.0.1:{_port_toward(far.port(), delay, cleanup)}",
        "dest-queue": "in",
        "ack-mode": "on-confirm",
    }
    near.api("PUT", "/api/parameters/shovel/%2F/move", {"value": shovel})
    wait_until(lambda: [found["state"] for found in near.api("GET", "/api/shovels").json()] == ["running"], 60)
    return near, far


def cross(near: Site | RabbitMQ, far: Site | RabbitMQ, count: int, size: int) -> tuple[float, float]:
    """Messages a second, and both brokers' CPU microseconds for each."""
    with Consumer(far.port("amqp"), "in") as consumer, Publisher(near.port("amqp"), "out", size=size) as publisher:
        before = cpu_seconds(near.pid, far.pid)
        seconds = drive(publisher, consumer, count)
        return count / seconds, (cpu_seconds(near.pid, far.pid) - before) / count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200_000)
    parser.add_argument("--size", type=int, default=256, help="body bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--round-trip", type=float, default=0, metavar="MS", help="delay on the line between the two")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        folder, delay = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), options.round_trip / 2000
        pairs = {"crossdock": _sites(folder, delay, cleanup)}
        if not options.alone:
            pairs["RabbitMQ"] = _rabbits(folder, delay, cleanup)
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in pairs}
        for _ in range(options.rounds):
            for name, (near, far) in pairs.items():
                results[name].append(cross(near, far, options.count, options.size))
                print(f"{name}: {results[name][-1][0]:,.0f} messages/s", file=sys.stderr)
    medians = {}
    for name, rounds in results.items():
        rates, costs = zip(*rounds, strict=True)
        medians[name] = statistics.median(rates)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{name}: {medians[name]:,.0f} messages/s ({spread}), {statistics.median(costs):.0f} µs of CPU each")
    if not options.alone:
        print(f"ratio: {medians['crossdock'] / medians['RabbitMQ']:.2f}")


if __name__ == "__main__":
    main()
