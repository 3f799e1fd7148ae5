"""A server on a real socket in the test's own process, for rules whose time limits are too long to wait for."""

import asyncio
import contextlib
import math
import threading
import time
from functools import partial

from adapters.transport import tcp
from adapters.transport.connections import Connections
from broker.broker import Broker
from broker.model.identity import Identity
from broker.model.settings import Limits
from broker.store.memory import MemoryStore
from tests.support.web import request


class _Anyone:
    async def identify(self, login):
        return Identity("guest")


class InProcess:
    """Its loop has a thread of its own, so that a test can use clients that block. `skip` moves its clock."""

    def __init__(self):
        self._skipped = 0
        self._listening = tcp.bind("127.0.0.1", 0)
        self._cleanup = contextlib.AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._loop.time = lambda: time.monotonic() + self._skipped
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())

    def serve(self, make_server):
        """`make_server` is given the broker, and returns a protocol's server."""
        accept = partial(self.call(make_server, self.broker).accept, vhost="/")
        self._cleanup.callback(self._run(tcp.serve(self._listening, self.connections, accept)).close)

    def serve_http(self, server):
        self._run(server.start(self._listening))
        self._cleanup.push_async_callback(server.close)

    def port(self, protocol=""):
        return self._listening.getsockname()[1]

    def http(self, *arguments, **options):
        return request(self.port(), *arguments, **options)

    def call(self, function, *arguments):
        """Call it in the server's loop."""

        async def call():
            return function(*arguments)

        return self._run(call())

    def skip(self, seconds):
        self._run(self._skip(seconds))

    def close(self):
        self._run(self._cleanup.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        self.broker = await Broker.open(MemoryStore(), "here", Limits(disk_free=0), ["/"], _Anyone())
        self.broker.start()
        self._cleanup.push_async_callback(self.broker.close)
        self.connections = Connections(self.broker)
        self._cleanup.push_async_callback(self.connections.close)

    async def _skip(self, seconds):
        """One sweep at a time, since a jump would be taken for a stall of the loop, which counts as no silence."""
        for _ in range(math.ceil(seconds / Connections.SWEEP_SECONDS)):
            self._skipped += Connections.SWEEP_SECONDS
            for _ in range(3):  # a timer fires, its task runs, and what that sent is written
                await asyncio.sleep(0)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)
