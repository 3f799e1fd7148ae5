"""The problems of the links in this site's route file."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Final

from gateway.links.error_log import gist_of
from gateway.links.renames import Renames
from gateway.links.status import State
from gateway.observe.health.overview import LinkView
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity, Subject, waiting
from gateway.routes.units import counted, span

BEHIND_SECONDS: Final = 300
SEE_PARKED: Final = "see `crossdock parked list`"
_STARTING_SECONDS: Final = 10
_UNHEARD_SECONDS: Final = 86_400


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
        if link.is_gone and link.route in heirs:
            heir = heirs[link.route]
            left = left if link.collects_at else f"{heir} has not taken over {left}, so it may have skipped messages"
            advice = f"if {heir} is its new name, give that `was: {name}`; else {advice}"
            text = f"link {name} has left the route file, and {left}"
            yield Problem(ERROR, "link-removed", subject, text, advice, dismiss=dismiss)
        elif link.is_gone and link.collects_at:
            text = f"link {name} has left the route file, and {left}"
            yield Problem(WARNING, "link-removed", subject, text, advice, dismiss=dismiss)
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
