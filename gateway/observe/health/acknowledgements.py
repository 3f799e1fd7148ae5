"""The problems that an operator has said they know of."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct, msgpack

from broker.api import Broker
from gateway.observe.health.problem import ERROR, Problem

_KIND: Final = "acknowledgement"
# A problem that is back within this time is the same one, as with a link that flaps or a site that has just started.
_GONE_MS: Final = 60_000


class Acknowledgement(Struct):
    is_error: bool
    messages: int
    cause: str
    user: str
    at: float  # seconds since 1970


class Acknowledgements:
    """One outlasts restarts. It ends when its problem ends or gets worse."""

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
