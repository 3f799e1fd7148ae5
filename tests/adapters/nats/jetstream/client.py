"""nats-py, with the waits and the raw calls that the tests share."""

import asyncio
import contextlib
import json
import time

import nats
import pytest
from nats.js.errors import APIError

PATIENCE = 30
SECOND = 10**9


@contextlib.asynccontextmanager
async def connect(server, user=None):
    """A JetStream context. `.nc` is its connection, and `.errors` what the server complained of."""
    errors = []

    async def note(error):
        errors.append(str(error))

    login = {"user": user, "password": "secret"} if user else {}
    url = f"nats://127.0.0.1:{server.port('nats')}"
    nc = await nats.connect(url, allow_reconnect=False, error_cb=note, connect_timeout=PATIENCE, **login)
    js = nc.jetstream(timeout=PATIENCE)
    js.nc, js.errors = nc, errors
    try:
        yield js
    finally:
        with contextlib.suppress(OSError, nats.errors.Error):  # the server may have been killed
            await nc.close()


@contextlib.asynccontextmanager
async def filled(server, name, keys="", **config):
    """The stream `name`, with one message on `name.KEY` for each letter. A body is its sequence number."""
    async with connect(server) as js:
        await js.add_stream(name=name, subjects=[f"{name}.>"], **config)
        await fill(js, name, keys)
        yield js


async def fill(js, name, keys, first=1, padding=0):
    bodies = (b"%d" % number + b" " * padding for number in range(first, first + len(keys)))
    acks = [await js.publish_async(f"{name}.{key}", body) for key, body in zip(keys, bodies, strict=True)]
    await asyncio.wait_for(asyncio.gather(*acks), PATIENCE)


async def call(js, subject, request=b""):
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    return json.loads((await js.nc.request(f"$JS.API.{subject}", body, PATIENCE)).data)


async def create(js, stream, **config):
    return await call(js, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})


async def refusal(work):
    with pytest.raises(APIError) as caught:
        await work
    return caught.value


async def pull(js, stream, consumer, request):
    """Sends a pull request as it is, and returns the subscription that hears all its answers."""
    inbox = await js.nc.subscribe(js.nc.new_inbox())
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    await js.nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", body, inbox.subject)
    return inbox


async def take(subscription, count):
    return [await subscription.next_msg(PATIENCE) for _ in range(count)]


async def fetch(js, stream, consumer, count):
    return await take(await pull(js, stream, consumer, {"batch": count}), count)


def numbers(messages):
    return [int(message.data) for message in messages]


def status(message):
    return f"{message.headers['Status']} {message.headers.get('Description', '')}".strip()


async def until(ask, is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done(found := await ask()):
        assert time.monotonic() < deadline, f"the last answer was {found}"
        await asyncio.sleep(0.02)
    return found


async def reaches(js, stream, consumer, **expected):
    def is_done(info):
        return all(getattr(info, field) == value for field, value in expected.items())

    return await until(lambda: js.consumer_info(stream, consumer), is_done)


async def flushed(js):
    """Twice, since nats-py's PING overtakes what it has buffered."""
    for _ in range(2):
        await js.nc.flush(PATIENCE)
