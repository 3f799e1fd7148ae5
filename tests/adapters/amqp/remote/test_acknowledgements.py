"""Acknowledgements are withheld while a source changes its consumer. None is lost, and none goes early."""

import asyncio
import contextlib

import pytest

from adapters.amqp import frames
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.remote.connection import ReconnectState
from adapters.amqp.remote.source import QueueSource
from adapters.link.checkpoints import LocalSite
from adapters.link.specs import Remote, RemoteUrl, SourceSpec
from broker.model.drops import Drops
from tests.adapters.link.listeners import Ear, Marks, serving

ANSWERS = {
    Method.CONNECTION_START_OK: (Method.CONNECTION_TUNE, 100, 4096, 60),
    Method.CONNECTION_OPEN: (Method.CONNECTION_OPEN_OK, b""),
    Method.CHANNEL_OPEN: (Method.CHANNEL_OPEN_OK, b""),
    Method.QUEUE_DECLARE: (Method.QUEUE_DECLARE_OK, "q", 0, 0),
    Method.BASIC_QOS: (Method.BASIC_QOS_OK,),
    Method.CONNECTION_CLOSE: (Method.CONNECTION_CLOSE_OK,),
}
FIRST = b"crossdock-1"


class PlayedQueue:
    """Gives its first consumer one message. `events` has the acknowledgements, that consumer's cancel, and the end."""

    def __init__(self, is_quorum):
        self.is_quorum, self.events = is_quorum, []

    async def serve(self, reader, writer):
        await reader.readexactly(len(frames.PROTOCOL_HEADER))
        writer.write(encode_method(0, Method.CONNECTION_START, 0, 9, {"capabilities": {}}, b"PLAIN", b"en_US"))
        while True:
            kind, channel, size = frames.START.unpack(await reader.readexactly(frames.START_BYTES))
            payload = (await reader.readexactly(size + 1))[:-1]
            if kind == frames.METHOD:
                method = method_of(payload)
                writer.writelines(self._answer(channel, method, decode_arguments(method, payload)))

    def _answer(self, channel, method, arguments):
        parts = [encode_method(channel, *ANSWERS[method])] if method in ANSWERS else []
        if method is Method.BASIC_CONSUME:
            _, tag, _, _, is_exclusive, *_ = arguments
            if is_exclusive and not self.is_quorum:
                return [encode_method(channel, Method.CHANNEL_CLOSE, 403, b"in exclusive use", 0)]
            parts.append(encode_method(channel, Method.BASIC_CONSUME_OK, tag))
            if tag == FIRST:
                parts.append(encode_method(channel, Method.BASIC_DELIVER, tag, 1, False, "", b"q"))
                frames.add_content(parts, channel, b"\0\0", b"body", frames.MAX_FRAME)
        elif method is Method.BASIC_CANCEL:
            tag, is_unanswered = arguments
            if tag == FIRST:
                self.events.append("cancel")
            if not is_unanswered:
                parts.append(encode_method(channel, Method.BASIC_CANCEL_OK, tag))
        elif method is Method.BASIC_ACK:
            self.events.append(f"ack {arguments[0]}")
        elif method is Method.CONNECTION_CLOSE:
            self.events.append("close")
        return parts


@contextlib.asynccontextmanager
async def consuming(queue, ear, on_arrival):
    """Its window is ten, so the first message, which comes with a prefetch of one, makes it replace its consumer."""
    async with serving(queue.serve) as port:
        remote = Remote("far", (RemoteUrl("amqp", "127.0.0.1", port),))
        state = ReconnectState(remote, LocalSite("here", Drops(), Marks(), {}))
        source = QueueSource(state, SourceSpec("move", "q"))
        ear.arrived = lambda deliveries: on_arrival(source, [each.serial for each in deliveries])
        with contextlib.closing(source):
            await source.open(ear)
            source.set_credit(10)
            yield
        await state.goodbyes.wait()
    assert ear.error is None


@pytest.mark.parametrize("is_quorum", [True, False], ids=["quorum", "classic"])
@pytest.mark.parametrize("suspends_first", [True, False], ids=["suspend first", "change first"])
async def test_a_suspend_that_meets_a_change_of_prefetch(is_quorum, suspends_first):
    queue, ear, suspends = PlayedQueue(is_quorum), Ear(), []

    def on_arrival(source, serials):
        steps = [lambda: suspends.append(asyncio.create_task(source.suspend())), lambda: source.settle(serials)]
        for step in steps if suspends_first else reversed(steps):
            step()

    async with consuming(queue, ear, on_arrival):
        await ear.until(lambda: suspends and "cancel" in queue.events)
        assert await suspends[0] == is_quorum
        await ear.until(lambda: "ack 1" in queue.events, timeout=10)
    assert queue.events == ["cancel", "ack 1", "close"]


async def test_what_is_withheld_goes_out_ahead_of_the_goodbye():
    queue, ear = PlayedQueue(is_quorum=False), Ear()

    def on_arrival(source, serials):
        source.settle(serials)
        source.close()

    async with consuming(queue, ear, on_arrival):
        await ear.until(lambda: "close" in queue.events)
    assert queue.events == ["ack 1", "close"]
