"""Which sites, and which of their links, this site turns away, so that it can show what it holds up."""

from dataclasses import dataclass
from typing import Final

from broker.model.clock import Clock

# A link that was refused, and is let in again, is refused anew within this time if the cause remains.
_RECOVERY_MS: Final = 10_000
_MOST_REFUSED: Final = 256
_KEPT_MS: Final = 15 * 60_000  # far longer than a link waits between tries by default


class ServedLink:
    """How one direction of another site's link is doing here. It outlasts attempts, but not the connection."""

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


@dataclass(frozen=True, slots=True)
class RefusedSite:
    """A site that was not let in. Its name is only what it claimed."""

    site: str
    address: str
    cause: str
    at: int


class RefusedSites:
    """The sites that this one has lately refused to let in."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_site: dict[str, RefusedSite] = {}

    def add(self, site: str, address: str, cause: str) -> None:
        self.clear(site)
        self._by_site[site] = RefusedSite(site, address, cause, self._clock.now())
        if len(self._by_site) > _MOST_REFUSED:
            del self._by_site[next(iter(self._by_site))]

    def clear(self, site: str) -> None:
        self._by_site.pop(site, None)

    def recent(self) -> list[RefusedSite]:
        return [refusal for refusal in self._by_site.values() if self._clock.now() - refusal.at < _KEPT_MS]
