"""Declared and effective settings.

A queue, a stream and an exchange each keep two sets. `given` is what a client, the route file or a link asked for. It
is stored, and its `declared` is what the API returns. `settings` is what is done. That is never stored, and only
`effective` makes it, so a further input is one more argument there. `Vhost.reapply_settings` brings a change of such an
input to all that exists. A redeclaration is compared with what was given, and arguments by what they mean.
"""

from typing import Final, TypeVar

from msgspec import msgpack
from msgspec.structs import fields, replace

from broker.model.errors import Inequivalent
from broker.model.settings import NO_DELIVERY_LIMIT, QUORUM, ExchangeSettings, Limits, Overflow, QueueSettings, Use
from broker.model.stream_settings import StreamSettings
from broker.model.x_arguments import ONLY_COMPARED, declaration_of, queue_settings

Settings = ExchangeSettings | QueueSettings | StreamSettings
S = TypeVar("S", bound=Settings)

# No client can ask for dedup, and RabbitMQ does not compare the timeout. The last two repeat other fields.
_NEVER_COMPARED: Final = ("dedup", "ack_timeout_ms", "asked_for_quorum", "declared")
# A queue from the route file may be declared again whatever these say, as clients send them unasked.
_FREE_WHEN_FROM_FILE: Final = ("durable", "kind", "keep_all")
# Where no declaration is recorded, nothing tells what was asked of these.
_FREE_WHEN_UNRECORDED: Final = ("at_least_once", "keep_all")
_MOST_SHARED: Final = 256
_LARGEST_SHARED: Final = 1024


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


class SharedSettings:
    """A site's many queues are mostly declared alike. They then share their two sets."""

    def __init__(self) -> None:
        self._recent: dict[tuple[bytes, Use, int | None], tuple[QueueSettings, QueueSettings]] = {}

    def of(self, given: QueueSettings, use: Use, limits: Limits) -> tuple[QueueSettings, QueueSettings]:
        """What equals `given`, and what is in effect."""
        try:  # by their bytes too, as an argument of 1 is not one of True
            key = msgpack.encode(given), use, limits.buffer
        except (OverflowError, TypeError, ValueError):
            return given, effective(given, use, limits)
        known = self._recent.get(key)
        if known is not None and known[0] == given:
            return known
        if len(self._recent) >= _MOST_SHARED:
            self._recent.clear()
        known = given, effective(given, use, limits)
        if len(key[0]) <= _LARGEST_SHARED:
            self._recent[key] = known
        return known


def check_equivalent(what: str, received: Settings, given: Settings, is_from_file: bool, use: Use = Use.NONE) -> None:
    """Raises Inequivalent unless it asks for what was given, or for the safer queue that the site's use made of it."""
    current = effective(given, use)
    if received == current:
        return
    declared = current.declared
    try:
        _compare(what, received, current, is_from_file)
    except Inequivalent:
        if declared is None or not isinstance(current, QueueSettings):
            raise
        asked = queue_settings(what, declared.durable, declared.exclusive, declared.auto_delete, declared.arguments)
        _compare(what, received, asked, is_from_file)
    if declared is not None and received.declared is not None:
        ours, theirs = declared.arguments, received.declared.arguments
        for name in ONLY_COMPARED:
            if name in ours and name in theirs and ours[name] != theirs[name]:
                raise Inequivalent(what, name, theirs[name], ours[name])


def _compare(what: str, received: Settings, current: Settings, is_from_file: bool) -> None:
    for field in fields(received):
        name = field.name
        ours, theirs = getattr(current, name), getattr(received, name)
        is_left_out = (
            name in _NEVER_COMPARED
            or (is_from_file and (theirs == field.default or name in _FREE_WHEN_FROM_FILE))
            or (current.declared is None and name in _FREE_WHEN_UNRECORDED)
        )
        if ours != theirs and not is_left_out:
            raise Inequivalent(what, name, theirs, ours)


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
