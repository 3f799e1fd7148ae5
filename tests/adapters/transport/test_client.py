"""The base of outbound connections and its heartbeat, with a protocol of lines against a peer that the test plays."""

import asyncio
import contextlib
import socket
import time
from unittest.mock import Mock

import pytest

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.transport.client import Broken, ClientConnection, Failover, Goodbyes
from adapters.transport.client_end import ClientEnd
from adapters.transport.heartbeat import Heartbeat
from tests.adapters.transport.test_connection import until

BEAT = 0.02
NEVER = 3600


class LineClient(ClientConnection):
    def __init__(self, remote, url, goodbyes):
        super().__init__(remote, url, goodbyes)
        self.heard, self.beats, self._greeted = b"", 0, self._loop.create_future()

    async def _log_in(self):
        await self.wait_for(self._greeted)
        interval = self.remote.heartbeat
        self._heartbeat.start(beat_every=interval, silent_after=5 * interval, dead_after=15 * interval)

    def _read(self, data):
        self.heard += data
        if not self._greeted.done():
            self._greeted.set_result(None)

    def _beat(self):
        self.beats += 1
        self.write(b"beat\n")

    def _say_goodbye(self):
        self.write(b"goodbye\n")


class Recorder:
    def __init__(self):
        self.losses, self.progress = [], 0

    def progressed(self):
        self.progress += 1

    def lost(self, error):
        self.losses.append(error)


@contextlib.asynccontextmanager
async def listening(greeting=b"hello\n"):
    peers = asyncio.Queue()

    def accept(reader, writer):
        writer.write(greeting)
        peers.put_nowait((reader, writer))

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    server = await asyncio.start_server(accept, sock=listener)
    try:
        yield RemoteUrl("stomp", *listener.getsockname()), peers
    finally:
        server.close()


@contextlib.asynccontextmanager
async def connected(heartbeat):
    async with listening() as (url, peers):
        client = await LineClient(Remote("far", (url,), heartbeat), url, Goodbyes()).open()
        owner = client.owner = Recorder()
        reader, writer = await peers.get()
        try:
            yield client, owner, reader, writer
        finally:
            client.fail(LinkError("the test is over"))
            writer.transport.abort()


async def test_the_owner_hears_of_a_loss_once():
    async with connected(NEVER) as (client, owner, _, writer):
        writer.close()
        with pytest.raises(Broken):
            await client.wait_for(asyncio.get_running_loop().create_future())
        client.fail(LinkError("again"))
        client.close()
        assert owner.losses == [client.error] and isinstance(client.error, Broken)


@pytest.mark.parametrize("peer_hangs_up", [True, False])
async def test_closing_says_goodbye_after_what_was_written_and_tells_the_owner_nothing(peer_hangs_up):
    async with connected(NEVER) as (client, owner, reader, writer):
        client.set_reading(False)
        client.write(b"ack\n")
        client.close()
        assert await reader.readuntil(b"goodbye\n") == b"ack\ngoodbye\n"
        writer.write(b"farewell\n")
        await until(lambda: client.heard.endswith(b"farewell\n"))
        if peer_hangs_up:
            writer.close()
        await client._goodbyes.wait()
        assert await reader.read() == b"" and not owner.losses


async def test_a_peer_whose_heartbeats_are_overdue_still_gets_the_goodbye():
    async with connected(BEAT) as (client, _, reader, _):
        await until(lambda: client.is_silent)
        client.close()
        assert (await reader.read()).endswith(b"goodbye\n")


async def test_a_login_that_gets_no_answer_is_closed_and_the_next_url_is_tried():
    async with listening(b"") as (mute, peers), listening() as (good, others):
        remote = Remote("far", (mute, good), NEVER, timeout=0.5)
        client = await Failover(remote).first_working(lambda url: LineClient(remote, url, Goodbyes()).open())
        reader, writer = await peers.get()
        assert client.url == good and await reader.read() == b""
        client.fail(LinkError("the test is over"))
        writer.close()
        (await others.get())[1].close()


async def test_a_peer_that_only_takes_our_heartbeats_is_silent_and_then_dead():
    async with connected(BEAT) as (client, owner, _, _):
        await until(lambda: owner.losses)
        assert [str(error) for error in owner.losses] == ["no heartbeat for 0.3 s"]
        assert client.is_silent and client.beats == 15 and not owner.progress


async def test_our_own_pause_is_not_silence():
    async with connected(BEAT) as (client, owner, _, _):
        client.set_reading(False)
        await until(lambda: client.beats > 30 or owner.losses)
        assert not owner.losses and not client.is_silent
        client.set_reading(True)
        await until(lambda: owner.losses)


async def test_a_backlog_that_drains_is_a_sign_of_life_however_it_is_refilled():
    async with connected(BEAT) as (client, owner, reader, _):
        client.write(bytes(8 << 20))
        while client.beats <= 30:
            await reader.readexactly(200_000)
            client.write(bytes(400_000))
            await asyncio.sleep(BEAT)
        assert not owner.losses and owner.progress
        await until(lambda: owner.losses)


async def test_a_stall_of_our_own_loop_is_not_silence():
    beats, causes = [], []
    heartbeat = Heartbeat(lambda: beats.append(1), causes.append)
    heartbeat.start(beat_every=BEAT, silent_after=2 * BEAT, dead_after=3 * BEAT)
    time.sleep(10 * BEAT)
    await until(lambda: causes)
    assert len(beats) == 2


async def test_a_bug_in_an_ends_task_fails_the_end_once_and_closing_ends_its_other_tasks():
    async def faulty():
        raise KeyError("a secret")

    async with connected(NEVER) as (client, _, _, _):
        end, errors = ClientEnd("out"), []
        end.own(client)
        end.opened(Mock(failed=errors.append))
        waiting = end.in_background(asyncio.sleep(NEVER))
        await asyncio.wait([end.in_background(faulty()), end.in_background(faulty())])
        assert [str(error) for error in errors] == ["internal error: KeyError"] and client.error is errors[0]
        end.close()
        await until(waiting.cancelled)
