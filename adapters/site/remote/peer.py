"""A site that this one has dialled, for as long as the connection lasts."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count
from typing import Final, Protocol

from adapters.link.contract import LineDown, LinkError
from adapters.link.specs import Remote
from adapters.site import frames
from adapters.site.channel import Channel
from adapters.site.codec import FrameError
from adapters.site.connection import FIRST_LINK_CHANNEL, SiteConnection
from adapters.site.linked_site import LinkedSite
from adapters.site.peers import KnownPeers
from adapters.site.remote.descriptor import SiteOptions
from adapters.site.reports import keep_reporting
from adapters.site.trace import TracePeer
from adapters.transport.client import peer_text
from broker.api import Broker

log = logging.getLogger("crossdock.links")

_REPORT_SECONDS: Final = 1.0
_LARGEST_FRAME: Final = 60 << 20  # before the slack. Large bodies come in parts, so only headers could fill one.


def checked_welcome(frame: frames.Greeting, own_site: str) -> frames.Welcome:
    if not isinstance(frame, frames.Welcome):
        raise LinkError("it did not answer the hello with a welcome")
    if frame.version != frames.VERSION:
        raise frames.other_version(frame.card.site, frame.version, own_site)
    return frame


class ChannelEnd(Protocol):
    """A link's end, as its connection sees it."""

    def handle(self, frame: frames.OnChannel) -> None: ...
    def ended(self, error: LinkError) -> None: ...
    def keeping_up_with(self) -> int: ...


class OutboundPeer(LinkedSite):
    """Passes each channel's frames to its end, and tells the other site what waits here."""

    def __init__(
        self, broker: Broker, known_peers: KnownPeers, connection: SiteConnection, welcome: frames.Welcome
    ) -> None:
        super().__init__(broker, known_peers, connection, welcome.card, welcome.card.message_size)
        known_peers.record_warning(self.other, peer_text(welcome.warning))
        connection.window.largest_piece = welcome.largest_piece
        self.replaced = asyncio.Event()  # by a newer connection
        self.welcome: frames.Welcome | None = welcome  # None while it is only assumed
        self.credits: dict[str, int] = {}  # of the links that pull, by name
        self.former_credits: dict[str, int] = {}  # likewise when the last connection was cut
        self._ends: dict[Channel, ChannelEnd] = {}
        self._numbers = count(FIRST_LINK_CHANNEL)

    @property
    def warning(self) -> str:
        return self.other.warning or self.other.own_warning

    def resume(self, former: "OutboundPeer") -> None:
        """After a cut, the links open without waiting for the welcome, which saves a round trip."""
        self.welcome, self.former_credits = None, former.credits
        self.connection.go_ahead(self._take_welcome)

    def attach(self, end: ChannelEnd, priority: int) -> Channel:
        if not self.connection.is_open:
            raise LineDown(f"site {self.card.site}: {self.connection.ending}", self.replaced)
        channel = self.connection.open_channel(next(self._numbers), priority)
        self._ends[channel] = end
        return channel

    def detach(self, channel: Channel) -> None:
        if self._ends.pop(channel, None) is not None:
            channel.close()

    async def run(self, remote: Remote, backlog: Callable[[], frames.Standing]) -> None:
        connection, known_peers = self.connection, self.known_peers
        reason, reporting = "internal error", asyncio.create_task(self._keep_reporting(remote, backlog))
        self._trace_peer = TracePeer(known_peers.trace_queries, connection.traces, self.card.site, None, remote.name)
        self._notices = known_peers.open_channel(self.other, connection)
        try:
            reason = await connection.run(self._handle, _LARGEST_FRAME, remote.heartbeat, remote.timeout)
        except Exception:
            log.exception("the connection to site %s failed", self.card.site)
        finally:
            reporting.cancel()
            known_peers.channels.discard(self._notices)
            self._leave()
            while self._ends:
                error = LineDown(f"site {self.card.site}: {reason}", self.replaced, connection.was_cut)
                self._ends.popitem()[1].ended(error)
                await self.broker.turnstile.wait()
            await connection.close()

    def _take_welcome(self, frame: frames.Greeting) -> None:
        """The links that push have yet to look at the card, and a request says which store it has assumed."""
        welcome = checked_welcome(frame, self.broker.site)
        if welcome.card.site != self.card.site:
            raise LinkError(f"site {welcome.card.site} answers at its address now")
        self.welcome, self.card, self.max_body = welcome, welcome.card, welcome.card.message_size
        self.connection.window.largest_piece = welcome.largest_piece
        self.known_peers.record_warning(self.known_peers.meet(welcome.card), peer_text(welcome.warning))

    async def _keep_reporting(self, remote: Remote, backlog: Callable[[], frames.Standing]) -> None:
        def look() -> tuple[frames.Standing, int, object]:
            standing = backlog()
            return standing, sum([end.keeping_up_with() for end in self._ends.values()]), standing.parked > 0

        linger_ms = int(SiteOptions.of(remote).linger * 1000)
        await keep_reporting(
            self.broker.turnstile, look, self.connection.send, _REPORT_SECONDS, remote.heartbeat, linger_ms
        )

    async def _handle(self, channel: Channel, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Batch) and frame.has_parts:
            await self._wait_for_body(channel)
            if not self.connection.is_open:
                return
        if isinstance(frame, frames.Probe):
            self.known_peers.save(self.other)
            self.broker.after_commit(lambda: self.connection.send(frames.Alive()))
        elif not isinstance(frame, frames.OnChannel):
            if not self._handle_shared(frame):
                raise FrameError("a frame came that only a dialler may send")
        elif channel not in self._ends:
            return
        elif isinstance(frame, frames.Detach):
            channel.close(None)
            self._ends.pop(channel).ended(LinkError(f"site {self.card.site}: {peer_text(frame.reason)}"))
        else:
            self._ends[channel].handle(frame)
