"""The names of queues that the site makes for itself."""

import re
from typing import Final

MQTT_QUEUES: Final = "amq.mqtt"  # how those of sessions and shared subscriptions start
STOMP_SUBSCRIPTIONS: Final = "stomp-subscription-"
PARKED_SUFFIX: Final = ".parked"
# No client can declare a name with this start. The end keeps it from passing for a buffer or a parking queue.
DEAD_LETTER_BACKLOGS: Final = "amq.dead-letters."
_BACKLOG_SUFFIX: Final = ".waiting"

_PARKING: Final = re.compile(re.escape(PARKED_SUFFIX) + r"(\.replay(-in|-out)?)?\Z")
SITE_BUFFERS: Final = "crossdock."
REPLAY_CLAIMANT: Final = "replay:"  # before the name under which a link of this site claims


def is_parking(queue: str) -> bool:
    """Also true of the queue in which replayed messages wait for their link."""
    return _PARKING.search(queue) is not None


def backlog_name(source: str) -> str:
    return f"{DEAD_LETTER_BACKLOGS}{source}{_BACKLOG_SUFFIX}"


def source_of_backlog(queue: str) -> str | None:
    is_backlog = queue.startswith(DEAD_LETTER_BACKLOGS)
    return queue.removeprefix(DEAD_LETTER_BACKLOGS).removesuffix(_BACKLOG_SUFFIX) if is_backlog else None


def recovered_name(number: int) -> str:
    """For messages whose queue or stream the store has lost the record of."""
    return f"{SITE_BUFFERS}recovered.{number}"
