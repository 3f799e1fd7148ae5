"""Every metric for Prometheus, in a number of series that has a bound whatever the site holds.

It is all gathered at the scrape, so no message pays for it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final, Generic, NamedTuple, TypeVar

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

from broker.api import Broker
from broker.inspect.turns import VIEWED, in_turns
from broker.inspect.views import QueueView
from broker.model.stream_settings import ReaderInfo
from gateway.links.status import SiteStatus, State
from gateway.observe.health.monitor import Health, HealthReport
from gateway.observe.health.overview import DedupView, LinkView, Overview, StreamView
from gateway.observe.health.problem import ERROR, WARNING, Problem
from gateway.observe.history import QueueCounts
from gateway.routes.model import Protocol

MOST_NAMED: Final = 200  # of each kind: links, linked sites, queues and so on
_PREFIX: Final = "crossdock_"

T = TypeVar("T")
_MOST_CAUSES: Final = 64
_FAMILIES_IN_A_TURN: Final = 2
# Present from the start, or the first of them would not show as a rise.
_LOSSES: Final = ("damaged", "expired", "maxlen")


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    """One metric of a kind of thing, such as a link. A name that ends in `_total` is a counter's."""

    name: str
    help: str
    read: Callable[[T], float]
    combine: Callable[[Iterable[float]], float] = sum  # of several things that share a series


