"""What this site wants, as bindings at another broker. Each selects at least that, whatever the exchange's type."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final

from adapters.amqp.remote_topology import Binding
from adapters.amqp.tables import MAX_SHORT, encode_table
from adapters.link.control import Wants
from broker.federation.interest import MAX_HOPS, Way, Ways
from broker.federation.rabbitmq import BOUND_FROM, CLUSTER
from broker.model.selectors import EVERYTHING, TOPIC, arguments_in, narrowed
from broker.model.settings import DEFAULT_VHOST, Federating
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import covers, steps_of

# Each costs the broker a request at every connection. Past this, a few wide ones take their place.
MAX_BINDINGS: Final = 10_000
_MOST_RESTS: Final = 2  # more make RabbitMQ's matching slow


class Mirror:
    """`inherited` are the bindings from before. They hold until they are told of again, or all has been told."""

    def __init__(self, site: str, exchange: str, terms: Federating, is_direct: bool, inherited: set[Binding]) -> None:
        self._exchange = exchange
        self._terms = terms
        self._is_direct = is_direct
        self._inherited = inherited
        self._told: dict[bytes, set[Binding]] = {}
        self._unbindable: set[bytes] = set()
        self._everything = self._bindings(EVERYTHING, (Way((site,)),))

    @property
    def warning(self) -> str:
        if not self._unbindable:
            return ""
        return (
            f"{self._exchange!r} is a direct exchange, where a wildcard, fanout or headers binding cannot be mirrored:"
            " list its keys under `key`"
        )

    def bindings(self) -> set[Binding]:
        bindings = self._inherited.union(*self._told.values())
        return self._everything if len(bindings) > MAX_BINDINGS and not self._is_direct else bindings

    def take(self, wants: Wants) -> None:
        if wants.is_first:
            self._inherited, self._told, self._unbindable = set(self.bindings()), {}, set()
        for selector, ways in wants.changes.items():
            self._told.pop(selector, None)
            self._unbindable.discard(selector)
            if not ways:
                continue
            self._told[selector] = self._bindings(selector, ways)
            self._inherited -= self._told[selector]
            if self._is_direct and any(map(_has_wildcard, self._patterns(selector))):
                self._unbindable.add(selector)

    def end_grace(self) -> None:
        self._inherited = set()

    def _bindings(self, selector: bytes, ways: Ways) -> set[Binding]:
        by_headers = EVERYTHING if selector.startswith(TOPIC) else selector
        tables = [_table(by_headers, way, self._terms.max_hops or MAX_HOPS) for way in ways]
        patterns = [part for part in self._patterns(selector) if not (self._is_direct and _has_wildcard(part))]
        return {Binding(self._exchange, _as_key(pattern), table) for pattern in patterns for table in tables}

    def _patterns(self, selector: bytes) -> Iterator[bytes]:
        """A headers exchange ignores the key, and the other types ignore the arguments."""
        wanted = selector if selector.startswith(TOPIC) else EVERYTHING
        yield from (part[1:] for part in narrowed(wanted, self._terms.patterns))
        if self._is_direct:
            yield from (key for key in self._terms.patterns if covers(steps_of(wanted[1:]), steps_of(key)))


@lru_cache(maxsize=256)
def _table(selector: bytes, way: Way, max_hops: int) -> bytes:
    """By `x-bound-from`, the plugin there passes a binding on to its own upstreams, but not back along its way."""
    hops = min(way.reach, max_hops)
    bound_from = [{CLUSTER: site, "vhost": DEFAULT_VHOST, "hops": hops} for site in way.sites]
    return encode_table({**_without_x(arguments_in(selector) or {}), BOUND_FROM: bound_from})


def _has_wildcard(pattern: bytes) -> bool:
    return not {ONE, REST}.isdisjoint(steps_of(pattern))


def _as_key(pattern: bytes) -> bytes:
    """AMQP cannot make a wildcard stand for itself. That, and what else is not fit to send, is widened."""
    steps = steps_of(pattern)
    if steps.count(REST) > _MOST_RESTS:
        steps = steps[: steps.index(REST) + 1]
    key = b".".join([step[1:] if step in (LITERAL + ONE, LITERAL + REST) else step for step in steps])
    return key if len(key) <= MAX_SHORT and key.decode(errors="ignore").encode() == key else REST


def _without_x(arguments: dict[str, Any]) -> dict[str, Any]:
    """A mode that compares `x-` headers would also compare our `x-bound-from`, so those conditions are left out."""
    kept = {name: value for name, value in arguments.items() if not name.startswith("x-")}
    mode = arguments.get("x-match", "all")
    if mode == "any-with-x" and len(kept) + 1 < len(arguments):
        return {}
    return {**kept, "x-match": "any" if mode in ("any", "any-with-x") else "all"} if kept else {}
