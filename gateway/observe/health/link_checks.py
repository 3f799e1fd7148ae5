"""The problems of the links in this site's route file, and of the other sites that it is linked with."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Final

from adapters.link.error_log import gist_of
from adapters.site.frames import COPIED
from adapters.site.peers import KnownPeer
from adapters.site.server.server import SiteServer
from gateway.links.renames import Renames
from gateway.links.status import SiteStatus, State
from gateway.observe.health.overview import LinkView
from gateway.observe.health.problem import ERROR, MOST_NAMED, WARNING, Problem, Severity, Subject, waiting
from gateway.routes.units import counted, span

BEHIND_SECONDS: Final = 300
SEE_PARKED: Final = "see `crossdock parked list`"
STRANDED: Final = "stranded"  # the code of a problem that one site tells another of
_STARTING_SECONDS: Final = 10
_UNHEARD_SECONDS: Final = 86_400
_CLOCK_SKEW_MS: Final = 15 * 60_000  # more than a frame waits on a slow line


def of_link(link: LinkView, known_warnings: Container[str]) -> Iterator[Problem]:
    """`known_warnings` are problems of their own."""
    name = link.name
    yield from _of_state(link, known_warnings)
    if link.overflowed and link.backlog:
        text = f"link {name} has lost {counted(link.overflowed, 'message')} to the bounds of its source while behind"
        advice = "let it catch up, or raise the bounds"
        yield Problem(WARNING, "link-overflow", Subject("link", name), text, advice, messages=link.overflowed)
    if link.unheard and (not link.was_heard or link.unheard_seconds > _UNHEARD_SECONDS):
        yield _unheard(link)
    if link.in_parking:
        text = f"link {name} has parked {counted(link.in_parking, 'message')}"
        subject = Subject("parked", link.parking, link.vhost)
        yield Problem(WARNING, "parked", subject, text, SEE_PARKED, messages=link.in_parking, recurs=True)


def of_former_names(renames: Renames) -> Iterator[Problem]:
    """What a link made at another broker goes on collecting, and only an operator can delete it there."""
    heirs = {link.route: name for name, link in renames.known.items() if link.route and not link.is_gone}
    for name, link in renames.known.items():
        subject, dismiss = Subject("link", name), partial(renames.dismiss, name)
        advice = "delete what it made there, then acknowledge this" if link.collects_at else "acknowledge this"
        left = f"its messages go on collecting at {link.collects_at}" if link.collects_at else "its place in its stream"
        if heir := heirs.get(link.route) if link.is_gone else None:
            left = left if link.collects_at else f"{heir} has not taken over {left}, so it may have skipped messages"
            advice = f"if {heir} is its new name, give that `was: {name}`; else {advice}"
        if link.is_gone and (heir or link.collects_at):
            text = f"link {name} has left the route file, and {left}"
            yield Problem(ERROR if heir else WARNING, "link-removed", subject, text, advice, dismiss=dismiss)
        elif link.abandoned:
            text = f"link {name} ran as {link.abandoned} before it had `was`, and under that name {left} too"
            yield Problem(WARNING, "link-removed", subject, text, advice, dismiss=dismiss)


def _of_state(link: LinkView, known_warnings: Container[str]) -> Iterator[Problem]:
    name, backlog = link.name, waiting(link.backlog, link.oldest_seconds)
    subject = Subject("link", name)
    if link.state is State.RETRYING:
        since = f"has been down for {span(link.failing_seconds)}" if link.failing_seconds else "is down"
        text = f"link {name} {since}: {link.error}{backlog}"
        advice = "mend the cause, and it goes on by itself"
        yield Problem(ERROR, "link-down", subject, text, advice, messages=link.backlog, cause=gist_of(link.error or ""))
    elif link.state is State.STALLED:
        text = f"link {name} is stalled: it is connected, but nothing moves{backlog}"
        advice = "check the line, and whether another consumer or a blocked broker holds it up"
        yield Problem(ERROR, "link-down", subject, text, advice, messages=link.backlog)
    elif link.state is State.STARTING:
        severity: Severity = ERROR if link.oldest_seconds > _STARTING_SECONDS else WARNING
        text = f"link {name} has not connected yet{backlog}"
        advice = "if that lasts, check its remote's address"
        yield Problem(severity, "link-down", subject, text, advice, messages=link.backlog)
    elif link.state is State.PAUSED:
        text = f"link {name} is paused{backlog}" + (f"; {link.error}" if link.error else "")
        yield Problem(WARNING, "link-paused", subject, text, "`crossdock resume` lets it go on", messages=link.backlog)
    else:
        if link.error and link.error not in known_warnings:
            text, advice = f"link {name}: {link.error}", "mend that, or acknowledge it"
            yield Problem(WARNING, "link-warning", subject, text, advice, cause=link.error)
        if link.oldest_seconds > BEHIND_SECONDS:
            text = f"link {name} runs, but is behind{backlog}"
            advice = "check its `rate`, its line and its destination"
            yield Problem(WARNING, "link-behind", subject, text, advice, messages=link.backlog)


def _unheard(link: LinkView) -> Problem:
    """A link whose messages nobody takes. It is no problem if someone listens now and then, and did lately."""
    where = link.to.text + (f" at {link.to.remote}" if link.to.remote else "")
    since = f"in {span(link.unheard_seconds)}" if link.was_heard else "so far"
    text = f"link {link.name} has dropped all {counted(link.unheard, 'message')} {since}: nothing listens to {where}"
    notice = f"its link {link.name} sends to {link.to.text}, where nothing listens, so every message is dropped"
    advice = "check its `to` for a typo, or subscribe"
    subject = Subject("link", link.name)
    tell = (link.to.site, notice) if link.to.remote and link.to.site else None
    return Problem(WARNING, "link-unheard", subject, text, advice, messages=link.unheard, tell=tell)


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
    advice = "mend that, and it links in by itself; logins are under `users` here"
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


def _restore_loss(server: SiteServer, other: KnownPeer, lost: int) -> Problem:
    ways = ((other.lost_here, other.site, server.broker.site), (other.lost_there, server.broker.site, other.site))
    text = "; ".join(
        f"the restore of site {to} has lost {counted(count, 'message')} from site {by}, which had not kept them"
        for count, by, to in ways
        if count
    )
    advice = "publish them again, with their ids, and acknowledge this; a larger `keep_delivered` keeps more"
    dismiss = partial(server.known_peers.dismiss_losses, other)
    return Problem(ERROR, "restore-loss", Subject("site", other.site), text, advice, messages=lost, dismiss=dismiss)


def of_known_peers(server: SiteServer) -> Iterator[Problem]:
    """Whichever side dials."""
    known_peers = server.known_peers
    for name, other in known_peers.by_site.items():
        seen_there = other.own_warning and f"site {name} reports that {other.own_warning}"
        if text := "; ".join(filter(None, [seen_there, other.warning])):
            advice = "its links make good what they can; if the restore was meant, acknowledge this"
            dismiss = partial(known_peers.dismiss_warnings, other)
            yield Problem(ERROR, "store-restored", Subject("site", name), text, advice, dismiss=dismiss)
        if lost := other.lost_here + other.lost_there:
            yield _restore_loss(server, other, lost)
        if other.copies:
            text = f"two copies of the store of site {name} are running; the one at {other.copy_address} is refused"
            advice = "stop the copy, or to let it take over stop the first; then acknowledge this"
            dismiss = partial(known_peers.dismiss_copies, other)
            yield Problem(ERROR, COPIED, Subject("site", name), text, advice, dismiss=dismiss)
    for remote, words in known_peers.refused_as_copy.items():
        advice = "stop this site or the other; a new site needs a name and an empty store of its own"
        yield Problem(ERROR, COPIED, Subject("remote", remote), f"remote {remote} refuses this site: {words}", advice)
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
