"""A deep backlog: the memory that it takes, how soon a killed site is back on it, and that it drains in order.

python -m benchmarks.backlog [--count N] [--window N] [--folder PATH]
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.usage import cpu_seconds, peak_mib
from tests.support.site import Site
from tests.support.wait import wait_until

_MIB = 1 << 20
_MOST_MEMORY_MIB = 300
_MOST_RESTART_SECONDS = 10
_EMPTY_MIB = 80


def _store_mib(site: Site) -> float:
    return sum(path.stat().st_size for path in (site.folder / "store").glob("store.db*")) / _MIB


def _move(site: Site, what: str, publisher: Publisher | None, consumer: Consumer | None, count: int) -> float:
    cpu = cpu_seconds(site.pid)
    seconds = drive(publisher, consumer, count)
    cost, peak = (cpu_seconds(site.pid) - cpu) / count * 1e6, peak_mib(site.pid)
    print(f"{what} {count:,} in {seconds:.1f} s at {cost:.1f} µs of CPU each; peak memory {peak:.0f} MiB", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000_000, help="messages of 256 bytes (default: ten million)")
    parser.add_argument("--window", type=int, default=5000, help="unconfirmed messages at a time (default: 5000)")
    parser.add_argument("--folder", help="where to put the store, at about 400 bytes a message")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        closing(Site(Path(folder), "store: store\n", ["amqp"])) as site,
    ):
        with Publisher(site.start().port("amqp"), "backlog", window=options.window) as publisher:
            filling = _move(site, "queued", publisher, None, options.count)
        print(f"the store takes {_store_mib(site):,.0f} MiB")
        site.kill()
        began = time.perf_counter()
        site.start()
        restart = time.perf_counter() - began
        used = f"{cpu_seconds(site.pid):.1f} s of CPU and {peak_mib(site.pid):.0f} MiB"
        print(f"ready {restart:.1f} s after a kill, at {used}")
        with Consumer(site.port("amqp"), "backlog") as consumer:
            draining = _move(site, "drained, in order,", None, consumer, options.count)
        began = time.perf_counter()
        wait_until(lambda: _store_mib(site) < _EMPTY_MIB, 600, "the store to shrink", ignoring=FileNotFoundError)
        print(f"the store is under {_EMPTY_MIB} MiB {time.perf_counter() - began:.1f} s later")
        site.stop()
    if max(filling, draining) >= _MOST_MEMORY_MIB or restart >= _MOST_RESTART_SECONDS:
        sys.exit(f"missed the goal of {_MOST_MEMORY_MIB} MiB and {_MOST_RESTART_SECONDS} s")


if __name__ == "__main__":
    main()
