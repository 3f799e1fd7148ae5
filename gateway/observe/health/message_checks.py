"""The problems of messages that lie in queues and streams: parked, dead, stranded or passed over."""

from collections.abc import Iterable, Iterator
from typing import Final

from adapters.link.local.queue import BUFFER_PREFIX
from adapters.site.peers import KnownPeers
from broker.api import Broker
from broker.model.names import PARKED_SUFFIX, source_of_backlog
from gateway.observe.health.link_checks import SEE_PARKED
from gateway.observe.health.overview import Overview, dedup_windows
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity
from gateway.parking.queues import PARKING, holding_queues
from gateway.reload.prune import Leftover
from gateway.routes.units import counted, span

STRANDED: Final = "stranded"
_IN_PASSING_MS: Final = 1000  # dead letters wait that long for a small queue that is being read


def of_messages(broker: Broker, seen: Overview) -> Iterator[Problem]:
    of_links = {(link.vhost, link.parking) for link in seen.links}
    for held in holding_queues(broker):
        if held.kind == PARKING and held.messages and (held.vhost, held.queue) not in of_links:
            text = f"queue {held.queue} holds {counted(held.messages, 'parked message')}"
            yield Problem(WARNING, "parked", "parked", held.queue, text, SEE_PARKED, held.messages, held.vhost, True)
    yield from _dead_letters(broker, seen)
    for stream in seen.streams:
        if readers := [reader for reader in stream.readers if reader.missed]:
            worst = max(readers, key=lambda reader: reader.missed)
            removed = f"stream {stream.name} removed {counted(worst.missed, 'message')}"
            text = f"{removed} before its reader {worst.name} got that far"
            advice, missed = "raise its retention, then acknowledge this", sum(reader.missed for reader in readers)
            yield Problem(WARNING, "stream", "reader-missed", stream.name, text, advice, missed, stream.vhost, True)
    for window in dedup_windows(broker, seen):
        if window.is_cut_short:
            held_for, wanted = span(window.held_seconds), span(window.window_seconds)
            text = f"{window.kind} {window.name} remembers ids for {held_for}, not {wanted}"
            advice = "raise its `dedup.max_ids`"
            yield Problem(WARNING, window.kind, "dedup-cut-short", window.name, text, advice, vhost=window.vhost)


def _dead_letters(broker: Broker, seen: Overview) -> Iterator[Problem]:
    for dead in seen.dead_letters:
        if source_of_backlog(dead.queue) is None:
            text = f"queue {dead.queue} holds {counted(dead.messages, 'dead letter')}"
            yield Problem(
                WARNING, "parked", "dead-letters", dead.queue, text, SEE_PARKED, dead.messages, dead.vhost, True
            )
    for held in (held for vhost in broker.vhosts.values() for held in vhost.dead_letters.waiting()):
        if held.oldest_ms > _IN_PASSING_MS:
            text = f"queue {held.queue} has {counted(held.messages, 'dead letter')} that cannot go on: {held.reason}"
            advice = f"make room or a binding, or {SEE_PARKED}"
            yield Problem(
                WARNING, "parked", "dead-letters", held.held_in, text, advice, held.messages, held.vhost, True
            )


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
        yield Problem(
            severity,
            "queue",
            STRANDED,
            left.name,
            text,
            advice,
            left.messages,
            left.vhost,
            True,
            tell=(other, f"its queue {left.name} holds {messages} for a link that has gone") if other else None,
        )
