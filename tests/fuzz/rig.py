"""A whole site within this process: a memory store, virtual time, and transports that are no sockets."""

import asyncio
import functools
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from adapters.transport.connections import Connections
from adapters.transport.tcp import TcpTransport
from broker.broker import Broker
from broker.store.memory import MemoryStore
from gateway.auth.authenticator import Authenticator
from gateway.links.manager import Links
from gateway.listeners.manager import make_servers
from gateway.reload.declare import declare
from gateway.routes import loader
from gateway.routes.model import Protocol
from tests.simulation.loop import VirtualLoop

ROUTES = """
site: hub
store: memory
users:
  u: {password: p, role: admin, sites: "*"}
exchanges:
  once: {type: topic, dedup: 1h}
queues:
  q: {bind: {topic: "#"}}
  copy: {bind: {topic: "#"}}
  dead: {}
streams:
  s: {bind: {topic: "s/#"}}
"""


class Loop(VirtualLoop):
    def run_in_executor(self, executor, work, *arguments):
        async def run():
            return work(*arguments)

        return self.create_task(run())

    def _write_to_self(self):
        """There is no selector to wake."""

    def raise_lost_errors(self):
        """Of tasks that nobody waited for. asyncio would log them only when they are collected."""
        lost = [task for task in self._tasks if task.done() and task._log_traceback]
        self._tasks = [task for task in self._tasks if not task.done()]
        for task in lost:
            task.result()


@contextmanager
def fresh_loop():
    loop = Loop()
    try:
        yield loop
        loop.raise_lost_errors()
    finally:
        loop.unwind()


class Transport(asyncio.Transport):
    def __init__(self, protocol, on_write=None, host="127.0.0.1"):
        peer, own = (host, 1), ("127.0.0.1", 2)
        socket = SimpleNamespace(
            setsockopt=self._ignore, fileno=lambda: -1, getpeername=lambda: peer, getsockname=lambda: own
        )
        super().__init__({"peername": peer, "sockname": own, "socket": socket})
        self.written = bytearray()
        self.on_write = on_write or self.written.extend
        self.on_close = lambda: None
        self._protocol, self._is_closing = protocol, False
        self._loop = asyncio.get_running_loop()

    def open(self):
        self._protocol.connection_made(self)
        return self

    def feed(self, data):
        if data and not self._is_closing:
            self._protocol.data_received(data)

    def write(self, data):
        if not self._is_closing:
            self.on_write(bytes(data))

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            self._loop.call_soon(lambda: self._protocol.connection_lost(None))
            self._loop.call_soon(self.on_close)

    def is_closing(self):
        return self._is_closing

    def set_protocol(self, protocol):
        self._protocol = protocol

    def get_write_buffer_size(self):
        return 0

    def _ignore(self, *arguments, **options):
        pass

    abort = write_eof = close
    pause_reading = resume_reading = set_write_buffer_limits = can_write_eof = _ignore


@functools.cache
def routes_of(text):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "routes.yaml")).write_text(text)
        return loader.load(file, {})


async def start(text=ROUTES, store=None, dial=None):
    routes, store = routes_of(text), store or MemoryStore()
    authenticator = Authenticator(routes)
    broker = await Broker.open(store, routes.site, routes.limits, routes.vhosts, authenticator, False)
    declare(broker, routes)
    links, servers = Links(broker, routes, dial), make_servers(broker)
    authenticator.attach(broker, servers[Protocol.MQTT].end_sessions)
    broker.start()
    site = SimpleNamespace(
        routes=routes,
        store=store,
        broker=broker,
        authenticator=authenticator,
        links=links,
        connections=Connections(broker),
        servers=servers,
    )
    links.start()
    return site


def check(site):
    if site.broker.failure.done():
        raise site.broker.failure.result()


async def stop(site):
    await site.links.close()
    await site.connections.close()
    for server in site.servers.values():
        server.close()
    check(site)
    await site.broker.close()


def connect(site, protocol, on_write=None):
    accept = functools.partial(site.servers[Protocol(protocol)].accept, vhost="/")
    return Transport(TcpTransport(site.connections, accept), on_write).open()


async def feed(transport, steps, random):
    """In random splits, and now and then without waiting for an answer."""
    for step in steps:
        cuts = sorted(random.randint(0, len(step)) for _ in range(random.choice((0, 0, 1, 3))))
        for begin, end in zip([0, *cuts], [*cuts, len(step)], strict=True):
            transport.feed(step[begin:end])
        if random.random() < 0.8:
            await asyncio.sleep(0.01)
