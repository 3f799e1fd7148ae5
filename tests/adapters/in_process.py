"""A server on a real socket in the test's own process, for rules whose time limits are too long to wait for."""

import asyncio
import contextlib
import threading
from functools import partial

from adapters.transport import tcp
from adapters.transport.connections import Connections
from tests.broker.rig import Rig
from tests.support.web import request


class InProcess:
    """Its loop has a thread of its own, so that a test can use clients that block. `skip` moves its clock."""

    def __init__(self):
        self.rig = Rig(None)
        self._listening = tcp.bind("127.0.0.1", 0)
        self._cleanup = contextlib.AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())

    def serve(self, make_server):
        """`make_server` is given the broker, and returns a protocol's server."""
        accept = partial(self.call(make_server, self.rig.broker).accept, vhost="/")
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
        self._run(self.rig.skip(seconds))

    def close(self):
        self._run(self._cleanup.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        await self._cleanup.enter_async_context(self.rig)
        self.connections = Connections(self.rig.broker)
        self._cleanup.push_async_callback(self.connections.close)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)
