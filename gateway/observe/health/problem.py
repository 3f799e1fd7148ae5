"""One thing that is wrong with a site, as `status`, the dashboard, the metrics and the alerts all see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from broker.model.settings import DEFAULT_VHOST
from gateway.routes.units import counted, span

Severity = Literal["error", "warning"]
ERROR: Final = "error"  # messages do not move or were lost, or a reload was refused
WARNING: Final = "warning"


@dataclass(frozen=True, slots=True)
class Problem:
    severity: Severity
    kind: str  # of the thing that `name` names
    code: str  # what is wrong with it
    name: str
    text: str  # the count and the cause
    advice: str  # the next step
    messages: int = 0
    vhost: str = DEFAULT_VHOST
    recurs: bool = False  # more `messages` than were acknowledged make it a problem again
    cause: str = ""  # where one id can stand for several, another cause makes it a problem again
    tell: tuple[str, str] | None = None  # a connected site that can act on it too, and what to tell that site
    dismiss: Callable[[], None] | None = field(default=None, compare=False)  # for an event, which only this ends

    @property
    def id(self) -> str:
        name = self.name if self.vhost == DEFAULT_VHOST else f"{self.name}@{self.vhost}"
        return f"{self.code}:{name}" if name else self.code

    def described(self) -> dict[str, Any]:
        names = ("id", "severity", "kind", "code", "name", "vhost", "text", "advice", "messages")
        return {name: getattr(self, name) for name in names}


def waiting(backlog: int, oldest_seconds: float) -> str:
    """The end of a problem's text."""
    age = f", the oldest for {span(oldest_seconds)}" if oldest_seconds else ""
    return f"; {counted(backlog, 'message')} waiting{age}" if backlog else ""
