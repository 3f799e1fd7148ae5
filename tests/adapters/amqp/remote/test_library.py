"""What we assume of the inside of aiormq and pamqp. One of these fails when a new version changes it."""

import asyncio
import contextlib
import gc
import itertools
import logging
import time

import pytest

from adapters.amqp import frames
from adapters.amqp.frames import HEARTBEAT_FRAME
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.remote.connection import AmqpClient, Closed
from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.transport.client import Goodbyes
from tests.adapters.link.listeners import serving

NAME = "größe (大きさ)!"
ANSWERS = {
    Method.CONNECTION_START_OK: (Method.CONNECTION_TUNE, 100, 4096, 60),
    Method.CONNECTION_OPEN: (Method.CONNECTION_OPEN_OK, b""),
    Method.CHANNEL_OPEN: (Method.CHANNEL_OPEN_OK, b""),
    Method.QUEUE_DECLARE: (Method.QUEUE_DECLARE_OK, NAME, 7, 2),
    Method.EXCHANGE_DECLARE: (Method.CHANNEL_CLOSE, 404, b"NOT_FOUND", 0),
    Method.CONNECTION_CLOSE: (Method.CONNECTION_CLOSE_OK,),
}
DECLARE_QUEUE = (Method.QUEUE_DECLARE, NAME, True, False, False, False, False, {})
DECLARE_EXCHANGE = (Method.EXCHANGE_DECLARE, NAME, "direct", True, False, False, False, False, {})
UNANSWERED = (Method.BASIC_QOS, 0, 1, False)


class PlayedBroker:
    def __init__(self):
        self.methods, self.heartbeats = {}, 0  # the payload of each method's latest frame
        self.is_asked = asyncio.Event()
        self.writer = None

    async def serve(self, reader, writer):
        self.writer = writer
        await reader.readexactly(len(frames.PROTOCOL_HEADER))
        writer.write(encode_method(0, Method.CONNECTION_START, 0, 9, {"capabilities": {}}, b"PLAIN", b"en_US"))
        while True:
            kind, channel, size = frames.START.unpack(await reader.readexactly(frames.START_BYTES))
            payload = (await reader.readexactly(size + 1))[:-1]
            if kind == frames.HEARTBEAT:
                self.heartbeats += 1
                continue
            self.methods[method := method_of(payload)] = payload
            if method in ANSWERS:
                writer.write(encode_method(channel, *ANSWERS[method]))
            elif method is UNANSWERED[0]:
                self.is_asked.set()
            elif method is Method.CONNECTION_CLOSE_OK:
                return

    def first_argument(self, method):
        return decode_arguments(method, self.methods[method])[0]


@contextlib.asynccontextmanager
async def connected(caplog, vhost="/"):
    """Afterwards, aiormq must have logged nothing and left no task behind."""
    broker, goodbyes, others = PlayedBroker(), Goodbyes(), asyncio.all_tasks()
    async with serving(broker.serve) as port:
        url = RemoteUrl("amqp", "127.0.0.1", port, vhost, "user", "secret")
        client = await AmqpClient(Remote("far", (url,), heartbeat=60), url, goodbyes, "test", set()).open()
        yield broker, client
        client.close()
        await goodbyes.wait()
    if left := asyncio.all_tasks() - others:
        assert not (await asyncio.wait(left, timeout=10))[1]
    assert not caplog.records


async def test_requests_carry_any_name_and_get_their_answers(caplog):
    async with connected(caplog, "a%2Fb/ü") as (broker, client):
        with pytest.raises(Closed, match="NOT_FOUND") as refusal:
            await client.ask(*DECLARE_EXCHANGE)
        answer = await client.ask(*DECLARE_QUEUE)
        assert (refusal.value.code, answer.message_count, answer.consumer_count, client.frame_max) == (404, 7, 2, 4096)
        assert broker.first_argument(Method.QUEUE_DECLARE) == NAME
        assert broker.first_argument(Method.CONNECTION_OPEN) == "a%2Fb/ü"
    assert Method.CONNECTION_CLOSE in broker.methods


