"""How the links that other sites run here are doing, so that this site can show what it holds up."""

from typing import Final

from broker.model.clock import Clock

# A link that was refused, and is let in again, is refused anew within this time if the cause remains.
_RECOVERY_MS: Final = 10_000


class ServedLink:
    """One direction of one link. It outlasts the link's attempts, but not its connection."""

    def __init__(self, clock: Clock, name: str, is_pushed: bool) -> None:
        self.name = name
        self.is_pushed = is_pushed
        self.queue: str | None = None  # that a shovel fills or empties
        self._clock = clock
        self._refusal = ""
        self._opened_at: int | None = None  # since the last refusal

    @property
    def refusal(self) -> str:
        """Why this site does not let the link move messages, or nothing."""
        has_recovered = self._opened_at is not None and self._clock.now() - self._opened_at > _RECOVERY_MS
        return "" if has_recovered else self._refusal

    def refused(self, cause: str) -> None:
        self._refusal, self._opened_at = cause, None

    def opened(self) -> None:
        self._opened_at = self._clock.now()

    def works(self) -> None:
        self._refusal = ""
