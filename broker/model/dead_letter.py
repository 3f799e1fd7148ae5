"""What a message looks like after it died in a queue or was parked, and what it then says of the cause."""

from datetime import UTC, datetime
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from broker.model.message import Message
from broker.model.names import PARKED_SUFFIX, is_parking
from broker.model.properties import properties_of
from broker.model.settings import QueueSettings

PARKED_REASON: Final = "x-parked-reason"
# Where the parking queue's name leaves it open: "queue", "exchange", or a federated link's "in" or "out".
PARKED_BY: Final = "x-parked-by"
# Why a message died, in the words of the `x-death` header.
REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
TOO_LONG: Final = "maxlen"
DELIVERY_LIMIT: Final = "delivery_limit"
CONFLICT_REASON: Final = "conflict: its id was already used for another body, or at another site"
REPLY_MARK: Final = " reply"  # after the direction in `PARKED_BY`
HISTORY_HEADERS: Final = ("x-death", "x-first-death-", "x-last-death-", PARKED_REASON, PARKED_BY)  # how they start
_DEATH_WORDS: Final = {TOO_LONG: "maxlen: the queue was full", DELIVERY_LIMIT: "delivery_limit: delivered too often"}


def as_dead_letter(message: Message, queue: str, reason: str, attempt: int, wall_ms: int) -> Message:
    """Its history is in RabbitMQ's headers. It has no expiry of its own any more, or it would die again."""
    added = dict(message.added or {})
    deaths = deaths_of(message)
    death = next((past for past in deaths if (past.get("queue"), past.get("reason")) == (queue, reason)), None)
    if death is None:
        death = {
            "count": 0,
            "reason": reason,
            "queue": queue,
            "time": datetime.fromtimestamp(wall_ms // 1000, UTC),
            "exchange": message.exchange,
            "routing-keys": [message.key.decode(errors="replace"), *_shown_keys(message)],
        }
        if message.ttl_ms >= 0:
            death["original-expiration"] = str(message.ttl_ms)
    count = death.get("count")
    latest = death | {"count": count + 1 if isinstance(count, int) else 1}
    added["x-death"] = [latest, *(past for past in deaths if past is not death)]
    for name, value in (("reason", reason), ("queue", queue), ("exchange", message.exchange)):
        added.setdefault(f"x-first-death-{name}", value)
        added[f"x-last-death-{name}"] = value
    return replace(
        message,
        added=added,
        amended=True,
        ttl_ms=-1,
        attempt=attempt,
        path=(),
        federation_header=None,
        version=None,
        retain=False,
    )


def addressed(letter: Message, settings: QueueSettings) -> Message:
    """To where a queue with these settings sends its dead letters."""
    exchange, key = settings.dead_letter_exchange or "", settings.dead_letter_key
    if key is None:
        return replace(letter, exchange=exchange)
    return replace(letter, exchange=exchange, key=key, more_keys=())


def queues_in_cycle(message: Message) -> set[str]:
    """The queues that it has left since a consumer last had a say. Going back to one would repeat for ever."""
    names: set[str] = set()
    for death in deaths_of(message):
        if death.get("reason") in (REJECTED, DELIVERY_LIMIT):
            break
        names.add(str(death.get("queue")))
    return names


def as_parked(message: Message, reason: str, attempt: int) -> Message:
    added = {**(message.added or {}), PARKED_REASON: reason}
    return replace(
        message, added=added, amended=True, ttl_ms=-1, attempt=attempt, path=(), federation_header=None, version=None
    )


def is_parked(queue: str, message: Message) -> bool:
    """Whether the site put it in this queue. One that waits to be replayed has lost its reason."""
    return PARKED_REASON in (message.added or {}) if queue.endswith(PARKED_SUFFIX) else is_parking(queue)


def _shown_keys(message: Message) -> list[str]:
    """The further routing keys, less those of BCC."""
    listed = properties_of(message).headers.get("CC") if message.more_keys else None
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


def deaths_of(message: Message) -> list[dict[str, Any]]:
    deaths = (message.added or {}).get("x-death")
    return [death for death in deaths if isinstance(death, dict)] if isinstance(deaths, list) else []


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
