"""The request that opens a connection to another site, and what a link says of each wrong answer."""

import asyncio

import pytest

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.site.remote.descriptor import SiteOptions
from adapters.site.websocket import dial


async def dial_one_that_answers(answer, **headers):
    """Returns the lines of the request, and the link's error."""
    lines = []

    async def serve(reader, writer):
        lines.extend((await reader.readuntil(b"\r\n\r\n")).decode().splitlines())
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = RemoteUrl("crossdock", *server.sockets[0].getsockname())
        with pytest.raises(LinkError) as caught:
            await dial(Remote("hq", (url,), options=SiteOptions(headers=headers)), url)
    return lines, str(caught.value)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (b"", "the connection was lost"),
        (b"AMQP\0\0\x09\x01\r\n", "the answer is not HTTP"),
        (b"AMQP\0\0\x09\x01", "the answer is not HTTP"),
        (b"HTTP/1.1 101 Switching Protocols\r\nUpgr", "the connection was lost"),
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "HTTP 404 at /link; is this a site's"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n<html>", "HTTP 502 at /link"),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", "the answer is not a WebSocket"),
    ],
)
async def test_a_wrong_answer_is_named(answer, said):
    assert said in (await dial_one_that_answers(answer))[1]


async def test_the_remotes_headers_replace_the_usual_ones():
    lines, _ = await dial_one_that_answers(b"", **{"host": "hq.example", "User-Agent": "edge", "X-Key": "k"})
    given = [line for line in lines if line.lower().startswith(("host", "user-agent", "x-key"))]
    assert given == ["Host: hq.example", "User-Agent: edge", "X-Key: k"]
