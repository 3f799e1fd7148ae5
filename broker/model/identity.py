"""Who is connecting, and what they may use."""

from enum import Enum
from typing import Protocol

from msgspec import Struct

from broker.model.errors import Reason, Refused
from broker.model.settings import Rate


class Credentials(Struct, frozen=True):
    """What a client gives to log in."""

    user: str | None = None
    password: bytes = b""  # or a token
    address: str = ""  # of the peer, for the log
    certificate: str | None = None  # the name in a client certificate that the listener has verified

    def __repr__(self) -> str:
        return f"Login({self.user!r})"


class Grants(Struct, frozen=True):
    """What is not granted is denied. Any of these may hold `{user}` and `{client}`, which stand for themselves."""

    configure: tuple[str, ...] = ()  # globs on exchange and queue names, as are the next two
    write: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    # Binding keys. They grant amq.topic, and narrow every topic exchange. None narrows nothing, and grants nothing.
    publish: tuple[bytes, ...] | None = None
    subscribe: tuple[bytes, ...] | None = None
    vhosts: tuple[str, ...] = ("*",)  # globs for the vhosts in which these hold
    only_narrows: bool = False  # `publish` and `subscribe` do not themselves grant amq.topic


class Identity(Struct, frozen=True):
    """A user who has logged in, with all that they may do."""

    user: str
    vhosts: tuple[str, ...] | None = None  # None is all of them
    sites: tuple[str, ...] = ("*",)  # globs for the names under which it may link in
    may_monitor: bool = True
    may_administer: bool = False
    admin_limits: tuple[Grants, ...] | None = None  # the role `admin` holds only within these; None is the whole site
    grants: tuple[Grants, ...] | None = None  # any one of them suffices; None is every right
    publish_rate: Rate | None = None  # shared by all of the user's connections, as is the next
    delivery_rate: Rate | None = None
    stamp: bool = False
    trust_user_id: bool = False  # as a linked site, it may name the senders of the messages that it brings
    expires_ms: int | None = None  # by the wall clock; its sessions end then, unless the login is renewed

    def check_vhost(self, vhost: str) -> None:
        if self.vhosts is not None and vhost not in self.vhosts:
            raise Refused(Reason.DENIED, f"access to vhost {vhost!r} refused for user {self.user!r}")


class IdentityProvider(Protocol):
    """Checks credentials for the core."""

    async def identify(self, login: Credentials) -> Identity:
        """Raises Refused with the reason LOGIN."""


class Right(Enum):
    CONFIGURE = "configure"
    WRITE = "write"
    READ = "read"
