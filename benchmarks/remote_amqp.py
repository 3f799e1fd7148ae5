"""Durable, confirmed messages between RabbitMQ and crossdock, by crossdock's shovel and by RabbitMQ's own.

RabbitMQ's shovel joins the same two brokers, and also two queues of its own node, where it needs no socket. Each run
drains a backlog that was published beforehand, so the publisher takes no CPU from it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.load import Consumer, Publisher, drive
from tests.support.peers import RabbitMQ
from tests.support.site import Site
from tests.support.wait import wait_until

_WINDOW = 8192  # crossdock's default, given to RabbitMQ's shovel too

Broker = Site | RabbitMQ


def _measure(
    source: Broker, target: Broker, start: Callable[[], object], options: argparse.Namespace
) -> tuple[float, dict[type, float]]:
    """Messages a second from the first to the last, and the CPU microseconds that each kind of broker took for each."""

    def cpu_seconds() -> dict[type, float]:
        return {type(broker): sum(psutil.Process(broker.pid).cpu_times()[:2]) for broker in (source, target)}

    with Publisher(source.port("amqp"), "out", size=options.size, ids=not options.no_ids) as publisher:
        drive(publisher, None, options.count)
    start()
    with Consumer(target.port("amqp"), "in") as consumer:
        drive(None, consumer, 1)
        before, first, began = cpu_seconds(), consumer.received, time.perf_counter()
        drive(None, consumer, options.count)
        seconds, moved = time.perf_counter() - began, options.count - first
        return moved / seconds, {kind: (used - before[kind]) / moved * 1e6 for kind, used in cpu_seconds().items()}


def _by_crossdock(
    site: Site, rabbit: RabbitMQ, source: Broker, target: Broker, options: argparse.Namespace
) -> tuple[float, dict[type, float]]:
    near, far = ("remote: rabbit, " if broker is rabbit else "" for broker in (source, target))
    shovel = f"{{from: {{{near}queue: out}}, to: {{{far}queue: in}}, window: {_WINDOW}}}"

    def restart(routes: str) -> None:
        site.rewrite(routes)
        site.restart()

    routes = f'remotes: {{rabbit: "{rabbit.url}"}}\nshovels: {{move: {shovel}}}'
    result = _measure(source, target, lambda: restart(routes), options)
    restart("")
    return result


def _by_rabbitmq(
    site: Site, rabbit: RabbitMQ, source: Broker, target: Broker, options: argparse.Namespace
) -> tuple[float, dict[type, float]]:
    near, far = ("amqp://" if b is rabbit else f"amqp://127.0.0.1:{site.port('amqp')}" for b in (source, target))
    shovel = {"src-uri": near, "src-queue": "out", "dest-uri": far, "dest-queue": "in", "src-prefetch-count": _WINDOW}
    path = "/api/parameters/shovel/%2F/move"
    result = _measure(source, target, lambda: rabbit.api("PUT", path, {"value": shovel}), options)
    time.sleep(1)  # for its last acknowledgements
    rabbit.api("DELETE", path)
    wait_until(lambda: not rabbit.api("GET", "/api/shovels").json())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=256, help="body bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-ids", action="store_true", help="publish without message ids")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        rabbit = cleanup.enter_context(RabbitMQ(folder / "rabbit"))
        site = cleanup.enter_context(Site(folder / "site"))
        runs = {
            "RabbitMQ to crossdock, by crossdock": (_by_crossdock, rabbit, site),
            "RabbitMQ to crossdock, by RabbitMQ": (_by_rabbitmq, rabbit, site),
            "crossdock to RabbitMQ, by crossdock": (_by_crossdock, site, rabbit),
            "crossdock to RabbitMQ, by RabbitMQ": (_by_rabbitmq, site, rabbit),
            "within RabbitMQ, by RabbitMQ": (_by_rabbitmq, rabbit, rabbit),
        }
        results: dict[str, list[tuple[float, dict[type, float]]]] = {name: [] for name in runs}
        for _ in range(options.rounds):
            for name, (run, source, target) in runs.items():
                results[name].append(run(site, rabbit, source, target, options))
    medians = {}
    for name, rounds in results.items():
        rates, costs = zip(*rounds, strict=True)
        medians[name] = statistics.median(rates)
        cpu = ", ".join(
            f"{label} {statistics.median(cost[kind] for cost in costs):.0f} µs"
            for kind, label in ((Site, "crossdock"), (RabbitMQ, "RabbitMQ"))
            if kind in costs[0]
        )
        print(f"{name}: {medians[name]:,.0f} messages/s ({min(rates):,.0f} to {max(rates):,.0f}); CPU each: {cpu}")
    for way in ("RabbitMQ to crossdock", "crossdock to RabbitMQ"):
        ours = medians[f"{way}, by crossdock"]
        same, within = ours / medians[f"{way}, by RabbitMQ"], ours / medians["within RabbitMQ, by RabbitMQ"]
        print(f"{way}: {same:.2f} of RabbitMQ's shovel on the same way, {within:.2f} of its shovel within one node")


if __name__ == "__main__":
    main()
