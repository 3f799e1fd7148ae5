"""A connection tells an end that the line has caused from one that a site has."""

import asyncio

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
