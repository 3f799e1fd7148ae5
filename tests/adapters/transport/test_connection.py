"""The order of events on a connection, seen by a handler that only takes notes."""

import asyncio
import contextlib
import socket

import pytest

from adapters.transport import connection, tcp
from adapters.transport.connections import Connections
from broker.broker import Broker
from broker.model.settings import Limits
from broker.store.memory import MemoryStore


class Notes:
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
        listening, connections, lambda connection: handlers.append(Notes(connection)) or handlers[-1]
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
    async with connected() as (notes, reader, writer):
        writer.write(b"hold\n3\n")
        writer.write_eof()
        await until(lambda: notes.events)
        notes.gate.set()
        assert await reader.read() == bytes(3)
        await until(lambda: "closed" in notes.events)
        assert notes.events == ["hold", "held", "3", "closed"]


@pytest.mark.parametrize("ending", ["close", "lost"])
async def test_deliveries_stop_at_once_but_closed_waits_for_held_work(ending):
    async with connected() as (notes, _, writer):
        writer.write(b"hold\n")
        await until(lambda: notes.events)
        notes.connection.close() if ending == "close" else notes.connection._transport.abort()
        await until(lambda: len(notes.events) > 1)
        assert notes.connection.is_overflowing()
        notes.gate.set()
        await until(lambda: "closed" in notes.events)
    assert notes.events == ["hold", "congested True", "held", "closed"]


async def test_a_slow_login_does_not_count_as_silence():
    async with connected() as (notes, _, writer):
        writer.write(b"hold\n")
        await until(lambda: notes.events)
        notes.connection.sweep(asyncio.get_running_loop().time() + 2 * connection.HANDSHAKE_SECONDS)
        assert notes.events == ["hold"]
        notes.gate.set()
        await until(lambda: not notes.connection.is_held)
        notes.connection.sweep(asyncio.get_running_loop().time() + 2 * connection.HANDSHAKE_SECONDS)
        assert notes.events == ["hold", "held", "expelled"]


async def test_a_reader_that_never_catches_up_is_still_heard():
    async with connected() as (notes, reader, writer):
        notes.connection.established()
        writer.write(b"12000000\n")
        for _ in range(40):
            await reader.readexactly(1_000_000)
            notes.connection.send(bytes(1_000_000))
        await asyncio.sleep(2 * Connections.SWEEP_SECONDS)
        writer.write(b"heard\n")
        await until(lambda: "heard" in notes.events)
        assert notes.events == ["12000000", "congested True", "heard"]


async def test_a_peer_that_asks_and_never_reads_is_not_read_from():
    async with connected() as (notes, reader, writer):
        notes.connection.established()
        for count in (1, 2):
            writer.write(b"20000000\n")
            await until(lambda count=count: notes.events.count("20000000") == count and notes.connection.is_congested)
        await asyncio.sleep(0.01)
        writer.write(b"more\n")
        await asyncio.sleep(2 * Connections.SWEEP_SECONDS)
        assert "more" not in notes.events
        await reader.readexactly(40_000_000)
        await until(lambda: "more" in notes.events)


async def test_a_stop_confirms_what_it_stores_and_takes_no_more():
    async with connected() as (notes, reader, writer):
        connections = notes.connection._connections
        connections.broker.remember("test", b"key", lambda: b"value")
        connections.broker.after_commit(lambda: notes.connection.send(b"confirmed"))
        writer.write(b"late\n")
        await connections.close()
        assert await reader.read() == b"confirmed"
        assert notes.events == ["congested True", "expelled", "closed"]


async def test_postponed_publishes_behind_one_that_closes_the_connection_are_counted():
    async with connected() as (notes, _, _):
        for _ in range(3):
            notes.connection.postpone(notes.connection.close, 1)
        notes.connection.backpressure_changed()
        assert notes.connection._connections.broker.drops.by_cause == {"publisher left while blocked": 2}
