"""Tells another site how much waits for it here, without keeping a line busy that has nothing else to carry."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from msgspec.structs import replace

from adapters.link.contract import SourceReport
from adapters.site.frames import Standing
from broker.api import TokenBucket, Turnstile
from broker.model.settings import Rate

_BURST: Final = 8
_COMMIT_MS: Final = 500

_Report = TypeVar("_Report", Standing, SourceReport)


async def keep_reporting(
    turnstile: Turnstile,
    look: Callable[[], tuple[_Report, int, object]],
    send: Callable[[_Report], None],
    every: float,
    heartbeat: float,
    linger_ms: int,
    rest: Callable[[_Report], Awaitable[None]] | None = None,
) -> None:
    """`look` gives the report, how many of its backlog are on their way, and its kind.

    A report goes when its kind changes, and about once a heartbeat for new figures. The other site counts the age on
    by itself. Once it knows that nothing waits, `rest` is awaited, which returns when that may have changed.
    """
    bucket, is_behind = TokenBucket(Rate(1 / heartbeat), _BURST * heartbeat), True
    last_kind: object = None
    last_figures: _Report | None = None
    while True:
        report, on_their_way, kind = look()
        is_empty = not report.backlog
        is_behind = _is_behind(report, on_their_way, heartbeat, linger_ms, is_behind)
        report = report if is_behind else replace(report, backlog=0, oldest_ms=0)
        figures, is_due = replace(report, oldest_ms=0), (is_behind, kind) != last_kind
        if not is_due and figures != last_figures and not bucket.wait():
            bucket.spend(1, 0)
            is_due = True
        if is_due:
            last_kind, last_figures = (is_behind, kind), figures
            send(report)
        if rest is not None and is_empty and figures == last_figures:
            await rest(report)
        await asyncio.sleep(every)
        await turnstile.wait()


def _is_behind(report: _Report, on_their_way: int, heartbeat: float, linger_ms: int, was_behind: bool) -> bool:
    """A backlog that waits only for a commit, for company or for an answer is not worth a report."""
    if report.backlog <= on_their_way:
        return report.backlog > 0 and report.oldest_ms > linger_ms + 2000 * heartbeat
    return was_behind or report.oldest_ms > (linger_ms + 1000 * heartbeat if on_their_way else 0) + _COMMIT_MS
