"""What a queue does beyond what it was declared with, because of the route file or of what the site uses it for."""

from typing import Final

from msgspec.structs import replace

from broker.model.settings import NO_DELIVERY_LIMIT, QUORUM, Overflow, QueueSettings
from broker.model.x_arguments import declaration_of


def in_route_file(written: QueueSettings, before: QueueSettings | None) -> QueueSettings:
    """The file's queues lose nothing that the file does not say they may. `before` is the queue of that name so far."""
    is_quorum, was_asked = written.kind == QUORUM, before is not None and before.asked_for_quorum
    return replace(
        written,
        keep_all=written.keep_all or is_quorum or was_asked,
        asked_for_quorum=was_asked,
        max_deliveries=written.max_deliveries or (NO_DELIVERY_LIMIT if is_quorum else None),
        at_least_once=written.dead_letter_exchange is not None,
    )


def redeclared(current: QueueSettings, received: QueueSettings) -> QueueSettings:
    """A declaration may be accepted although it asks for more safety than the queue has. The queue then gets that."""
    if received.asked_for_quorum:
        current = replace(current, keep_all=True, asked_for_quorum=True)
    if received.at_least_once and current.dead_letter_exchange is not None:
        current = replace(current, at_least_once=True)
    return current


def is_lasting(settings: QueueSettings) -> bool:
    return settings.durable and not (settings.exclusive or settings.auto_delete) and settings.unused_ms is None


def lasting(settings: QueueSettings) -> QueueSettings:
    """It outlives the process and its clients."""
    if is_lasting(settings):
        return settings
    declared = declaration_of(settings)
    return replace(settings, durable=True, exclusive=False, auto_delete=False, unused_ms=None, declared=declared)


def for_parking(settings: QueueSettings) -> QueueSettings:
    """A message leaves it only if someone takes it out."""
    safe = replace(
        lasting(settings),
        ttl_ms=None,
        max_length=None,
        max_bytes=None,
        overflow=Overflow.DROP_OLDEST,
        max_deliveries=NO_DELIVERY_LIMIT if settings.kind == QUORUM else None,
        at_least_once=settings.dead_letter_exchange is not None,
        dedup=None,
    )
    return settings if safe == settings else replace(safe, declared=declaration_of(settings))


NO_BOUND: Final = -1  # a value of `link_max_bytes`
# Stores without `link_max_bytes` hold this bound for each buffer for which nobody had set one.
_FORMER_DEFAULT: Final = 1 << 30


def within_limit(settings: QueueSettings, limit: int | None) -> QueueSettings:
    """For a buffer that is kept for another site: the lower of its link's bound and this site's, if either is set."""
    asked = settings.link_max_bytes
    if asked is None:
        if not settings.keep_all or settings.max_bytes is None:  # no such buffer
            return settings
        asked = NO_BOUND if settings.max_bytes == _FORMER_DEFAULT else settings.max_bytes
    bounds = [bound for bound in (asked, limit) if bound is not None and bound != NO_BOUND]
    return replace(settings, max_bytes=min(bounds, default=None), link_max_bytes=asked)
