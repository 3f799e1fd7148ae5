"""Ends of the NATS and STOMP adapters, run without a link around them, so that a test decides when to settle."""

import asyncio
import contextlib
import ssl
import subprocess
import time
from urllib.parse import urlsplit

from adapters.kinds import KINDS
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Delivery
from adapters.link.specs import Remote, RemoteUrl
from adapters.stomp.remote.connector import StompConnector
from adapters.stomp.remote.source import StompSource
from broker.model.drops import Drops
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral


class Marks(dict):
    set = dict.__setitem__


class Ear:
    """The listener of a source or a destination."""

    def __init__(self):
        self.deliveries, self.taken, self.nacks, self.pushbacks = [], [], [], []
        self.error = None

    @property
    def bodies(self):
        return [delivery.message.body for delivery in self.deliveries]

    @property
    def serials(self):
        return [delivery.serial for delivery in self.deliveries]

    def arrived(self, deliveries):
        self.deliveries += deliveries

    def answered(self, taken, nacks=()):
        self.taken += taken
        self.nacks += nacks

    def pushed_back(self, pushback):
        self.pushbacks.append(pushback)

    def progressed(self):
        pass

    def failed(self, error):
        assert self.error is None, "it failed twice"
        self.error = error

    async def until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            state = f"{len(self.deliveries)} arrived, {len(self.taken)} taken, {self.nacks}, {self.error!r}"
            assert time.monotonic() < deadline, state
            await asyncio.sleep(0.005)

    async def expect(self, count):
        await self.until(lambda: len(self.deliveries) >= count)

    async def failure(self):
        await self.until(lambda: self.error)
        return self.error


class BareStomp(StompConnector):
    """Its sources store nothing, which would take a site."""

    def source(self, spec):
        return StompSource(self._state, spec)


class Bench:
    def __init__(self, kind, url, unasked_bytes=32 << 20, **settings):
        parts = urlsplit(url)
        is_secure = any(parts.scheme == scheme.tls_name for each in KINDS for scheme in each.schemes)
        login = parts.username, parts.password
        address = RemoteUrl(parts.scheme, parts.hostname, parts.port, "/", *login, is_secure=is_secure)
        self.local_site = LocalSite("here", Drops(), Marks(), {}, unasked_bytes=lambda: unasked_bytes)
        self.connector = kind(Remote("far", (address,), **settings), self.local_site)
        self._ends = []

    async def source(self, spec, set_credit=True):
        end, ear = self.connector.source(spec), Ear()
        self._ends.append(end)
        await end.open(ear)
        if set_credit:
            end.set_credit(spec.window)
        return end, ear

    async def destination(self, spec):
        end, ear = self.connector.destination(spec), Ear()
        self._ends.append(end)
        ear.destination_info = await end.open(ear, "store", [])
        return end, ear

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for end in self._ends:
            end.close()
        await asyncio.wait_for(self.connector.close(), 30)


def delivery(serial, key, body=b"x", id=None, headers=None, address="", **fields):
    properties = encode_neutral(Properties(headers=headers)) if headers else b""
    message = Message("", key.encode(), body, 0, properties, id or b"%d" % serial, True, **fields)
    return Delivery(serial, message, 0, address.encode())


async def watched_for(end, seconds):
    """Returns once the heartbeat of the end's connection has counted that many more seconds, or has given up."""
    heartbeat = end.connection._heartbeat
    ticks = heartbeat._ticks + seconds / heartbeat._tick_seconds
    while heartbeat._ticks < ticks and end.connection.error is None:
        await asyncio.sleep(0.005)


def make_certificate(folder):
    """Signed by itself, for 127.0.0.1."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return cert, key


@contextlib.asynccontextmanager
async def serving(handle, certificate=None):
    """The port of a loopback server that runs `handle(reader, writer)` for each connection."""
    context, tasks = None, []
    if certificate:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*certificate)

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await handle(reader, writer)

    def accept(reader, writer):
        tasks.append(asyncio.create_task(serve(reader, writer)))

    with contextlib.closing(await asyncio.start_server(accept, "127.0.0.1", 0, ssl=context)) as server:
        yield server.sockets[0].getsockname()[1]
    for task in tasks:
        task.cancel()
