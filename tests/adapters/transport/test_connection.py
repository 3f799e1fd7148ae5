"""The order of events on a connection, seen by a handler that only records them."""

import asyncio
import contextlib
import socket

import pytest

from adapters.transport import connection, tcp
from adapters.transport.connections import Connections
from broker.broker import Broker
from broker.model.settings import Limits
from broker.store.memory import MemoryStore


class Recorder:
    """Each line is an event. `hold` waits for `gate`, and a number asks for that many bytes."""

    def __init__(self, connection):
        self.connection, self.events, self.gate = connection, [], asyncio.Event()

    def parse(self, data):
        used = 0
        while not self.connection.is_held and (end := data.find(b"\n", used)) >= 0:
            line, used = data[used:end].decode(), end + 1
            self.events.append(line)
            if line == "hold":
                self.connection.hold(self._wait())
            elif line.isdigit():
                self.connection.send(bytes(int(line)))
        return used

    async def _wait(self):
        await self.gate.wait()
        self.events.append("held")

    def congested(self, on):
        self.events.append(f"congested {on}")

    def blocked(self, reason):
        pass

    def expelled(self, reason):
        self.events.append("expelled")

    def closed(self):
        self.events.append("closed")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def connected():
    broker = await Broker.open(MemoryStore(), "local", Limits(), ["/"], None)
    connections, handlers = Connections(broker), []
    listening = tcp.bind("127.0.0.1", 0)
    server = await tcp.serve(
        listening, connections, lambda connection: handlers.append(Recorder(connection)) or handlers[-1]
    )
    reader, writer = await asyncio.open_connection(*listening.getsockname())
    # Left to grow, the kernel's buffer could take all that a test means to leave unsent.
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
    await until(lambda: handlers)
    try:
        yield handlers[0], reader, writer
    finally:
        writer.transport.abort()
        server.close()
        await connections.close()
        await broker.close()


async def test_what_came_before_the_end_is_parsed_after_a_hold():
    async with connected() as (recorder, reader, writer):
        writer.write(b"hold\n3\n")
        writer.write_eof()
        await until(lambda: recorder.events)
        recorder.gate.set()
        assert await reader.read() == bytes(3)
        await until(lambda: "closed" in recorder.events)
        assert recorder.events == ["hold", "held", "3", "closed"]


@pytest.mark.parametrize("ending", ["close", "lost"])
async def test_deliveries_stop_at_once_but_closed_waits_for_held_work(ending):
    async with connected() as (recorder, _, writer):
        writer.write(b"hold\n")
        await until(lambda: recorder.events)
        recorder.connection.close() if ending == "close" else recorder.connection._transport.abort()
        await until(lambda: len(recorder.events) > 1)
        assert recorder.connection.is_overflowing()
        recorder.gate.set()
        await until(lambda: "closed" in recorder.events)
    assert recorder.events == ["hold", "congested True", "held", "closed"]


async def test_a_slow_login_does_not_count_as_silence():
    async with connected() as (recorder, _, writer):
        writer.write(b"hold\n")
        await until(lambda: recorder.events)
        recorder.connection.sweep(asyncio.get_running_loop().time() + 2 * connection.HANDSHAKE_SECONDS)
        assert recorder.events == ["hold"]
        recorder.gate.set()
        await until(lambda: not recorder.connection.is_held)
        recorder.connection.sweep(asyncio.get_running_loop().time() + 2 * connection.HANDSHAKE_SECONDS)
        assert recorder.events == ["hold", "held", "expelled"]


async def test_a_stall_of_the_site_does_not_count_as_silence():
    async with connected() as (recorder, _, _):
        recorder.connection.established(dead_after=5)
        now = asyncio.get_running_loop().time() + 600
        recorder.connection.sweep(now)
        assert recorder.events == []
        for sweep in range(1, 22):
            recorder.connection.sweep(now + sweep * Connections.SWEEP_SECONDS)
        assert recorder.events == ["expelled"]


async def test_a_peer_that_takes_a_backlog_slowly_is_alive_until_it_stops():
    async with connected() as (recorder, reader, writer):
        recorder.connection.established(dead_after=1)
        writer.write(b"100000000\n")
        await reader.readexactly(1)
        began = recorder.connection._swept_at
        while recorder.connection._swept_at < began + 2:
            await reader.readexactly(1_000_000)
            await asyncio.sleep(0.05)
            assert "expelled" not in recorder.events
        await until(lambda: "expelled" in recorder.events)


async def test_what_we_go_on_sending_does_not_keep_a_peer_alive_that_takes_nothing():
    async with connected() as (recorder, _, writer):
        recorder.connection.established(dead_after=1)
        writer.write(b"12000000\n")
        await until(lambda: recorder.connection.send(bytes(100)) or "expelled" in recorder.events)
        assert recorder.events[:3] == ["12000000", "congested True", "expelled"]


async def test_a_reader_that_never_catches_up_is_still_heard():
    async with connected() as (recorder, reader, writer):
        recorder.connection.established()
        writer.write(b"12000000\n")
        for _ in range(40):
            await reader.readexactly(1_000_000)
            recorder.connection.send(bytes(1_000_000))
        recorder.connection.sweep(asyncio.get_running_loop().time())
        writer.write(b"heard\n")
        await until(lambda: "heard" in recorder.events)
        assert recorder.events == ["12000000", "congested True", "heard"]


async def test_a_peer_that_asks_and_never_reads_is_not_read_from():
    async with connected() as (recorder, reader, writer):
        recorder.connection.established()
        for count in (1, 2):
            writer.write(b"20000000\n")
            await until(
                lambda count=count: recorder.events.count("20000000") == count and recorder.connection.is_congested
            )
        transport = recorder.connection._transport._transport
        await until(lambda: not transport.is_reading())
        writer.write(b"more\n")
        swept_at = recorder.connection._swept_at
        await until(lambda: recorder.connection._swept_at > swept_at + Connections.SWEEP_SECONDS)
        assert "more" not in recorder.events and not transport.is_reading()
        await reader.readexactly(40_000_000)
        await until(lambda: "more" in recorder.events)


async def test_a_stop_confirms_what_it_stores_and_takes_no_more():
    async with connected() as (recorder, reader, writer):
        connections = recorder.connection._connections
        connections.broker.remember("test", b"key", lambda: b"value")
        connections.broker.after_commit(lambda: recorder.connection.send(b"confirmed"))
        writer.write(b"late\n")
        await connections.close()
        assert await reader.read() == b"confirmed"
        assert recorder.events == ["congested True", "expelled", "closed"]


async def test_postponed_publishes_behind_one_that_closes_the_connection_are_counted():
    async with connected() as (recorder, _, _):
        for _ in range(3):
            recorder.connection.postpone(recorder.connection.close, 1)
        recorder.connection.backpressure_changed()
        assert recorder.connection._connections.broker.drops.by_cause == {"publisher left while blocked": 2}
