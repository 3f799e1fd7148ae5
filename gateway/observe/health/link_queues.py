"""Finds the queues at links' ends that nothing else has ever used, as a typo makes them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final, NamedTuple

from msgspec import msgpack

from broker.api import Broker, Queue, Vhost
from gateway.links.manager import Links
from gateway.observe.health.problem import WARNING, Problem
from gateway.routes.typos import one_typo_from, stubs_of
from gateway.routes.units import counted

_KIND: Final = "used link queues"
# Unless its name looks like a typo, a queue's other side has this long to turn up.
_READER_MS: Final = 60_000
_WRITER_MS: Final = 3_600_000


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
            yield Problem(
                WARNING, "queue", "queue-unused", end.queue, f"queue {end.queue} of {whose} {fault}{holds}{hint}",
                "check the link's queue for a typo, or declare that queue in the route file", count, end.vhost,
                tell=(end.site, f"the queue {end.queue} of link {end.link} {fault} there") if end.site else None,
            )  # fmt: skip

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
