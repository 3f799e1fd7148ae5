"""Another site, for as long as one connection to it lasts, whichever site has dialled."""

import asyncio
from collections.abc import Callable, Collection
from typing import Final

from adapters.site import frames
from adapters.site.channel import Channel
from adapters.site.codec import FrameError
from adapters.site.congestion import FIRST_WINDOW, CongestionWindow
from adapters.site.connection import SiteConnection
from adapters.site.parts import BodiesUnderWay, PartialBody
from adapters.site.peers import KnownPeers, NoticeChannel
from adapters.site.trace import TracePeer
from broker.api import Broker

# What a site holds may be larger than it would take today, and must reach one that pulls it to be parked there.
ANY_SIZE: Final = 1 << 30


def check_jump(count: int) -> None:
    """Raises FrameError."""
    if count > frames.LARGEST_JUMP:
        raise FrameError(f"a link's count of messages is larger than {frames.LARGEST_JUMP}")


def count_receipts(position: frames.Position) -> int:
    """Raises FrameError for a position that no receiver can have, before a sender stores anything by it."""
    check_jump(position.count)
    count, end = 0, position.settled
    for before, serials in [*position.receipts, (position.count, [])]:
        if before < end:
            raise FrameError("a link's receipts do not match its count")
        count, end = count + len(serials), before + len(serials)
    if count > frames.MOST_LISTED:
        raise FrameError(f"a link has more than {frames.MOST_LISTED} receipts")
    return count


class LinkedSite:
    """What the links on one connection share. `max_body` is the most that they may send."""

    _trace_peer: TracePeer
    _notices: NoticeChannel

    def __init__(
        self, broker: Broker, known_peers: KnownPeers, connection: SiteConnection, card: frames.Card, max_body: int
    ) -> None:
        self.broker = broker
        self.known_peers = known_peers
        self.connection = connection
        self.card = card
        self.max_body = max_body
        self.other = known_peers.meet(card)
        self.named_links: Collection[str] = ()  # in the dialler's route file
        self.bodies_out = BodiesUnderWay()
        # The other site may have given up some, and begun others, before we learn of that.
        self.bodies_in = BodiesUnderWay(slack=4)
        self.bodies: dict[Channel, PartialBody] = {}  # of the links that this site receives
        self._lingering: dict[Callable[[], None], None] = {}
        self._linger_timer: asyncio.TimerHandle | None = None
        connection.window = CongestionWindow(known_peers.windows.get(card.site, FIRST_WINDOW))

    def saw(self, commit: int) -> None:
        self.known_peers.saw(self.other, commit)

    def linger(self, release: Callable[[], None], seconds: float) -> None:
        """All that linger are released when the first is due, and so share their packets."""
        loop, timer = asyncio.get_running_loop(), self._linger_timer
        self._lingering[release] = None
        if timer is None or loop.time() + seconds < timer.when():
            if timer is not None:
                timer.cancel()
            self._linger_timer = loop.call_later(seconds, self._release_lingering)

    async def _wait_for_body(self, channel: Channel) -> None:
        """A large message is copied as it is stored, so those of all sites come in one after another."""
        room, body = self.known_peers.room, self.bodies.get(channel)
        if body is not None and (body.scratch is not None or room.is_backed_up(body.size)):
            async with self.connection.waiting_for_store():
                await room.catch_up(body.size)
                await body.load()
            if channel not in self.bodies:  # its link has ended meanwhile
                body.unload()

    def _handle_shared(self, frame: frames.Frame) -> bool:
        """False for a frame that is not about the connection, or that only one side may send."""
        if isinstance(frame, frames.Ask | frames.Tell):
            self._trace_peer.handle(frame)
        elif isinstance(frame, frames.Notices):
            self._notices.handle(frame)
            if self.card.run == self.other.run:  # else a later run has spoken since
                self.known_peers.learn_loss(self.other, frame.lost)
        else:
            return False
        return True

    def _leave(self) -> None:
        self.known_peers.windows[self.card.site] = self.connection.next_window
        self._trace_peer.close()
        if self._linger_timer is not None:
            self._linger_timer.cancel()

    def _release_lingering(self) -> None:
        lingering, self._lingering, self._linger_timer = self._lingering, {}, None
        for release in lingering:
            release()
