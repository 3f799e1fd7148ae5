"""The problems of queues and streams: messages that are parked, dead, stranded or unread, and queues nobody uses."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Final, NamedTuple

from msgspec import msgpack

from adapters.site.peers import KnownPeers
from broker.api import Broker
from broker.inspect import views
from broker.inspect.queue_scans import PARKING, Holding, IdleQueues, filled_queues, is_used
from broker.inspect.turns import READ, VIEWED, WORKED, in_turns, paced
from broker.inspect.views import QueueView
from broker.model.names import MQTT_QUEUES, PARKED_SUFFIX, site_of_buffer, source_of_backlog
from gateway.links.manager import Links
from gateway.links.plan import LinkPlan
from gateway.observe.health.link_checks import SEE_PARKED, STRANDED
from gateway.observe.health.overview import DedupView, Overview
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity, Subject
from gateway.reload.declare import Leftover
from gateway.routes.problems import one_typo_from, stubs_of
from gateway.routes.units import counted, size, span

_IN_PASSING_MS: Final = 1000  # dead letters wait that long for a small queue that is being read
_KIND: Final = "used link queues"
# Unless its name looks like a typo, a queue's other side has this long to turn up.
_READER_MS: Final = 60_000
_WRITER_MS: Final = 3_600_000
UNREAD_MS: Final = 3_600_000
MOST_UNREAD: Final = 1000  # queues that are a problem each. The rest share one.
_LARGE_SESSION_BYTES: Final = 64 << 20  # a session has no bound by default, so it could come to fill the disk


def of_messages(broker: Broker, seen: Overview, holding: list[Holding], windows: list[DedupView]) -> Iterator[Problem]:
    of_links = {(link.vhost, link.parking) for link in seen.links}
    for held in holding:
        if held.kind == PARKING and held.messages and (held.vhost, held.queue) not in of_links:
            text = f"queue {held.queue} holds {counted(held.messages, 'parked message')}"
            subject = Subject("parked", held.queue, held.vhost)
            yield Problem(WARNING, "parked", subject, text, SEE_PARKED, messages=held.messages, recurs=True)
    yield from _dead_letters(broker, seen)
    for stream in seen.streams:
        if readers := [reader for reader in stream.readers if reader.missed]:
            worst = max(readers, key=lambda reader: reader.missed)
            removed = f"stream {stream.name} removed {counted(worst.missed, 'message')}"
            text = f"{removed} before its reader {worst.name} got that far"
            advice, missed = "raise its retention, then acknowledge this", sum(reader.missed for reader in readers)
            subject = Subject("stream", stream.name, stream.vhost)
            yield Problem(WARNING, "reader-missed", subject, text, advice, messages=missed, recurs=True)
    for window in windows:
        if window.is_cut_short:
            held_for, wanted = span(window.held_seconds), span(window.window_seconds)
            text = f"{window.kind} {window.name} remembers ids for {held_for}, not {wanted}"
            advice = "raise its `dedup.max_ids`, or remove it"
            yield Problem(WARNING, "dedup-cut-short", Subject(window.kind, window.name, window.vhost), text, advice)


def _dead_letters(broker: Broker, seen: Overview) -> Iterator[Problem]:
    for dead in seen.dead_letters:
        if source_of_backlog(dead.queue) is None:
            text = f"queue {dead.queue} holds {counted(dead.messages, 'dead letter')}"
            subject = Subject("parked", dead.queue, dead.vhost)
            yield Problem(WARNING, "dead-letters", subject, text, SEE_PARKED, messages=dead.messages, recurs=True)
    for held in list(views.waiting_dead_letters(broker)):
        if held.oldest_ms > _IN_PASSING_MS:
            text = f"queue {held.queue} has {counted(held.messages, 'dead letter')} that cannot go on: {held.reason}"
            advice = f"make room or a binding, or {SEE_PARKED}"
            subject = Subject("parked", held.held_in, held.vhost)
            yield Problem(WARNING, "dead-letters", subject, text, advice, messages=held.messages, recurs=True)


def of_leftovers(known_peers: KnownPeers, leftovers: Iterable[Leftover]) -> Iterator[Problem]:
    """What has left the route file with messages that nothing takes."""
    known = known_peers.by_site
    for left in leftovers:
        if not left.messages or left.in_use or left.kind == "stream" or left.name.endswith(PARKED_SUFFIX):
            continue
        messages, advice = counted(left.messages, "message"), "read them"
        other = site_of_buffer(left.name)
        severity: Severity = WARNING
        if left.kind == "queue":
            text = f"queue {left.name} has left the route file with {messages}"
        elif other and not (other in known and known[other].has_dialled_in):
            text = f"queue {left.name} holds {messages} for site {other}, which is forgotten"
        else:
            severity, whose = ERROR, f" of site {other}" if other else ""
            text = f"queue {left.name} holds {messages} for a link{whose} that has gone"
            advice = "if the link was renamed, give it `was` with its old name"
        advice += ", or give them up with `crossdock prune`"
        subject = Subject("queue", left.name, left.vhost)
        tell = (other, f"its queue {left.name} holds {messages} for a link that has gone") if other else None
        yield Problem(severity, STRANDED, subject, text, advice, messages=left.messages, recurs=True, tell=tell)


class _End(NamedTuple):
    vhost: str
    queue: str
    is_filled: bool  # by the link; else emptied
    link: str
    site: str  # whose link it is; "" for this one

    @property
    def side(self) -> tuple[str, str, bool]:
        """The same for all links that fill one queue, and for all that empty it."""
        return self.vhost, self.queue, self.is_filled


class _NearNames:
    """For some names, the queues of one vhost that are one typo from them. Each queue is looked at once."""

    def __init__(self) -> None:
        self.found: dict[str, set[str]] = {}
        self._by_stub: dict[str, list[str]] = defaultdict(list)
        self._newest = 0  # the number of the last queue that was looked at

    async def look(self, broker: Broker, vhost: str, names: set[str]) -> None:
        """A new name is compared with every queue, and a known one only with the new queues."""
        added: dict[str, list[str]] = defaultdict(list)
        async for name in paced(names - self.found.keys(), VIEWED):
            self.found[name] = set()
            for stub in stubs_of(name):
                added[stub].append(name)
        known = self._newest
        async for other, number in paced(views.queues_since(broker, vhost, 0 if added else known), WORKED):
            self._newest = max(self._newest, number)
            stubs = () if other.startswith("amq.") else stubs_of(other)
            for by_stub in (added, self._by_stub) if number > known else (added,):
                for name in {name for stub in by_stub.keys() & stubs for name in by_stub[stub]}:
                    if one_typo_from(name, (other,)):
                        self.found[name].add(other)
        async for stub, its in paced(added.items(), READ):
            self._by_stub[stub] += its


class LinkQueues:
    """Finds the queues at links' ends that nothing else has ever used, as a typo makes them."""

    def __init__(self, broker: Broker, links: Links) -> None:
        self._broker = broker
        self._links = links
        stored = broker.recall(_KIND).get(b"")
        # Each is an end's `side`.
        self._used = msgpack.decode(stored, type=set[tuple[str, str, bool]]) if stored else set()
        self._unused: dict[_End, int] = {}  # since when
        self._near: dict[str, _NearNames] = {}  # by vhost
        self._plan: LinkPlan | None = None
        self._own_ends: list[_End] = []  # of that, unless they have been used

    async def look(self) -> None:
        broker, used, unused, before = self._broker, set(), {}, self._unused
        async for ends in in_turns(self._ends(), READ):
            now = broker.clock.now()
            for end in ends:
                if (has_use := is_used(broker, end.vhost, end.queue, end.is_filled)) is False:
                    unused[end] = before.get(end, now)
                elif has_use:
                    used.add(end.side)
        for name in {end.vhost for end in unused}:
            wanted = {end.queue for end in unused if end.vhost == name}
            await self._near.setdefault(name, _NearNames()).look(broker, name, wanted)
        self._unused = unused
        if used:
            self._used = used | {side for side in self._used if views.has_queue(broker, *side[:2])}
            self._plan = None
            broker.remember(_KIND, b"", lambda: msgpack.encode(self._used))

    async def problems(self, only_to_tell: bool = False) -> list[Problem]:
        """With `only_to_tell`, those of other sites' links."""
        found: dict[tuple[str, str, bool], Problem] = {}
        async for some in in_turns(self._unused.items(), VIEWED):
            for end, since in some:
                if (end.site or not only_to_tell) and (problem := self._problem(end, since)):
                    found.setdefault(end.side, problem)
        return list(found.values())

    def _problem(self, end: _End, since: int) -> Problem | None:
        broker, near = self._broker, self._near[end.vhost].found[end.queue]
        now = broker.clock.now()
        may_be_late = (
            views.with_messages(broker, end.vhost, (end.queue,)) if end.is_filled else now - since > _WRITER_MS
        )
        if not (near or may_be_late) or (queue := views.queue(broker, end.vhost, end.queue)) is None:
            return None
        meant = next((name for name in sorted(near) if _is_in_use(views.queue(broker, end.vhost, name))), None)
        count = queue.ready if end.is_filled else 0
        is_late = count > 0 and queue.oldest_ms > _READER_MS if end.is_filled else may_be_late
        if not (meant or is_late):
            return None
        fault = "has never been read" if end.is_filled else "has never been filled"
        hint = f"; did you mean {meant}?" if meant else ""
        whose = f"link {end.link}" + (f" of site {end.site}" if end.site else "")
        holds = f", and holds {counted(count, 'message')}" if count else ""
        text = f"queue {end.queue} of {whose} {fault}{holds}{hint}"
        advice = "check the link's queue for a typo, or declare that queue in the route file"
        subject = Subject("queue", end.queue, end.vhost)
        tell = (end.site, f"the queue {end.queue} of link {end.link} {fault} there") if end.site else None
        return Problem(WARNING, "queue-unused", subject, text, advice, messages=count, tell=tell)

    def _ends(self) -> list[_End]:
        """Those that have not been seen in use."""
        links, used = self._links, self._used
        if self._plan is not links.plan:
            self._plan = links.plan
            self._own_ends = [
                _End(end.vhost, end.queue, end is shovel.destination, shovel.name, "")
                for shovel in links.plan.shovels
                for end in (shovel.source, shovel.destination)
                if end.remote is None and end.queue is not None and shovel.federating is None
                if (end.vhost, end.queue, end is shovel.destination) not in used
            ]
        return self._own_ends + [
            _End(peer.hello.vhost, link.queue, link.is_pushed, link.name, site)
            for site, peers in links.server.inbound.items()
            for peer in peers.values()
            for link in peer.links.values()
            if link.queue is not None and (peer.hello.vhost, link.queue, link.is_pushed) not in used
        ]


