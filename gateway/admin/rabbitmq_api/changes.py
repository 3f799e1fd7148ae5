"""The forms that clients send, and the changes that those ask for.

A single PUT and an entry of a definitions file have the same form, but for the names.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from fastapi import Response
from msgspec import Struct
from msgspec.structs import replace

from adapters.amqp.errors import AmqpError
from adapters.amqp.tables import MAX_DEPTH, decode_table, encode_table
from adapters.http.errors import invalid, shown
from adapters.transport.text import text_bytes
from broker.inspect import views
from broker.inspect.scope import Scope
from broker.inspect.turns import VIEWED
from broker.model.effective import check_equivalent, redeclared
from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.header_match import MATCH_MODES
from broker.model.identity import Right
from broker.model.names import RESERVED
from broker.model.regex_permissions import Permission, TopicPermission, expanded, matcher
from broker.model.settings import BUILT_IN_EXCHANGES, Binding, ExchangeSettings, ExchangeType, QueueSettings, Use
from broker.model.stream_settings import STREAM, StreamSettings, name_fault
from broker.model.x_arguments import exchange_settings, is_stream, queue_settings, stream_settings
from gateway.admin.rabbitmq_api.calls import Call, Json, describe, owned_by_file, reason_of
from gateway.admin.rabbitmq_api.shapes import file_gives_rights, shown_key
from gateway.admin.site import Site
from gateway.auth.errors import is_usable_name
from gateway.auth.users import StoredRights, StoredUser, StoredVhost
from gateway.routes.model import MAX_NAME_BYTES
from gateway.routes.password_hashes import MAX_PASSWORD_BYTES, make_hash, read_hash

F = TypeVar("F")
_Settings = QueueSettings | StreamSettings
# Erlang writes an empty table as an empty list.
FieldTable = dict[str, Any] | list[Any] | None
Tags = str | list[str] | None


class VhostMetadata(Struct):
    description: str | None = None
    tags: Tags = None
    default_queue_type: str | None = None


class VhostForm(VhostMetadata):
    name: str = ""
    metadata: VhostMetadata | None = None
    tracing: bool = False
    protected_from_deletion: bool = False
    limits: FieldTable = None


class UserForm(Struct):
    name: str = ""
    password: str | None = None
    password_hash: str | None = None
    tags: Tags = None
    limits: FieldTable = None


class PermissionForm(Struct):
    configure: str
    write: str
    read: str
    user: str = ""
    vhost: str = ""


class TopicPermissionForm(Struct):
    exchange: str
    write: str
    read: str
    user: str = ""
    vhost: str = ""


class _Declared(Struct):
    name: str = ""
    vhost: str = ""
    durable: bool = False
    auto_delete: bool = False
    arguments: FieldTable = None


class ExchangeForm(_Declared):
    type: str = "direct"
    internal: bool = False


class QueueForm(_Declared):
    type: str | None = None


class BindingForm(Struct):
    vhost: str = ""
    source: str = ""
    destination: str = ""
    destination_type: str = "queue"
    routing_key: str | None = None
    arguments: FieldTable = None


def tags_in(tags: Tags) -> tuple[str, ...]:
    words = tags.split(",") if isinstance(tags, str) else tags or ()
    return tuple(dict.fromkeys(filter(None, (word.strip() for word in words))))


def table_in(given: FieldTable, what: str) -> Json:
    """Only what an AMQP client could have sent too."""
    if not given:
        return {}
    try:
        if isinstance(given, dict) and decode_table(encode_table(given)) == given:
            return given
    except (AmqpError, ValueError):
        pass
    limits = f"names of at most 255 bytes, whole numbers of at most 64 bits, and at most {MAX_DEPTH} levels"
    raise invalid(f"{what} must be an object with {limits}")


async def hash_password(site: Site, form: UserForm) -> None:
    """Puts a hash in place of the form's password: the stored one if it still fits, so that nobody is disconnected."""
    if form.password is None:
        return
    if form.password_hash:
        raise invalid(f"give only one of `password` and `password_hash` for the user {shown(form.name)}")
    password, form.password = form.password.encode(), None
    if len(password) > MAX_PASSWORD_BYTES:
        raise invalid(f"a password may have at most {MAX_PASSWORD_BYTES} bytes")
    before = site.authenticator.stored.users.get(form.name, StoredUser()).password_hash

    def work() -> str:
        return before if before and read_hash(before).matches(password) else make_hash(password)

    async with site.hashing:
        form.password_hash = await asyncio.to_thread(work) if password else ""


