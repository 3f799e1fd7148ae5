"""What a lone confirmed message of 256 bytes costs: bytes written to the disk, and CPU. It needs Linux."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.load import amqp, jetstream
from benchmarks.load.driving import Pair, drive, pace
from benchmarks.usage import cpu_seconds
from tests.support.build import PROJECT
from tests.support.site import Site
from tests.support.wait import wait_until

_PROTOCOLS = ("amqp", "nats", "http")
_EDGE = """
site: edge
remotes: {{hub: "crossdock://127.0.0.1:{port}"}}
shovels: {{up: {{from: {{queue: out}}, to: {{remote: hub, queue: q}}}}}}
"""
_WORK = {
    "backlog": "AMQP, into a backlog",
    "amqp": "AMQP, consumed",
    "jetstream": "JetStream, consumed",
    "link": "Over a link, consumed",
}


def _written(site: Site) -> int:
    return psutil.Process(site.pid).io_counters().write_bytes


def _measure(work: str, folder: Path, count: int, rate: float) -> str:
    with ExitStack() as cleanup:
        keep = cleanup.enter_context
        sites = [keep(Site(folder / "hub", "site: hub", _PROTOCOLS))]
        if work == "link":
            sites.insert(0, keep(Site(folder / "edge", _EDGE.format(port=sites[0].port("http")), _PROTOCOLS)))
            wait_until(lambda: sites[0].links()["up"]["state"] == "running")
        if work == "jetstream":
            publisher = keep(jetstream.Publisher(sites[0].port("nats"), "q", window=1))
            consumer = keep(jetstream.Consumer(sites[0].port("nats"), "q", window=1))
        else:
            with amqp.Consumer(sites[-1].port("amqp"), "q"):  # declares the queue
                pass
            publisher = keep(amqp.Publisher(sites[0].port("amqp"), "out" if work == "link" else "q", window=1))
            consumer = None if work == "backlog" else keep(amqp.Consumer(sites[-1].port("amqp"), "q", window=1))
        pids = [site.pid for site in sites]
        drive(publisher, consumer, 1)
        before, cpu = [_written(site) for site in sites], cpu_seconds(*pids)
        if consumer is None:
            delay = drive(publisher, None, 1 + count) / count
        else:
            delay = statistics.median(pace([Pair(publisher, consumer, 1)], rate, count / rate))
        cpu = (cpu_seconds(*pids) - cpu) / count
        written = " and ".join(
            f"{(_written(site) - was) / count / 1000:.1f}" for site, was in zip(sites, before, strict=True)
        )
    return f"| {_WORK[work]} | {written} | {cpu * 1e6:,.0f} | {delay * 1000:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_WORK), default=list(_WORK))
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--rate", type=float, default=300, help="a second, where they are consumed")
    parser.add_argument("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for the stores")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("| Work | KB written, at each site | CPU µs | ms |\n|---|---|---|---|")
    for work in options.only:
        with tempfile.TemporaryDirectory(dir=options.out) as folder:
            print(_measure(work, Path(folder).resolve(), options.count, options.rate), flush=True)


if __name__ == "__main__":
    main()
