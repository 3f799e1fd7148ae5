"""The sites that this one has lately refused to let in. Their names are only what they claimed."""

from dataclasses import dataclass
from typing import Final

from broker.model.clock import Clock

_MOST: Final = 256
_KEPT_MS: Final = 15 * 60_000  # far longer than a link waits between tries by default


@dataclass(frozen=True, slots=True)
class Refusal:
    site: str
    address: str
    cause: str
    at: int


class Refusals:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_site: dict[str, Refusal] = {}

    def note(self, site: str, address: str, cause: str) -> None:
        self.clear(site)
        self._by_site[site] = Refusal(site, address, cause, self._clock.now())
        if len(self._by_site) > _MOST:
            del self._by_site[next(iter(self._by_site))]

    def clear(self, site: str) -> None:
        self._by_site.pop(site, None)

    def recent(self) -> list[Refusal]:
        return [refusal for refusal in self._by_site.values() if self._clock.now() - refusal.at < _KEPT_MS]
