"""The problems between this site and others that only the site protocol shows."""

from collections.abc import Iterator
from functools import partial
from typing import Final

from adapters.site.server.server import SiteServer
from gateway.links.peer_status import SiteStatus
from gateway.observe.health.link_checks import BEHIND_SECONDS
from gateway.observe.health.problem import ERROR, MOST_NAMED, WARNING, Problem, Subject, waiting
from gateway.observe.health.queue_checks import STRANDED
from gateway.routes.units import counted, span

_CLOCK_SKEW_MS: Final = 15 * 60_000  # more than a frame waits on a slow line


def of_inbound_peer(other: SiteStatus, server: SiteServer, now: float) -> Iterator[Problem]:
    """Of a site that has linked in."""
    name, here = other.name, waiting(other.backlog_to, other.oldest_seconds_to)
    there = waiting(other.backlog_from, other.oldest_seconds_from)
    subject = Subject("site", name)
    if not other.connected:
        text = f"site {name} has been away for {span(max(now - other.last_seen.timestamp(), 0))}{here}"
        advice = "check its line; if it is gone for good, `crossdock forget` it"
        yield Problem(
            ERROR if other.backlog_to else WARNING, "site-away", subject, text, advice, messages=other.backlog_to
        )
    elif other.oldest_seconds_to > BEHIND_SECONDS:
        text = f"site {name} is connected, but behind{here}"
        yield Problem(WARNING, "site-behind", subject, text, "see its own status", messages=other.backlog_to)
    elif other.oldest_seconds_from > BEHIND_SECONDS:
        text = f"site {name} is connected, but behind with what it sends{there}"
        yield Problem(WARNING, "site-behind", subject, text, "see its own status", messages=other.backlog_from)
    if other.dropped_to and other.backlog_to and (not other.connected or other.oldest_seconds_to > BEHIND_SECONDS):
        text = f"site {name} has lost {counted(other.dropped_to, 'message')} to the bounds on what waits for it here"
        advice = "let it catch up, or raise its `buffer` and this site's `limits.buffer`"
        yield Problem(WARNING, "site-overflow", subject, text, advice, messages=other.dropped_to)
    links = [link for peer in server.inbound.get(name, {}).values() for link in peer.links.values() if link.refusal]
    if links:
        causes = "; ".join(f"link {link.name}: {link.refusal}" for link in links[:MOST_NAMED])
        more = f" (and {len(links) - MOST_NAMED} more)" if links[MOST_NAMED:] else ""
        is_pushed = any(link.is_pushed for link in links)
        text = f"site {name} is held up by this site: {causes}{more}{there * is_pushed}"
        advice = "mend that here, and it goes on by itself"
        yield Problem(ERROR, "site-held-up", subject, text, advice, messages=other.backlog_from * is_pushed)
    if other.parked:
        text, advice = f"site {name} has parked {counted(other.parked, 'message')}", "see `crossdock parked list` there"
        yield Problem(WARNING, "site-parked", subject, text, advice, messages=other.parked, recurs=True)


def of_refusals(server: SiteServer) -> Iterator[Problem]:
    """Anyone may claim a name, so only a site that is known and away makes an error, and has a problem of its own."""
    known, others = server.known_peers.by_site, []
    advice = "check its login, and `users` here"
    for refusal in server.refusals.recent():
        told = f"site {refusal.site} is refused from {refusal.address}: {refusal.cause}"
        if refusal.site in known and known[refusal.site].has_dialled_in and refusal.site not in server.inbound:
            backlog = sum(each.backlog for each in known[refusal.site].backlogs.values())
            yield Problem(ERROR, "site-refused", Subject("site", refusal.site), told, advice, messages=backlog)
        else:
            others.append(told)
    if others:
        more = f" (and {len(others) - MOST_NAMED} more)" if others[MOST_NAMED:] else ""
        yield Problem(WARNING, "site-refused", Subject("site"), "; ".join(others[-MOST_NAMED:]) + more, advice)


def of_known_peers(server: SiteServer) -> Iterator[Problem]:
    """Whichever side dials."""
    known_peers = server.known_peers
    for name, other in known_peers.by_site.items():
        seen_there = other.own_warning and f"site {name} reports that {other.own_warning}"
        if text := "; ".join(filter(None, [seen_there, other.warning])):
            advice = "send again what is missing, then acknowledge this"
            dismiss = partial(known_peers.dismiss_warnings, other)
            yield Problem(ERROR, "store-restored", Subject("site", name), text, advice, dismiss=dismiss)
    for name, channel in sorted({channel.site: channel for channel in known_peers.channels}.items()):
        if abs(ahead := channel.clock_ahead_ms) > _CLOCK_SKEW_MS:
            text = (
                f"site {name} has a clock {span(abs(ahead) / 1000)} {'ahead of' if ahead > 0 else 'behind'} this one's"
            )
            advice = "set the wrong one, since certificates, timestamps and start times go by it"
            yield Problem(WARNING, "clock-skew", Subject("site", name), text, advice)
        stranded = [notice.text for notice in channel.received if notice.code == STRANDED]
        if stranded:
            text = f"site {name} reports that {'; '.join(stranded[:MOST_NAMED])}"
            advice = "if the link was renamed, give it `was` with its old name; else run `crossdock prune` there"
            yield Problem(ERROR, "stranded-there", Subject("site", name), text, advice, cause=text)
        if others := [notice.text for notice in channel.received if notice.code != STRANDED]:
            text = f"site {name} reports that {'; '.join(others[:MOST_NAMED])}"
            advice = "check the link's ends for a typo, and their subscribers"
            yield Problem(WARNING, "site-notice", Subject("site", name), text, advice, cause=text)
