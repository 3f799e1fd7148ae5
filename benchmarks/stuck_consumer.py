"""A publisher outruns an absent or stuck consumer. Memory must stay under its limit, and other clients must go on.

python -m benchmarks.stuck_consumer [--seconds 60] [--memory 256] [CASE ...]
"""

import argparse
import contextlib
import json
import select
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.load import Consumer, Publisher, drive
from tests.support.site import Site

CASES = {
    "absent": "no consumer",
    "deaf": "a consumer without acknowledgements that reads nothing",
    "hoarding": "a consumer without a prefetch limit that reads everything and acknowledges nothing",
}
_MIB = 1 << 20


def _flood(publisher: Publisher, hoarder: Consumer | None, stop: threading.Event) -> None:
    publisher.socket.setblocking(False)
    while not stop.is_set():
        publisher.fill(1 << 60)
        reading = [publisher, hoarder] if hoarder else [publisher]
        readable, writable, _ = select.select(reading, [publisher] if publisher.unsent else [], [], 0.1)
        if writable:
            del publisher.unsent[: publisher.socket.send(publisher.unsent)]
        for client in readable:
            client.read()  # The hoarder's acknowledgements are never sent.


def measure(case: str, seconds: float, memory_mib: int, size: int) -> dict[str, object]:
    with contextlib.ExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory()))
        site = parts.enter_context(Site(folder, f"limits: {{memory: {memory_mib}MiB}}", ["amqp"]))
        port, process = site.port("amqp"), psutil.Process(site.pid)
        stuck = None
        if case != "absent":
            stuck = parts.enter_context(Consumer(port, "flood", window=0, durable=case == "hoarding"))
            stuck.socket.sendall(stuck.unsent)
        publisher = parts.enter_context(Publisher(port, "flood", size=size, window=10_000))
        sender, receiver = parts.enter_context(Publisher(port, "other")), parts.enter_context(Consumer(port, "other"))
        stop = threading.Event()
        flood = threading.Thread(target=_flood, args=(publisher, stuck if case == "hoarding" else None, stop))
        flood.start()
        trips: list[float] = []
        peak, end = 0, time.monotonic() + seconds
        try:
            while time.monotonic() < end:
                assert flood.is_alive(), "the publisher failed"
                trips.append(drive(sender, receiver, len(trips) + 1, patience=10))
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
        finally:
            stop.set()
            flood.join()
    trips.sort()
    return {
        "case": case,
        "seconds": seconds,
        "confirmed": publisher.confirmed,
        "body_bytes": size,
        "limit_mib": memory_mib,
        "peak_mib": round(peak / _MIB),
        "under_limit": peak < memory_mib * _MIB,
        "other_trips": len(trips),
        "other_median_ms": round(trips[len(trips) // 2] * 1000),
        "other_worst_ms": round(trips[-1] * 1000),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="; ".join(f"{a}: {b}" for a, b in CASES.items()))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--memory", type=int, default=256, help="limits.memory, in MiB")
    parser.add_argument("--size", type=int, default=256, help="of a body, in bytes")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    passed = True
    for case in options.cases or CASES:
        result = measure(case, options.seconds, options.memory, options.size)
        print(json.dumps(result), flush=True)
        passed = passed and bool(result["under_limit"])
    sys.exit(0 if passed else "memory went past its limit")


if __name__ == "__main__":
    main()
