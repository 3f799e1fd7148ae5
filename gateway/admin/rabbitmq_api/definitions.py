"""Export and import of definitions, of the whole site or of one vhost."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from email.parser import BytesParser
from operator import attrgetter
from typing import Any, Final, TypeVar

from fastapi import Response
from msgspec import Raw, Struct, json

from adapters.http.errors import Failure, invalid, json_response, shown
from broker.inspect import views
from broker.inspect.scope import OutOfScope
from broker.inspect.turns import VIEWED, WORKED, in_turns, paced, sorted_in_turns
from broker.model.errors import Refused
from broker.model.names import RESERVED, SITE_BUFFERS, STOMP_SUBSCRIPTIONS
from broker.model.settings import BUILT_IN_EXCHANGES, QUORUM, ExchangeType
from broker.model.x_arguments import EXCHANGE_ARGUMENTS, QUEUE_ARGUMENTS, STREAM_ARGUMENTS
from gateway.admin.auth import AdminAuth
from gateway.admin.rabbitmq_api import shapes
from gateway.admin.rabbitmq_api.accounts import unsupported_in, warn_if_open
from gateway.admin.rabbitmq_api.calls import Call, Endpoints, Json, LongAnswer, decode, reason_of
from gateway.admin.rabbitmq_api.changes import (
    BindingForm,
    Changes,
    ExchangeForm,
    PermissionForm,
    QueueForm,
    TopicPermissionForm,
    UserForm,
    VhostForm,
    hash_password,
)
from gateway.admin.rabbitmq_api.monitoring import FOLLOWED_VERSION, NO_POLICIES, versions

log = logging.getLogger("crossdock.management")

F = TypeVar("F")

MAX_DEFINITIONS: Final = 32 << 20

endpoints: Final = Endpoints()
# Queues that only a session or a link has a use for. Anywhere else they would collect messages for nobody.
_NOT_EXPORTED: Final = (RESERVED, SITE_BUFFERS, STOMP_SUBSCRIPTIONS)
_NOT_IMPORTED: Final = (*_NOT_EXPORTED, "mqtt-subscription-", "mqtt-will-", "federation: ")
_EXCHANGE_TYPES: Final = frozenset(kind.value for kind in ExchangeType)
_QUEUE_ARGUMENTS: Final = frozenset((*QUEUE_ARGUMENTS, *STREAM_ARGUMENTS, "x-queue-mode"))
_BOOKKEEPING: Final = ("internal_cluster_id", "imported_definition_hash_value")
_LOGGED: Final = 20


class _Other(Struct):
    """Of a policy or a parameter only the name is ever repeated: a shovel's value holds passwords."""

    name: str = ""
    vhost: str = ""
    component: str = ""
    value: Any = None


class _Definitions(Struct):
    vhosts: list[VhostForm] = []
    users: list[UserForm] = []
    permissions: list[PermissionForm] = []
    topic_permissions: list[TopicPermissionForm] = []
    exchanges: list[Raw] = []  # these three may be long, so they are decoded in turns
    queues: list[Raw] = []
    bindings: list[Raw] = []
    policies: list[_Other] = []
    parameters: list[_Other] = []
    global_parameters: list[_Other] = []


class _LeftOut(Struct):
    kind: str
    vhost: str
    name: str
    reason: str


@endpoints.on("GET definitions", "GET definitions/{vhost}", needs=AdminAuth.admin_scope)
async def export_definitions(call: Call) -> Response:
    site, scope, vhosts = call.site, call.scope, call.vhost_names()
    lists: dict[str, list[bytes]] = {"parameters": [], "policies": [], "queues": [], "exchanges": [], "bindings": []}
    for name in vhosts:
        kept: set[str] = set()
        queues = await sorted_in_turns(views.listed(site.broker, name), attrgetter("name"))
        lists["queues"] += await _encoded(call, _queues(call, name, queues, kept))
        lists["exchanges"] += await _encoded(call, _exchanges(call, name))
        lists["bindings"] += await _encoded(call, _bindings(call, name, kept))
    head = {"rabbit_version": FOLLOWED_VERSION, **versions()}
    # A limited admin could not import vhosts or users again, and must not see hashes.
    if "vhost" in call.path or not scope.is_site_wide:
        return _export(head, lists)
    stored = site.authenticator.stored
    users = sorted(stored.users)  # those of the route file stay there, with their secrets
    who = {
        "vhosts": [shapes.vhost_definition(site, name) for name in vhosts],
        "users": [shapes.user_definition(name, stored.users[name]) for name in users],
        "permissions": list(shapes.stored_permissions(site, users, vhosts, False)),
        "topic_permissions": list(shapes.stored_permissions(site, users, vhosts, True)),
        "global_parameters": [],
    }
    return _export(head | who, lists)


# These give None for what they leave out, so that it counts toward a turn too.


