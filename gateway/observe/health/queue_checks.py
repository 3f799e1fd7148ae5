"""The problems of queues and streams: messages that are parked, dead, stranded or unread, and queues nobody uses."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Final, NamedTuple

from msgspec import msgpack

from adapters.link.local.queue import BUFFER_PREFIX
from adapters.site.peers import KnownPeers
from broker.api import Broker, Queue, Vhost
from broker.model.names import MQTT_QUEUES, PARKED_SUFFIX, is_parking, source_of_backlog
from gateway.links.manager import Links
from gateway.observe.health.link_checks import SEE_PARKED
from gateway.observe.health.overview import Overview, dedup_windows
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity, Subject
from gateway.parking.queues import PARKING, holding_queues
from gateway.reload.prune import Leftover
from gateway.routes.typos import one_typo_from, stubs_of
from gateway.routes.units import counted, size, span

STRANDED: Final = "stranded"
_IN_PASSING_MS: Final = 1000  # dead letters wait that long for a small queue that is being read
_KIND: Final = "used link queues"
# Unless its name looks like a typo, a queue's other side has this long to turn up.
_READER_MS: Final = 60_000
_WRITER_MS: Final = 3_600_000
_UNREAD_MS: Final = 3_600_000
_LARGE_SESSION_BYTES: Final = 64 << 20  # a session has no bound by default, so it could come to fill the disk


def of_messages(broker: Broker, seen: Overview) -> Iterator[Problem]:
    of_links = {(link.vhost, link.parking) for link in seen.links}
    for held in holding_queues(broker):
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
    for window in dedup_windows(broker, seen):
        if window.is_cut_short:
            held_for, wanted = span(window.held_seconds), span(window.window_seconds)
            text = f"{window.kind} {window.name} remembers ids for {held_for}, not {wanted}"
            advice = "raise its `dedup.max_ids`"
            yield Problem(WARNING, "dedup-cut-short", Subject(window.kind, window.name, window.vhost), text, advice)


def _dead_letters(broker: Broker, seen: Overview) -> Iterator[Problem]:
    for dead in seen.dead_letters:
        if source_of_backlog(dead.queue) is None:
            text = f"queue {dead.queue} holds {counted(dead.messages, 'dead letter')}"
            subject = Subject("parked", dead.queue, dead.vhost)
            yield Problem(WARNING, "dead-letters", subject, text, SEE_PARKED, messages=dead.messages, recurs=True)
    for held in (held for vhost in broker.vhosts.values() for held in vhost.dead_letters.waiting()):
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
        other = left.name.removeprefix(BUFFER_PREFIX).partition(".")[0] if left.name.startswith(BUFFER_PREFIX) else ""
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

    def look(self, vhost: Vhost, names: set[str]) -> None:
        for name in names - self.found.keys():
            self.found[name], self._newest = set(), 0
            for stub in stubs_of(name):
                self._by_stub[stub].append(name)
        before = self._newest
        for other, queue in reversed(vhost.queues.items()):
            if before and queue.number <= before:
                break
            self._newest = max(self._newest, queue.number)
            for stub in () if other.startswith("amq.") else self._by_stub.keys() & stubs_of(other):
                for name in self._by_stub[stub]:
                    if one_typo_from(name, (other,)):
                        self.found[name].add(other)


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

    def look(self) -> None:
        broker, used, unused = self._broker, set(), {}
        for end in self._ends():
            vhost = broker.vhosts.get(end.vhost)
            if end.side in self._used or vhost is None or (queue := vhost.queues.get(end.queue)) is None:
                continue
            if _is_used(vhost, queue, end.is_filled):
                used.add(end.side)
            elif not queue.is_from_file:
                unused[end] = self._unused.get(end, broker.clock.now())
        self._unused = unused
        for name in {end.vhost for end in unused}:
            wanted = {end.queue for end in unused if end.vhost == name}
            self._near.setdefault(name, _NearNames()).look(broker.vhosts[name], wanted)
        if used:
            self._used = {
                key for key in self._used if key[0] in broker.vhosts and key[1] in broker.vhosts[key[0]].queues
            }
            self._used |= used
            broker.remember(_KIND, b"", lambda: msgpack.encode(self._used))

    def problems(self) -> Iterator[Problem]:
        now, said = self._broker.clock.now(), set()
        for end, since in self._unused.items():
            vhost = self._broker.vhosts[end.vhost]
            queue, near = vhost.queues[end.queue], sorted(self._near[end.vhost].found[end.queue])
            meant = next((name for name in near if name in vhost.queues and _is_in_use(vhost.queues[name])), None)
            count = queue.backlog.count if end.is_filled else 0
            if end.is_filled:
                is_late = count > 0 and now - (queue.backlog.oldest_stamp() or now) > _READER_MS
            else:
                is_late = now - since > _WRITER_MS
            if not (meant or is_late) or end.side in said:
                continue
            said.add(end.side)
            fault = "has never been read" if end.is_filled else "has never been filled"
            hint = f"; did you mean {meant}?" if meant else ""
            whose = f"link {end.link}" + (f" of site {end.site}" if end.site else "")
            holds = f", and holds {counted(count, 'message')}" if count else ""
            text = f"queue {end.queue} of {whose} {fault}{holds}{hint}"
            advice = "check the link's queue for a typo, or declare that queue in the route file"
            subject = Subject("queue", end.queue, end.vhost)
            tell = (end.site, f"the queue {end.queue} of link {end.link} {fault} there") if end.site else None
            yield Problem(WARNING, "queue-unused", subject, text, advice, messages=count, tell=tell)

    def _ends(self) -> Iterator[_End]:
        links = self._links
        for shovel in links.roster.shovels:
            for end in (shovel.source, shovel.destination):
                if end.remote is None and end.queue is not None and shovel.federating is None:
                    yield _End(end.vhost, end.queue, end is shovel.destination, shovel.name, "")
        for site, visits in links.server.visits.items():
            for visit in visits.values():
                for link in visit.links.values():
                    if link.queue is not None:
                        yield _End(visit.hello.vhost, link.queue, link.is_pushed, link.name, site)


def _is_used(vhost: Vhost, queue: Queue, is_filled: bool) -> bool:
    if is_filled:
        return bool(queue.consumers.members or queue.delivered)
    return bool(queue.published or queue.backlog.count or queue.unsettled or vhost.edges_to(queue))


def _is_in_use(queue: Queue) -> bool:
    return bool(queue.is_from_file or queue.consumers.members or queue.backlog.count or queue.published)


class UnreadQueues:
    """Finds the queues from which nothing has been taken for long, and the MQTT sessions that look abandoned."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        # For each queue with a backlog, by vhost and name: its count of deliveries, and since when that has stood.
        self._still: dict[tuple[str, str], tuple[int, int]] = {}
        self._large_sessions: list[Queue] = []

    def look(self) -> None:
        before, self._still, now = self._still, {}, self._broker.clock.now()
        self._large_sessions = []
        for vhost in self._broker.vhosts.values():
            for name, queue in vhost.queues.items():
                if queue.backlog.size > _LARGE_SESSION_BYTES and name.startswith(MQTT_QUEUES):
                    self._large_sessions += [] if queue.consumers.members else [queue]
                elif queue.backlog.count and _expects_a_consumer(queue):
                    delivered, since = before.get((vhost.name, name), (0, 0))
                    self._still[vhost.name, name] = queue.delivered, since if delivered == queue.delivered else now

    def problems(self, explained: Container[tuple[str, str]]) -> Iterator[Problem]:
        """Just after `look`. `explained` are the queues that another problem is about."""
        if sessions := self._large_sessions:
            largest = max(sessions, key=lambda queue: queue.backlog.size)
            more = f", and {counted(len(sessions) - 1, 'other')} hold much too" if sessions[1:] else ""
            text = f"{largest.place} holds {size(largest.backlog.size)} for an MQTT client that is away{more}"
            advice = "if it will not return, delete that queue; `limits.buffer` bounds every session"
            subject = Subject("queue")
            yield Problem(
                WARNING, "session-backlog", subject, text, advice, messages=sum(q.backlog.count for q in sessions)
            )
        now = self._broker.clock.now()
        for (vhost, name), (_, since) in self._still.items():
            queue = self._broker.vhosts[vhost].queues[name]
            idle_ms = now - max(since, queue.backlog.oldest_stamp() or now)
            if idle_ms > _UNREAD_MS and (vhost, name) not in explained:
                count, idle = queue.backlog.count, span(idle_ms / 1000)
                text = f"queue {name} holds {counted(count, 'message')}, and nothing has been taken from it for {idle}"
                advice = "see why its consumers take none" if queue.consumers.members else "start its consumer"
                yield Problem(WARNING, "queue-unread", Subject("queue", name, vhost), text, advice, messages=count)


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one that its owner lets expire or overflow, nor a buffer or an absent device's session."""
    name, settings = queue.name, queue.settings
    is_the_sites = name.startswith(("amq.", BUFFER_PREFIX)) or name.endswith(".buffer") or is_parking(name)
    return not is_the_sites and settings.ttl_ms is None and settings.unused_ms is None and not queue.dropped["maxlen"]
