"""What a link sends after its destination has failed: how many messages at a time, and which of them is poison."""

from collections.abc import Callable, Collection, Iterable
from typing import Final

from adapters.link.contract import HungUpOn, LinkError, PoisonSuspected, Pushback, SeveralSuspected

_FIRST_FLIGHT: Final = 16
_CAREFUL_MS: Final = 5000
_DOUBLING_MS: Final = 10_000
_MOST_DOUBLINGS: Final = 16

_FIRST_ROUND: Final = 3  # probes
_LATER_ROUNDS: Final = 16
_FIRST_PAUSE_MS: Final = 10_000
_LONGEST_PAUSE_MS: Final = 300_000
_PROOF_MS: Final = 60_000  # how long a probe that has passed speaks for the destination


class Pacer:
    """How many messages a link may have in flight. It outlives the link's ends.

    After any failure few are sent at first, and one more for each answer, so that a try does not cost a whole window.
    After a pushback they go one at a time, so that none overtakes the next to be refused: until they have flowed for
    5 s where there was no room, and with twice as many after each 10 s where they came too fast.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self.limit = 1
        self._now = now
        self._flight = self._most = 1
        self._has_failed = False
        self._pushback: Pushback | None = None
        self._pushed_back_at = 0
        self._flowing_since: int | None = None

    def source_opened(self) -> None:
        self._has_failed = False

    def connected(self, most: int, has_quota: bool) -> None:
        self._most, self._flowing_since = most, None
        self._flight = _FIRST_FLIGHT if self._has_failed or has_quota else most
        self._set_limit()

    def answered(self, count: int) -> None:
        if count and self.limit < self._most:
            self._flight += count
            if self._flowing_since is None:
                self._flowing_since = self._now()
            self._set_limit()

    def pushed_back(self, pushback: Pushback) -> None:
        self._pushback, self._pushed_back_at = pushback, self._now()
        self.limit = self._most = 1  # what this destination still takes does not show that it has room again

    def failed(self) -> None:
        self._has_failed = True

    def _set_limit(self) -> None:
        self.limit = min(self._flight, self._most)
        if self._pushback is Pushback.TOO_FAST:
            doublings = max(self._now() - self._pushed_back_at, 0) // _DOUBLING_MS
            self.limit = min(self.limit, 1 << min(doublings, _MOST_DOUBLINGS))
        elif self._pushback is Pushback.NO_ROOM:
            if self._flowing_since is None or self._now() - self._flowing_since < _CAREFUL_MS:
                self.limit = 1
            else:
                self._pushback = None


class _Search:
    """For a probe that passes. Messages are tried in their order, which keeps the order among those that do."""

    def __init__(self, tried: Iterable[int] = (), starts_at_newest: bool = False) -> None:
        self.is_at_newest = starts_at_newest  # of the last probe, or else of the first
        self.is_exhausted = False  # the last round has tried all that the link holds
        self.rounds = 0  # that have failed
        self._tried = set(tried)
        self._left = _FIRST_ROUND
        self._next_round_at = 0

    def next_probe(self, held: Collection[int], now: int) -> int | None:
        if now < self._next_round_at or len(held) < 2:
            return None
        untried = [serial for serial in list(held)[1:] if serial not in self._tried]
        self.is_exhausted = not untried
        if not untried or not self._left:
            self._next_round_at = now + min(_FIRST_PAUSE_MS << self.rounds, _LONGEST_PAUSE_MS)
            self._left, self.rounds = _LATER_ROUNDS, self.rounds + 1
            if not untried:
                self._tried.clear()
            return None
        is_first, self._left = not self.rounds and self._left == _FIRST_ROUND, self._left - 1
        # A later round ends with the newest message, which lies beyond a run of bad ones of any length.
        self.is_at_newest = (self.is_at_newest and is_first) or (self.rounds > 0 and not self._left)
        probe = untried[-1 if self.is_at_newest else 0]
        self._tried.add(probe)
        return probe


class PoisonDetector:
    """Tells a poison message from a destination that fails on every message. It names messages by their serials.

    A message is a suspect once it has failed alone `retry.attempts` times, or was refused. Then a later message is sent
    ahead of it as a probe. If that passes and the suspect fails again, the suspect is parked. A probe follows a failure
    at once, and rounds of probes grow rare, so that a destination which recovers almost always gets the first message
    first.
    """

    def __init__(self, attempts: int) -> None:
        self.alone = 0  # how many more must go one at a time
        self.probe: int | None = None  # goes first to the next destination
        self.is_urgent = False  # the last failure calls for no backoff
        self._attempts = attempts
        self._has_answers = False  # from the destination that is open
        self._failures: dict[int, int] = {}
        self._search = _Search()
        # A probe that passes allows one parking, and each further one in a row twice as many.
        self._allowed, self._next_allowed = 0, 1
        self._allowed_until: int | None = None
        # Where no probe can come, one parking is allowed after a sign of life, and then ever more rarely.
        self._unproven, self._next_unproven_at = 0, 0

    def connected(self, has_quota: bool) -> None:
        self._has_answers = False
        if has_quota:  # if the first is refused again, those behind it would otherwise pass it at every try
            self.alone = max(self.alone, 1)

    def suspects(self, error: LinkError, in_flight: Collection[int]) -> list[int]:
        """Those of the messages in flight that a failure counts against."""
        self.is_urgent = False
        if isinstance(error, SeveralSuspected):
            self.alone = max(self.alone, error.count)
        if not isinstance(error, PoisonSuspected):
            return []
        # After a cut in mid-flow nothing is suspected: a message that ends connections soon leads one.
        if isinstance(error, HungUpOn) and self._has_answers and len(in_flight) > 1:
            return []
        return [error.serial] if error.serial is not None and error.serial in in_flight else list(in_flight)

    def failed(
        self,
        error: PoisonSuspected,
        suspects: list[int],
        held: Collection[int],
        is_full: bool,
        is_replay: bool,
        now: int,
    ) -> str:
        """Why the only suspect should be parked, if it should. `is_full` says that others wait behind those `held`."""
        self.alone = max(self.alone, len(suspects))
        was_probe, self.probe, self.is_urgent = suspects == [self.probe], None, False
        if len(suspects) > 1:
            return ""
        count = self._failures[suspects[0]] = self._failures.get(suspects[0], 0) + 1
        if not was_probe and count < self._attempts and not error.is_refusal:
            return ""
        if not was_probe and (is_replay or self._may_park(len(held) == 1, is_full, now)):
            self.alone, self.is_urgent = 0, True
            return str(error) if error.is_refusal else f"failed {self._attempts} times: {error}"
        self.probe = self._search.next_probe(held, now)
        self.is_urgent = self.probe is not None
        return ""

    def answered(self, count: int) -> None:
        """The destination has taken these, or refused them with a reason."""
        if not count:
            return
        self._has_answers = True
        self.alone, self._unproven = max(self.alone - count, self.probe is not None), 0
        if self.probe is not None:
            self._allowed = 1 if self._search.rounds else self._next_allowed
            self._next_allowed, self._allowed_until = 2 * self._allowed, None
            self._search = _Search(self._failures, self._search.is_at_newest)
        elif self._failures or self._next_allowed > 1:
            self._allowed, self._next_allowed, self._search = 0, 1, _Search()

    def finished(self, serials: list[int]) -> None:
        if self._failures or self.probe is not None:
            for serial in serials:
                self._failures.pop(serial, None)
            if self.probe in serials:
                self.probe = None

    def _may_park(self, is_alone: bool, is_full: bool, now: int) -> bool:
        if self._allowed_until is None:
            self._allowed_until = now + _PROOF_MS
        if self._allowed and now < self._allowed_until:
            self._allowed -= 1
            return True
        is_wedged = is_full and (is_alone or self._search.is_exhausted)
        if (is_wedged and now >= self._next_unproven_at) or ((is_alone or is_wedged) and not self._unproven):
            self._next_unproven_at = now + (_FIRST_PAUSE_MS << self._unproven)
            self._unproven += 1
            self._search.is_exhausted = False
            return True
        return False
