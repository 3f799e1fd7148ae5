"""Each kind of remote's rate in each direction, and then crossdock's shovel beside RabbitMQ's.

A paused link is resumed and drains a backlog, timed until its own count of messages moved is full. Each message is then
checked at the destination for its body, its order and repeats. Even a paused link takes from MQTT, so that backlog
gathers while the site is suspended. Core NATS keeps none, so from there the link runs while a client publishes. The
servers and their clients are the kits of the tests.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.adapters.link.kit import Kit, kits_by_server
from tests.adapters.link.rig import Leg, Rig
from tests.support.peers import StockMosquitto
from tests.support.site import Site

_POLL_SECONDS = 0.05
_PATIENCE = 60


def _time(leg: Leg, count: int, begin: Callable[[], object]) -> str:
    """Messages a second from `begin` to the last, and the site's CPU microseconds for each."""
    process = psutil.Process(leg.site.pid)
    cpu_before = sum(process.cpu_times()[:2])
    began_at = progressed_at = time.perf_counter()
    begin()
    moved = 0
    while moved < count:
        time.sleep(_POLL_SECONDS)
        before, moved = moved, leg.site.links()[leg.name]["moved"]
        if moved > before:
            progressed_at = time.perf_counter()
        elif time.perf_counter() - progressed_at > _PATIENCE:
            sys.exit(f"{leg.name} stopped at {moved} of {count}: {leg.site.links()[leg.name]}")
    cpu = sum(process.cpu_times()[:2]) - cpu_before
    return f"{count / (progressed_at - began_at):,.0f} messages/s, {cpu / count * 1e6:.0f} µs of the site's CPU each"


def _measure(kit: Kit, is_inbound: bool, folder: Path, options: argparse.Namespace) -> str:
    with closing(Site(folder, protocols=("amqp", "http"))) as site:
        # No line: the proxy would be what gets measured.
        rig = Rig(lambda *_, **__: site, lambda port: SimpleNamespace(port=port), {})
        [leg] = rig.inbound([kit]) if is_inbound else rig.outbound([kit])
        rig.start()
        if is_inbound and not kit.is_lossless:
            publisher = threading.Thread(target=leg.send, args=(options.count, options.size))
            result = _time(leg, options.count, publisher.start)
            publisher.join()
        elif is_inbound and not kit.holds_backlog:
            site.signal(signal.SIGSTOP)
            leg.send(options.count, options.size)
            result = _time(leg, options.count, lambda: site.signal(signal.SIGCONT))
        else:
            site.stop()
            rig.routes["shovels"][leg.name]["paused"] = True
            rig.start(state="paused")
            leg.send(options.count, options.size)
            result = _time(leg, options.count, lambda: site.http("POST", f"/v1/links/{leg.name}/resume"))
        leg.expect_all()
        site.stop()
        return result


def main() -> None:
    servers = kits_by_server()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--size", type=int, default=256, help="body bytes")
    parser.add_argument("--only", choices=list(servers), action="append", help="this server alone; may be repeated")
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ's shovel out")
    options = parser.parse_args()
    chosen = options.only or list(servers)
    for name in chosen:
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            (folder / name).mkdir()
            server = servers[name][0].make_server(folder / name)
            if isinstance(server, StockMosquitto):
                server.config += "\nmax_queued_messages 0\nset_tcp_nodelay true"
                server.config += "\nmax_inflight_messages 1000"  # its default of 20 would be the link's window
            cleanup.enter_context(closing(server)).start()
            for kind in servers[name]:
                for way, is_built in (("from", kind.is_source), ("to", kind.is_destination)):
                    if is_built:
                        with closing(kind(server)) as kit:
                            result = _measure(kit, way == "from", folder / f"{way}-{kind.name}", options)
                        print(f"{way} {kind.name}: {result}", flush=True)
    if "rabbitmq" in chosen and not options.alone:
        sizes = ["--count", str(options.count), "--size", str(options.size)]
        sys.exit(subprocess.run([sys.executable, "-m", "benchmarks.remote_amqp", *sizes]).returncode)


if __name__ == "__main__":
    main()
