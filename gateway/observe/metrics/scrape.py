"""One scrape of a running site."""

from collections import Counter
from typing import Final

from broker.api import Broker
from broker.inspect.views import QueueView
from gateway.observe.health.monitor import Health, Verdict
from gateway.observe.health.overview import Overview, dedup_windows
from gateway.observe.health.problem import ERROR, WARNING
from gateway.observe.metrics import columns
from gateway.observe.metrics.columns import Reader
from gateway.observe.metrics.queue_counts import QueueCounts
from gateway.observe.metrics.sheet import Sheet
from gateway.routes.model import Protocol

_MOST_CAUSES: Final = 64
# Present from the start, or the first of them would not show as a rise.
_LOSSES: Final = ("damaged", "expired", "maxlen")


async def scrape(broker: Broker, health: Health, counts: QueueCounts) -> Sheet:
    sheet, queues = Sheet(broker.site), await counts.read(broker)
    verdict = health.judge()
    seen = verdict.seen
    _add_problems(sheet, verdict)
    _add_site(sheet, broker, seen)
    _add_traffic(sheet, broker, seen, counts)
    _add_room(sheet, seen)
    _add_things(sheet, seen, queues)
    sheet.add_kind(
        "dedup",
        dedup_windows(broker, seen),
        ("kind", "vhost", "name"),
        lambda window: window[:3],
        lambda window: (not window.is_cut_short, window.kind != "link", window[:3]),
        columns.DEDUP,
    )
    return sheet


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


def _add_problems(sheet: Sheet, verdict: Verdict) -> None:
    severities = Counter(problem.severity for problem in verdict.problems)
    counts = {severity: severities[severity] for severity in (ERROR, WARNING)}
    sheet.add_each("problems", "What `crossdock status` lists.", "severity", counts)
    sheet.add("problems_acknowledged", "Problems that an operator has acknowledged.", len(verdict.acknowledged))
    sheet.add_kind(
        "problem",
        verdict.problems,
        ("severity", "code", "vhost", "name"),
        lambda problem: (problem.severity, problem.code, problem.vhost, problem.name),
        lambda problem: problem.severity != ERROR,
        columns.PROBLEM,
    )


def _add_room(sheet: Sheet, seen: Overview) -> None:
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


def _add_things(sheet: Sheet, seen: Overview, queues: list[QueueView]) -> None:
    """Each rank puts first those that most need series of their own, such as links that are down."""
    sheet.add_kind(
        "link",
        seen.links,
        ("link",),
        lambda link: (link.name,),
        lambda link: (not columns.is_down(link), not link.in_parking, -(link.oldest_seconds // 60), link.name),
        columns.LINK,
    )
    sheet.add_kind(
        "peer",
        seen.sites,
        ("peer",),
        lambda peer: (peer.name,),
        lambda peer: (-(peer.oldest_seconds_to // 60), peer.connected, peer.name),
        columns.PEER,
    )
    sheet.add_kind(
        "queue",
        queues,
        ("vhost", "queue"),
        lambda queue: (queue.vhost, queue.name) if _lasts(queue) else None,
        lambda queue: (not queue.is_from_file, -(queue.oldest_ms // 60_000), not queue.ready, queue.name),
        columns.QUEUE,
    )
    sheet.add_kind(
        "stream",
        seen.streams,
        ("vhost", "stream"),
        lambda stream: (stream.vhost, stream.name),
        lambda stream: (-stream.bytes, stream.name),
        columns.STREAM,
    )
    sheet.add_kind(
        "reader",
        (Reader(stream, info) for stream in seen.streams for info in stream.readers),
        ("vhost", "stream", "reader"),
        lambda each: (each.stream.vhost, each.stream.name, each.info.name if each.info.is_durable else ""),
        lambda each: (-each.info.lag, each.stream.name, each.info.name),
        columns.READER,
    )


def _lasts(queue: QueueView) -> bool:
    """One that comes and goes with its client would leave a new series behind each time."""
    settings = queue.settings
    return not (settings.exclusive or settings.auto_delete or settings.unused_ms or queue.name.startswith("amq."))
