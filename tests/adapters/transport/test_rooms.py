"""What connections hold of unfinished input and unsent output, counted in bytes, on real sockets."""

import asyncio
import contextlib
import fcntl
import random
import socket
import ssl
import termios

import pytest

from adapters.transport import tcp
from adapters.transport.certificates import ListenerTls, NameField
from adapters.transport.connections import STALLED, Connections
from adapters.transport.input_room import FREE_BYTES
from adapters.transport.outbox import Sliced
from adapters.transport.tls import TlsAcceptor
from broker.api import OutputRoom
from broker.broker import Broker
from broker.model.identity import Identity
from broker.model.settings import Limits
from broker.store.memory import MemoryStore
from tests.adapters.transport.test_connection import until
from tests.support.certificates import Authority

KIB, MIB = 1 << 10, 1 << 20
ROOM = 2 * MIB  # for input, at this limit
LIMITS = Limits(memory=64 * MIB)


class Sizes:
    """A message is a size of four bytes and a body, and is answered with `+`."""

    def __init__(self, connection):
        self.connection, self.bodies, self.farewell = connection, [], ""
        connection.established()

    def parse(self, data):
        used = 0
        while len(data) - used >= 4:
            size = 4 + int.from_bytes(data[used : used + 4])
            if len(data) - used < size:
                self.connection.wanted = size
                break
            self.bodies.append(data[used + 4 : used + size])
            self.connection.send(b"+")
            used += size
        return used

    def expelled(self, reason):
        self.farewell = self.connection.farewell

    def congested(self, on):
        pass

    def closed(self):
        pass


def message(size):
    return size.to_bytes(4) + bytes(size)


class Anyone:
    async def identify(self, login):
        return Identity("guest")


class Rig:
    def __init__(self, broker):
        self.broker, self.connections, self.handlers, self.sockets = broker, Connections(broker), [], []
        self.input, self.output, self.loop = self.connections.input, self.connections.output, asyncio.get_running_loop()
        self.listening, self.make_handler = tcp.bind("127.0.0.1", 0), Sizes

    def accept(self, connection):
        self.handlers.append(self.make_handler(connection))
        return self.handlers[-1]

    async def connect(self):
        client = socket.socket()
        self.sockets.append(client)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * KIB)
        client.setblocking(False)
        await self.loop.sock_connect(client, self.listening.getsockname())
        await until(lambda: len(self.handlers) == len(self.sockets))
        return client, self.handlers[-1]

    def send(self, client, data):
        return asyncio.ensure_future(self.loop.sock_sendall(client, data))

    async def read(self, client, size):
        data = bytearray()
        async with asyncio.timeout(60):
            while len(data) < size and (more := await self.loop.sock_recv(client, size - len(data))):
                data += more
        return data

    def sweep(self, seconds):
        """As if so much time went by, in which no peer does anything."""
        for _ in range(int(seconds / Connections.SWEEP_SECONDS)):
            self.connections.sweep(self.handlers[0].connection._swept_at + Connections.SWEEP_SECONDS)


@contextlib.asynccontextmanager
async def serving(tls=None):
    """In the end all room must have been given back."""
    rig = Rig(await Broker.open(MemoryStore(), "local", LIMITS, ["/"], Anyone()))
    rig.connections._sweeper.cancel()
    server = await tcp.serve(rig.listening, rig.connections, rig.accept, tls)
    yield rig
    for client in rig.sockets:
        client.close()
    await until(lambda: not rig.connections.all and not rig.input.held() and not rig.output.used)
    assert not rig.input.waiting and not rig.connections.output_holders
    server.close()
    await rig.connections.close()
    await rig.broker.close()


