"""A site with many shovels: what it costs idle, for a message, for a reload that adds one more, and after a cut."""

import argparse
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.stalls import Pinger, ask
from benchmarks.usage import cpu_seconds, resident_mib
from tests.support.line import Line
from tests.support.site import Site
from tests.support.wait import wait_until

_ENDS = {
    "local": "from: {{queue: in.{0}}}, to: {{queue: out.{0}}}",
    "push": "from: {{queue: in.{0}}}, to: {{remote: hub, queue: out.{0}}}",
    "topic": "from: {{topic: in/{0}/#}}, to: {{remote: hub, queue: out.{0}}}",
    "pull": "from: {{remote: hub, queue: in.{0}}}, to: {{queue: out.{0}}}",
    "share": "from: {{remote: hub, queue: in.0}}, to: {{queue: out.0}}",
}
_BUSY = 100  # of the shovels carry the messages, however many there are
_REQUESTS = {
    "first_reload": ("POST", "/v1/reload"),
    "reload": ("POST", "/v1/reload"),
    "status": ("GET", "/v1/status"),
    "links": ("GET", "/v1/links"),
    "metrics": ("GET", "/metrics"),
}


def _routes(way: str, count: int, hub_port: int) -> str:
    remotes = "" if way == "local" else f'remotes: {{hub: "crossdock://127.0.0.1:{hub_port}"}}\n'
    shovels = "".join(f"  move-{number}: {{{_ENDS[way].format(number)}}}\n" for number in range(count))
    return f"site: edge\n{remotes}shovels:\n{shovels}"


def _message_cost(
    exchange: str, source: Site, destination: Site, sites: list[Site], shovels: range, each: int
) -> float:
    """Microseconds of CPU at all the sites."""
    before = sum(cpu_seconds(site.pid) for site in sites)
    for number in shovels:
        with (
            Publisher(source.port("amqp"), f"in.{number}", exchange=exchange) as publisher,
            Consumer(destination.port("amqp"), f"out.{number}") as consumer,
        ):
            drive(publisher, consumer, each)
    return (sum(cpu_seconds(site.pid) for site in sites) - before) / (len(shovels) * each) * 1e6


def _wait_for_links(edge: Site) -> None:
    for _ in range(300):
        if all(link["state"] == "running" for link in edge.links().values()):
            return
        time.sleep(1)  # each look costs the site more than it does to idle
    raise RuntimeError("the links do not all run")


def _mend_a_cut(line: Line, sites: list[Site]) -> dict[str, float]:
    with ExitStack() as stack:
        pingers = [stack.enter_context(Pinger(site.pid, site.port("mqtt"))) for site in sites]
        before, logged = sum(cpu_seconds(site.pid) for site in sites), sites[1].log_size()
        line.reset()
        wait_until(lambda: "linked in" in sites[1].log(logged), 60)
        time.sleep(5)  # asking for the links' states would hold up the pings
    _wait_for_links(sites[0])
    figures = {f"{site.folder.name}_cut_wait_ms": each.longest_ms for site, each in zip(sites, pingers, strict=True)}
    return figures | {"cut_cpu_seconds": sum(cpu_seconds(site.pid) for site in sites) - before}


def measure(folder: Path, way: str, count: int, each: int = 500, seconds: float = 20) -> dict[str, float]:
    """The edge has the shovels. `way` is one of `_ENDS`."""
    with ExitStack() as cleanup:
        hub = None if way == "local" else cleanup.enter_context(Site(folder / "hub", "site: hub"))
        line = None if hub is None else cleanup.enter_context(Line(hub.port("http")))
        hub_port = 0 if line is None else line.port
        edge = cleanup.enter_context(Site(folder / "edge", _routes(way, count, hub_port)))
        sites = [edge] if hub is None else [edge, hub]
        _wait_for_links(edge)
        figures = {"start_cpu_seconds": sum(cpu_seconds(site.pid) for site in sites)}
        source, destination = (sites[-1], edge) if way in ("pull", "share") else (edge, sites[-1])
        exchange, own = "amq.topic" if way == "topic" else "", 1 if way == "share" else count
        _message_cost(exchange, source, destination, sites, range(own), 1)  # so that each has something to keep
        time.sleep(12)  # for what a site does once after its start
        before = [cpu_seconds(site.pid) for site in sites]
        time.sleep(seconds)
        for site, used in zip(sites, before, strict=True):
            figures[f"{site.folder.name}_idle_percent"] = (cpu_seconds(site.pid) - used) / seconds * 100
        figures["edge_mib"] = resident_mib(edge.pid)
        if way != "share":  # that would mix their order
            figures["message_cpu_us"] = _message_cost(exchange, source, destination, sites, range(_BUSY), each)
        for number, (name, request) in enumerate(_REQUESTS.items(), 1):
            if name.endswith("reload"):
                edge.rewrite(_routes(way, count - number if way == "share" else count + number, hub_port))
            answer = ask(edge.pid, edge.port("mqtt"), edge.port("http"), *request)
            _, cpu, wait = re.findall(r"([\d.]+) m?s", answer)
            figures |= {f"{name}_cpu_seconds": float(cpu), f"{name}_wait_ms": float(wait)}
        return figures if line is None else figures | _mend_a_cut(line, sites)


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
                figures = measure(Path(name), way, count, options.each, options.seconds)
            print(f"{count:,} shovels, {way}")
            for figure, value in figures.items():
                print(f"  {figure:<26}{value:9.2f}", flush=True)


if __name__ == "__main__":
    main()
