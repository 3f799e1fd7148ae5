"""A dedup window with very many ids: CPU as it grows, memory, stalls, and the start after a kill."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.usage import cpu_seconds, longest_wait, peak_mib, resident_mib
from tests.support import amqp
from tests.support.build import PROJECT
from tests.support.site import Site

_ROUTES = "site: bench\nqueues: {q: {dedup: 24h}}"
_MARKED = 5000  # ids that are sent first, and again at the end


def _send_marked(site: Site) -> float:
    began = time.perf_counter()
    with amqp.channel(site) as channel:
        for number in range(_MARKED):
            channel.basic_publish("", "q", b"marked", amqp.pika.BasicProperties(message_id=f"marked-{number}"))
        channel.confirm_delivery()
        channel.basic_publish("amq.fanout", "", b"")
    return time.perf_counter() - began


def _purge(site: Site) -> None:
    with amqp.channel(site) as channel:
        channel.queue_purge("q")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30_000_000)
    parser.add_argument("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for the store")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out) as folder, Site(Path(folder).resolve(), _ROUTES) as site:
        _send_marked(site)
        _purge(site)
        sent, port = 0, site.port("amqp")
        with (
            Consumer(port, "q") as consumer,
            Publisher(port, "q", size=32) as publisher,
            longest_wait(lambda: site.http("GET", "/healthz")) as waits,
        ):
            for count in (options.count // 100, options.count // 10, options.count):
                before = cpu_seconds(site.pid)
                drive(publisher, consumer, count)
                cost, sent = (cpu_seconds(site.pid) - before) / (count - sent) * 1e6, count
                print(f"up to {count:,} ids: {cost:.1f} µs a message, {peak_mib(site.pid):.0f} MiB at most", flush=True)
        print(f"another client waited {max(waits) * 1000:.0f} ms at most")
        site.kill()
        began = time.perf_counter()
        site.start()
        print(f"after a kill: ready in {time.perf_counter() - began:.1f} s, with {resident_mib(site.pid):.0f} MiB")
        _purge(site)
        seconds = _send_marked(site)
        print(f"the {_MARKED:,} oldest ids again: {amqp.depth(site, 'q')} passed, in {seconds:.1f} s")
        print(f"on disk: {sum(path.stat().st_size for path in Path(folder).rglob('store.db*')) / sent:.0f} bytes an id")


if __name__ == "__main__":
    main()
