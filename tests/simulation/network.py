"""Connections in memory, which fail in the ways that TCP connections do."""

import asyncio
import math
from collections import deque

from adapters.link.contract import LinkError
from adapters.site import codec
from tests.simulation.loop import current_process

_CLOSED = None
_OVERHEAD = 60  # of TCP and WebSocket, for each packet

LINE_FAULTS = ("cut", "outage", "stall", "half-open", "black hole")


def _has_frames(data):
    """A packet without pieces is a ping, or only confirms others. Greetings alone move nothing."""
    try:
        return bool(codec.decode_packet(data).pieces)
    except codec.FrameError:
        return False


class End:
    """A `BinarySocket`."""

    def __init__(self, network, process, latency):
        self.process = process
        self.other = None
        self.is_open = True
        self.is_deaf = False
        self.stalled_until = 0
        self._network = network
        self._latency = latency
        self._under_way = deque()
        self._free_at = 0  # when the line has carried all that it was given
        self._arrived = asyncio.Queue()

    async def send(self, data):
        if not self.is_open:
            raise LinkError("the connection was lost")
        self._network.note_traffic(data)
        self.other.carry(data)

    async def receive(self):
        data = await self._arrived.get() if self.is_open else _CLOSED
        if data is _CLOSED:
            self.is_open = False
            raise LinkError("the connection was lost")
        return data

    async def close(self):
        self.hang_up()

    def hang_up(self):
        self.reset()
        self.other.carry(_CLOSED)

    def reset(self):
        self.is_open = False
        self._arrived.put_nowait(_CLOSED)

    def vanish(self):
        """The other end gets what is under way, but is never told."""
        self.reset()
        self.other = _Nowhere()

    def carry(self, data):
        network, now = self._network, self._network.loop.time()
        self._under_way.append(data)
        self._free_at = max(self._free_at, now) + (len(data or b"") + _OVERHEAD) / network.bandwidth
        network.loop.outside(self._free_at - now + self._latency * network.chance.uniform(0.5, 1.5), self._arrive)

    def _arrive(self):
        loop = self._network.loop
        if loop.time() < self.stalled_until:
            loop.outside(self.stalled_until - loop.time() + 1e-6, self._arrive)
            return
        data = self._under_way.popleft()
        if self.is_open and not self.is_deaf:
            self._network.note_traffic(data)
            self._arrived.put_nowait(data)


class _Nowhere:
    def carry(self, data):
        pass


class Network:
    def __init__(self, loop, chance, sites):
        self.loop = loop
        self.chance = chance
        self.bandwidth = math.inf  # in bytes a second, each way
        self.dials = 0
        self.busy_at = 0  # when the last frame was sent or arrived
        self.last_frame = b""
        self._sites = sites
        self._connections = []
        self._latencies = {}
        self._parted_until = {}

    def note_traffic(self, data):
        if data is not _CLOSED and _has_frames(data):
            self.busy_at, self.last_frame = self.loop.time(), data

    async def dial(self, caller, remote, url):
        pair = frozenset((caller, remote.name))
        if pair not in self._latencies:
            self._latencies[pair] = self.chance.choice([0.001, 0.005, 0.02, 0.06])
        await asyncio.sleep(self._latencies[pair])
        site = self._sites[remote.name]
        if not site.is_up or self.loop.time() < self._parted_until.get(pair, 0):
            raise LinkError("connection refused")
        near, far = (End(self, process, self._latencies[pair]) for process in (current_process(), site.process))
        near.other, far.other = far, near
        self.dials += 1
        self._connections.append((pair, near, far))
        site.process.run(self.loop.create_task, site.links.server.serve(far, caller))
        return near

    def is_impaired(self):
        return any(
            near.is_open != far.is_open or (end.is_open and (end.is_deaf or end.stalled_until > self.loop.time()))
            for _, near, far in self._connections
            for end in (near, far)
        )

    def process_died(self, process):
        has_lost_power = self.chance.random() < 0.4
        for _, *ends in self._connections:
            for end in ends:
                if end.process is process and end.is_open:
                    end.vanish() if has_lost_power else end.hang_up()

    def part(self, pair, seconds):
        self._parted_until[pair] = self.loop.time() + seconds
        for between, near, far in self._connections:
            if between == pair:
                near.reset()
                far.reset()

    def disturb(self, fault):
        """Does that to one connection, and says to which."""
        chance = self.chance
        self._connections = [(pair, near, far) for pair, near, far in self._connections if near.is_open or far.is_open]
        working = [(pair, near, far) for pair, near, far in self._connections if near.is_open and far.is_open]
        if not working:
            return "no connection to disturb"
        pair, *ends = chance.choice(working)
        one, other = chance.sample(ends, 2)
        if fault in ("cut", "outage"):
            self.part(pair, chance.uniform(0.3, 2) if fault == "outage" else 0)
        elif fault == "stall":
            one.stalled_until = self.loop.time() + chance.uniform(0.1, 2.5)
        elif fault == "half-open":
            # What one end sent before it gave up arrives late, perhaps after it has connected again.
            seconds = chance.uniform(0, 0.4)
            self.loop.outside(seconds, one.vanish)
            other.stalled_until = self.loop.time() + seconds + chance.uniform(0, 1)
        else:
            one.is_deaf, other.is_deaf = True, chance.random() < 0.5 or other.is_deaf
        return f"{fault} between {' and '.join(sorted(pair))}"
