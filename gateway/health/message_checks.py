"""The problems of messages that lie in queues and streams: parked, dead, stranded or passed over."""

from collections.abc import Iterable, Iterator
from typing import Final

from adapters.ends.local import BUFFER_PREFIX
from broker.names import PARKED_SUFFIX, source_of_backlog
from broker.queue import Queue
from gateway.figures import counted, span
from gateway.health.link_checks import SEE_PARKED
from gateway.health.overview import Overview, dedup_windows
from gateway.health.problem import ERROR, WARNING, Problem, Severity
from gateway.parking.finding import PARKING, holding_queues
from gateway.reload.leftovers import Leftover
from gateway.running import Running

STRANDED: Final = "stranded"
_IN_PASSING_MS: Final = 1000  # dead letters wait that long for a small queue that is being read
_UNREAD_MS: Final = 3_600_000


def of_messages(site: Running, seen: Overview) -> Iterator[Problem]:
    yield from of_leftovers(site, site.reloader.leftovers.find())
    of_links = {(link.vhost, link.parking) for link in seen.links}
    for held in holding_queues(site.broker):
        if held.kind == PARKING and held.messages and (held.vhost, held.queue) not in of_links:
            text = f"queue {held.queue} holds {counted(held.messages, 'parked message')}"
            yield Problem(WARNING, "parked", "parked", held.queue, text, SEE_PARKED, held.messages, held.vhost, True)
    yield from _dead_letters(site, seen)
    for stream in seen.streams:
        if readers := [reader for reader in stream.readers if reader.missed]:
            worst = max(readers, key=lambda reader: reader.missed)
            removed = f"stream {stream.name} removed {counted(worst.missed, 'message')}"
            text = f"{removed} before its reader {worst.name} got that far"
            advice, missed = "raise its retention, then acknowledge this", sum(reader.missed for reader in readers)
            yield Problem(WARNING, "stream", "reader-missed", stream.name, text, advice, missed, stream.vhost, True)
    for window in dedup_windows(site, seen):
        if window.is_cut_short:
            held_for, wanted = span(window.held_seconds), span(window.window_seconds)
            text = f"{window.kind} {window.name} remembers ids for {held_for}, not {wanted}"
            advice = "raise its `dedup.max_ids`"
            yield Problem(WARNING, window.kind, "dedup-cut-short", window.name, text, advice, vhost=window.vhost)


def _dead_letters(site: Running, seen: Overview) -> Iterator[Problem]:
    for dead in seen.dead_letters:
        if source_of_backlog(dead.queue) is None:
            text = f"queue {dead.queue} holds {counted(dead.messages, 'dead letter')}"
            yield Problem(
                WARNING, "parked", "dead-letters", dead.queue, text, SEE_PARKED, dead.messages, dead.vhost, True
            )
    for held in (held for vhost in site.broker.vhosts.values() for held in vhost.dead_letters.waiting()):
        if held.oldest_ms > _IN_PASSING_MS:
            text = f"queue {held.queue} has {counted(held.messages, 'dead letter')} that cannot go on: {held.reason}"
            advice = f"make room or a binding, or {SEE_PARKED}"
            yield Problem(
                WARNING, "parked", "dead-letters", held.held_in, text, advice, held.messages, held.vhost, True
            )


def of_unread_queues(site: Running, explained: set[tuple[str, str]]) -> Iterator[Problem]:
    """`explained` are those that another problem is about, by vhost and name."""
    now = site.broker.clock.now()
    for vhost in site.broker.vhosts.values():
        for name, queue in vhost.queues.items():
            if not queue.backlog.count or queue.consumers.members or (vhost.name, name) in explained:
                continue
            idle_ms = now - max(queue.last_used, queue.backlog.oldest_stamp() or now)
            if idle_ms > _UNREAD_MS and _expects_a_consumer(queue):
                messages, idle = queue.backlog.count, span(idle_ms / 1000)
                text = f"queue {name} holds {counted(messages, 'message')}, and has had no consumer for {idle}"
                advice = "start its consumer, or delete it"
                yield Problem(WARNING, "queue", "queue-unread", name, text, advice, messages, vhost.name)


def _expects_a_consumer(queue: Queue) -> bool:
    """Not one whose owner has bounded it, nor a buffer or an absent device's session."""
    settings = queue.settings
    bounds = (settings.ttl_ms, settings.unused_ms, settings.max_length, settings.max_bytes)
    is_the_sites = queue.name.startswith(("amq.", BUFFER_PREFIX)) or queue.name.endswith((".buffer", PARKED_SUFFIX))
    return not is_the_sites and all(bound is None for bound in bounds)


def of_leftovers(site: Running, leftovers: Iterable[Leftover]) -> Iterator[Problem]:
    """What has left the route file with messages that nothing takes."""
    known = site.links.server.acquaintances.by_site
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
