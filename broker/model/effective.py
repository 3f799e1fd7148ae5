"""Declared and effective settings.

A queue, a stream and an exchange each keep two sets. `given` is what a client, the route file or a link asked for. It
is stored, and its `declared` is what the API returns. `settings` is what is done. That is never stored, and only
`effective` makes it, so a further input is one more argument there. `Vhost.reapply_settings` brings a change of such an
input to all that exists.
"""

from typing import TypeVar

from msgspec.structs import replace

from broker.model.settings import NO_DELIVERY_LIMIT, QUORUM, ExchangeSettings, Limits, Overflow, QueueSettings, Use
from broker.model.stream_settings import StreamSettings
from broker.model.x_arguments import declaration_of

Settings = ExchangeSettings | QueueSettings | StreamSettings
S = TypeVar("S", bound=Settings)


def effective(given: S, use: Use = Use.NONE, limits: Limits | None = None) -> S:
    """Without `limits`, the result leaves out all that is site-wide. Nothing overrides a stream or an exchange."""
    if not isinstance(given, QueueSettings):
        return given
    settings = given
    is_quorum, has_dead_letters = given.kind == QUORUM, given.dead_letter_exchange is not None
    if given.asked_for_quorum and not given.keep_all:
        settings = replace(settings, keep_all=True)
    if Use.ROUTE_FILE in use:  # it loses nothing that the file does not say it may
        settings = replace(
            settings,
            keep_all=settings.keep_all or is_quorum,
            max_deliveries=given.max_deliveries or (NO_DELIVERY_LIMIT if is_quorum else None),
            at_least_once=has_dead_letters,
        )
    shown = settings
    if use & (Use.DESTINATION | Use.PARKING):
        settings = replace(settings, durable=True, exclusive=False, auto_delete=False, unused_ms=None)
    if Use.PARKING in use:  # a message leaves it only if someone takes it out
        settings = replace(
            settings,
            ttl_ms=None,
            max_length=None,
            max_bytes=None,
            overflow=Overflow.DROP_OLDEST,
            max_deliveries=NO_DELIVERY_LIMIT if is_quorum else None,
            at_least_once=has_dead_letters,
            dedup=None,
        )
    if settings != shown:  # its owner may still declare it as it was
        settings = replace(settings, declared=declaration_of(shown))
    bound = limits.buffer if limits is not None and Use.BUFFER in use else None
    if bound is not None and (settings.max_bytes is None or bound < settings.max_bytes):
        settings = replace(settings, max_bytes=bound)
    return settings


def redeclared(given: QueueSettings, received: QueueSettings) -> QueueSettings:
    """A declaration may be accepted although it asks for more safety than the queue has. The queue then gets that."""
    return replace(
        given,
        asked_for_quorum=given.asked_for_quorum or received.asked_for_quorum,
        at_least_once=given.at_least_once or (received.at_least_once and given.dead_letter_exchange is not None),
    )


def is_lasting(settings: QueueSettings) -> bool:
    """Whether it outlives the process and its clients."""
    return settings.durable and not (settings.exclusive or settings.auto_delete) and settings.unused_ms is None
