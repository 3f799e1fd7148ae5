"""A hub of many sites: its memory, also with large messages, and how many bytes cross when few are wanted."""

import argparse
import asyncio
import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import uvloop

from benchmarks.load import Publisher, drive
from benchmarks.usage import peak_mib
from broker.broker import Broker
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity
from broker.model.message import Message
from broker.store.memory import MemoryStore
from gateway.links.manager import Links
from gateway.reload.declare import declare
from gateway.routes import loader
from tests.support import amqp
from tests.support.line import Line
from tests.support.site import Site
from tests.support.wait import wait_until

_EDGE = """
site: {name}
store: memory
remotes: {{hub: "crossdock://127.0.0.1:{port}"}}
queues: {{inbox: {{bind: {{topic: [{wanted}]}}}}}}
federation: {{hub: {{remote: hub, exchange: amq.topic, direction: both}}}}
"""


class _NoLogins:
    async def identify(self, login: Credentials) -> Identity:
        raise Refused(Reason.LOGIN, "an edge has no listener")


async def _run_edges(folder: Path, count: int, port: int, parent: Connection) -> None:
    """Real cores and links, without listeners. Each publishes the bytes that come.

    The answer is always the number of messages that have arrived.
    """
    sessions = []
    for number in range(count):
        file = folder / f"edge-{number}.yaml"
        file.write_text(_EDGE.format(name=f"edge-{number}", port=port, wanted=f'"to/{number}/#", "all/#"'))
        routes = loader.load(file)
        broker = await Broker.open(MemoryStore(), routes.site, routes.limits, routes.vhosts, _NoLogins())
        declare(broker, routes)
        links = Links(broker, routes)
        broker.start()
        links.start()
        sessions.append((links, broker.connect_site("/")))
    while asked := await asyncio.to_thread(parent.recv):
        for _, session in sessions if isinstance(asked, bytes) else ():
            session.publish(Message("amq.topic", b"up.large", asked, persistent=True))
        parent.send(sum(session.depth("inbox").waiting for _, session in sessions))


def _edges(folder: Path, count: int, port: int, parent: Connection) -> None:
    uvloop.run(_run_edges(folder, count, port, parent))


def _publish(hub: Site, key: str, count: int) -> None:
    with Publisher(hub.port("amqp"), key, exchange="amq.topic") as publisher:
        drive(publisher, None, count)


def _start_edges(cleanup: ExitStack, folder: Path, count: int, hub: Site) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    edges = multiprocessing.get_context("spawn").Process(target=_edges, args=(folder, count, hub.port("http"), theirs))
    edges.start()
    cleanup.callback(edges.kill)
    wait_until(lambda: sum(site["connected"] for site in hub.http("GET", "/v1/sites").json()) == count, 300)
    time.sleep(3)  # for the last wants
    return ours


def many_sites(folder: Path, count: int, each: int) -> None:
    with ExitStack() as cleanup:
        hub = cleanup.enter_context(Site(folder / "hub", 'site: hub\nqueues: {up: {bind: {topic: "up/#"}}}'))
        ours = _start_edges(cleanup, folder, count, hub)

        def has_arrived(expected: int) -> bool:
            ours.send(True)
            return bool(ours.recv() == expected)

        process = psutil.Process(hub.pid)
        idle = process.cpu_percent(5)
        _publish(hub, "all.news", each)
        for number in range(count):
            _publish(hub, f"to.{number}.command", each)
        wait_until(lambda: has_arrived(2 * each * count), 600)
        print(f"{count} sites: {2 * each * count:,} deliveries; ", end="")
        print(f"the hub peaked at {peak_mib(hub.pid):.0f} MiB, and idles at {idle:.0f}% of a core")


def bytes_on_the_line(folder: Path, wanted: int, each: int) -> int:
    """Of a hundred topics with equal traffic, the edge wants so many."""
    with ExitStack() as cleanup:
        hub = cleanup.enter_context(Site(folder / f"hub-{wanted}", "site: hub"))
        line = cleanup.enter_context(Line(hub.port("http")))
        topics = ", ".join(f"t/{number}" for number in range(wanted))
        edge = Site(folder / f"edge-{wanted}", _EDGE.format(name="edge", port=line.port, wanted=topics))
        cleanup.enter_context(edge)
        wait_until(lambda: edge.links()["hub"]["state"] == "running")
        time.sleep(0.5)
        for number in range(100):
            _publish(hub, f"t.{number}", each)
        wait_until(lambda: edge.links()["hub"]["moved"] == wanted * each, 300)
        return sum(line.bytes.values())


def large_messages(folder: Path, count: int = 60, size: int = 15 << 20, memory: str = "") -> dict[str, float]:
    """All sites send a message at the same moment. The figures are of the hub."""
    routes = 'site: hub\nqueues: {up: {bind: {topic: "up/#"}}}\n' + (f"limits: {{memory: {memory}}}" if memory else "")
    with ExitStack() as cleanup:
        hub = cleanup.enter_context(Site(folder / "hub", routes))
        edges = _start_edges(cleanup, folder, count, hub)
        figures = {"idle_mib": peak_mib(hub.pid)}
        edges.send(body := os.urandom(size))
        wait_until(lambda: amqp.depth(hub, "up") == count, 600)
        figures["peak_mib"] = peak_mib(hub.pid)
        if amqp.take(hub, "up", 1)[0].body != body:
            raise RuntimeError("a message has not arrived whole")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--each", type=int, default=500, help="messages on each topic")
    parser.add_argument("--large", metavar="MEMORY", help="only 60 large messages at once, with this `limits.memory`")
    parser.add_argument("--mib", type=int, default=15, help="the size of those")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.large:
            print(large_messages(Path(name), size=options.mib << 20, memory=options.large))
            return
        many_sites(Path(name), options.sites, options.each)
        few, everything = (bytes_on_the_line(Path(name), wanted, options.each) for wanted in (1, 100))
    print(f"with 1% wanted, {few:,} bytes cross; with all, {everything:,}: {few / everything:.2%}")


if __name__ == "__main__":
    main()
