"""The metrics of each thing that a site may have many of."""

from typing import Final, NamedTuple

from broker.inspect.views import QueueView
from broker.model.stream_settings import ReaderInfo
from gateway.links.peer_status import SiteStatus
from gateway.links.status import State
from gateway.observe.health.links import LinkView
from gateway.observe.health.overview import StreamView, Window
from gateway.observe.health.problem import Problem
from gateway.observe.metrics.sheet import Column


class Reader(NamedTuple):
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
READER: Final[list[Column[Reader]]] = [
    Column("lag_messages", "Messages of the stream that it has yet to be given.", lambda each: each.info.lag, max),
    Column("unacked_messages", "Messages that it holds.", lambda each: each.info.unacknowledged),
    Column("missed_total", "Messages that the stream removed before it got there.", lambda each: each.info.missed),
]
DEDUP: Final[list[Column[Window]]] = [
    Column("held_seconds", "How far back the remembered ids reach.", lambda each: each.held_seconds, min),
    Column("window_seconds", "How far back they should reach.", lambda each: each.window_seconds, max),
    Column("cut_short", "1 while max_ids makes it forget ids within the window.", lambda each: each.is_cut_short),
]

PROBLEM: Final[list[Column[Problem]]] = [
    Column("active", "1 for each problem that `crossdock status` lists, unless it is acknowledged.", lambda _: 1),
    Column("messages", "How many messages that problem is about.", lambda problem: problem.messages),
]
