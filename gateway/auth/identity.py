"""Identities, with rights from the entries of `users`.

Each remembers how it logged in, to be judged again when the users change.
"""

import glob
from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from fnmatch import fnmatchcase
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from broker.model.identity import Grants, Identity
from gateway.routes.model import Role, User

EVERYTHING: Final = Grants(configure=("*",), write=("*",), read=("*",))


class LoginMethod(Enum):
    """How a client proved who it is."""

    OPEN = "open"
    ANONYMOUS = "anonymous"
    PASSWORD = "password"
    CERTIFICATE = "certificate"
    DIRECTORY = "directory"
    TOKEN = "token"


class LoginBasis(Struct, frozen=True):
    """The method of a login, and what it rests on."""

    method: LoginMethod
    # What the login rests on: the password's hash, the directory's groups, the token's issuer and audience, or
    # for a certificate whether its name was a user's.
    proof: object = None

    def __repr__(self) -> str:
        return f"LoginBasis({self.method.value})"


class Admitted(Identity, frozen=True):
    """An identity that came from a login, and can be judged again."""

    basis: LoginBasis = LoginBasis(LoginMethod.OPEN)


def unjudged(name: str, method: LoginMethod, proof: object = None) -> Admitted:
    """It has no rights until `Users.judge` gives it its own."""
    return Admitted(name, vhosts=(), sites=(), may_monitor=False, grants=(), basis=LoginBasis(method, proof))


def identity_of(name: str, users: Sequence[User]) -> Identity:
    """Under this name, with every right that one of these users has, and the first rate that one of them gives."""
    active = [user for user in users if user.role is not Role.MONITOR or user.grants is not None]
    vhosts = tuple(dict.fromkeys(vhost for user in active for vhost in user.vhosts))
    admins = [user for user in users if user.role is Role.ADMIN]
    # Without grants and with a role one is an operator. A monitor who is also an ordinary user must not add up to that.
    has_role = any(user.role is not None for user in users)
    is_free = not active or any(
        user.grants is None and (user.role is not None) == has_role and set(user.vhosts) == set(vhosts)
        for user in active
    )
    return Identity(
        name,
        vhosts=vhosts,
        sites=own_site(name) + tuple(site for user in users for site in user.sites),
        may_monitor=has_role,
        may_administer=bool(admins),
        admin_limits=_grants_of(admins) if admins and all(map(is_limited, admins)) else None,
        grants=None if is_free else _grants_of(active),
        publish_rate=next((user.publish_rate for user in users if user.publish_rate), None),
        delivery_rate=next((user.delivery_rate for user in users if user.delivery_rate), None),
        stamp=any(user.stamp for user in users),
        trust_user_id=any(user.trust_user_id for user in users),
    )


def is_limited(admin: User) -> bool:
    """The default of `vhosts` only says where it may connect."""
    return admin.names_vhosts or admin.grants is not None


def _grants_of(users: Sequence[User]) -> tuple[Grants, ...]:
    return tuple(replace(user.grants or EVERYTHING, vhosts=user.vhosts) for user in users)


def own_site(name: str) -> tuple[str, ...]:
    return (glob.escape(name),)


def vhosts_in(grants: Iterable[Grants], served: Collection[str]) -> tuple[str, ...]:
    globs = {glob.replace("[", "[[]") for each in grants for glob in each.vhosts}
    return tuple(vhost for vhost in served if any(fnmatchcase(vhost, glob) for glob in globs))
