"""Asking linked sites what happened to a message, and answering them. docs/trace.md says who may see what."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Final

from msgspec.structs import replace

from adapters.site import codec
from adapters.site.channel import Channel
from adapters.site.frames import MOST_ACCOUNTS, MOST_SITES_ON_THE_WAY, Ask, Tell
from broker.api import Broker, LinkSession, Tracer, TraceScope
from broker.model.trace import BEST_FIRST, BUSY, RESTRICTED, UNREACHABLE, SiteTrace

log = logging.getLogger("crossdock.links")

_ASKS_AT_ONCE: Final = 16  # from one connection
_TOKENS_KEPT: Final = 4096
# Each site leaves the next this share of its time, so that the answer can name the very site that is silent.
_SHARE_OF_TIME: Final = 0.8
_ANSWER_BYTES: Final = codec.FRAME_SLACK // 2

Vhosts = frozenset[str]


@dataclass(eq=False, repr=False)
class TracePeer:
    """Asks and answers the site at the other end of one connection."""

    _trace_queries: "TraceQueries"
    _channel: Channel
    site: str
    _session: LinkSession | None  # of a site that dialled in
    remote: str = ""  # of a site that was dialled

    def __post_init__(self) -> None:
        self._numbers = count(1)
        self._awaited: dict[int, asyncio.Future[list[SiteTrace] | None]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._trace_queries.peers[self] = None
        if self.remote:
            self._trace_queries.site_behind[self.remote] = self.site

    def vhosts(self) -> Vhosts:
        """Those here that the connection's links use."""
        if self._session is not None:
            return frozenset([self._session.vhost_name])
        return self._trace_queries.dialled().get(self.remote, frozenset())

    def handle(self, frame: Ask | Tell) -> None:
        if isinstance(frame, Tell):
            if (answer := self._awaited.pop(frame.number, None)) is not None and not answer.done():
                answer.set_result(frame.accounts)
        elif len(self._answering) >= _ASKS_AT_ONCE:
            busy = SiteTrace(self._trace_queries.site, BUSY, note="it is answering too many traces; try again")
            self._channel.send(Tell(frame.number, [busy]))
        else:
            task = asyncio.create_task(self._answer(frame))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def ask(self, ask: Ask, seconds: float) -> list[SiteTrace]:
        if len(ask.way) > MOST_SITES_ON_THE_WAY:
            return [SiteTrace(self.site, UNREACHABLE, note=f"it is more than {MOST_SITES_ON_THE_WAY} links away")]
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._awaited[number] = answer
        self._channel.send(replace(ask, number=number))
        try:
            await asyncio.wait([answer], timeout=seconds)
        finally:
            self._awaited.pop(number, None)
        traces: list[SiteTrace] | None = answer.result() if answer.done() else None
        if traces is None:
            why = "the connection ended" if answer.done() else f"it did not answer within {seconds:.2g} s"
            return [SiteTrace(self.site, UNREACHABLE, note=why)]
        return [
            replace(trace, via=[] if trace.site == self.site else [self.site, *trace.via])
            for trace in traces
            if trace.site not in ask.way
        ]

    def close(self) -> None:
        self._trace_queries.peers.pop(self, None)
        for task in self._answering:
            task.cancel()
        while self._awaited:
            self._awaited.popitem()[1].set_result(None)

    def _scope(self, is_monitor: bool) -> TraceScope:
        if self._session is None:
            return TraceScope(self.vhosts(), is_monitor)
        return self._trace_queries.tracer.scope_of(self._session, is_monitor)

    async def _answer(self, ask: Ask) -> None:
        path = ask.way if ask.way[-1:] == [self.site] else [*ask.way, self.site]
        try:
            traces = await self._trace_queries.gather(replace(ask, way=path), self._scope(ask.is_monitor))
        except Exception:
            log.exception("a trace for site %s failed with an internal error", self.site)
            traces = [
                SiteTrace(self._trace_queries.site, UNREACHABLE, note="an internal error; its log has the details")
            ]
        self._channel.send(Tell(ask.number, _fitting(traces)))


