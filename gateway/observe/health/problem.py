"""What is wrong with a site, as `status`, the dashboard, the metrics and the alerts see it, and who knows of it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct, msgpack

from broker.api import Broker
from broker.model.settings import DEFAULT_VHOST
from gateway.routes.units import counted, span

Severity = Literal["error", "warning"]
ERROR: Final = "error"  # messages do not move or were lost, or a reload was refused
WARNING: Final = "warning"
MOST_NAMED: Final = 3  # of a list in a problem's text
_KIND: Final = "acknowledgement"
# A problem that is back within this time is the same one, as with a link that flaps or a site that has just started.
_GONE_MS: Final = 60_000


class Subject(NamedTuple):
    """What a problem is about, such as one link or the disk."""

    kind: str
    name: str = ""
    vhost: str = DEFAULT_VHOST


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong, with the next step."""

    severity: Severity
    code: str  # what is wrong with the subject
    subject: Subject
    text: str  # the count and the cause
    advice: str  # the next step
    _: KW_ONLY
    messages: int = 0
    recurs: bool = False  # more `messages` than were acknowledged make it a problem again
    cause: str = ""  # where one id can stand for several, another cause makes it a problem again
    tell: tuple[str, str] | None = None  # a connected site that can act on it too, and what to tell that site
    dismiss: Callable[[], None] | None = field(default=None, compare=False)  # for an event, which only this ends

    @property
    def id(self) -> str:
        _, name, vhost = self.subject
        name = name if vhost == DEFAULT_VHOST else f"{name}@{vhost}"
        return f"{self.code}:{name}" if name else self.code

    def described(self) -> dict[str, Any]:
        """The problem as the API's JSON."""
        kind, name, vhost = self.subject
        head = {"id": self.id, "severity": self.severity, "kind": kind, "code": self.code, "name": name, "vhost": vhost}
        return head | {"text": self.text, "advice": self.advice, "messages": self.messages}


def waiting(backlog: int, oldest_seconds: float) -> str:
    """The end of a problem's text."""
    age = f", the oldest for {span(oldest_seconds)}" if oldest_seconds else ""
    return f"; {counted(backlog, 'message')} waiting{age}" if backlog else ""


class Acknowledgement(Struct):
    """What a problem was like when an operator acknowledged it."""

    is_error: bool
    messages: int
    cause: str
    user: str
    at: float  # seconds since 1970


class Acknowledgements:
    """The problems that an operator has said they know of.

    An acknowledgement outlasts restarts. It ends when its problem ends or gets worse.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        stored = broker.recall(_KIND).items()
        self.by_id = {key.decode(): msgpack.decode(value, type=Acknowledgement) for key, value in stored}
        self._gone_since: dict[str, int] = {}

    def add(self, problem: Problem, user: str) -> None:
        at = self._broker.clock.wall() / 1000
        self._set(problem.id, Acknowledgement(problem.severity == ERROR, problem.messages, problem.cause, user, at))

    def remove(self, id: str) -> None:
        self._set(id, None)

    def follow(self, problems: Sequence[Problem]) -> None:
        """`problems` are all that there are now."""
        present, now = {problem.id: problem for problem in problems}, self._broker.clock.now()
        for id, known in list(self.by_id.items()):
            problem = present.get(id)
            if problem is None:
                known.messages = 0
                if now - self._gone_since.setdefault(id, now) > _GONE_MS:
                    self.remove(id)
                continue
            self._gone_since.pop(id, None)
            has_grown = problem.recurs and problem.messages > known.messages
            if (
                has_grown
                or problem.cause not in ("", known.cause)
                or (problem.severity == ERROR and not known.is_error)
            ):
                self.remove(id)
            elif problem.recurs and problem.messages < known.messages:
                known.messages = problem.messages
                self._set(id, known)

    def _set(self, id: str, known: Acknowledgement | None) -> None:
        self._gone_since.pop(id, None)
        if known is None:
            self.by_id.pop(id, None)
        else:
            self.by_id[id] = known
        self._broker.remember(_KIND, id.encode(), lambda: None if known is None else msgpack.encode(known))