@pytest.mark.parametrize("size", [200 * KIB, MIB, 3 * MIB])
async def test_unfinished_messages_stay_within_the_room_and_all_finish(size):
    async with serving() as rig:
        data, clients = message(size), [(await rig.connect())[0] for _ in range(16)]
        sends = [rig.send(client, data[:-1]) for client in clients]
        await until(lambda: rig.input.waiting and rig.input.finisher and rig.input.finisher.held == len(data) - 1)
        other, _ = await rig.connect()
        await rig.send(other, message(FREE_BYTES - 4))
        assert await rig.read(other, 1) == b"+"

        async def finish(client, send):
            await send
            await rig.send(client, data[-1:])
            return await rig.read(client, 1)

        answers, most = asyncio.gather(*map(finish, clients, sends)), 0
        while not answers.done():
            most = max(most, sum(handler.connection._input_bytes for handler in rig.handlers))
            await asyncio.sleep(0)
        assert await answers == [b"+"] * len(clients)
        assert size <= most <= ROOM + size + len(clients) * FREE_BYTES


async def test_a_stalled_sender_is_closed_only_while_another_waits_and_a_slow_one_never():
    async with serving() as rig:
        data = message(3 * MIB)
        (first, holder), (second, _) = await rig.connect(), await rig.connect()
        await rig.send(first, data[:MIB])
        await until(lambda: rig.input.held() == MIB)
        rig.sweep(60)
        sent = MIB
        waiting = rig.send(second, data)
        await until(lambda: rig.input.waiting)
        for _ in range(6):
            await rig.send(first, bytes(2 * KIB))
            sent += 2 * KIB
            await until(lambda sent=sent: rig.input.finisher.held == sent)
            rig.sweep(10)
        assert not holder.connection.is_closed
        rig.sweep(6)
        assert "others were waiting" in holder.farewell and rig.broker.drops.by_cause == {STALLED: 1}
        await waiting
        assert await rig.read(second, 1) == b"+"


async def test_a_slow_sender_is_not_closed_in_the_middle_of_a_tls_record(tmp_path):
    authority, incoming, outgoing = Authority(tmp_path), ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = authority.trusting().wrap_bio(incoming, outgoing, server_hostname="localhost")
    async with serving(TlsAcceptor(ListenerTls(*authority.issue()), NameField.COMMON_NAME)) as rig:
        client = socket.create_connection(rig.listening.getsockname())
        client.setblocking(False)
        rig.sockets.append(client)
        while tls.version() is None:
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                await rig.send(client, outgoing.read())
                incoming.write(await rig.loop.sock_recv(client, 64 * KIB))
        data = message(MIB)
        tls.write(data[: 16 * KIB])
        await rig.send(client, outgoing.read())
        await until(rig.input.held)
        connection = rig.handlers[0].connection
        tls.write(data[16 * KIB : 32 * KIB])

        def pause_while_another_waits(seconds):
            for _ in range(int(seconds / Connections.SWEEP_SECONDS)):
                rig.input.was_refused = True
                rig.sweep(Connections.SWEEP_SECONDS)

        for _ in range(3):
            await rig.send(client, outgoing.read(2 * KIB))
            await until(lambda: not unread(client, connection))
            pause_while_another_waits(10)
        assert not connection.is_closed
        pause_while_another_waits(6)
        assert connection.is_closed


def unread(client, connection):
    """What the client has sent and the site has not taken from its socket."""
    ends = (client, termios.TIOCOUTQ), (connection._transport._transport.get_extra_info("socket"), termios.FIONREAD)
    return any(fcntl.ioctl(end.fileno(), question, bytes(4)) != bytes(4) for end, question in ends)


async def test_a_large_body_is_held_once_for_all_who_do_not_read():
    async with serving() as rig:
        body, clients = random.Random(1).randbytes(2 * MIB), [(await rig.connect())[0] for _ in range(20)]
        for handler in rig.handlers:
            handler.connection.send(b"before")
            handler.connection.send_large(b"<", bytes(bytearray(body)), b">")  # each has read a copy of its own
            handler.connection.send(b"after")
        await until(lambda: all(handler.connection.is_congested for handler in rig.handlers))
        assert len(body) < rig.output.used < 3 * len(body)
        whole = b"before<%b>after" % body
        assert await asyncio.gather(*[rig.read(client, len(whole)) for client in clients]) == [whole] * len(clients)


