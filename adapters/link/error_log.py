"""What a link logs of its failures: each cause once for an outage, however often it is tried."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from adapters.link.contract import LinkError, as_link_error, internal_error
from broker.model.errors import Refused

log = logging.getLogger("crossdock.links")

# An outage is over once the link has worked for this long.
STEADY_SECONDS: Final = 30.0
_MOST_CAUSES: Final = 16
# Ports, counts, times and ids differ from try to try. An HTTP status is a cause of its own.
_VARYING: Final = re.compile(r"(HTTP \d{3})|\w*\d[\w.:-]*")


def gist_of(cause: str) -> str:
    """What stays the same from try to try."""
    return _VARYING.sub(lambda found: found[1] or "#", cause)


@dataclass(eq=False)
class ErrorLog:
    """Logs one link's failures and recoveries."""

    _link: str
    _label: str
    _now: Callable[[], float]
    _failing_since: float | None = None
    _logged: set[str] = field(default_factory=set)
    _is_said_to_be_down: bool = False
    _is_flapping: bool = False
    _working_since: float | None = None

    @property
    def is_steady(self) -> bool:
        """Whether the last outage is over, so that `works` has nothing left to do."""
        return not self._logged

    def failing_seconds(self) -> float | None:
        return None if self._failing_since is None else self._now() - self._failing_since

    def failed(self, cause: str) -> None:
        if self._failing_since is None:
            self._failing_since = self._now()
        self._working_since = None
        fields = {"link": self._link, "event": "link_down", "cause": cause}
        if self._is_new(cause):
            log.warning("link %s is retrying: %s", self._label, cause, extra=fields)
        elif not self._is_said_to_be_down:
            self._is_flapping = True
            line = "link %s is retrying: %s (again; no more is logged of this until it has run for %g s)"
            log.warning(line, self._label, cause, STEADY_SECONDS, extra=fields)
        self._is_said_to_be_down = True

    def as_link_error(self, error: Exception) -> LinkError:
        """What the link shows for something that an end raised. A bug's traceback is logged, once for an outage."""
        if isinstance(error, LinkError | Refused):
            return as_link_error(error, self._link)
        if self._is_new(f"traceback of {type(error).__name__}"):
            log.error("link %s failed with an internal error", self._label, exc_info=error, extra={"link": self._link})
        return internal_error(error)

    def works(self) -> None:
        """To be called now and then for as long as it does."""
        if not self._logged:
            return
        if self._working_since is None:
            self._working_since, self._failing_since = self._now(), None
        if self._now() - self._working_since >= STEADY_SECONDS:
            self._logged.clear()
            self._is_flapping = False
        if self._is_said_to_be_down and not self._is_flapping:
            self._is_said_to_be_down = False
            log.info("link %s is running again", self._label, extra={"link": self._link, "event": "link_up"})

    def _is_new(self, cause: str) -> bool:
        gist = gist_of(cause)
        if gist in self._logged or len(self._logged) >= _MOST_CAUSES:
            return False
        self._logged.add(gist)
        return True