def _queues(call: Call, vhost: str, queues: list[views.Listed], kept: set[str]) -> Iterator[Json | None]:
    """Adds the name of each to `kept`."""
    for queue in queues:
        name = queue.name
        is_own = name.startswith(_NOT_EXPORTED) or shapes.is_link_buffer(call.site, vhost, name)
        view = views.view_of(call.site.broker, queue) if not is_own and call.scope.has_queue(vhost, name) else None
        if view is None or view.settings.exclusive:
            yield None
        else:
            kept.add(name)
            yield shapes.queue_definition(view)


def _exchanges(call: Call, vhost: str) -> Iterator[Json | None]:
    for name in sorted(views.exchange_names(call.site.broker, vhost)):
        is_shown = name not in BUILT_IN_EXCHANGES and call.scope.has_exchange(vhost, name)
        view = views.exchange(call.site.broker, vhost, name) if is_shown else None
        yield None if view is None else shapes.exchange_definition(view)


def _bindings(call: Call, vhost: str, kept: set[str]) -> Iterator[Json | None]:
    for view in views.bindings(call.site.broker, vhost):
        each = view.binding
        is_shown = (each.to_exchange or each.destination in kept) and call.scope.has_binding(vhost, each)
        yield shapes.binding_definition(vhost, each) if is_shown else None


async def _encoded(call: Call, entries: Iterator[Json | None]) -> list[bytes]:
    """Parts of a list in JSON, without its brackets."""
    parts = []
    async for some in in_turns(entries, VIEWED):
        if found := [entry for entry in some if entry is not None]:
            for entry in found if "vhost" in call.path else ():
                del entry["vhost"]
            parts.append(json.encode(found)[1:-1])
    return parts


def _export(head: Json, lists: dict[str, list[bytes]]) -> Response:
    async def pieces() -> AsyncIterator[bytes]:
        yield json.encode(head)[:-1]
        for name, parts in lists.items():
            yield b',"%s":[' % name.encode()
            async for number, part in paced(enumerate(parts), 1):
                yield b"," + part if number else part
            yield b"]"
        yield b"}\n"

    if all(len(parts) <= 1 for parts in lists.values()):
        return json_response(head | {name: Raw(b"[%s]" % b"".join(parts)) for name, parts in lists.items()})
    return LongAnswer(pieces(), media_type="application/json")


@endpoints.on("POST definitions", "POST definitions/{vhost}", body_limit=lambda _: MAX_DEFINITIONS)
async def import_definitions(call: Call) -> Response:
    site, given, is_strict = call.site, decode(_uploaded(call), _Definitions), call.flag("strict")
    only = call.vhost if "vhost" in call.path else None
    for user in given.users if only is None else ():
        call.scope.check_site()  # before the costly hash
        if user.name not in site.routes.users:
            await hash_password(site, user)
    reading = _Import(Changes(site, call.scope), only)
    reading.take_accounts(given)
    await reading.take_topology(given)
    reading.name_the_rest(given)
    left_out = reading.left_out
    if left_out and is_strict:
        raise invalid(f"nothing was imported, since {_summary(left_out)} cannot be", not_imported=left_out)
    await reading.changes.apply_in_turns()
    left_out += [_LeftOut(*each, "a client declared it otherwise meanwhile") for each in reading.changes.overtaken]
    warn_if_open(site)
    if not left_out:
        return await call.done()
    log.warning("an import of definitions by user %r left out %s", call.who.user, _summary(left_out))
    await call.site.request_limits.stored()
    return json_response({"not_imported": left_out})


