"""A connection tells an end that the line has caused from one that a site has, and shares a room with the others."""

import asyncio
import os

import pytest

from adapters.link.contract import LinkError
from adapters.site import codec, frames
from adapters.site.connection import SiteConnection
from adapters.site.room import SiteRoom
from tests.broker.rig import Rig


class Socket:
    """Gives these messages or raises these errors, and then stays silent."""

    def __init__(self, arrivals):
        self._arrivals = list(arrivals)

    async def send(self, data):
        pass

    async def receive(self):
        arrival = self._arrivals.pop(0) if self._arrivals else await asyncio.Future()
        if isinstance(arrival, Exception):
            raise arrival
        return arrival


ENDS = {
    "no heartbeat": ([], True),
    "reset": ([LinkError("reset")], True),
    "bye": ([codec.encode_packet(0, [(codec.RAW, codec.encode(frames.Goodbye("bye")))])], False),
    "damaged": ([b"\1"], False),
}


@pytest.mark.parametrize("reason", ENDS)
async def test_only_the_line_cuts_a_connection(reason):
    arrivals, was_cut = ENDS[reason]
    heartbeat = 600 if arrivals else 0.01
    async with Rig(None) as rig:
        connection = SiteConnection(Socket(arrivals), SiteRoom(rig.broker), is_dialler=True)
        connection.awaiting.add("an answer")
        assert reason in await connection.run(None, 1, heartbeat, heartbeat)
    assert connection.was_cut is was_cut


async def test_when_too_much_waits_for_all_sites_together_the_connection_with_the_most_ends():
    class Room(SiteRoom):
        most_unsent = 1 << 20

    async with Rig(None) as rig:
        room = Room(rig.broker)
        most, less = connections = [SiteConnection(Socket([]), room, is_dialler=True) for _ in range(2)]
        for connection, count in ((most, 80), (less, 60)):
            for _ in range(count):
                connection.send(frames.Part(0, 0, os.urandom(10_000)))
        runs = [asyncio.create_task(connection.run(None, 1, 0.04, 600)) for connection in connections]
        assert "too much waits to be sent to other sites" in await runs[0]
        assert list(room.unsent.by_holder) == [less]
        less.end("done")
        assert (await runs[1], room.unsent.total) == ("done", 0)
