"""Users."""

import logging
from collections.abc import Sequence
from typing import Final

from fastapi import Response
from msgspec import Struct

from adapters.http.errors import invalid, shown
from gateway.admin.rabbitmq_api import listing
from gateway.admin.rabbitmq_api.calls import Call, Json, Needs, Table, owned_by_file
from gateway.admin.rabbitmq_api.changes import Changes, hash_password
from gateway.admin.rabbitmq_api.forms import UserForm
from gateway.admin.rabbitmq_api.permissions import permissions_of
from gateway.admin.site import Site
from gateway.auth.authenticator import OPEN_DESPITE_USERS
from gateway.auth.stored_users import StoredUser
from gateway.auth.users import ADMIN_TAG, MONITOR_TAG
from gateway.routes.model import Role
from gateway.routes.password_hashes import RABBITMQ_DIGESTS, Scheme, read_hash

log = logging.getLogger("crossdock.management")

table: Final = Table()
_TAGS: Final = {None: [], Role.ADMIN: [ADMIN_TAG], Role.MONITOR: [MONITOR_TAG]}


class _Names(Struct):
    users: list[str]


def user_definition(name: str, user: StoredUser) -> Json:
    algorithm = "rabbit_password_hashing_sha256"
    if user.password_hash:
        read = read_hash(user.password_hash)
        is_rabbits = read.scheme is Scheme.RABBITMQ
        algorithm = f"rabbit_password_hashing_{RABBITMQ_DIGESTS[len(read.digest)]}" if is_rabbits else "crossdock"
    return {
        "name": name,
        "password_hash": user.password_hash,
        "hashing_algorithm": algorithm,
        "tags": user.tags,
        "limits": {},
    }


def warn_if_open(site: Site) -> None:
    """Once, when an open site gets its first users."""
    if site.authenticator.is_open and site.authenticator.stored.users and not site.management.has_warned_of_openness:
        site.management.has_warned_of_openness = True
        log.warning("%s", OPEN_DESPITE_USERS)


@table.on("GET whoami", needs=Needs.LOGIN)
async def who_am_i(call: Call) -> Response:
    who, authenticator = call.who, call.site.authenticator
    role = Role.ADMIN if who.may_administer else Role.MONITOR if who.may_monitor else None
    stored = authenticator.stored.users.get(who.user)
    tags = _TAGS[role] if stored is None else stored.tags
    return listing.one(call, {"name": who.user, "tags": tags, "is_internal_user": authenticator.users.has(who.user)})


@table.on("GET users")
async def list_users(call: Call) -> Response:
    return listing.many(call, call.user_names(), lambda name: _user(call, name), lambda name: (name,))


@table.on("GET users/without-permissions")
async def list_users_without_permissions(call: Call) -> Response:
    permitted = {each["user"] for each in permissions_of(call)}
    return listing.rendered(call, (_user(call, name) for name in call.user_names() if name not in permitted))


@table.on("GET users/{user}")
async def show_user(call: Call) -> Response:
    return listing.one(call, _user(call, call.user_names()[0]))


@table.on("PUT users/{user}")
async def set_user(call: Call) -> Response:
    call.scope.check_site()  # before the costly hash
    form = call.read(UserForm)
    form.name = call.path["user"]
    if form.limits:
        raise invalid("a user here has no `limits`")
    await hash_password(call.site, form)
    changes = Changes(call.site, call.scope)
    is_new = changes.user(form)
    changes.apply()
    warn_if_open(call.site)
    return await call.done(is_new)


@table.on("DELETE users/{user}")
async def delete_user(call: Call) -> Response:
    call.scope.check_site()
    return await _delete_users(call, call.user_names())


@table.on("POST users/bulk-delete")
async def delete_users(call: Call) -> Response:
    call.scope.check_site()
    return await _delete_users(call, call.read(_Names).users)


async def _delete_users(call: Call, names: Sequence[str]) -> Response:
    authenticator = call.site.authenticator
    for name in names:
        if name in call.site.routes.users:
            raise owned_by_file(f"the user {shown(name)}")
    authenticator.remove_users(authenticator.stored.users.keys() & names)
    return await call.done()


def _user(call: Call, name: str) -> Json:
    """No hash from the route file is ever shown, and a stored one only to those who could export it."""
    if (declared := call.site.routes.users.get(name)) is not None:
        return user_definition(name, StoredUser("", tuple(_TAGS[declared.role]))) | {"route_file": True}
    stored = call.site.authenticator.stored.users[name]
    visible = stored if call.who.may_administer and call.scope.is_site_wide else StoredUser("", stored.tags)
    return user_definition(name, visible) | {"route_file": False}
