"""Tells a poison message from a destination that fails on every message.

A message that has failed alone `retry.attempts` times, or was refused, is parked only if the destination has taken
another since its first failure. To find out, a later message is sent ahead of it as a probe. A probe follows a failure
at once, and rounds of probes grow rare, so that a destination which recovers almost always gets the first one first.
"""

from collections.abc import Collection
from typing import Final

from adapters.ends.contract import Suspect

_FIRST_ROUND: Final = 3  # probes
_LATER_ROUNDS: Final = 16
_FIRST_PAUSE_MS: Final = 10_000
_LONGEST_PAUSE_MS: Final = 300_000


class PoisonDetector:
    """For one transfer. Messages are named by their serials."""

    def __init__(self, attempts: int) -> None:
        self.alone = 0  # how many more must go one at a time
        self.probe: int | None = None  # goes first to the next destination
        self.is_urgent = False  # the last failure calls for no backoff
        self._attempts = attempts
        self._taken = 0  # by the destination, so far
        self._taken_at_parking = -1
        self._failures: dict[int, tuple[int, int]] = {}  # how many, and `_taken` at the first
        self._probed: set[int] = set()
        self._probes_left = _FIRST_ROUND
        self._next_round_at = 0
        self._pause_ms = _FIRST_PAUSE_MS

    def failed(
        self, error: Suspect, suspects: list[int], held: Collection[int], is_full: bool, is_replay: bool, now: int
    ) -> str:
        """Why the only suspect should be parked, if it should. `is_full` says that none can come beyond `held`."""
        is_poison = self._judge(1 if error.is_refusal else self._attempts, suspects, held, is_full, is_replay, now)
        self.is_urgent = is_poison or self.probe is not None
        if not is_poison:
            return ""
        return str(error) if error.is_refusal else f"failed {self._attempts} times: {error}"

    def answered(self, count: int) -> None:
        """The destination has taken these, or refused them with a reason."""
        if count:
            self._taken += count
            self.alone = max(self.alone - count, 1 if self.probe is not None else 0)
            if self._probed:
                self._probed.clear()
                self._probes_left, self._next_round_at, self._pause_ms = _FIRST_ROUND, 0, _FIRST_PAUSE_MS

    def finished(self, serials: list[int]) -> None:
        if self._failures:
            for serial in serials:
                self._failures.pop(serial, None)
            if self.probe in serials:
                self.probe = None

    def _judge(
        self, attempts: int, suspects: list[int], held: Collection[int], is_full: bool, is_replay: bool, now: int
    ) -> bool:
        self.alone = max(self.alone, len(suspects))
        was_probe, self.probe = suspects == [self.probe], None
        if len(suspects) > 1:
            return False
        serial = suspects[0]
        count, taken_before = self._failures.get(serial, (0, self._taken))
        self._failures[serial] = count + 1, taken_before
        if was_probe:
            self.probe = self._next_probe(next(iter(held)), held, now)
            return False
        if count + 1 < attempts:
            return False
        # Where no probe can come, one parking is allowed for each sign of life, so a backlog still stays.
        has_no_witness = is_full and len(held) == 1 and self._taken > self._taken_at_parking
        if self._taken > taken_before or is_replay or has_no_witness:
            self.alone, self._taken_at_parking = 0, self._taken
            return True
        self.probe = self._next_probe(serial, held, now)
        return False

    def _next_probe(self, suspect: int, held: Collection[int], now: int) -> int | None:
        """The first that has not been tried, which keeps the order among those that pass."""
        if now < self._next_round_at or len(held) < 2:
            return None
        probe = next((serial for serial in held if serial != suspect and serial not in self._probed), None)
        if probe is None or not self._probes_left:
            if probe is None:
                self._probed = {suspect}
            self._probes_left, self._next_round_at = _LATER_ROUNDS, now + self._pause_ms
            self._pause_ms = min(2 * self._pause_ms, _LONGEST_PAUSE_MS)
            return None
        self._probes_left -= 1
        self._probed.add(probe)
        return probe
