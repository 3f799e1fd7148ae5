"""The names that the site makes for itself: of queues, and of the claimants as which links read them."""

from typing import Final

RESERVED: Final = "amq."  # no client can declare a name with this start
MQTT_QUEUES: Final = "amq.mqtt"  # how both of the next two start
MQTT_SESSIONS: Final = "amq.mqtt."
MQTT_SHARES: Final = "amq.mqtt-share."
STOMP_SUBSCRIPTIONS: Final = "stomp-subscription-"
SITE_BUFFERS: Final = "crossdock."  # those that are kept for other sites
BUFFER_SUFFIX: Final = ".buffer"  # of those of this site's own links
PARKED_SUFFIX: Final = ".parked"
REPLAY_SUFFIX: Final = ".parked.replay"  # replayed messages wait there for their link; a federation has two
PARKING_SUFFIXES: Final = (PARKED_SUFFIX, REPLAY_SUFFIX, f"{REPLAY_SUFFIX}-in", f"{REPLAY_SUFFIX}-out")
DEAD_LETTER_BACKLOGS: Final = "amq.dead-letters."
_BACKLOG_SUFFIX: Final = ".waiting"  # it keeps such a queue from passing for a buffer or a parking queue
REPLAY_CLAIMANT: Final = "replay:"  # before the name under which a link of this site claims


def buffer_name(site: str, link: str) -> str:
    """`site` is the one whose route file names the link, and "" for this one. Likewise in `claimant_name`."""
    return f"{SITE_BUFFERS}{site}.{link}" if site else link + BUFFER_SUFFIX


def is_buffer(queue: str) -> bool:
    return queue.startswith(SITE_BUFFERS) or queue.endswith(BUFFER_SUFFIX)


def site_of_buffer(queue: str) -> str:
    """The other site that it is kept for, or ""."""
    return queue.removeprefix(SITE_BUFFERS).partition(".")[0] if queue.startswith(SITE_BUFFERS) else ""


def held_name(link: str) -> str:
    """For what a link has taken over from a remote that would not wait."""
    return buffer_name("", f"{link}.held")


def claimant_name(site: str, link: str) -> str:
    return f"{site}/{link}"


def link_of(claimant: str) -> str:
    """As `claimant_name` gives it, or "" for a claimant that is no link."""
    return claimant.removeprefix(REPLAY_CLAIMANT) if "/" in claimant else ""


def is_parking(queue: str) -> bool:
    """Also true of the queue in which replayed messages wait for their link."""
    return queue.endswith(PARKING_SUFFIXES)


def backlog_name(source: str) -> str:
    """For the dead letters of this queue that cannot go on yet."""
    return f"{DEAD_LETTER_BACKLOGS}{source}{_BACKLOG_SUFFIX}"


def source_of_backlog(queue: str) -> str | None:
    is_backlog = queue.startswith(DEAD_LETTER_BACKLOGS)
    return queue.removeprefix(DEAD_LETTER_BACKLOGS).removesuffix(_BACKLOG_SUFFIX) if is_backlog else None


def recovered_name(number: int) -> str:
    """For messages whose queue or stream the store has lost the record of."""
    return f"{SITE_BUFFERS}recovered.{number}"
