"""A small site, with an MQTT listener and one link to another site: its time until ready, and its memory when idle."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.usage import cpu_seconds, resident_mib
from tests.support.site import Site
from tests.support.wait import wait_until

_EDGE = """
site: edge
remotes: {{hub: "crossdock://127.0.0.1:{port}"}}
shovels: {{up: {{from: {{topic: "sensors/#"}}, to: {{remote: hub, queue: readings}}}}}}
"""


def _start(folder: Path, hub: Site, protocols: list[str]) -> tuple[float, float, float]:
    edge = Site(folder, _EDGE.format(port=hub.port("http")), protocols)
    try:
        began = time.perf_counter()
        edge.spawn()
        while "is ready" not in edge.log():
            assert edge.is_running, edge.log()
            time.sleep(0.005)
        took, used = time.perf_counter() - began, cpu_seconds(edge.pid)
        wait_until(lambda: any(site["connected"] for site in hub.http("GET", "/v1/sites").json()))
        time.sleep(2)
        return took, used, resident_mib(edge.pid)
    finally:
        edge.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, Site(Path(name, "hub"), "site: hub") as hub:
        for protocols in (["mqtt"], ["mqtt", "http"]):
            figures = [_start(Path(name, f"{len(protocols)}-{run}"), hub, protocols) for run in range(runs)]
            took, used, memory = map(statistics.median, zip(*figures, strict=True))
            print(f"{' and '.join(protocols)}: ready in {took:.2f} s, with {used:.2f} s of CPU; {memory:.1f} MiB")


if __name__ == "__main__":
    main()
