"""Which drops are problems. A cause that is not listed here is a loss, so that a new one cannot go unseen."""

from collections.abc import Iterator
from functools import partial
from typing import Final

from msgspec import Struct, msgpack

from broker.api import Broker
from gateway.observe.health.problem import ERROR, WARNING, Problem, Severity, Subject
from gateway.routes.units import counted, span

_KIND: Final = "loss"
_PASSING_MS: Final = 3_600_000
_MOST_CAUSES: Final = 64
# Someone asked for these, or they are no loss.
_INTENDED: Final = frozenset({
    "expired", "maxlen", "rejected", "purged", "queue deleted", "stream deleted", "vhost deleted",
    "dropped by an operator", "duplicate", "conflict", "echo", "unroutable", "unwanted", "subscriber left",
    "server record", "max_hops", "outside the pattern", "filtered", "superseded", "refused",
})  # fmt: skip
# Nobody was promised these, or the user's own settings led to them. Each has its next step.
_PASSING: Final = {
    "slow subscriber": "subscribe through a queue, or read faster",
    "it reads too slowly": "subscribe at QoS 1, or read faster",
    "it left before its retained messages were sent": "subscribe at QoS 1",
    "larger than its Maximum Packet Size": "raise that in the client",
    "the client refused it": "see the client's log",
    "no member of the group had room": "add a member to the group",
    "not authorized": "check the user's grants",
    "QoS 0 for a slow link": "give the link `qos: 1`, and make room for it at this site",
    "QoS 0 on a lost connection": "give the link `qos: 1`",
    "overflow": "read from a JetStream stream, and make room for the link at this site",
    "shutdown": "read from a JetStream stream",
    "refused for its JetStream headers": "check the publisher's headers",
    "not retained": "raise `limits.memory`, or clear some retained messages",
    "session backlog full": "let the device connect more often, or raise `limits.buffer`",
    "perhaps removed before it was read": "raise the stream's retention",
    "invalid subject": "check the publisher's subjects",
    "publisher left while blocked": "let publishers wait for a confirm",
    "sent on a closed link": "let publishers wait for a confirm",
    "delivery_limit": "give the queue a dead-letter exchange",
    "removed before it was read": "raise the stream's retention",
    "removed from the stream before its acknowledgement": "raise the stream's retention",
}
_ADVICE: Final = {
    "damaged": "check the disk, and send again what is missing",
    "dropped by the remote": "raise `max_queued_messages` in Mosquitto, and leave `version: 3.1.1` out",
    "no queue took the dead letter": "bind a queue with room to the dead-letter exchange",
}


class Loss(Struct):
    """The drops of one cause since they were last acknowledged."""

    count: int = 0
    at: int = 0  # of the latest, in site time
    places: list[str] = []  # some of them


class Losses:
    """The drops that are problems.

    A loss is an error until it is acknowledged, also after a restart. A passing drop is a warning for an hour.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._counted: dict[str, int] = {}
        self._by_cause = {key.decode(): msgpack.decode(value, type=Loss) for key, value in broker.recall(_KIND).items()}

    def look(self) -> None:
        drops, now = self._broker.drops, self._broker.clock.now()
        for cause, total in drops.by_cause.items():
            if cause in _INTENDED or not (new := total - self._counted.get(cause, 0)):
                continue
            self._counted[cause], places = total, drops.take_places(cause)
            if cause not in self._by_cause and len(self._by_cause) >= _MOST_CAUSES:
                cause = "other causes"
            loss = self._by_cause.setdefault(cause, Loss())
            loss.count, loss.at, loss.places = loss.count + new, now, [*dict.fromkeys(places + loss.places)][:3]
            if cause not in _PASSING:
                self._broker.remember(_KIND, cause.encode(), partial(msgpack.encode, loss))
        for cause in [c for c, loss in self._by_cause.items() if c in _PASSING and now - loss.at > _PASSING_MS]:
            del self._by_cause[cause]

    def problems(self) -> Iterator[Problem]:
        now = self._broker.clock.now()
        for cause, loss in self._by_cause.items():
            where = f" (at {', '.join(loss.places)})" if loss.places else ""
            dropped = f"{counted(loss.count, 'message')} {'was' if loss.count == 1 else 'were'} dropped"
            text = f"{dropped}, the last {span(max(now - loss.at, 0) / 1000)} ago: {cause}{where}"
            advice = _PASSING.get(cause) or _ADVICE.get(cause, "mend the cause") + ", then acknowledge this"
            severity: Severity = WARNING if cause in _PASSING else ERROR
            subject, dismiss = Subject("drops", cause), partial(self._dismiss, cause)
            yield Problem(severity, "dropped", subject, text, advice, messages=loss.count, dismiss=dismiss)

    def _dismiss(self, cause: str) -> None:
        del self._by_cause[cause]
        self._broker.remember(_KIND, cause.encode(), lambda: None)
