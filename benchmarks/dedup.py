"""Dedup with very many ids: CPU as they grow, memory, stalls, the start after a kill, and that none is forgotten."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.stalls import Pinger
from benchmarks.usage import cpu_seconds, peak_mib, resident_mib
from tests.support import amqp
from tests.support.build import PROJECT
from tests.support.site import Site

_MARKED = 5000  # ids that are sent first, and again at the end


def _routes(windows: int, at_links: bool, memory: str) -> str:
    text = "site: bench\n" + (f"limits: {{memory: {memory}}}\n" if memory else "")
    if at_links:
        shovel = "  move{0}: {{from: {{queue: in{0}}}, to: {{queue: out{0}}}, dedup: 24h}}\n"
        return text + "shovels:\n" + "".join(map(shovel.format, range(windows)))
    return text + "queues:\n" + "".join(f"  out{at}: {{dedup: 24h}}\n" for at in range(windows))


def _send_marked(site: Site, ends: list[tuple[str, str]]) -> int:
    """Returns how many have passed. The last one to each window has no id, and shows that the rest are through."""
    passed = 0
    for source, destination in ends:
        bodies = amqp.numbered(_MARKED // len(ends))
        amqp.publish(site, source, bodies, ids=[body.decode() for body in bodies])
        amqp.publish(site, source, [b"end"])
        with amqp.channel(site) as channel:
            for _, _, body in channel.consume(destination, auto_ack=True):
                if body == b"end":
                    break
                passed += 1
    return passed


def measure(folder: Path, count: int, windows: int = 1, at_links: bool = False, memory: str = "") -> dict[str, float]:
    """The windows take turns. `cpu_us` is that of the last nine tenths of the ids. Raises if a repeat passes."""
    ends = [(f"{'in' if at_links else 'out'}{at}", f"out{at}") for at in range(windows)]
    figures: dict[str, float] = {}
    with Site(folder, _routes(windows, at_links, memory)) as site:
        marked = _send_marked(site, ends)
        sent, port = 0, site.port("amqp")
        with Pinger(site.pid, site.port("mqtt")) as pinger:
            for name, total in (("first_cpu_us", count // 100), ("early_cpu_us", count // 10), ("cpu_us", count)):
                before, each = cpu_seconds(site.pid), (total - sent) // windows
                for source, destination in ends:
                    with ExitStack() as clients:
                        consumer = clients.enter_context(Consumer(port, destination))
                        drive(clients.enter_context(Publisher(port, source, size=32)), consumer, each)
                figures[name] = (cpu_seconds(site.pid) - before) / (each * windows) * 1e6
                sent += each * windows
        figures |= {"peak_mib": peak_mib(site.pid), "longest_wait_ms": pinger.longest_ms}
        amqp.publish(site, "", [b""], exchange="amq.fanout")  # its confirm follows the last acknowledgements
        site.kill()
        began = time.perf_counter()
        site.start()
        figures |= {"ready_seconds": time.perf_counter() - began, "ready_mib": resident_mib(site.pid)}
        before = cpu_seconds(site.pid)
        with Pinger(site.pid, site.port("mqtt")) as pinger:
            if passed := _send_marked(site, ends):
                raise RuntimeError(f"{passed:,} of the {marked:,} oldest ids passed again")
        figures["repeat_cpu_us"] = (cpu_seconds(site.pid) - before) / marked * 1e6
        figures["repeat_wait_ms"] = pinger.longest_ms
        figures["disk_bytes_an_id"] = sum(path.stat().st_size for path in folder.rglob("store.db*")) / sent
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30_000_000)
    parser.add_argument("--windows", type=int, default=1)
    parser.add_argument("--links", action="store_true", help="the windows are those of shovels, and not of queues")
    parser.add_argument("--memory", default="", help="`limits.memory`")
    parser.add_argument("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for the store")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        figures = measure(Path(folder).resolve(), options.count, options.windows, options.links, options.memory)
    for name, value in figures.items():
        print(f"{name:<18}{value:10.1f}")


if __name__ == "__main__":
    main()