class _Families(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


@dataclass(eq=False)
class Tally(Generic[T]):
    """The things of one kind. The first by `rank` get series of their own, unless `names_of` gives None.

    The rest share gauges with empty labels, so that alerts and sums still cover them, and only those figures are kept.
    They share no counter, as it would jump whenever one of them joined or left.
    """

    kind: str
    labels: Sequence[str]
    names_of: Callable[[T], tuple[str, ...] | None]
    rank: Callable[[T], Any]
    columns: Sequence[Column[T]]

    def __post_init__(self) -> None:
        self.named: dict[tuple[str, ...], list[T]] = {}
        self.unnamed = 0
        self.shared: dict[str, float] = {}  # by column

    def add(self, things: list[T]) -> None:
        candidates, self.named, rest = [*chain.from_iterable(self.named.values()), *things], {}, []
        for thing in sorted(candidates, key=self.rank):
            if (names := self.names_of(thing)) is not None and (len(self.named) < MOST_NAMED or names in self.named):
                self.named.setdefault(names, []).append(thing)
            else:
                rest.append(thing)
        self.unnamed += len(rest)
        for column in self.columns if rest else ():
            if not column.name.endswith("_total"):
                so_far = [self.shared[column.name]] if column.name in self.shared else []
                self.shared[column.name] = column.combine(chain(so_far, map(column.read, rest)))


class Sheet:
    """Collects the metrics of one scrape."""

    def __init__(self, site: str) -> None:
        self._site = {"site": site}
        self._families: dict[str, Metric] = {}

    def add(self, name: str, help: str, value: float | None, **labels: str) -> None:
        """Nothing, if the value is None."""
        if value is not None:
            self._add_sample(self._family(name, help), name, labels, value)

    def add_each(self, name: str, help: str, label: str, values: Mapping[str, float]) -> None:
        family = self._family(name, help)
        for text, value in values.items():
            self._add_sample(family, name, {label: text}, value)

    async def add_kind(self, tally: Tally[T], things: Iterable[T] = ()) -> None:
        """With these things, beside those that it has."""
        async for some in in_turns(things, VIEWED):
            tally.add(some)
        self.add("unnamed", "How many of a kind share the series with empty labels.", tally.unnamed, kind=tally.kind)
        for column in tally.columns:
            name = f"{tally.kind}_{column.name}"
            family = self._family(name, column.help)
            for names, group in tally.named.items():
                value = column.combine(map(column.read, group))
                self._add_sample(family, name, dict(zip(tally.labels, names, strict=True)), value)
            if column.name in tally.shared:
                self._add_sample(family, name, dict.fromkeys(tally.labels, ""), tally.shared[column.name])
        await asyncio.sleep(0)

    async def text(self) -> bytes:
        of_process = list(ProcessCollector(registry=None).collect())
        for family in of_process:
            family.samples = [sample._replace(labels=self._site) for sample in family.samples]
        families = in_turns([*self._families.values(), *of_process], _FAMILIES_IN_A_TURN)
        return b"".join([generate_latest(_Families(some)) async for some in families])

    def _family(self, name: str, help: str) -> Metric:
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(_PREFIX + name.removesuffix("_total"), help, kind)
        return self._families[name]

    def _add_sample(self, family: Metric, name: str, labels: Mapping[str, str], value: float) -> None:
        # A name need not be UTF-8 on the wire, and one that is not would fail the whole scrape.
        texts = {label: text.encode(errors="backslashreplace").decode() for label, text in labels.items()}
        family.add_sample(_PREFIX + name, self._site | texts, value)


PEER: Final[list[Column[SiteStatus]]] = [
    Column("away", "1 while a site that has linked in is not connected.", lambda peer: not peer.connected),
    Column("backlog_to_messages", "Messages that wait here for it.", lambda peer: peer.backlog_to),
    Column("oldest_to_seconds", "The age of the oldest of those.", lambda peer: peer.oldest_seconds_to, max),
    Column("backlog_from_messages", "Messages that wait there, as it last said.", lambda peer: peer.backlog_from),
    Column("oldest_from_seconds", "The age of the oldest of those.", lambda peer: peer.oldest_seconds_from, max),
    Column("parked_messages", "Messages parked there, as it last said.", lambda peer: peer.parked),
    Column("dropped_total", "Messages that its buffers here let go of.", lambda peer: peer.dropped_to),
]
QUEUE: Final[list[Column[QueueView]]] = [
    Column("ready_messages", "Messages that wait in it.", lambda queue: queue.ready),
    Column("ready_bytes", "The size of those.", lambda queue: queue.ready_bytes),
    Column("unacked_messages", "Messages that its consumers hold.", lambda queue: queue.unacknowledged),
    Column("oldest_seconds", "The age of its oldest message.", lambda queue: queue.oldest_ms / 1000, max),
    Column("consumers", "Its consumers.", lambda queue: queue.consumers),
    Column("published_total", "Messages that it took.", lambda queue: queue.published),
    Column("acked_total", "Messages that its consumers finished.", lambda queue: queue.acknowledged),
    Column("dropped_total", "Messages that it let go of.", lambda queue: sum(queue.dropped.values())),
]
STREAM: Final[list[Column[StreamView]]] = [
    Column("messages", "Messages that it holds.", lambda stream: stream.messages),
    Column("bytes", "The size of those.", lambda stream: stream.bytes),
    Column("readers", "Its readers.", lambda stream: len(stream.readers)),
    Column("appended_total", "Its last sequence number.", lambda stream: stream.last),
]
DEDUP: Final[list[Column[DedupView]]] = [
    Column("held_seconds", "How far back the remembered ids reach.", lambda each: each.held_seconds, min),
    Column("window_seconds", "How far back they should reach.", lambda each: each.window_seconds, max),
    Column("cut_short", "1 while it forgets ids within the window, for room.", lambda each: each.is_cut_short),
]
PROBLEM: Final[list[Column[Problem]]] = [
    Column("active", "1 for each problem that `crossdock status` lists, unless it is acknowledged.", lambda _: 1),
    Column("messages", "How many messages that problem is about.", lambda problem: problem.messages),
]


class StreamReaderView(NamedTuple):
    """One reader of a stream."""

    stream: StreamView
    info: ReaderInfo


def is_down(link: LinkView) -> bool:
    return link.state not in (State.RUNNING, State.PAUSED)


LINK: Final[list[Column[LinkView]]] = [
    Column("down", "1 while it is retrying, stalled or starting.", is_down),
    Column("stalled", "1 while it is connected but nothing moves.", lambda link: link.state is State.STALLED),
    Column("paused", "1 while it is paused.", lambda link: link.state is State.PAUSED),
    Column("backlog_messages", "Messages that wait for it, or are on their way.", lambda link: link.backlog),
    Column("oldest_seconds", "The age of the oldest of those.", lambda link: link.oldest_seconds, max),
    Column("parked_messages", "Messages in its parking queue now.", lambda link: link.in_parking),
    Column("moved_total", "Messages that its destination took.", lambda link: link.moved),
    Column("duplicates_total", "Messages that it held back as repeats.", lambda link: link.duplicates),
    Column("parked_total", "Messages that it parked.", lambda link: link.parked),
    Column("dropped_total", "Messages that it let go of.", lambda link: link.dropped - link.source_dropped),
    Column(
        "source_dropped_total", "Messages lost to its buffer's or queue's limits.", lambda link: link.source_dropped
    ),
]
READER: Final[list[Column[StreamReaderView]]] = [
    Column("lag_messages", "Messages of the stream that it has yet to be given.", lambda each: each.info.lag, max),
    Column("unacked_messages", "Messages that it holds.", lambda each: each.info.unacknowledged),
    Column("missed_total", "Messages that the stream removed before it got there.", lambda each: each.info.missed),
]


async def scrape(broker: Broker, health: Health, counts: QueueCounts, backup_at: float | None) -> bytes:
    sheet = Sheet(broker.site)
    queues = Tally(
        "queue",
        ("vhost", "queue"),
        lambda queue: (queue.vhost, queue.name) if _lasts(queue) else None,
        lambda queue: (not queue.is_from_file, -(queue.oldest_ms // 60_000), not queue.ready, queue.name),
        QUEUE,
    )
    await counts.read(broker, queues.add)
    report = await health.judge()
    seen = report.seen
    await _add_problems(sheet, report)
    _add_site(sheet, broker, seen)
    _add_traffic(sheet, broker, seen, counts)
    _add_capacity(sheet, seen)
    sheet.add("client_input_bytes", "What clients have sent of unfinished messages.", broker.backpressure.input_held())
    sheet.add("client_output_bytes", "What waits to be sent to clients.", broker.backpressure.output.used)
    await _add_things(sheet, seen, queues)
    windows = Tally(
        "dedup",
        ("kind", "vhost", "name"),
        lambda window: window[:3],
        lambda window: (not window.is_cut_short, window.kind != "link", window[:3]),
        DEDUP,
    )
    await sheet.add_kind(windows, report.windows)
    sheet.add("backup_timestamp_seconds", "When a whole backup was last sent, if one was since the start.", backup_at)
    return await sheet.text()


def _add_site(sheet: Sheet, broker: Broker, seen: Overview) -> None:
    store, file = seen.store, seen.route_file
    sheet.add("info", "Always 1.", 1, version=seen.version, store=store["kind"])
    sheet.add("route_file_refused", "1 while the last reload stands refused.", bool(file.errors))
    outcomes = {"applied": file.applied, "refused": file.refused}
    sheet.add_each("reloads_total", "Reloads of the route file.", "outcome", outcomes)
    ends = {certificate.listener: certificate.expires_at for certificate in seen.certificates}
    sheet.add_each("certificate_expiry_timestamp_seconds", "When a listener's certificate ends.", "listener", ends)
    sheet.add("store_commits_total", "Commits that the store has made.", broker.durable_commits)
    sheet.add("store_uncommitted_bytes", "The weight of messages that wait for a commit.", broker.uncommitted)
    sheet.add("store_copies", "How many machines have a message when it is confirmed.", store["copies"])
    sheet.add("store_problem", "1 while the store reports a problem.", bool(store["problem"]))
    sheet.add("store_reconnects_total", "Times that the database was connected to again.", store["reconnects"])
    sheet.add("standby_nodes", "Nodes that wait to take over a site on PostgreSQL.", len(store["standby_nodes"]))


def _add_traffic(sheet: Sheet, broker: Broker, seen: Overview, counts: QueueCounts) -> None:
    peers = (session.login.peer for session in broker.sessions)
    connections = Counter({protocol.value: 0 for protocol in Protocol})
    connections.update(peer.protocol for peer in peers if peer is not None)
    sheet.add_each("connections", "Connected clients and sites.", "protocol", connections)
    sheet.add("connections_limit", "limits.connections, if it is set.", seen.totals.connection_limit)
    sheet.add("queues", "Queues of every kind, with buffers and MQTT sessions.", seen.totals.queues)
    dead = sum(queue.messages for queue in seen.dead_letters)
    sheet.add("dead_letter_messages", "Messages in dead-letter queues that have no consumer.", dead)
    sheet.add("messages_queued_total", "Messages that queues took.", counts.sums[0])
    sheet.add("messages_delivered_total", "Messages that queues handed out.", counts.sums[1])
    sheet.add("messages_acked_total", "Messages that consumers of queues finished.", counts.sums[2])
    drops = Counter(dict.fromkeys(_LOSSES, 0))
    for number, (cause, count) in enumerate(broker.drops.by_cause.items()):
        drops[cause if number < _MOST_CAUSES else ""] += count
    sheet.add_each("messages_dropped_total", "Messages let go of without a delivery.", "cause", drops)


async def _add_problems(sheet: Sheet, report: HealthReport) -> None:
    severities = Counter(problem.severity for problem in report.problems)
    counts = {severity: severities[severity] for severity in (ERROR, WARNING)}
    sheet.add_each("problems", "What `crossdock status` lists.", "severity", counts)
    sheet.add("problems_acknowledged", "Problems that an operator has acknowledged.", len(report.acknowledged))
    problems = Tally(
        "problem",
        ("severity", "code", "vhost", "name"),
        lambda problem: (problem.severity, problem.code, problem.subject.vhost, problem.subject.name),
        lambda problem: problem.severity != ERROR,
        PROBLEM,
    )
    await sheet.add_kind(problems, report.problems)


def _add_capacity(sheet: Sheet, seen: Overview) -> None:
    room = seen.flow
    sheet.add(
        "publishers_blocked",
        "1 while some or all publishers wait for disk or memory.",
        bool(room.blocked or room.held_back),
    )
    sheet.add("links_blocked", "1 while links wait too.", bool(room.links_blocked))
    sheet.add("memory_limit_bytes", "limits.memory.", room.memory_limit_bytes)
    sheet.add("message_memory_bytes", "The weight of the messages in memory.", room.message_bytes)
    sheet.add("message_memory_limit_bytes", "The weight at which publishers wait.", room.message_limit_bytes)
    sheet.add("disk_free_bytes", "Room on the store's disk, if it has one here.", room.disk_free_bytes)
    sheet.add("disk_floor_bytes", "limits.disk_free, below which publishers wait.", room.disk_floor_bytes)


async def _add_things(sheet: Sheet, seen: Overview, queues: Tally[QueueView]) -> None:
    """Each rank puts first those that most need series of their own, such as links that are down."""
    links = Tally(
        "link",
        ("link",),
        lambda link: (link.name,),
        lambda link: (not is_down(link), not link.in_parking, -(link.oldest_seconds // 60), link.name),
        LINK,
    )
    peers = Tally(
        "peer",
        ("peer",),
        lambda peer: (peer.name,),
        lambda peer: (-(peer.oldest_seconds_to // 60), peer.connected, peer.name),
        PEER,
    )
    streams = Tally(
        "stream",
        ("vhost", "stream"),
        lambda stream: (stream.vhost, stream.name),
        lambda stream: (-stream.bytes, stream.name),
        STREAM,
    )
    readers = Tally(
        "reader",
        ("vhost", "stream", "reader"),
        lambda each: (each.stream.vhost, each.stream.name, each.info.name if each.info.is_durable else ""),
        lambda each: (-each.info.lag, each.stream.name, each.info.name),
        READER,
    )
    await sheet.add_kind(links, seen.links)
    await sheet.add_kind(peers, seen.sites)
    await sheet.add_kind(queues)
    await sheet.add_kind(streams, seen.streams)
    await sheet.add_kind(readers, (StreamReaderView(each, info) for each in seen.streams for info in each.readers))


def _lasts(queue: QueueView) -> bool:
    """One that comes and goes with its client would leave a new series behind each time."""
    settings = queue.settings
    return not (settings.exclusive or settings.auto_delete or settings.unused_ms or queue.name.startswith("amq."))
