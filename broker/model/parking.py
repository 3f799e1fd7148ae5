"""What a parked message or a dead letter says of where it came from, and why."""

from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from broker.model.dead_letter import DELIVERY_LIMIT, PARKED_BY, PARKED_REASON, TOO_LONG, deaths_of
from broker.model.message import Message
from broker.model.names import PARKED_SUFFIX

REPLY_MARK: Final = " reply"  # after the direction in `PARKED_BY`
HISTORY_HEADERS: Final = ("x-death", "x-first-death-", "x-last-death-", PARKED_REASON, PARKED_BY)  # how they start
_DEATH_WORDS: Final = {TOO_LONG: "maxlen: the queue was full", DELIVERY_LIMIT: "delivery_limit: delivered too often"}


class Cause(Struct, frozen=True):
    """Why a message is in a parking or dead-letter queue, and what put it there."""

    reason: str = ""
    kind: str = ""  # "link", "queue" or "exchange"; empty for a message that was only published to the queue
    name: str = ""
    direction: str = ""  # for a federated link, what `PARKED_BY` says
    death: dict[str, Any] | None = None  # for a dead letter, its latest in `x-death`

    @property
    def source(self) -> str:
        return f"{self.kind} {self.name!r}" if self.kind else ""


def cause_of(queue: str, message: Message) -> Cause:
    added = message.added or {}
    if queue.endswith(PARKED_SUFFIX) and PARKED_REASON in added:
        reason, owner, by = str(added[PARKED_REASON]), queue.removesuffix(PARKED_SUFFIX), str(added.get(PARKED_BY, ""))
        return Cause(reason, by, owner) if by in ("queue", "exchange") else Cause(reason, "link", owner, by)
    if deaths := deaths_of(message):
        reason = str(deaths[0].get("reason"))
        return Cause(_DEATH_WORDS.get(reason, reason), "queue", str(deaths[0].get("queue")), death=deaths[0])
    return Cause()


def without_history(message: Message) -> Message:
    """A copy to send again. With its history, one that died again could be taken for one in a cycle, and be dropped."""
    added = {name: value for name, value in (message.added or {}).items() if not name.startswith(HISTORY_HEADERS)}
    return replace(message, added=added or None, path=(), federation_header=None)
