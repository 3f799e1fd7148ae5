"""Who is connecting, and what they may use."""

from typing import Protocol

from msgspec import Struct


class Login(Struct, frozen=True):
    user: str | None = None
    password: bytes = b""
    address: str = ""  # of the peer, for the log

    def __repr__(self) -> str:
        return f"Login({self.user!r})"


class Identity(Struct, frozen=True):
    user: str
    vhosts: tuple[str, ...] | None = None  # None is all of them
    sites: tuple[str, ...] = ("*",)  # globs for the names under which it may link in
    may_monitor: bool = True


class Authenticator(Protocol):
    async def identify(self, login: Login) -> Identity:
        """Raises Refused with the reason LOGIN."""
