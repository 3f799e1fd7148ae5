"""A site with many queues: what an operator's requests cost it, and how long they keep a client waiting."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.load import Publisher, drive
from benchmarks.stalls import Pinger, ask, exact_cpu_seconds
from benchmarks.usage import peak_mib, resident_mib
from tests.support.site import Site

_REQUESTS = [
    ("GET", "/v1/status"),
    ("GET", "/metrics"),
    ("GET", "/api/overview"),
    ("GET", "/api/queues?page=1&sort=messages"),
    ("GET", "/api/queues"),
    ("GET", "/api/bindings?page=1"),
    ("GET", "/v1/parked"),
    ("POST", "/v1/reload"),
]
_AT_ONCE = 2000
_IDLE_SECONDS = 11


def measure(folder: Path, count: int) -> None:
    with Site(folder, "limits: {memory: 4GiB}") as site:
        for start in range(0, count, _AT_ONCE):
            names = range(start, min(start + _AT_ONCE, count))
            queues = [{"vhost": "/", "name": f"device.{number}", "durable": True} for number in names]
            site.http("POST", "/api/definitions", {"queues": queues}, timeout=300)
        with Publisher(site.port("amqp"), "device.0") as publisher:
            drive(publisher, None, 10)
        site.restart()
        made = site.http("GET", "/api/overview").json()["object_totals"]["queues"]
        for path in ("/v1/links", "/metrics", "/v1/parked", "/v1/routes"):  # each loads its part of the program
            site.http("GET", path)
        time.sleep(6)
        used = exact_cpu_seconds(site.pid)
        time.sleep(_IDLE_SECONDS)
        idle = (exact_cpu_seconds(site.pid) - used) / _IDLE_SECONDS
        with Pinger(site.pid, site.port("mqtt")) as pinger:
            time.sleep(6)
        print(f"{made:,} queues: {resident_mib(site.pid):.0f} MiB")
        print(f"  it idles at {idle:.1%} of a core, longest wait {pinger.longest_ms:.0f} ms")
        for method, path in _REQUESTS:
            cost = ask(site.pid, site.port("mqtt"), site.port("http"), method, path)
            print(f"  {cost}; peak so far {peak_mib(site.pid):.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queues", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), parser.parse_args().queues)


if __name__ == "__main__":
    main()
