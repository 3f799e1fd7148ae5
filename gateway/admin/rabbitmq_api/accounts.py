"""Vhosts, users, and what each user may do in a vhost, by names and by topics."""

import logging
import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Final

from fastapi import Response
from msgspec import Struct, structs

from adapters.http.errors import Failure, invalid, shown
from broker.model.settings import CLASSIC
from gateway.admin.auth import AdminAuth
from gateway.admin.rabbitmq_api import shapes
from gateway.admin.rabbitmq_api.calls import Call, Endpoints, Json, describe, not_found, owned_by_file
from gateway.admin.rabbitmq_api.changes import (
    Changes,
    PermissionForm,
    TopicPermissionForm,
    UserForm,
    VhostForm,
    apply_one,
    check_may_permit,
    hash_password,
)
from gateway.admin.site import Site
from gateway.auth.authenticator import OPEN_DESPITE_USERS
from gateway.auth.identity import EVERYTHING
from gateway.auth.users import ADMIN_TAG, MONITOR_TAG, StoredRights, StoredUser
from gateway.routes.model import Role, User

log = logging.getLogger("crossdock.management")

endpoints: Final = Endpoints()
_TAGS: Final = {None: [], Role.ADMIN: [ADMIN_TAG], Role.MONITOR: [MONITOR_TAG]}


def unsupported_in(form: VhostForm) -> list[str]:
    types = {each.default_queue_type for each in (form, form.metadata) if each is not None}
    settings = {
        "default_queue_type": types - {None, "", "undefined", CLASSIC},
        "tracing": form.tracing,
        "protected_from_deletion": form.protected_from_deletion,
        "limits": form.limits,
    }
    return [name for name, is_wanted in settings.items() if is_wanted]


@endpoints.on("GET vhosts")
async def list_vhosts(call: Call) -> Response:
    return await call.rendered([await _vhost(call, name) for name in call.vhost_names()])


@endpoints.on("GET vhosts/{vhost}")
async def show_vhost(call: Call) -> Response:
    return call.one(await _vhost(call, call.vhost))


@endpoints.on("PUT vhosts/{vhost}")
async def set_vhost(call: Call) -> Response:
    form, changes = call.read(VhostForm, name=call.path["vhost"]), Changes(call.site, call.scope)
    if unsupported := unsupported_in(form):
        raise invalid(f"a vhost here has no setting `{unsupported[0]}`")
    is_new = changes.vhost(form)
    if is_new:  # as on RabbitMQ
        changes.admit_maker(form.name)
    changes.apply()
    return await call.done(is_new)


@endpoints.on("DELETE vhosts/{vhost}")
async def delete_vhost(call: Call) -> Response:
    call.scope.check_site()
    vhost = call.vhost
    if vhost in call.site.routes.vhosts:
        raise owned_by_file(f"the vhost {shown(vhost)}")
    admin = call.site.broker.admin(vhost)
    # First, so that a crash midway leaves no values for a later vhost of this name. Clients may retain more meanwhile.
    count = await admin.clear_retained()
    call.site.authenticator.remove_vhost(vhost)
    count += await admin.clear() + await admin.clear_retained()
    log.warning("user %r deleted the vhost %r; messages in it: %d", call.who.user, vhost, count)
    return await call.done()


async def _vhost(call: Call, name: str) -> Json:
    site, totals = call.site, await call.scope.totals(name)
    return shapes.vhost_definition(site, name) | {
        "default_queue_type": CLASSIC,
        "tracing": False,
        "protected_from_deletion": name in site.routes.vhosts,
        "cluster_state": {shapes.node_name(site): "running"},
        **shapes.message_counts(totals),
        "route_file": name in site.routes.vhosts,
    }


class _Names(Struct):
    users: list[str]


def warn_if_open(site: Site) -> None:
    """Once, when an open site gets its first users."""
    if site.authenticator.is_open and site.authenticator.stored.users and not site.has_warned_of_openness:
        site.has_warned_of_openness = True
        log.warning("%s", OPEN_DESPITE_USERS)


@endpoints.on("GET whoami", needs=AdminAuth.login_scope)
async def who_am_i(call: Call) -> Response:
    who, authenticator = call.who, call.site.authenticator
    role = Role.ADMIN if who.may_administer else Role.MONITOR if who.may_monitor else None
    stored = authenticator.stored.users.get(who.user)
    tags = _TAGS[role] if stored is None else stored.tags
    return call.one({"name": who.user, "tags": tags, "is_internal_user": authenticator.users.has(who.user)})


@endpoints.on("GET users")
async def list_users(call: Call) -> Response:
    return await call.many(call.user_names(), lambda name: _user(call, name), lambda name: (name,))


