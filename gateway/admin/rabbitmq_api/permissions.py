"""What each user may do in a vhost, by names and by topics."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from fastapi import Response
from msgspec import Struct, structs

from adapters.http.errors import Failure
from gateway.admin.rabbitmq_api import listing
from gateway.admin.rabbitmq_api.calls import Call, Json, Table, describe, not_found, owned_by_file
from gateway.admin.rabbitmq_api.changes import Changes, check_may_permit, file_gives_rights
from gateway.admin.rabbitmq_api.forms import PermissionForm, TopicPermissionForm
from gateway.admin.site import Site
from gateway.auth.identity import EVERYTHING
from gateway.auth.stored_users import StoredRights
from gateway.routes.model import Role, User

table: Final = Table()


def stored_permissions(site: Site, users: Sequence[str], vhosts: Sequence[str], topics: bool) -> Iterator[Json]:
    wanted = set(vhosts)
    for user in users:
        for vhost, rights in sorted(site.authenticator.stored.rights.get(user, {}).items()):
            if vhost in wanted and not file_gives_rights(site, user, vhost):
                found: Sequence[Struct] = rights.topics if topics else [rights.names] if rights.names else []
                yield from ({"user": user, "vhost": vhost, **structs.asdict(each)} for each in found)


@table.on("GET permissions", "GET users/{user}/permissions", "GET vhosts/{vhost}/permissions")
async def list_permissions(call: Call) -> Response:
    return listing.rendered(call, permissions_of(call), "user")


@table.on("GET permissions/{vhost}/{user}")
async def show_permission(call: Call) -> Response:
    if not (found := permissions_of(call)):
        raise _no_permission(call)
    return listing.one(call, found[0])


@table.on("PUT permissions/{vhost}/{user}")
async def set_permission(call: Call) -> Response:
    form, changes = call.read(PermissionForm), Changes(call.site, call.scope)
    form.user, form.vhost = call.path["user"], call.path["vhost"]
    is_new = changes.permission(form)
    changes.apply()
    return await call.done(is_new)


@table.on("DELETE permissions/{vhost}/{user}")
async def delete_permission(call: Call) -> Response:
    return await _take_away(call, lambda rights: structs.replace(rights, names=None))


@table.on("GET topic-permissions", "GET users/{user}/topic-permissions", "GET vhosts/{vhost}/topic-permissions")
async def list_topic_permissions(call: Call) -> Response:
    return listing.rendered(call, _topic_permissions(call), "user")


@table.on("GET topic-permissions/{vhost}/{user}")
async def show_topic_permissions(call: Call) -> Response:
    if not (found := _topic_permissions(call)):
        raise _no_permission(call)
    return listing.rendered(call, found, "exchange")


@table.on("PUT topic-permissions/{vhost}/{user}")
async def set_topic_permission(call: Call) -> Response:
    form, changes = call.read(TopicPermissionForm), Changes(call.site, call.scope)
    form.user, form.vhost = call.path["user"], call.path["vhost"]
    is_new = changes.topic_permission(form)
    changes.apply()
    return await call.done(is_new)


@table.on("DELETE topic-permissions/{vhost}/{user}", "DELETE topic-permissions/{vhost}/{user}/{exchange}")
async def delete_topic_permissions(call: Call) -> Response:
    def without(rights: StoredRights) -> StoredRights:
        kept = (each for each in rights.topics if call.path.get("exchange") not in (None, each.exchange))
        return structs.replace(rights, topics=tuple(kept))

    return await _take_away(call, without)


async def _take_away(call: Call, change: Callable[[StoredRights], StoredRights]) -> Response:
    check_may_permit(call.site, call.scope, call.path["user"], call.path["vhost"])
    user, vhost, authenticator = call.user_names()[0], call.vhost.name, call.site.authenticator
    if file_gives_rights(call.site, user, vhost):
        raise owned_by_file(f"what the {describe('user', user, vhost)} may do")
    before = authenticator.stored.rights_in(user, vhost)
    if (after := change(before)) == before:
        raise _no_permission(call)
    authenticator.stored.set_rights(user, vhost, after, call.who.user)
    authenticator.enforce({user})
    return await call.done()


def _no_permission(call: Call) -> Failure:
    return not_found(f"such permission for the {describe('user', call.path['user'], call.path['vhost'])}")


def permissions_of(call: Call) -> list[Json]:
    site, users, vhosts = call.site, call.user_names(), call.vhost_names()
    declared = [site.routes.users[name] for name in users if name in site.routes.users]
    found = [each for user in declared for each in _declared_permissions(user) if each["vhost"] in vhosts]
    found += [each | {"route_file": False} for each in stored_permissions(site, users, vhosts, False)]
    return sorted(_visible(call, found), key=lambda each: (each["user"], each["vhost"]))


def _topic_permissions(call: Call) -> list[Json]:
    return _visible(call, stored_permissions(call.site, call.user_names(), call.vhost_names(), True))


def _visible(call: Call, found: Iterable[Json]) -> list[Json]:
    return [each for each in found if each["user"] == call.who.user or call.scope.has_all_of(each["vhost"])]


def _declared_permissions(user: User) -> list[Json]:
    if user.grants is None and user.role is Role.MONITOR:
        return []
    grants = user.grants or EVERYTHING
    rights = {right: _expression(getattr(grants, right)) for right in ("configure", "write", "read")}
    return [{"user": user.name, "vhost": vhost, **rights, "route_file": True} for vhost in user.vhosts]


def _expression(globs: Sequence[str]) -> str:
    if not globs or "*" in globs:
        return ".*" if globs else ""
    escaped = (re.sub(r"[][\\.+^$|()]", r"\\\g<0>", glob).replace("*", ".*").replace("?", ".") for glob in globs)
    return f"^({'|'.join(escaped)})$"