def check_may_permit(site: Site, scope: Scope, user: str, vhost: str) -> None:
    """With every right in the vhost, an admin can give nothing that is wider than its own."""
    scope.check_all_of(vhost)
    if user in site.routes.users or site.authenticator.users.is_admin(user):  # the change would reach past this vhost
        scope.check_site()


class Changes:
    """Declarations that take effect together. Each method that adds one checks it, and returns whether it is new.

    Applying cannot fail, so all of them happen or none. Where turns of the loop pass between a check and its change,
    what a client has done meanwhile stands: a name that it has taken is not declared, and what it has deleted is not
    bound.
    """

    def __init__(self, site: Site, scope: Scope) -> None:
        self._site = site
        self._broker = site.broker
        self._scope = scope
        self._stored = site.authenticator.stored
        self._vhosts: dict[str, StoredVhost] = {}
        self._users: dict[str, StoredUser] = {}
        self._rights: dict[tuple[str, str], StoredRights] = {}  # by user and vhost
        self._exchanges: dict[tuple[str, str], ExchangeSettings] = {}  # by vhost and name, as is the next
        self._queues: dict[tuple[str, str], _Settings] = {}
        self._bindings: list[tuple[str, Binding]] = []
        self._last: tuple[str, _Settings] = "", QueueSettings()
        self._known: dict[tuple[str, str], int] = {}  # the numbers of those queues that existed
        self.overtaken: list[tuple[str, str, str]] = []  # by kind, vhost and name: a client declared it otherwise first

    def apply(self) -> None:
        for _ in self._steps():
            pass

    async def apply_in_turns(self) -> None:
        """Still within one commit."""
        await self._broker.workload.finish(self._steps())

    def _steps(self) -> Iterator[None]:
        for name, vhost in self._vhosts.items():
            self._stored.set_vhost(name, vhost)
        for name, user in self._users.items():
            self._stored.set_user(name, user)
        for (name, where), rights in self._rights.items():
            self._stored.set_rights(name, where, rights, self._scope.who.user)
        if self._vhosts:
            self._broker.serve({*self._site.authenticator.vhosts, *self._vhosts})
        defined = chain(self._exchanges.items(), self._queues.items())
        for count, ((where, name), settings) in enumerate(defined, 1):
            self._define(where, name, settings)
            if not count % VIEWED:
                yield None
        for count, (where, binding) in enumerate(self._bindings, 1):
            with suppress(Refused):
                self._broker.admin(where).bind(binding)
            if not count % VIEWED:
                yield None
        # Last, since the end of a session can take an auto-delete queue or exchange with it.
        if self._vhosts:
            self._site.authenticator.enforce()
        elif self._users or self._rights:
            self._site.authenticator.enforce({*self._users, *(name for name, _ in self._rights)})

    def _define(self, where: str, name: str, settings: ExchangeSettings | _Settings) -> None:
        if where not in self._broker.served:
            return
        is_exchange = isinstance(settings, ExchangeSettings)
        found = (views.exchange if is_exchange else views.queue_or_stream)(self._broker, where, name)
        if found is None or (isinstance(found, views.QueueView) and found.number == self._known.get((where, name))):
            self._broker.admin(where).define(name, settings)
            return
        try:
            _check_same(name, settings, found.given, False)
        except Refused:
            self.overtaken.append(("exchange" if is_exchange else "queue", where, name))

    # Who may enter

    def vhost(self, form: VhostForm) -> bool:
        name, before = form.name, self._stored.vhosts.get(form.name, StoredVhost())
        self._scope.check_site()
        _check_name("vhost", name)
        given = [each for each in (form, form.metadata) if each is not None]
        description = next((each.description for each in given if each.description is not None), before.description)
        tags = next((tags_in(each.tags) for each in given if each.tags is not None), before.tags)
        if name not in self._site.routes.vhosts:
            self._vhosts[name] = StoredVhost(description, tags)
        elif StoredVhost(description, tags) != before:
            raise owned_by_file(f"the vhost {shown(name)}")
        is_new = name not in self._site.authenticator.vhosts
        if is_new and self._scope.who.admin_limits is not None:  # or the new vhost would make it a limited admin
            self.admit_maker(name)
        return is_new

    def admit_maker(self, vhost: str) -> None:
        if self._site.authenticator.users.has(user := self._scope.who.user):
            self.permission(PermissionForm(".*", ".*", ".*", user, vhost))

    def user(self, form: UserForm) -> bool:
        """After `hash_password`. What the form leaves out stays as it is."""
        name, before = form.name, self._stored.users.get(form.name, StoredUser())
        self._scope.check_site()  # a user's name holds on the whole site
        _check_name("user", name)
        if name in self._site.routes.users:
            raise owned_by_file(f"the user {shown(name)}")
        try:
            if form.password_hash:
                read_hash(form.password_hash)
        except ValueError as error:
            raise invalid(f"the `password_hash` of the user {shown(name)} cannot be used: {error}") from None
        password_hash = before.password_hash if form.password_hash is None else form.password_hash
        self._users[name] = replace(
            before, password_hash=password_hash, tags=before.tags if form.tags is None else tags_in(form.tags)
        )
        return name not in self._stored.users

    def permission(self, form: PermissionForm) -> bool:
        before = self._rights_before(form.user, form.vhost)
        for right in ("configure", "write", "read"):
            _check_expression(right, form.user, getattr(form, right))
        self._rights[form.user, form.vhost] = replace(before, names=Permission(form.configure, form.write, form.read))
        return before.names is None

    def topic_permission(self, form: TopicPermissionForm) -> bool:
        before = self._rights_before(form.user, form.vhost)
        _check_name("exchange", form.exchange)
        for right in ("write", "read"):
            _check_expression(
                right, form.user, getattr(form, right), partial(expanded, user=form.user, vhost=form.vhost, client="c")
            )
        others = tuple(each for each in before.topics if each.exchange != form.exchange)
        topics = (*others, TopicPermission(form.exchange, form.write, form.read))
        self._rights[form.user, form.vhost] = replace(before, topics=topics)
        return others == before.topics

    # What routes and holds messages

    def exchange(self, form: ExchangeForm) -> bool:
        self._check_vhost(form.vhost)
        name, what = form.name, describe("exchange", form.name, form.vhost)
        arguments = table_in(form.arguments, f"the arguments of {what}")
        settings = exchange_settings(what, form.type, form.durable, form.auto_delete, form.internal, arguments)
        if not name:
            raise Refused(Reason.DENIED, "operation not permitted on the default exchange")
        self._scope.check_exchange(form.vhost, Right.CONFIGURE, name)
        before = self._exchange(form.vhost, name)
        if before is not None:
            found = views.exchange(self._broker, form.vhost, name)
            _check_same(what, settings, before, found is not None and found.is_from_file)
            return False
        _check_new_name("exchange", name)
        self._scope.check_alternate(form.vhost, name, settings)
        self._exchanges[form.vhost, name] = settings
        return True

    def queue(self, form: QueueForm) -> bool:
        self._check_vhost(form.vhost)
        name, what = form.name, describe("queue", form.name, form.vhost)
        arguments = ({"x-queue-type": form.type} if form.type else {}) | table_in(
            form.arguments, f"the arguments of {what}"
        )
        read = stream_settings if is_stream(arguments) else queue_settings
        settings: _Settings = read(what, form.durable, False, form.auto_delete, arguments)
        self._scope.check_queue(form.vhost, Right.CONFIGURE, name)
        found = views.queue_or_stream(self._broker, form.vhost, name)
        before = self._queues.get((form.vhost, name), None if found is None else found.given)
        if before is not None:
            use = Use.NONE if found is None else found.use
            _check_same(what, settings, before, found is not None and found.is_from_file, use)
            if (
                isinstance(before, QueueSettings)
                and isinstance(settings, QueueSettings)
                and (safer := redeclared(before, settings)) != before
            ):
                self._queues[form.vhost, name] = safer
                if found is not None:
                    self._known[form.vhost, name] = found.number
            return False
        _check_new_name("queue", name)
        if isinstance(settings, StreamSettings) and (fault := name_fault(name)):
            raise invalid(f"cannot declare {what}: {fault}")
        if isinstance(settings, QueueSettings):
            self._scope.check_dead_letters(form.vhost, name, settings)
        # Most are declared alike, and the settings are the most of what a long list takes.
        if repr(arguments) != self._last[0] or settings != self._last[1]:
            self._last = repr(arguments), settings
        self._queues[form.vhost, name] = self._last[1]
        return True

    def binding(self, form: BindingForm) -> Binding:
        self._check_vhost(form.vhost)
        where, key = form.vhost, text_bytes(form.routing_key or "")
        arguments = table_in(form.arguments, "the arguments of a binding")
        binding = Binding(form.source, form.destination, key, form.destination_type == "exchange", arguments)
        if form.destination_type not in ("queue", "exchange"):
            raise invalid(f"`destination_type` must be queue or exchange, not {shown(form.destination_type)}")
        binding.check_not_default()
        self._scope.check_binding(where, binding)
        if len(key) > MAX_NAME_BYTES:
            raise invalid(f"the routing key {shown(form.routing_key or '')} is longer than {MAX_NAME_BYTES} bytes")
        source = self._exchange(where, form.source)
        if source is None:
            raise Refused(Reason.NOT_FOUND, f"no {describe('exchange', form.source, where)}")
        if not self._has_destination(where, binding):
            raise Refused(Reason.NOT_FOUND, f"no {describe(form.destination_type, form.destination, where)}")
        source.check_depth(key)
        if source.type is ExchangeType.HEADERS and (mode := arguments.get("x-match", "all")) not in MATCH_MODES:
            raise invalid(f"invalid x-match {shown(str(mode))}; expected one of {', '.join(MATCH_MODES)}")
        if not self._is_from_file(where, binding):
            self._bindings.append((where, binding))
        return binding

    def _rights_before(self, user: str, vhost: str) -> StoredRights:
        check_may_permit(self._site, self._scope, user, vhost)
        if user not in self._users and not self._site.authenticator.users.has(user):
            raise invalid(f"vhost_or_user_not_found: no user {shown(user)}")
        if vhost not in self._vhosts and vhost not in self._site.authenticator.vhosts:
            raise invalid(f"vhost_or_user_not_found: no vhost {shown(vhost)}")
        if file_gives_rights(self._site, user, vhost):
            raise owned_by_file(f"what the {describe('user', user, vhost)} may do")
        return self._rights.get((user, vhost)) or self._stored.rights_in(user, vhost)

    def _check_vhost(self, vhost: str) -> None:
        self._scope.check_vhost(vhost)
        if vhost not in self._vhosts and vhost not in self._site.authenticator.vhosts:
            raise Refused(Reason.NO_VHOST, f"vhost_not_found: no vhost {shown(vhost)}")

    def _exchange(self, where: str, name: str) -> ExchangeSettings | None:
        if (found := views.exchange(self._broker, where, name)) is not None:
            return found.given
        if name in BUILT_IN_EXCHANGES:
            return ExchangeSettings(BUILT_IN_EXCHANGES[name])
        return self._exchanges.get((where, name))

    def _has_destination(self, where: str, binding: Binding) -> bool:
        name = binding.destination
        if binding.to_exchange:
            return self._exchange(where, name) is not None
        found = views.queue_or_stream(self._broker, where, name)
        if found is not None and found.settings.exclusive:
            raise Refused(Reason.LOCKED, f"cannot obtain exclusive access to locked {describe('queue', name, where)}")
        return found is not None or (where, name) in self._queues

    def _is_from_file(self, where: str, binding: Binding) -> bool:
        """Also as an export shows it, which has no way to say that a binding matches every message."""
        syntaxes = [binding, replace(binding, by_topic=True)]
        if binding.key == shown_key(everything := replace(binding, key=b"", every=True)):
            syntaxes.append(everything)
        return any(views.is_bound_by_file(self._broker, where, each) for each in syntaxes)


