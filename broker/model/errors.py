"""How the core says no. Each adapter turns the reason into its own protocol's error."""

from enum import Enum


class Reason(Enum):
    LOGIN = "login"  # unknown user or wrong password
    DENIED = "denied"  # the user may not do this, or the name is reserved
    REPLY_ADDRESS = "reply address"  # denied, but only because of where this one message wants its answer
    BUSY = "busy"  # the site has as many connections as it allows, or cannot check a login now
    NO_VHOST = "no vhost"
    NOT_FOUND = "not found"
    LOCKED = "locked"  # an exclusive queue of another connection
    PRECONDITION = "precondition"  # declared differently, in use, not empty, or an invalid argument
    TOO_LARGE = "too large"
    UNPLACEABLE = "perhaps a repeat"  # only to a link: neither delivering the message nor dropping it is safe


class Refused(Exception):
    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason = reason
        self.text = text


class Inequivalent(Refused):
    """Declared again with another value for `field`, which is a field of the settings."""

    def __init__(self, what: str, field: str, received: object, current: object) -> None:
        shown = [value.value if isinstance(value, Enum) else value for value in (received, current)]
        super().__init__(Reason.PRECONDITION, f"{what} has {field} {shown[1]!r}, not {shown[0]!r}")
        self.what = what
        self.field = field
        self.received = received
        self.current = current
