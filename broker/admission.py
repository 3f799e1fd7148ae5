"""The receiving side of a federated link, for a site whose user has grants."""

from collections.abc import Callable, Sequence

from broker.access.acl import EVERY_KEY, Right, within
from broker.access.authorizer import Guard
from broker.federation.interest import MAX_WAYS, Changes
from broker.mesh.door import Arrivals, Versions
from broker.model.errors import Reason, Refused
from broker.model.message import Message
from broker.model.selectors import TOPIC
from broker.model.topic_syntax import REST
from broker.routing.exchange import Exchange
from broker.routing.publish import Outcome
from broker.routing.vhost import Vhost
from broker.runtime.context import Context


def federable(guard: Guard, right: Right, exchange: str, patterns: Sequence[bytes]) -> tuple[bytes, ...]:
    """The granted part of a federation's patterns. As there, none means everything."""
    granted = guard.granted(right, exchange)
    if EVERY_KEY in granted:
        return tuple(patterns)
    parts = tuple(dict.fromkeys(part for pattern in patterns or (REST,) for part in within(pattern, granted)))
    if not parts:
        raise guard.pattern_denial(right, exchange, patterns or (REST,))
    return parts


class GuardedArrivals(Arrivals):
    """The site learns only of those wants and retained values that it could serve."""

    def __init__(
        self,
        context: Context,
        vhost: Vhost,
        exchange: str,
        way_back: str,
        check: Callable[[Message], Exchange],
        guard: Guard,
    ) -> None:
        super().__init__(context, vhost, exchange, way_back, check)
        self._guard = guard
        self._is_watching = False
        self._behind: dict[bytes, Changes] = {}  # by the selector that is told, the wants that it stands for

    def watch(self, site: str, patterns: Sequence[bytes], tell: Callable[[Changes], None]) -> Changes:
        patterns = federable(self._guard, Right.WRITE, self._exchange, patterns)
        self._is_watching, self._behind = True, {}
        return self._narrowed(super().watch(site, patterns, lambda changes: tell(self._narrowed(changes))))

    def versions(self, patterns: Sequence[bytes]) -> Versions | None:
        if not self._is_watching:
            return None
        return super().versions(federable(self._guard, Right.WRITE, self._exchange, patterns))

    def take(self, message: Message) -> Outcome:
        try:
            return super().take(message)
        except Refused as refusal:
            # Retained values cross unasked, and one outside `publish` must not hold up the rest for ever.
            if refusal.reason is not Reason.DENIED or not self._is_watching or not message.retain:
                raise
        self._context.drops.count("not authorized", f"the link from site {self._guard.client}")
        return Outcome.UNROUTABLE

    def _narrowed(self, changes: Changes) -> Changes:
        granted = self._guard.granted(Right.WRITE, self._exchange)
        if EVERY_KEY in granted:
            return changes
        told: Changes = {}
        for selector, ways in changes.items():
            for part in within(selector[1:] if selector.startswith(TOPIC) else REST, granted):
                wants = self._behind.setdefault(TOPIC + part, {})
                wants[selector] = ways
                if not ways:
                    del wants[selector]
                if not wants:
                    del self._behind[TOPIC + part]
                every_way = dict.fromkeys(way for each in wants.values() for way in each)
                told[TOPIC + part] = tuple(sorted(every_way, key=lambda way: (-way.reach, len(way.sites)))[:MAX_WAYS])
        return told
