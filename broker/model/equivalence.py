"""Whether a declaration asks for what exists. Arguments are compared by what they mean."""

from typing import Final

from msgspec import structs

from broker.model.effective import Settings, effective
from broker.model.errors import Inequivalent
from broker.model.settings import QueueSettings, Use
from broker.model.x_arguments import ONLY_COMPARED, queue_settings

# No client can ask for dedup, and RabbitMQ does not compare the timeout. The last two repeat other fields.
_NEVER_COMPARED: Final = ("dedup", "ack_timeout_ms", "asked_for_quorum", "declared")
# A queue from the route file may be declared again whatever these say, as clients send them unasked.
_FREE_WHEN_FROM_FILE: Final = ("durable", "kind", "keep_all")
# Where no declaration is recorded, nothing tells what was asked of these.
_FREE_WHEN_UNRECORDED: Final = ("at_least_once", "keep_all")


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
    for field in structs.fields(received):
        name = field.name
        ours, theirs = getattr(current, name), getattr(received, name)
        is_left_out = (
            name in _NEVER_COMPARED
            or (is_from_file and (theirs == field.default or name in _FREE_WHEN_FROM_FILE))
            or (current.declared is None and name in _FREE_WHEN_UNRECORDED)
        )
        if ours != theirs and not is_left_out:
            raise Inequivalent(what, name, theirs, ours)
