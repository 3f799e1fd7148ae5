"""Reading a NATS server's lines, against a scripted server."""

import contextlib
from unittest.mock import Mock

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


NOT_NATS = {
    "verb": b"HELLO\r\n",
    "size": b"MSG a 0 many\r\n",
    "endless line": b"x" * (2 << 20),
    "endless body": b"MSG a 0 999999999999\r\n",
    "headers beyond the message": b"HMSG a 0 20 2\r\nab\r\nMSG other 0 1\r\nx\r\n",
    "body beyond its size": b"MSG a 0 1\r\nabcPING\r\n",
}


@pytest.mark.parametrize("data", NOT_NATS.values(), ids=NOT_NATS)
async def test_what_is_not_nats_ends_the_connection(data):
    async with connected() as client:
        heard = []
        client.subscribe(b">", heard.append)
        client.data_received(data)
        assert str(client.error) == "the server broke the protocol" and not heard


async def test_a_denied_inbox_reads_the_same_on_every_connection():
    """Or a failing link would log each try."""
    async with connected() as client:
        errors = []
        client.owner = Mock(denied=lambda _, error: errors.append(str(error)))
        client.data_received(b"-ERR 'Permissions Violation for Subscription to \"%b.api.*\"'\r\n" % client.inbox)
        assert errors == ['the server says: permissions violation for subscription to "_INBOX.crossdock.api.*"']
