"""Reading a NATS server's lines, against a scripted server."""

import contextlib

import pytest

from adapters.link.specs import Remote, RemoteUrl
from adapters.nats.codec import Publish, encode_message
from adapters.nats.remote.connection import NatsClient
from adapters.transport.client import Broken, Goodbyes
from tests.adapters.link.listeners import serving

MESSAGES = [
    Publish(b"a", b"", b"", b""),
    Publish(b"form\x0cfeed.\xff", b"7", b"", b"PING\r\nMSG a 0 1\r\n"),
    Publish(b"1", b"", b"NATS/1.0\r\nk: 1\r\nk: 2\r\n\r\n", b"body"),
    Publish(b"1", b"2", b"NATS/1.0 503\r\n\r\n", b""),
]


@contextlib.asynccontextmanager
async def connected():
    async def handle(reader, writer):
        writer.write(b"INFO {}\r\nPONG\r\n")
        await reader.read()

    async with serving(handle) as port:
        url = RemoteUrl("nats", "127.0.0.1", port)
        client = await NatsClient(Remote("far", (url,)), url, Goodbyes(), "us", set()).open()
        try:
            yield client
        finally:
            client.fail(Broken("the test is over"))


async def test_messages_are_read_whole_however_reads_part_them():
    data = b"PING\r\n+OK\r\nINFO {}\r\n".join(
        encode_message(m.subject, b"0", m.reply, m.headers, m.body) for m in MESSAGES
    )
    async with connected() as client:
        heard = []
        client.subscribe(b">", heard.append)
        for step in range(1, len(data) + 1):
            for start in range(0, len(data), step):
                client.data_received(data[start : start + step])
            assert heard == MESSAGES and client.error is None, step
            heard.clear()


@pytest.mark.parametrize("data", [b"HELLO\r\n", b"MSG a 0 many\r\n", b"x" * (2 << 20)], ids=["verb", "size", "endless"])
async def test_what_is_not_nats_ends_the_connection(data):
    async with connected() as client:
        client.data_received(data)
        assert str(client.error) == "the server broke the protocol"
