"""For the tests of links to RabbitMQ: route files, and a client that leaves properties as bytes."""

import asyncio
import contextlib
import socket
import subprocess
import threading
from urllib.parse import quote

import yaml

from adapters.amqp import frames
from adapters.amqp.methods import Method, encode_method
from tests.gateway.links.pairs import link_of


def routes(url, shovels, remote=None, **sections):
    """The remote is `rabbit`, and each shovel is `(from, to)` or `(from, to, settings)`."""
    written = {
        name: {"from": source, "to": to, "retry": {"first": "20ms", "max": "200ms", "attempts": 3}, **dict(*more)}
        for name, (source, to, *more) in shovels.items()
    }
    remotes = {"rabbit": {"url": url, **(remote or {})}, **sections.pop("remotes", {})}
    return yaml.safe_dump({"site": "here", "remotes": remotes, "shovels": written, **sections})


def there(**keys):
    return {"remote": "rabbit", **keys}


def running(site):
    for name in site.links():
        link_of(site, name, state="running")
    return site


def control(rabbitmq, *arguments):
    prefix = rabbitmq.prefix
    env = {
        "PATH": f"{prefix / 'bin'}:/usr/bin:/bin",
        "HOME": str(rabbitmq.folder),
        "ERL_EPMD_PORT": str(rabbitmq.port("epmd")),
        "RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
    }
    command = [prefix / "lib/rabbitmq/sbin/rabbitmqctl", "-n", f"rabbit{rabbitmq.port()}@localhost", *arguments]
    subprocess.run(command, env=env, check=True, capture_output=True, timeout=120)


def new_vhost(rabbitmq, name, **settings):
    """Returns its URL."""
    assert rabbitmq.api("PUT", f"/api/vhosts/{name}", settings).status < 300
    for user in ("admin", "guest"):
        rabbitmq.api("PUT", f"/api/permissions/{name}/{user}", dict.fromkeys(("configure", "write", "read"), ".*"))
    return f"{rabbitmq.url}/{quote(name)}"


@contextlib.contextmanager
def in_front_of(port, tls=None, to_broker=None, from_broker=None):
    """A proxy, which yields its own port. `to_broker` and `from_broker` may change the payload of each method frame."""

    async def copy(reader, writer, change, preamble):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            writer.write(await reader.readexactly(preamble))
            while True:
                kind, channel, size = frames.START.unpack(await reader.readexactly(frames.START_BYTES))
                payload = (await reader.readexactly(size + 1))[:-1]
                writer.write(
                    frames.frame(kind, channel, change(payload) if change and kind == frames.METHOD else payload)
                )
                await writer.drain()

    async def carry(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        preamble = len(frames.PROTOCOL_HEADER)
        await asyncio.gather(copy(reader, far_writer, to_broker, preamble), copy(far_reader, writer, from_broker, 0))

    async def serve():
        async with await asyncio.start_server(carry, sock=listener, ssl=tls):
            await asyncio.to_thread(done.wait)

    listener, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        done.set()
        thread.join()


class RawClient:
    def __init__(self, broker):
        self._socket = socket.create_connection(("127.0.0.1", broker.port("amqp")), timeout=40)
        self._reader = self._socket.makefile("rb")
        self._socket.sendall(frames.PROTOCOL_HEADER)
        self._frame()
        self._call(0, Method.CONNECTION_START_OK, {}, b"PLAIN", b"\0guest\0guest", b"en_US")
        self._socket.sendall(encode_method(0, Method.CONNECTION_TUNE_OK, 8, frames.MAX_FRAME, 0))
        self._call(0, Method.CONNECTION_OPEN, "/", b"", False)
        self._call(1, Method.CHANNEL_OPEN, b"")
        self._call(1, Method.CONFIRM_SELECT, False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reader.close()
        self._socket.close()

    def publish(self, queue, properties, body):
        parts = [encode_method(1, Method.BASIC_PUBLISH, "", queue.encode(), False, False)]
        frames.add_content(parts, 1, properties, body, frames.MAX_FRAME)
        self._socket.sendall(b"".join(parts))
        answer = self._frame()
        assert int.from_bytes(answer[:4]) == Method.BASIC_ACK, answer

    def get(self, queue):
        """The properties and the body, which must not be empty. None if no message waits."""
        if int.from_bytes(self._call(1, Method.BASIC_GET, queue, True)[:4]) == Method.BASIC_GET_EMPTY:
            return None
        return self._frame()[frames.HEADER_FIELDS_BYTES :], self._frame()

    def _call(self, channel, method, *values):
        self._socket.sendall(encode_method(channel, method, *values))
        return self._frame()

    def _frame(self):
        _, _, size = frames.START.unpack(self._reader.read(frames.START_BYTES))
        return self._reader.read(size + 1)[:-1]