@endpoints.on("GET users/without-permissions")
async def list_users_without_permissions(call: Call) -> Response:
    permitted = {each["user"] for each in permissions_of(call)}
    return await call.rendered(_user(call, name) for name in call.user_names() if name not in permitted)


@endpoints.on("GET users/{user}")
async def show_user(call: Call) -> Response:
    return call.one(_user(call, call.user_names()[0]))


@endpoints.on("PUT users/{user}")
async def set_user(call: Call) -> Response:
    call.scope.check_site()  # before the costly hash
    form = call.read(UserForm, name=call.path["user"])
    if form.limits:
        raise invalid("a user here has no `limits`")
    await hash_password(call.site, form)
    changes = Changes(call.site, call.scope)
    is_new = changes.user(form)
    changes.apply()
    warn_if_open(call.site)
    return await call.done(is_new)


@endpoints.on("DELETE users/{user}", "POST users/bulk-delete")
async def delete_users(call: Call) -> Response:
    call.scope.check_site()
    names = call.user_names() if "user" in call.path else call.read(_Names).users
    authenticator = call.site.authenticator
    for name in names:
        if name in call.site.routes.users:
            raise owned_by_file(f"the user {shown(name)}")
    authenticator.remove_users(authenticator.stored.users.keys() & names)
    return await call.done()


def _user(call: Call, name: str) -> Json:
    """No hash from the route file is ever shown, and a stored one only to those who could export it."""
    if (declared := call.site.routes.users.get(name)) is not None:
        return shapes.user_definition(name, StoredUser("", tuple(_TAGS[declared.role]))) | {"route_file": True}
    stored = call.site.authenticator.stored.users[name]
    visible = stored if call.who.may_administer and call.scope.is_site_wide else StoredUser("", stored.tags)
    return shapes.user_definition(name, visible) | {"route_file": False}


@endpoints.on("GET permissions", "GET users/{user}/permissions", "GET vhosts/{vhost}/permissions")
async def list_permissions(call: Call) -> Response:
    return await call.rendered(permissions_of(call), "user")


@endpoints.on("GET permissions/{vhost}/{user}")
async def show_permission(call: Call) -> Response:
    if not (found := permissions_of(call)):
        raise _no_permission(call)
    return call.one(found[0])


@endpoints.on("PUT permissions/{vhost}/{user}")
async def set_permission(call: Call) -> Response:
    return await apply_one(call, Changes.permission, call.read(PermissionForm, **call.path))


@endpoints.on("DELETE permissions/{vhost}/{user}")
async def delete_permission(call: Call) -> Response:
    return await _take_away(call, lambda rights: structs.replace(rights, names=None))


@endpoints.on("GET topic-permissions", "GET users/{user}/topic-permissions", "GET vhosts/{vhost}/topic-permissions")
async def list_topic_permissions(call: Call) -> Response:
    return await call.rendered(_topic_permissions(call), "user")


@endpoints.on("GET topic-permissions/{vhost}/{user}")
async def show_topic_permissions(call: Call) -> Response:
    if not (found := _topic_permissions(call)):
        raise _no_permission(call)
    return await call.rendered(found, "exchange")


@endpoints.on("PUT topic-permissions/{vhost}/{user}")
async def set_topic_permission(call: Call) -> Response:
    return await apply_one(call, Changes.topic_permission, call.read(TopicPermissionForm, **call.path))


@endpoints.on("DELETE topic-permissions/{vhost}/{user}", "DELETE topic-permissions/{vhost}/{user}/{exchange}")
async def delete_topic_permissions(call: Call) -> Response:
    def without(rights: StoredRights) -> StoredRights:
        kept = (each for each in rights.topics if call.path.get("exchange") not in (None, each.exchange))
        return structs.replace(rights, topics=tuple(kept))

    return await _take_away(call, without)


async def _take_away(call: Call, change: Callable[[StoredRights], StoredRights]) -> Response:
    check_may_permit(call.site, call.scope, call.path["user"], call.path["vhost"])
    user, vhost, authenticator = call.user_names()[0], call.vhost, call.site.authenticator
    if shapes.file_gives_rights(call.site, user, vhost):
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
    found += [each | {"route_file": False} for each in shapes.stored_permissions(site, users, vhosts, False)]
    return sorted((each for each in found if call.sees(each["user"], each["vhost"])), key=itemgetter("user", "vhost"))


def _topic_permissions(call: Call) -> list[Json]:
    found = shapes.stored_permissions(call.site, call.user_names(), call.vhost_names(), True)
    return [each for each in found if call.sees(each["user"], each["vhost"])]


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
