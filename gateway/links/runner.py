"""The one link runner: opens a link's ends, opens them again when they fail, and says how the link is doing.

A link with something under way is looked at about once a second. One with nothing to do rests until a message comes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, cast

from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_random_exponential

from adapters.link.contract import (
    Delivery,
    Destination,
    LineDown,
    LinkError,
    Nack,
    PoisonSuspected,
    Pushback,
    Source,
    SourceReport,
)
from adapters.link.control import Control, ControlReceiver, Greeting
from adapters.link.error_log import ErrorLog
from adapters.link.rate_meter import RateMeter
from adapters.link.waiting import is_set_within
from broker.api import Broker, TokenBucket
from gateway.links.rewrite import demote_senders, steps_of
from gateway.links.state import LinkState
from gateway.links.status import LinkStatus, State
from gateway.links.transfer import Transfer
from gateway.routes.model import Shovel

_QUICK_LOOK_SECONDS: Final = 0.25  # while an error stands, or the remote's heartbeat is short
_LOOK_SECONDS: Final = 1.0
_LOOKS_PER_DEDUP_WINDOW: Final = 16  # of a resting link that has ids to forget
# An end that lasted this long was healthy even if nothing moved, and its next failure starts the backoff anew.
_HEALTHY_SECONDS: Final = 10.0
_LONGEST_RETRY_AFTER: Final = 3600.0
_LEVEL_MS: Final = 1000  # a link whose backlog is younger keeps up
_HEARTBEAT: Final = 5.0
_TIMEOUT: Final = 30.0


class _Attempt:
    """Listens to one end, and passes on nothing once that has failed."""

    transfer: Transfer
    before_arrival: Callable[[], None]
    trusts_senders = True
    warning: str | None = None  # in place of the one that the destination opened with

    def __init__(self, on_failure: Callable[[LinkError], None], on_control: Callable[[Control], None]) -> None:
        self._on_control = on_control
        self.failure: asyncio.Future[LinkError] = asyncio.get_running_loop().create_future()
        self._on_failure = on_failure

    def arrived(self, deliveries: list[Delivery]) -> None:
        if not self.trusts_senders:  # before anything can park a message, or pass it on
            demote_senders(deliveries)
        self._guarded(self.before_arrival)
        self._guarded(self.transfer.arrived, deliveries)

    def lost(self, serials: list[int]) -> None:
        self._guarded(self.transfer.lost, serials)

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None:
        self._guarded(self.transfer.answered, taken, nacks)

    def send_control(self, control: Control) -> None:
        self._guarded(self._on_control, control)

    def pushed_back(self, pushback: Pushback) -> None:
        self._guarded(self.transfer.pushed_back, pushback)

    def warned(self, text: str) -> None:
        self.warning = text

    def progressed(self) -> None:
        self._guarded(self.transfer.progressed)

    def failed(self, error: LinkError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            self._on_failure(error)

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        if not self.failure.done():
            step(*arguments)


class _Outcome(NamedTuple):
    """How an attempt ended."""

    error: LinkError
    was_healthy: bool
    lasted: float = 0  # the seconds for which the end was open


@dataclass(eq=False, repr=False)
class Link:
    """Runs one shovel, or one direction of a federation."""

    _broker: Broker
    shovel: Shovel
    link_state: LinkState
    _buckets: Sequence[TokenBucket]
    _make_source: Callable[[], Source]
    _make_destination: Callable[[], Destination]
    _look_at_source: Callable[[], SourceReport | None]  # without opening it

    def __post_init__(self) -> None:
        shovel, link_state = self.shovel, self.link_state
        self.name = shovel.name
        self._loop = asyncio.get_running_loop()
        remotes = [end.remote for end in (shovel.source, shovel.destination) if end.remote is not None]
        self._stalled_after_ms = 2000 * max((remote.heartbeat for remote in remotes), default=_HEARTBEAT)
        self._timeout = max((remote.timeout for remote in remotes), default=_TIMEOUT)
        self._look_seconds = min(max(self._stalled_after_ms / 10_000, _QUICK_LOOK_SECONDS), _LOOK_SECONDS)
        self.is_paused = shovel.paused
        self.is_resting = False  # both ends are open, and it has nothing to do
        self._timer: asyncio.TimerHandle | None = None  # for the next look
        self._accounted_at = 0
        self._proven_at = 0  # the count of finished messages at which an error ends
        self._transfer: Transfer | None = None
        self._sending: _Attempt | None = None  # while a destination is open
        self._destination: Destination | None = None  # also while it opens
        self._error = ""  # stands until the link is seen to work again
        self._warning = ""
        self.error_log = ErrorLog(self.name, link_state.label, self._loop.time)
        self.meter, self._metered = RateMeter(), link_state.counters.moved
        self._next_try = 0.0
        self._failure: LinkError | None = None  # that the next try follows
        self._report, self._reported_at = SourceReport(), 0
        self._backlog_since: int | None = None  # for a source that cannot tell the age of what waits
        self._dropped_when_level = 0  # by the source, when the link last kept up with it
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._loop.create_task(self._keep_trying(self._serve_source))

    def set_paused(self, on: bool) -> None:
        self._wake()
        self.is_paused = on
        if self._transfer is not None:
            self._transfer.set_paused(on)

    def take_replays(self) -> None:
        if self._transfer is not None:
            self._transfer.replays.open()

    @property
    def awaits_answers(self) -> bool:
        return self._transfer is not None and bool(self._transfer.in_flight)

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    def status(self) -> LinkStatus:
        report, counters, dedup = self.report(), self.link_state.counters, self.link_state.dedup
        state = self._state(report)
        wait = self._next_try - self._loop.time()
        warning = self._warning or (None if self._sending is None else self._sending.warning)
        return LinkStatus(
            name=self.name,
            state=state,
            backlog=report.backlog,
            oldest_seconds=report.oldest_ms / 1000,
            moved=counters.moved,
            duplicates=counters.duplicates,
            parked=counters.parked,
            error=self._error or report.trouble or report.notice or warning or None,
            dropped=counters.dropped + report.dropped,
            in_parking=self.link_state.in_parking(),
            next_try_seconds=round(wait, 3) if wait > 0 else None,
            dedup_held_seconds=None if dedup is None else dedup.held_ms() / 1000,
        )

    def report(self) -> SourceReport:
        """What waits at its source. This brings its rate and its dedup window up to date too."""
        report = self._current_report()
        if self._sending is not None:
            self._account(self._sending.transfer, report)
            if self.is_resting and not self._may_rest(self._sending.transfer, report):
                self._look_in(self._look_seconds)
        return report

    def overflowed(self) -> int:
        """What the source's own bounds have dropped since the link last kept up."""
        return max(self._current_report().dropped - self._dropped_when_level, 0)

    def _state(self, report: SourceReport) -> State:
        if self.is_paused:
            return State.PAUSED
        if self._sending is not None and self._is_stalled(report):
            return State.STALLED
        if self._error or report.trouble:
            return State.RETRYING
        return State.STARTING if self._sending is None else State.RUNNING

    def _is_stalled(self, report: SourceReport) -> bool:
        transfer = self._transfer
        if transfer is None or report.is_silent:
            return report.is_silent
        if transfer.held and not transfer.in_flight:  # kept back by `rate`
            return False
        if not transfer.in_flight and self.shovel.federating is not None and self.shovel.source.queue is not None:
            return False  # work waits for a free consumer
        now = self._broker.clock.now()
        waited_ms = max(report.oldest_ms, 0 if self._backlog_since is None else now - self._backlog_since)
        return now - transfer.progressed_at > self._stalled_after_ms and (
            bool(transfer.in_flight) or (report.backlog > 0 and waited_ms > self._stalled_after_ms)
        )

    def _current_report(self) -> SourceReport:
        """Of a source that is out of reach, the last one, grown older."""
        now, transfer = self._broker.clock.now(), self._transfer
        if transfer is not None:
            self._report, self._reported_at = transfer.source.report() or SourceReport(len(transfer.held)), now
            return self._report
        if (seen := self._look_at_source()) is not None:
            return seen
        last = self._report
        return SourceReport(last.backlog, last.oldest_ms + now - self._reported_at if last.backlog else 0, last.dropped)

    async def _keep_trying(self, serve: Callable[[], Awaitable[_Outcome]]) -> None:
        await self._broker.turnstile.wait()
        retry = self.shovel.retry
        backoff = wait_random_exponential(multiplier=retry.first, min=retry.first, max=retry.max)

        def wait(state: RetryCallState) -> float:
            assert state.outcome is not None
            return self._plan_next_try(backoff(state), state.outcome.result().error)

        async def sleep(seconds: float) -> None:
            """Another link may bring the connection back sooner."""
            if isinstance(self._failure, LineDown):
                await is_set_within(self._failure.back, seconds)
                self._next_try = 0
            else:
                await asyncio.sleep(seconds)
            await self._broker.turnstile.wait()

        while True:
            # Tenacity's backoff never resets, hence a new one after each healthy run.
            retrying = AsyncRetrying(sleep, wait=wait, retry=retry_if_result(lambda s: not s.was_healthy))
            outcome: _Outcome = await retrying(serve)
            # A line that is cut every few seconds must not stand idle for the rest of them.
            waited = outcome.lasted if isinstance(outcome.error, LineDown) else 0
            await sleep(self._plan_next_try(max(retry.first - waited, 0), outcome.error))

    def _plan_next_try(self, backoff: float, error: LinkError) -> float:
        if isinstance(error, PoisonSuspected) and self._transfer is not None and self._transfer.poison.is_urgent:
            backoff = 0
        delay = max(backoff, min(error.retry_after, _LONGEST_RETRY_AFTER))
        self._next_try, self._failure = self._loop.time() + delay, error
        return delay

    async def _serve_source(self) -> _Outcome:
        source, began = self._make_source(), self._loop.time()
        attempt = _Attempt(lambda _: self._end_transfer(), self._pass_control_to_destination)
        attempt.trusts_senders = self.shovel.source.remote is None or self.shovel.source.remote.trust_user_id
        attempt.before_arrival = self._wake
        transfer: Transfer | None = None
        try:
            source_info = await source.open(attempt)
            if not attempt.failure.done():
                began, self._warning = self._loop.time(), source_info.warning
                steps = steps_of(self.shovel, source_info)
                transfer = Transfer(
                    self._broker, self.shovel, self.link_state, self._buckets, source, source_info, steps
                )
                self._transfer = attempt.transfer = transfer
                transfer.replays.before_arrival = self._wake
                if source_info.watch is not None:
                    source_info.watch(self._wake)
                transfer.set_paused(self.is_paused)
                await self._deliver_until(attempt.failure)
            error = attempt.failure.result()
        except Exception as caught:
            error = self.error_log.as_link_error(caught)
        finally:
            attempt.failed(LinkError("closed"))
            source.close()
        return self._failed(error, None if transfer is None else began, transfer is not None and transfer.finished > 0)

    async def _deliver_until(self, failure: asyncio.Future[LinkError]) -> None:
        delivering = self._loop.create_task(self._keep_trying(self._serve_destination))
        try:
            await asyncio.wait([failure])
        finally:
            delivering.cancel()
            await asyncio.wait([delivering])

    def _end_transfer(self) -> None:
        if self._sending is not None:
            self._sending.failed(LinkError("closed"))
        if self._transfer is not None:
            self._current_report()
            self._transfer.close()
            self._transfer = None

    async def _serve_destination(self) -> _Outcome:
        transfer = self._transfer
        if transfer is None:
            return _Outcome(LinkError("closed"), False)
        destination, finished, began = self._make_destination(), transfer.finished, None
        self._destination = destination

        def disconnect(error: LinkError) -> None:
            if self._sending is not None:
                self.report()  # so that the time since the last look counts toward the dedup window
            self._look_in(None)
            self._sending = None
            transfer.disconnect(error)

        attempt = _Attempt(disconnect, lambda control: self._pass_control(transfer.source, control))
        attempt.transfer = transfer
        try:
            destination_info = await destination.open(
                attempt, transfer.source_info.store or self._broker.store_id, transfer.unsettled()
            )
            if not attempt.failure.done() and self._transfer is transfer:
                began, self._sending, self._accounted_at = self._loop.time(), attempt, self._broker.clock.now()
                attempt.warning = destination_info.warning if attempt.warning is None else attempt.warning
                self._pass_control(transfer.source, Greeting(destination_info.place.site))
                transfer.connect(destination, destination_info)
                self._pass_control(destination, Greeting(transfer.source_info.place.site))
                # A destination that opens may still refuse the very message that it refused before.
                self._proven_at = finished + bool(transfer.held)
                self._look()
                await asyncio.wait([attempt.failure])
            error = await attempt.failure
        except Exception as caught:
            error = self.error_log.as_link_error(caught)
        finally:
            attempt.failed(LinkError("closed"))
            destination.close()
            self._destination = None
        if self._transfer is not transfer:
            return _Outcome(error, False)
        return self._failed(error, began, transfer.finished > finished)

    def _wake(self) -> None:
        """Before a message arrives, so that dedup has forgotten what grew too old during the rest."""
        if self.is_resting:
            self._look_in(self._look_seconds)
            self.report()

    def _look_in(self, seconds: float | None, is_resting: bool = False) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else self._loop.call_later(seconds, self._look_in_turn)
        self.is_resting = is_resting

    def _look_in_turn(self) -> None:
        timer = self._timer
        self._broker.turnstile.run(lambda: self._look() if self._timer is timer else None)

    def _look(self) -> None:
        if (attempt := self._sending) is None:
            return
        transfer = attempt.transfer
        try:
            if self._error and transfer.finished >= self._proven_at:
                self._error = ""
            if not self._error:
                self.error_log.works()
            moved, report = self._metered, self._current_report()
            self._account(transfer, report)
            waited_ms = self._accounted_at - transfer.progressed_at
            if transfer.in_flight and waited_ms > max(self._timeout * 1000, 2 * self._stalled_after_ms):
                raise LinkError(f"no answer for {waited_ms / 1000:.0f} s")
        except Exception as caught:
            attempt.failed(self.error_log.as_link_error(caught))
            return
        if moved == self._metered and self._may_rest(transfer, report):
            self._look_in(self._rest_seconds(), is_resting=True)
        else:
            self._look_in(_QUICK_LOOK_SECONDS if self._error else self._look_seconds)

    def _may_rest(self, transfer: Transfer, report: SourceReport) -> bool:
        has_work = not self.is_paused and (transfer.held or report.backlog or report.trouble or report.is_silent)
        return not (has_work or transfer.in_flight or self._error) and self.error_log.is_steady

    def _rest_seconds(self) -> float | None:
        """Some things happen without a message. Another broker gets a backlog or falls silent, a federation's source
        finds that it has missed a retained value, and dedup ids grow old.
        """
        if self.is_paused:
            return None
        dedup, remote = self.link_state.dedup, self.shovel.source.remote
        if self._transfer is not None and self._transfer.source_info.watch is not None:
            remote = None
        elif remote is None and self.shovel.federating is not None:
            remote = self.shovel.destination.remote
        pauses = [] if remote is None else [remote.heartbeat]
        if dedup is not None and dedup.held_ms():
            pauses.append(dedup.settings.window_ms / 1000 / _LOOKS_PER_DEDUP_WINDOW)
        if not pauses:
            return None
        pause = max(min(pauses), _QUICK_LOOK_SECONDS)
        # A long one ends on a whole second, so that many links share one waking of the process.
        return pause if pause <= 2 * _LOOK_SECONDS else pause - (self._loop.time() + pause) % _LOOK_SECONDS

    def _account(self, transfer: Transfer, report: SourceReport) -> None:
        """For the time since it was last called."""
        now, moved, dedup = self._broker.clock.now(), self.link_state.counters.moved, self.link_state.dedup
        self.meter.add(now, moved - self._metered)
        if report.is_moving and not transfer.in_flight:
            transfer.progressed()
        self._backlog_since = (self._backlog_since or now) if report.backlog else None
        if not self.is_paused and (not report.backlog or 0 < report.oldest_ms < _LEVEL_MS):
            self._dropped_when_level = report.dropped
        if dedup is not None and not (self.is_paused or report.trouble or self._is_stalled(report)):
            dedup.age(now - self._accounted_at)
        self._metered, self._accounted_at = moved, now

    def _pass_control_to_destination(self, control: Control) -> None:
        if self._destination is not None:
            self._pass_control(self._destination, control)

    def _pass_control(self, end: Source | Destination, control: Control) -> None:
        if self.shovel.federating is not None:
            cast(ControlReceiver, end).receive_control(control)

    def _failed(self, error: LinkError, opened_at: float | None, has_moved: bool) -> _Outcome:
        self._error = str(error)
        self.error_log.failed(self._error)
        lasted = 0 if opened_at is None else self._loop.time() - opened_at
        was_cut = isinstance(error, LineDown) and error.was_cut and opened_at is not None
        return _Outcome(error, has_moved or was_cut or lasted > _HEALTHY_SECONDS, lasted)