async def test_a_close_sends_a_large_message_to_its_end():
    async with serving() as rig:
        client, handler = await rig.connect()
        handler.connection.send_large(b"", bytes(MIB))
        handler.connection.send(b"goodbye")
        handler.connection.close()
        assert await rig.read(client, 2 * MIB) == bytes(MIB) + b"goodbye"


async def test_a_close_waits_for_a_slow_reader_but_not_for_one_that_has_stopped():
    async with serving() as rig:
        (slow, of_slow), (_, of_stalled) = await rig.connect(), await rig.connect()
        rig.connections.now = lambda: of_slow.connection._swept_at
        for handler in (of_slow, of_stalled):
            handler.connection.send_large(b"", bytes(2 * MIB))
            handler.connection.send(b"goodbye")
            handler.connection.close()
        connection, data = of_slow.connection, b""
        for _ in range(4):
            data += await rig.read(slow, 384 * KIB)  # more than a slice
            await until(lambda: connection._is_draining)
            rig.sweep(3)
        await until(lambda: of_stalled.connection not in rig.connections.all)
        assert connection in rig.connections.all
        assert data + await rig.read(slow, 3 * MIB) == bytes(2 * MIB) + b"goodbye"


async def test_many_who_do_not_read_share_the_room():
    async with serving() as rig:
        for _ in range(200):
            await rig.connect()
        offered, body = [handler.connection for handler in rig.handlers], bytes(8 * KIB)
        while offered:
            connection = offered.pop(0)
            if not connection.is_overflowing(body):
                connection.send(body)
                offered.append(connection)
            assert rig.output.used <= rig.output.size
        assert sum(handler.connection._backlog() for handler in rig.handlers) <= rig.output.used


async def test_a_stalled_reader_is_closed_only_while_another_waits_and_a_slow_one_never():
    async with serving() as rig:
        size, woken = rig.output.size // 3, []
        (slow, of_slow), (_, of_stalled) = await rig.connect(), await rig.connect()
        of_slow.connection.send_large(b"", b"a" * size)
        of_stalled.connection.send_large(b"", b"b" * size)
        await until(lambda: of_slow.connection.is_congested and of_stalled.connection.is_congested)
        rig.sweep(60)
        assert not rig.broker.drops.by_cause
        assert not rig.output.must_wait(b"small", woken.clear) and not rig.output.must_wait(b"a" * size, woken.clear)
        assert rig.output.must_wait(b"c" * size, lambda: woken.append(True))
        assert rig.output.must_wait_for(rig.output.size, woken.clear)  # this one waits to the end
        connection, rounds = of_slow.connection, 0
        while not woken or rounds < 5:
            before, rounds = connection._unreceived, rounds + 1
            await rig.read(slow, 64 * KIB)
            await until(lambda before=before: connection._is_draining or connection._transport.unreceived() < before)
            rig.sweep(5)
        del rig.output.waiting[woken.clear]
        assert woken and "others were waiting" in of_stalled.farewell and not of_slow.farewell
        assert rig.broker.drops.by_cause == {STALLED: 1}


@pytest.mark.parametrize("seed", range(20))
def test_slices_of_any_size_make_up_the_message(seed):
    chance, room = random.Random(seed), OutputRoom()
    room.size = MIB
    head, body, tail = (chance.randbytes(chance.choice([0, 1, 64, 300])) for _ in range(3))
    sliced, data = Sliced(room, head, body, tail), b""
    while not sliced.is_done:
        most = chance.choice([1, 64, 1000])
        piece = sliced.take(most)
        assert len(piece) <= most
        data += piece
    sliced.release()
    assert (data, room.used) == (head + body + tail, 0)


def test_bodies_that_differ_only_in_the_middle_are_not_shared():
    room = OutputRoom()
    room.size = MIB
    one, other = (bytes(100) + middle + bytes(100) for middle in (b"1", b"2"))
    shared = [room.share(body) for body in (one, other, one)]
    assert [each.body for each in shared] == [one, other, one] and room.used == 2 * len(one)
    for each in shared:
        room.release(each)
    assert not room.used