def _is_in_use(queue: QueueView | None) -> bool:
    return queue is not None and bool(queue.is_from_file or queue.consumers or queue.ready or queue.published)


async def large_sessions(broker: Broker) -> list[QueueView]:
    return await filled_queues(broker, MQTT_QUEUES, _LARGE_SESSION_BYTES + 1)


def of_absent_sessions(large: list[QueueView]) -> Iterator[Problem]:
    """The MQTT sessions that look abandoned, among the `large_sessions`."""
    if sessions := [queue for queue in large if not queue.consumers]:
        largest = max(sessions, key=lambda queue: queue.ready_bytes)
        place = f"queue {largest.name!r}" + ("" if largest.vhost == "/" else f" in vhost {largest.vhost!r}")
        more = f", and {counted(len(sessions) - 1, 'other')} hold much too" if sessions[1:] else ""
        text = f"{place} holds {size(largest.ready_bytes)} for an MQTT client that is away{more}"
        advice = "if it will not return, delete that queue; `limits.buffer` bounds every session"
        count = sum(queue.ready for queue in sessions)
        yield Problem(WARNING, "session-backlog", Subject("queue"), text, advice, messages=count)


async def of_unread(broker: Broker, idle: IdleQueues, explained: Container[tuple[str, str]]) -> list[Problem]:
    """The queues from which nothing has been taken for long. `explained` are those that another problem is about."""
    found, more, messages = list[Problem](), 0, 0
    async for vhost, name, idle_ms in paced(await idle.longer_than(UNREAD_MS), VIEWED):
        if (vhost, name) in explained or (queue := views.queue(broker, vhost, name)) is None or not queue.ready:
            continue
        if len(found) == MOST_UNREAD:
            more, messages = more + 1, messages + queue.ready
            continue
        text = f"queue {name} holds {counted(queue.ready, 'message')}, and nothing has been taken from it for "
        advice = "see why its consumers take none" if queue.consumers else "start its consumer"
        subject = Subject("queue", name, vhost)
        found.append(
            Problem(WARNING, "queue-unread", subject, text + span(idle_ms / 1000), advice, messages=queue.ready)
        )
    if more:
        text = f"nothing has been taken for over {span(UNREAD_MS / 1000)} from {counted(more, 'further queue')}"
        found.append(
            Problem(WARNING, "queue-unread", Subject("queue"), text, "start their consumers", messages=messages)
        )
    return found