class TraceQueries:
    """Gathers a message's trace from this site and from those that it is linked with."""

    def __init__(self, broker: Broker, inbound: Callable[[], Iterable[tuple[str, str]]]) -> None:
        """`inbound` gives each site that has ever linked in, with its vhost."""
        self.site = broker.site
        self.peers: dict[TracePeer, None] = {}
        self.site_behind: dict[str, str] = {}  # by remote, once it has been reached
        self.dialled: Callable[[], Mapping[str, Vhosts]] = dict  # by `crossdock` remote, the vhosts that link to it
        self.tracer = Tracer(broker)
        self._inbound = inbound
        self._answered: dict[tuple[bytes, TraceScope], None] = {}

    async def trace(self, message_id: bytes, scope: TraceScope, seconds: float) -> list[SiteTrace]:
        """This site's own comes first."""
        return await self.gather(Ask(0, secrets.token_bytes(12), message_id, [], True, int(seconds * 1000)), scope)

    async def trace_here(self, message_id: bytes, scope: TraceScope, user: str) -> SiteTrace:
        """For an admin who is limited to some vhosts. Another site would answer for all that link to it."""
        trace = await self.tracer.read(message_id, scope)
        note = f"it shows only the vhosts of user {user!r}, and asks no further site"
        return replace(trace, state=RESTRICTED, note="; ".join(filter(None, (note, trace.note))))

    async def gather(self, ask: Ask, scope: TraceScope) -> list[SiteTrace]:
        if scope.is_restricted:
            return [await self.tracer.read(ask.id, scope)]
        # In a mesh the question comes by several paths, and one answer will do.
        if (ask.token, scope) in self._answered:
            return []
        self._answered[ask.token, scope] = None
        if len(self._answered) > _TOKENS_KEPT:
            del self._answered[next(iter(self._answered))]
        path, patience_ms = [*ask.way, self.site], int(ask.patience_ms * _SHARE_OF_TIME)
        onward = replace(ask, way=path, is_monitor=scope.is_monitor, patience_ms=patience_ms)
        asked = [each for each in self.peers if each.site not in path and any(map(scope.has_vhost, each.vhosts()))]
        absent = [trace for trace in self._absent(scope) if trace.site not in path]
        answers = asyncio.gather(*(peer.ask(onward, ask.patience_ms / 1000) for peer in asked))
        own, theirs = await asyncio.gather(self.tracer.read(ask.id, scope), answers)
        return [own, *_best([trace for traces in theirs for trace in traces] + absent)]

    def _absent(self, scope: TraceScope) -> list[SiteTrace]:
        sites, remotes = {each.site for each in self.peers}, {each.remote for each in self.peers}
        dialled = [
            SiteTrace(self.site_behind.get(remote, remote), UNREACHABLE, note=f"the remote {remote!r} is not connected")
            for remote, vhosts in self.dialled().items()
            if remote not in remotes and any(map(scope.has_vhost, vhosts))
        ]
        inbound = [
            SiteTrace(site, UNREACHABLE, note=f"it is not linked in to {self.site} now")
            for site, vhost in self._inbound()
            if scope.has_vhost(vhost)
        ]
        return [trace for trace in dialled + inbound if trace.site not in sites]


def _best(traces: list[SiteTrace]) -> list[SiteTrace]:
    """One for each site, which may have been asked by several paths."""

    def rank(trace: SiteTrace) -> tuple[int, int, int]:
        state = BEST_FIRST.index(trace.state) if trace.state in BEST_FIRST else len(BEST_FIRST)
        return state, -len(trace.events), len(trace.via)

    best: dict[str, SiteTrace] = {}
    for trace in sorted(traces, key=rank):
        best.setdefault(trace.site, trace)
    return list(best.values())


def _fitting(traces: list[SiteTrace]) -> list[SiteTrace]:
    """Within a frame that any site takes. The first, this site's own, says what is missing."""
    fitting: list[SiteTrace] = []
    room = _ANSWER_BYTES
    for trace in traces[:MOST_ACCOUNTS]:
        if len(codec.encode(trace)) > room:
            trace = replace(trace, state=BUSY, events=[], note="its events did not fit the answer; ask it directly")
        room -= len(codec.encode(trace))
        if room < 0 and fitting:
            break
        fitting.append(trace)
    if len(fitting) < len(traces):
        fitting[0] = replace(fitting[0], state=BUSY, note=f"{len(traces) - len(fitting)} sites behind it are left out")
    return fitting
