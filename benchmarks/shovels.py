"""A site with many shovels: what it costs idle, for a message, and for a reload that adds one more."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.stalls import Pinger, ask, exact_cpu_seconds
from benchmarks.usage import resident_mib
from tests.support.site import Site
from tests.support.wait import wait_until

_ENDS = {
    "local": "from: {{queue: in.{0}}}, to: {{queue: out.{0}}}",
    "push": "from: {{queue: in.{0}}}, to: {{remote: hub, queue: out.{0}}}",
    "topic": "from: {{topic: in/{0}/#}}, to: {{remote: hub, queue: out.{0}}}",
    "pull": "from: {{remote: hub, queue: in.{0}}}, to: {{queue: out.{0}}}",
}
_BUSY = 100  # of the shovels carry the messages, however many there are


def _routes(way: str, count: int, hub_port: int) -> str:
    remotes = "" if way == "local" else f'remotes: {{hub: "crossdock://127.0.0.1:{hub_port}"}}\n'
    shovels = "".join(f"  move-{number}: {{{_ENDS[way].format(number)}}}\n" for number in range(count))
    return f"site: edge\n{remotes}shovels:\n{shovels}"


def _message_cost(
    exchange: str, source: Site, destination: Site, sites: list[Site], shovels: range, each: int
) -> float:
    """Microseconds of CPU at all the sites."""
    before = sum(exact_cpu_seconds(site.pid) for site in sites)
    for number in shovels:
        with (
            Publisher(source.port("amqp"), f"in.{number}", exchange=exchange) as publisher,
            Consumer(destination.port("amqp"), f"out.{number}") as consumer,
        ):
            drive(publisher, consumer, each)
    return (sum(exact_cpu_seconds(site.pid) for site in sites) - before) / (len(shovels) * each) * 1e6


def measure(folder: Path, way: str, count: int, each: int, seconds: float) -> None:
    with ExitStack() as cleanup:
        hub = None if way == "local" else cleanup.enter_context(Site(folder / "hub", "site: hub"))
        hub_port = 0 if hub is None else hub.port("http")
        edge = cleanup.enter_context(Site(folder / "edge", _routes(way, count, hub_port)))
        sites = [edge] if hub is None else [edge, hub]
        wait_until(lambda: all(link["state"] == "running" for link in edge.links().values()), 300)
        source, destination = (sites[-1], edge) if way == "pull" else (edge, sites[-1])
        exchange = "amq.topic" if way == "topic" else ""
        _message_cost(exchange, source, destination, sites, range(count), 1)  # so that each has something to keep
        time.sleep(12)  # for what a site does once after its start
        with ExitStack() as pingers:
            before = [exact_cpu_seconds(site.pid) for site in sites]
            time.sleep(seconds)
            idle = [(exact_cpu_seconds(site.pid) - used) / seconds for site, used in zip(sites, before, strict=True)]
            waits = [pingers.enter_context(Pinger(site.pid, site.port("mqtt"))) for site in sites]
            time.sleep(6)
        print(f"{count:,} shovels, {way}: {resident_mib(edge.pid):.0f} MiB")
        for site, share, pinger in zip(sites, idle, waits, strict=True):
            print(f"  the {site.folder.name} idles at {share:.1%} of a core, longest wait {pinger.longest_ms:.0f} ms")
        cost = _message_cost(exchange, source, destination, sites, range(_BUSY), each)
        print(f"  a message: {cost:.0f} µs")
        for number, (method, path) in enumerate(
            [("POST", "/v1/reload")] * 2 + [("GET", "/v1/status"), ("GET", "/v1/links"), ("GET", "/metrics")], 1
        ):
            edge.rewrite(_routes(way, count + number, hub_port))
            print(" ", ask(edge.pid, edge.port("mqtt"), edge.port("http"), method, path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shovels", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--ways", nargs="+", choices=list(_ENDS), default=list(_ENDS))
    parser.add_argument("--each", type=int, default=500, help=f"messages through each of {_BUSY} shovels")
    parser.add_argument("--seconds", type=float, default=20, help="of idling")
    options = parser.parse_args()
    for way in options.ways:
        for count in options.shovels:
            with tempfile.TemporaryDirectory() as name:
                measure(Path(name), way, count, options.each, options.seconds)


if __name__ == "__main__":
    main()
