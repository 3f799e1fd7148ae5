"""How many messages a link may have in flight after the broker has hung up, or has refused one for being busy."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

# A broker works in order, so the message that it hung up on is among the first that have no answer.
_SUSPECTS: Final = 16
_CALM_SECONDS: Final = 10.0
_UNLIMITED_DOUBLINGS: Final = 16


class Suspicions:
    """Outlives the connections."""

    def __init__(self) -> None:
        # By link, how many more must have the connection to themselves. Only so can a hang-up be blamed on one link.
        self.alone: Counter[str] = Counter()
        self._refused_at: dict[str, float] = {}

    def hung_up_on(self, links: Sequence[str]) -> None:
        """The link of each unanswered message, in order."""
        for link, count in Counter(links[:_SUSPECTS]).items():
            self.alone[link] = max(self.alone[link], count)

    def was_too_fast(self, link: str, now: float) -> None:
        self._refused_at[link] = now

    def most_in_flight(self, link: str, now: float) -> int:
        """One after a refusal, so that none overtakes the next to be refused. It doubles while all goes well."""
        refused_at = self._refused_at.get(link)
        calm = _UNLIMITED_DOUBLINGS if refused_at is None else int((now - refused_at) / _CALM_SECONDS)
        return 1 << min(calm, _UNLIMITED_DOUBLINGS)