async def test_it_neither_sends_heartbeats_nor_misses_them(caplog):
    async with connected(caplog) as (broker, client):
        for hours in range(1, 4):  # our own heartbeat counts ticks, so to it each hour is half a second
            asyncio.get_running_loop().time = lambda hours=hours: time.monotonic() + hours * 3600
            await asyncio.sleep(0.01)
        assert (await client.call(*DECLARE_QUEUE)).message_count == 7
        assert broker.heartbeats == 0


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (None, "the connection was lost"),
        (encode_method(0, Method.CONNECTION_CLOSE, 320, b"CONNECTION_FORCED", 0), "CONNECTION_FORCED"),
        (encode_method(1, Method.CHANNEL_CLOSE, 406, b"PRECONDITION_FAILED", 0), "PRECONDITION_FAILED"),
        (encode_method(1, Method.BASIC_CANCEL, b"tag", True), "cancelled the consumer"),
        (frames.frame(frames.METHOD, 1, b"\xff" * 4), "a method that cannot be read"),
        (encode_method(2, Method.BASIC_QOS_OK) * 30_000, "the connection was lost"),
    ],
    ids=["cut", "closed", "channel closed", "cancelled", "unknown method", "answers to no request"],
)
async def test_an_end_fails_the_open_request_and_is_not_logged(caplog, sent, cause):
    async with connected(caplog) as (broker, client):
        await client.ask(*DECLARE_QUEUE)
        request = asyncio.create_task(client.call(*UNANSWERED))
        await broker.is_asked.wait()
        broker.writer.close() if sent is None else broker.writer.write(sent)
        with pytest.raises(LinkError, match=cause):
            await request
    assert (Method.CONNECTION_CLOSE_OK in broker.methods) == (cause == "CONNECTION_FORCED")


async def test_what_does_not_end_the_connection_is_not_logged_either(caplog):
    async with connected(caplog) as (broker, client):
        await client.ask(*DECLARE_QUEUE)
        request = asyncio.create_task(client.ask(*UNANSWERED))
        await broker.is_asked.wait()
        request.cancel()
        broker.writer.write(encode_method(0, Method.CONNECTION_BLOCKED, b"low on memory") + HEARTBEAT_FRAME)
        broker.writer.write(encode_method(2, Method.BASIC_CANCEL, b"tag", True) + encode_method(9, Method.BASIC_QOS_OK))
        await client.call(*DECLARE_QUEUE)
        assert client.blocked == "the broker blocks publishers: low on memory"


@pytest.mark.parametrize("how", ["cancelled", "cut"])
async def test_a_login_that_ends_at_any_step_leaves_nothing_behind(caplog, how):
    others = asyncio.all_tasks()
    for turns in itertools.count():
        broker, goodbyes = PlayedBroker(), Goodbyes()
        async with serving(broker.serve) as port:
            url = RemoteUrl("amqp", "127.0.0.1", port)
            client = AmqpClient(Remote("far", (url,)), url, goodbyes, "test", set())
            opening = asyncio.create_task(client.open())
            for _ in range(turns):
                await asyncio.sleep(0)
            was_open = opening.done()
            if how == "cancelled":
                opening.cancel()
            elif broker.writer is not None:
                broker.writer.transport.abort()
            with contextlib.suppress(asyncio.CancelledError, LinkError):
                await opening
            client.close()
            await goodbyes.wait()
        if left := asyncio.all_tasks() - others:
            assert not (await asyncio.wait(left, timeout=10))[1], turns
        if was_open:
            break
    gc.collect()  # an exception that nobody took is logged only now
    assert not caplog.records


def test_its_loggers_are_left_alone():
    for name in ("aiormq", "aiormq.connection", "aiormq.channel"):
        logger = logging.getLogger(name)
        assert (logger.filters, logger.level, logger.propagate) == ([], logging.NOTSET, True)