class _Import:
    def __init__(self, changes: Changes, only: str | None) -> None:
        self.changes = changes
        self.left_out: list[_LeftOut] = []
        self._only = only
        self._missing: set[tuple[str, str, str]] = set()  # by kind, vhost and name

    def take_accounts(self, given: _Definitions) -> None:
        if self._only is not None:
            for kind in ("vhosts", "users", "permissions", "topic_permissions"):
                if getattr(given, kind):
                    self._leave(kind, "", "", "an import into one vhost takes only exchanges, queues and bindings")
            return
        for vhost in given.vhosts:
            self._try("vhost", vhost.name, vhost.name, self.changes.vhost, vhost)
            for setting in unsupported_in(vhost):
                self._leave("setting", vhost.name, setting, "a vhost here has no such setting; the vhost is imported")
        for user in given.users:
            self._try("user", "", user.name, self.changes.user, user)
            if user.limits:
                self._leave("limits", "", user.name, "a user here has no limits; the user is imported")
        for permission in given.permissions:
            self._try("permission", permission.vhost, permission.user, self.changes.permission, permission)
        for topics in given.topic_permissions:
            self._try("topic_permission", topics.vhost, topics.user, self.changes.topic_permission, topics)

    async def take_topology(self, given: _Definitions) -> None:
        usual_types = {each.name: (each.metadata or each).default_queue_type for each in given.vhosts}
        async for exchange in _forms(given.exchanges, "exchanges", ExchangeForm):
            vhost, name = self._place(exchange), exchange.name
            if exchange.type not in _EXCHANGE_TYPES:
                self._leave("exchange", vhost, name, f"there is no exchange type {shown(exchange.type)}")
            elif name.startswith(RESERVED) and name not in BUILT_IN_EXCHANGES:
                self._leave("exchange", vhost, name, "it is one of RabbitMQ's own")
            elif name:
                self._try("exchange", vhost, name, self.changes.exchange, exchange)
                self._name_arguments(exchange, frozenset(EXCHANGE_ARGUMENTS))
        async for queue in _forms(given.queues, "queues", QueueForm):
            if usual_types.get(queue.vhost) == QUORUM and queue.durable and not queue.auto_delete:
                queue.type = queue.type or QUORUM  # as RabbitMQ would make it, unless its arguments say otherwise
            vhost, name = self._place(queue), queue.name
            if name.startswith(_NOT_IMPORTED):
                self._leave("queue", vhost, name, "it belongs to a session or a link of the broker that it comes from")
            else:
                self._try("queue", vhost, name, self.changes.queue, queue)
                self._name_arguments(queue, _QUEUE_ARGUMENTS)
        async for binding in _forms(given.bindings, "bindings", BindingForm):
            vhost, name = self._place(binding), f"{binding.source} -> {binding.destination}"
            if self._missing & {
                ("exchange", vhost, binding.source),
                (binding.destination_type, vhost, binding.destination),
            }:
                self._leave("binding", vhost, name, "one of its ends is not imported")
            elif binding.source or binding.routing_key != binding.destination:
                self._try("binding", vhost, name, self.changes.binding, binding)

    def name_the_rest(self, given: _Definitions) -> None:
        for policy in given.policies:
            self._leave("policy", self._place(policy), policy.name, NO_POLICIES)
        for each in given.parameters:
            is_link = each.component.startswith(("shovel", "federation", "operator_policy"))
            reason = NO_POLICIES if is_link else "there is no such parameter here"
            self._leave(each.component or "parameter", self._place(each), each.name, reason)
        for each in given.global_parameters:
            if each.value and each.name not in _BOOKKEEPING:
                self._leave("global_parameter", "", each.name, "there is no such parameter here")

    def _place(self, form: ExchangeForm | QueueForm | BindingForm | _Other) -> str:
        form.vhost = self._only or form.vhost
        return form.vhost

    def _name_arguments(self, form: ExchangeForm | QueueForm, known: frozenset[str]) -> None:
        for name in form.arguments or ():
            if name not in known:
                self._leave("argument", form.vhost, form.name, f"{shown(name)} is kept, but has no effect here")

    def _try(self, kind: str, vhost: str, name: str, add: Callable[[F], object], form: F) -> None:
        try:
            add(form)
        except OutOfScope:
            raise
        except (Failure, Refused) as error:
            is_the_files = isinstance(error, Failure) and "route_file" in error.details
            # A queue or an exchange that the route file declares otherwise is a conflict, and no mere overlap.
            if not is_the_files or kind in ("exchange", "queue"):
                raise invalid(
                    f"nothing was imported, because of the {kind} {shown(name)}: {reason_of(error)}"
                ) from None
            self._leave(kind, vhost, name, reason_of(error))

    def _leave(self, kind: str, vhost: str, name: str, reason: str) -> None:
        self.left_out.append(_LeftOut(kind, vhost, name, reason))
        self._missing.add((kind, vhost, name))


async def _forms(entries: list[Raw], name: str, kind: type[F]) -> AsyncIterator[F]:
    async for number, entry in paced(enumerate(entries), WORKED):
        try:
            form = decode(bytes(entry), kind)
        except Failure as failure:
            place = f" - at `$.{name}[{number}]"
            cause, at, field = failure.text.rpartition(" - at `$")
            raise invalid(cause + place + field if at else f"{failure.text}{place}`") from None
        yield form
    entries.clear()


def _summary(left_out: list[_LeftOut]) -> str:
    names = ", ".join(f"{shown(each.kind)[1:-1]} {shown(each.name)}" for each in left_out[:_LOGGED])
    return names + (f" and {len(left_out) - _LOGGED} more" if len(left_out) > _LOGGED else "")


def _uploaded(call: Call) -> bytes:
    """The body, or the field `file` of a form, as `curl -F` sends it."""
    kind = call.request.headers.get("content-type", "")
    if not kind.lower().startswith("multipart/form-data"):
        return call.body
    try:
        form = BytesParser().parsebytes(f"Content-Type: {kind}\r\n\r\n".encode("latin-1") + call.body)
        for part in form.walk():
            is_file = part.get_param("name", header="content-disposition") == "file"
            if is_file and isinstance(content := part.get_payload(decode=True), bytes):
                return content
    except RecursionError:
        pass
    raise invalid("the form has no field `file`")
