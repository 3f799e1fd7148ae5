"""The problems of the site as a whole: its memory, disk, files, store and file descriptors, and what it dropped."""

import os
import resource
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Final

from msgspec import Struct, msgpack

from adapters.transport.connections import Connections
from broker.api import LOST_IN_RESTORE, Broker
from gateway.observe.health.overview import Overview
from gateway.observe.health.problem import ERROR, MOST_NAMED, WARNING, Problem, Severity, Subject
from gateway.routes.units import counted, size, span

_CERTIFICATE_SECONDS: Final = 14 * 86400
_NEARLY_FULL: Final = 0.8
_NEARLY_ALL: Final = 0.9  # of the connections, or of the file descriptors
_ADVICE: Final = {
    "disk": "free some disk space, or empty the largest queues",
    "memory": "let consumers acknowledge what they hold, or raise `limits.memory`",
}
_ERROR_MS: Final = 60_000  # after the last shortage of file descriptors, as is the next
_WARNING_MS: Final = 3_600_000

_LOSS: Final = "loss"
_PASSING_MS: Final = 3_600_000
_MOST_CAUSES: Final = 64
# A cause of drops that is in neither of these two lists is a loss, so that a new one cannot go unseen.
# Someone asked for these, or they are no loss.
_INTENDED: Final = frozenset({
    "expired", "maxlen", "rejected", "purged", "queue deleted", "stream deleted", "vhost deleted",
    "dropped by an operator", "duplicate", "conflict", "echo", "unroutable", "unwanted", "subscriber left",
    "server record", "max_hops", "outside the pattern", "filtered", "superseded", "refused",
    LOST_IN_RESTORE,  # it has a problem of its own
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
    "stalled while others waited for memory": "see why the client hangs, or raise `limits.memory`",
    "invalid subject": "check the publisher's subjects",
    "publisher left while blocked": "let publishers wait for a confirm",
    "sent on a closed link": "let publishers wait for a confirm",
    "delivery_limit": "give the queue a dead-letter exchange",
    "removed before it was read": "raise the stream's retention",
    "removed from the stream before its acknowledgement": "raise the stream's retention",
}
_LOSS_ADVICE: Final = {
    "damaged": "check the disk, and send again what is missing",
    "dropped by the remote": "raise `max_queued_messages` in Mosquitto, and leave `version: 3.1.1` out",
    "no queue took the dead letter": "bind a queue with room to the dead-letter exchange",
}


def of_capacity(seen: Overview) -> Iterator[Problem]:
    room, totals = seen.flow, seen.totals
    free = room.disk_free_bytes
    disk = f"{size(free or 0)} of disk is free, and `limits.disk_free` is {size(room.disk_floor_bytes)}"
    memory = f"messages take {size(room.message_bytes)} of the {size(room.message_limit_bytes)} that they may"
    if room.blocked:
        kind, figures = ("memory", memory) if "memory" in room.blocked else ("disk", "" if free is None else disk)
        who = "publishers and links" if room.links_blocked else "publishers"
        text = "; ".join(filter(None, [f"{who} are blocked: {room.blocked}", figures]))
        yield Problem(ERROR, "blocked", Subject(kind), text, _ADVICE[kind])
    elif room.held_back:
        places, cause = list(room.held_back), next(iter(room.held_back.values()))
        kind, figures = ("memory", memory) if "memory" in cause else ("disk", disk)
        named = ", ".join(places[:MOST_NAMED]) + (f" and {len(places) - MOST_NAMED} more" * (len(places) > MOST_NAMED))
        text = f"publishers into {named} are blocked: {cause}; {figures}"
        yield Problem(ERROR, "blocked", Subject(kind), text, _ADVICE[kind])
    else:
        if free is not None and free < 2 * room.disk_floor_bytes:
            text = f"publishers will soon be blocked: {disk}"
            yield Problem(WARNING, "disk-low", Subject("disk"), text, _ADVICE["disk"])
        if room.message_bytes > _NEARLY_FULL * room.message_limit_bytes:
            text = f"publishers will soon be blocked: {memory}"
            yield Problem(WARNING, "memory-low", Subject("memory"), text, _ADVICE["memory"])
    if (limit := totals.connection_limit) is not None and totals.connections > _NEARLY_ALL * limit:
        severity: Severity = WARNING
        text = f"the site has {totals.connections:,} of the {limit:,} connections that it may"
        if totals.connections >= limit:
            severity, text = ERROR, f"new clients are refused: the site has reached its limit of {limit:,} connections"
        yield Problem(severity, "connections", Subject("connections"), text, "raise `limits.connections`")


def of_files(seen: Overview, now: float) -> Iterator[Problem]:
    if errors := seen.route_file.errors:
        more = f" (and {len(errors) - 1} more)" if errors[1:] else ""
        text = f"the route file was refused, and the earlier one still runs: {errors[0]}{more}"
        advice = "correct it, and reload"
        yield Problem(ERROR, "routes-refused", Subject("routes", seen.route_file.path.name), text, advice)
    for certificate in seen.certificates:
        left, name = certificate.expires_at - now, certificate.listener
        if left < _CERTIFICATE_SECONDS:
            text = f"the certificate of {name} " + (
                f"expires in {span(left)}" if left >= 0 else f"expired {span(-left)} ago"
            )
            advice = "renew it, and reload"
            yield Problem(ERROR if left < 0 else WARNING, "certificate", Subject("certificate", name), text, advice)


def of_store(seen: Overview, stuck_seconds: float) -> Iterator[Problem]:
    """`stuck_seconds` is 0 unless a commit has been awaited for too long."""
    store, kind = seen.store, seen.store["kind"]
    if store["problem"]:
        lacks_quorum = store["replicas"] < store["copies"] - 1  # so nothing is confirmed
        advice = "check the database"
        yield Problem(ERROR if lacks_quorum else WARNING, "store", Subject("store", kind), store["problem"], advice)
    elif store["went_back_at"] is not None:
        when = f"{datetime.fromtimestamp(store['went_back_at'], UTC):%Y-%m-%d %H:%M:%S} UTC"
        text = f"the store went backwards at {when}; messages may have been lost or repeated"
        advice = "send again what is missing, then acknowledge this"
        yield Problem(WARNING, "store-went-back", Subject("store", when), text, advice)
    if stuck_seconds:
        text = f"the store has committed nothing for {span(stuck_seconds)}, so nothing is confirmed"
        yield Problem(ERROR, "store-stuck", Subject("store", kind), text, "check its disk or its database")


class Descriptors:
    """Notices that the process runs out of file descriptors, which nobody can ask about while it lasts."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._clock = connections.broker.clock
        self._refused = 0
        self._ran_out_at: int | None = None
        self._is_near = False

    def look(self) -> None:
        """A new descriptor gets the lowest free number, so at least that many are in use."""
        try:
            lowest = os.open(os.devnull, os.O_RDONLY)
            os.close(lowest)
        except OSError:
            lowest = -1
        self._is_near = lowest > _NEARLY_ALL * _limit()
        if lowest < 0 or self._refused != self._connections.lacked_descriptors:
            self._refused, self._ran_out_at = self._connections.lacked_descriptors, self._clock.now()

    def problems(self) -> Iterator[Problem]:
        advice = "raise the limit on open files, as with `LimitNOFILE` or `ulimit -n`"
        ago = _WARNING_MS if self._ran_out_at is None else self._clock.now() - self._ran_out_at
        if ago < _WARNING_MS:
            refused = f", and has refused {counted(self._refused, 'connection')}" if self._refused else ""
            text = f"the site ran out of its {_limit():,} file descriptors {span(ago / 1000)} ago{refused}"
            yield Problem(ERROR if ago < _ERROR_MS else WARNING, "descriptors", Subject("connections"), text, advice)
        elif self._is_near:
            text = f"the site uses over {_NEARLY_ALL:.0%} of its {_limit():,} file descriptors"
            yield Problem(WARNING, "descriptors", Subject("connections"), text, advice)


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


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
        self._by_cause = {key.decode(): msgpack.decode(value, type=Loss) for key, value in broker.recall(_LOSS).items()}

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
                self._broker.remember(_LOSS, cause.encode(), partial(msgpack.encode, loss))
        for cause in [c for c, loss in self._by_cause.items() if c in _PASSING and now - loss.at > _PASSING_MS]:
            del self._by_cause[cause]

    def problems(self) -> Iterator[Problem]:
        now = self._broker.clock.now()
        for cause, loss in self._by_cause.items():
            where = f" (at {', '.join(loss.places)})" if loss.places else ""
            dropped = f"{counted(loss.count, 'message')} {'was' if loss.count == 1 else 'were'} dropped"
            text = f"{dropped}, the last {span(max(now - loss.at, 0) / 1000)} ago: {cause}{where}"
            advice = _PASSING.get(cause) or _LOSS_ADVICE.get(cause, "mend the cause") + ", then acknowledge this"
            severity: Severity = WARNING if cause in _PASSING else ERROR
            subject, dismiss = Subject("drops", cause), partial(self._dismiss, cause)
            yield Problem(severity, "dropped", subject, text, advice, messages=loss.count, dismiss=dismiss)

    def _dismiss(self, cause: str) -> None:
        self._by_cause.pop(cause, None)
        self._broker.remember(_LOSS, cause.encode(), lambda: None)
