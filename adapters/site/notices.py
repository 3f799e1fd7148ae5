"""What two connected sites tell each other of their health: the time, and problems that the other can act on."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec.structs import replace

from adapters.site.connection import SiteConnection
from adapters.site.frames import MOST_NOTICES, NOTICE_VERSION, Notice, Notices
from adapters.transport.client import peer_text
from broker.model.clock import Clock

WENT_BACKWARDS: Final = "store-restored"  # the code of a notice about the reader's own store
_CLOCK_STEP_MS: Final = 60_000


class NoticeChannel:
    """For one connection. It sends only what has changed, so that an idle line stays idle."""

    def __init__(
        self, clock: Clock, line: SiteConnection, site: str, version: int, restored: Callable[[str], None]
    ) -> None:
        self.site = site
        self.heard: list[Notice] = []
        self._clock = clock
        self._line = line
        self._is_understood = version >= NOTICE_VERSION
        self._restored = restored
        self._told: list[Notice] | None = None
        self._told_lead = 0  # of our wall clock over our steady one
        self._their_lead: int | None = None  # of their wall clock over our steady one

    @property
    def clock_ahead_ms(self) -> int:
        """Of the other site."""
        return 0 if self._their_lead is None else self._clock.now() + self._their_lead - self._clock.wall()

    def tell(self, notices: Sequence[Notice]) -> None:
        wall, listed = self._clock.wall(), list(notices[:MOST_NOTICES])
        lead = wall - self._clock.now()
        if self._is_understood and (listed != self._told or abs(lead - self._told_lead) > _CLOCK_STEP_MS):
            self._told, self._told_lead = listed, lead
            self._line.send(Notices(max(wall, 0), listed))

    def handle(self, frame: Notices) -> None:
        self._their_lead = frame.wall_ms - self._clock.now()
        notices = [replace(notice, text=peer_text(notice.text)) for notice in frame.notices]
        self.heard = [notice for notice in notices if notice.code != WENT_BACKWARDS]
        for notice in notices:
            if notice.code == WENT_BACKWARDS:
                self._restored(notice.text)