async def apply_one(call: Call, add: Callable[[Changes, F], bool], form: F) -> Response:
    """Answers a PUT of one thing. `add` is the method of `Changes` for its form."""
    changes = Changes(call.site, call.scope)
    is_new = add(changes, form)
    changes.apply()
    return await call.done(is_new)


def _check_same(
    what: str,
    received: ExchangeSettings | _Settings,
    current: ExchangeSettings | _Settings,
    is_from_file: bool,
    use: Use = Use.NONE,
) -> None:
    try:
        if type(received) is not type(current):
            raise Inequivalent(what, "kind", getattr(received, "kind", STREAM), getattr(current, "kind", STREAM))
        check_equivalent(what, received, current, is_from_file, use)
    except Inequivalent as refused:
        if is_from_file:
            raise owned_by_file(f"{reason_of(refused)}; it") from None
        raise


def _check_name(kind: str, name: str) -> None:
    if not is_usable_name(name):
        rule = f"have 1 to {MAX_NAME_BYTES} bytes and no control character"
        raise invalid(f"the {kind} name {shown(name)} must {rule}")


def _check_new_name(kind: str, name: str) -> None:
    _check_name(kind, name)
    if name.startswith(RESERVED):
        raise Refused(Reason.DENIED, f"{kind} name {shown(name)} contains reserved prefix 'amq.*'")


def _check_expression(right: str, user: str, expression: str, fill: Callable[[str], str] = str) -> None:
    try:
        matcher(fill(expression))
    except ValueError as error:
        raise invalid(f"invalid_regexp {shown(expression)} for `{right}` of the user {shown(user)}: {error}") from None
