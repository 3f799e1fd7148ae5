"""The problems of the links in this site's route file."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Final

from gateway.links.error_log import gist_of
from gateway.links.renames import Renames
from gateway.links.status import State
from gateway.observe.health.links import LinkView
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity, waiting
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
        yield Problem(WARNING, "link", "link-overflow", name, text, advice, link.overflowed)
    if link.unheard and (not link.was_heard or link.unheard_seconds > _UNHEARD_SECONDS):
        yield _unheard(link)
    if link.in_parking:
        text = f"link {name} has parked {counted(link.in_parking, 'message')}"
        yield Problem(WARNING, "parked", "parked", link.parking, text, SEE_PARKED, link.in_parking, link.vhost, True)


def of_former_names(renames: Renames) -> Iterator[Problem]:
    """What a link made at another broker goes on collecting, and only an operator can delete it there."""
    heirs = {link.route: name for name, link in renames.known.items() if link.route and not link.is_gone}
    for name, link in renames.known.items():
        problem = partial(Problem, kind="link", code="link-removed", name=name, dismiss=partial(renames.dismiss, name))
        advice = "delete what it made there, then acknowledge this" if link.collects_at else "acknowledge this"
        left = f"its messages go on collecting at {link.collects_at}" if link.collects_at else "its place in its stream"
        if link.is_gone and link.route in heirs:
            heir = heirs[link.route]
            left = left if link.collects_at else f"{heir} has not taken over {left}, so it may have skipped messages"
            advice = f"if {heir} is its new name, give that `was: {name}`; else {advice}"
            yield problem(ERROR, text=f"link {name} has left the route file, and {left}", advice=advice)
        elif link.is_gone and link.collects_at:
            yield problem(WARNING, text=f"link {name} has left the route file, and {left}", advice=advice)
        elif link.abandoned:
            text = f"link {name} ran as {link.abandoned} before it had `was`, and under that name {left} too"
            yield problem(WARNING, text=text, advice=advice)


def _of_state(link: LinkView, known_warnings: Container[str]) -> Iterator[Problem]:
    name, backlog = link.name, waiting(link.backlog, link.oldest_seconds)
    problem = partial(Problem, kind="link", name=name, messages=link.backlog)
    if link.state is State.RETRYING:
        since = f"has been down for {span(link.failing_seconds)}" if link.failing_seconds else "is down"
        text = f"link {name} {since}: {link.error}{backlog}"
        advice = "mend the cause, and it goes on by itself"
        yield problem(ERROR, code="link-down", text=text, advice=advice, cause=gist_of(link.error or ""))
    elif link.state is State.STALLED:
        text = f"link {name} is stalled: it is connected, but nothing moves{backlog}"
        advice = "check the line, and whether another consumer or a blocked broker holds it up"
        yield problem(ERROR, code="link-down", text=text, advice=advice)
    elif link.state is State.STARTING:
        severity: Severity = ERROR if link.oldest_seconds > _STARTING_SECONDS else WARNING
        text = f"link {name} has not connected yet{backlog}"
        yield problem(severity, code="link-down", text=text, advice="if that lasts, check its remote's address")
    elif link.state is State.PAUSED:
        text = f"link {name} is paused{backlog}" + (f"; {link.error}" if link.error else "")
        yield problem(WARNING, code="link-paused", text=text, advice="`crossdock resume` lets it go on")
    else:
        if link.error and link.error not in known_warnings:
            text, advice = f"link {name}: {link.error}", "mend that, or acknowledge it"
            yield problem(WARNING, code="link-warning", text=text, advice=advice, messages=0, cause=link.error)
        if link.oldest_seconds > BEHIND_SECONDS:
            text = f"link {name} runs, but is behind{backlog}"
            yield problem(
                WARNING, code="link-behind", text=text, advice="check its `rate`, its line and its destination"
            )


def _unheard(link: LinkView) -> Problem:
    """A topic that is listened to now and then is none: it has been heard, and lately."""
    where = link.to.text + (f" at {link.to.remote}" if link.to.remote else "")
    since = f"in {span(link.unheard_seconds)}" if link.was_heard else "so far"
    text = f"link {link.name} has dropped all {counted(link.unheard, 'message')} {since}: nothing listens to {where}"
    notice = f"its link {link.name} sends to {link.to.text}, where nothing listens, so every message is dropped"
    return Problem(
        WARNING, "link", "link-unheard", link.name, text, "check its `to` for a typo, or subscribe", link.unheard,
        tell=(link.to.site, notice) if link.to.remote and link.to.site else None,
    )  # fmt: skip
