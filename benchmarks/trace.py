"""What the record of recent messages costs: CPU for each message with and without it, and a search."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.load import Consumer, Publisher, drive
from benchmarks.usage import cpu_seconds
from tests.support.site import Site

_WITHOUT = """
from broker.runtime.trace_log import TraceLog
TraceLog.arrived = TraceLog.note_entries = lambda *_: None
import gateway.__main__
"""


def _run(count: int, window: int, has_record: bool) -> tuple[float, float]:
    """Microseconds of CPU for each message, and milliseconds for a search."""
    launcher = ("-m", "gateway") if has_record else ("-c", _WITHOUT)
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), "site: bench", launcher=launcher) as site:
        port = site.port("amqp")
        with Consumer(port, "q") as consumer, Publisher(port, "q", window=window) as publisher:
            before = cpu_seconds(site.pid)
            drive(publisher, consumer, count)
            cost = (cpu_seconds(site.pid) - before) / count * 1e6
        site.http("GET", "/v1/trace/first")
        began = time.perf_counter()
        assert site.http("GET", "/v1/trace/absent").status == 200
        return cost, (time.perf_counter() - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300_000)
    parser.add_argument("--window", type=int, default=1000, help="unconfirmed messages; 1 gives each its own commit")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    runs = [[_run(options.count, options.window, on) for on in (False, True)] for _ in range(options.runs)]
    for index, name in enumerate(("without the record", "with it")):
        costs = [run[index][0] for run in runs]
        print(f"{name}: {statistics.median(costs):.2f} µs a message ({min(costs):.2f} to {max(costs):.2f})")
    print(f"a search: {statistics.median(run[1][1] for run in runs):.0f} ms")


if __name__ == "__main__":
    main()
