"""A short answer takes one write, and so one packet, and is the same as the one that uvicorn would make."""

import asyncio

from uvicorn.server import ServerState

from adapters.http.server.limits import RequestLimits
from adapters.http.server.server import IDLE_SECONDS, HttpConnection, HttpServer
from gateway.node.http_app import make_app
from gateway.routes.model import Protocol
from tests.fuzz import rig
from tests.gateway.in_process import on_virtual_time, start

PUBLISH = b"POST /v1/queues/q HTTP/1.1\r\nIdempotency-Key: k\r\nContent-Length: 1\r\n%b\r\nx"


@on_virtual_time
async def test_a_publish_is_confirmed_in_one_write_and_its_idle_connection_still_ends():
    site = await start("store: memory\nqueues: {q: }")
    listener = next(each for each in site.routes.listeners if each.protocol is Protocol.HTTP)
    app = make_app(site, listener, dict.fromkeys(Protocol), RequestLimits(site.request_limits.connections))

    async def publish(request):
        writes, connection = [], HttpConnection(HttpServer(app)._server.config, ServerState(), {})
        transport = rig.Transport(connection, writes.append).open()
        transport.feed(request)
        await asyncio.sleep(1)
        return transport, writes

    _, by_uvicorn = await publish(PUBLISH % b"Connection: close\r\n")
    transport, writes = await publish(PUBLISH % b"" * 2)
    assert len(by_uvicorn) == 2 and by_uvicorn[0].startswith(b"HTTP/1.1 202")
    assert writes == [b"".join(by_uvicorn).replace(b"connection: close\r\n", b"")] * 2
    await asyncio.sleep(IDLE_SECONDS - 5)
    assert not transport.is_closing()
    await asyncio.sleep(10)
    assert transport.is_closing()
