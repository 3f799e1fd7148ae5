"""What we assume of nats-py. These fail when it changes under `library.py`."""

import asyncio
import json

from adapters.link.specs import Remote, RemoteUrl
from adapters.nats.remote.library import LoginClient, LoginSocket
from tests.support.ports import free_port


async def test_it_logs_in_on_our_socket_and_leaves_neither_a_task_nor_a_byte_taken():
    written, url = [], RemoteUrl("nats", "127.0.0.1", free_port(), user="ann", password="secret")
    socket = LoginSocket(written.append, None)
    socket.reader.feed_data(b'INFO {"max_payload":77,"headers":true}\r\nPONG\r\nPING\r\n')
    assert await LoginClient(Remote("far", (url,)), socket).run(url, "us", is_tls_first=False) == 77
    connect, ping = written
    wanted = {"user": "ann", "pass": "secret", "name": "us", "headers": True, "no_responders": True, "verbose": False}
    assert json.loads(connect.removeprefix(b"CONNECT ")).items() >= wanted.items() and ping == b"PING\r\n"
    assert len(asyncio.all_tasks()) == 1 and await socket.reader.read(100) == b"PING\r\n"


async def test_it_turns_to_tls_before_the_password_and_what_came_in_the_clear_is_dropped():
    events, url = [], RemoteUrl("nats", "127.0.0.1", free_port(), user="ann", password="secret")

    async def start_tls(context):
        events.append(context.check_hostname)
        socket.reader.feed_data(b"PONG\r\n")

    socket = LoginSocket(lambda data: events.append(data[:4]), start_tls)
    socket.reader.feed_data(b"INFO {\"tls_required\":true}\r\n-ERR 'forged'\r\n")
    await LoginClient(Remote("far", (url,)), socket).run(url, "us", is_tls_first=False)
    assert events == [True, b"CONN", b"PING"]
