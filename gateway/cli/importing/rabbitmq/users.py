"""RabbitMQ's users and permissions. Where a right cannot be said exactly, the user gets less."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from broker.model.settings import BUILT_IN_EXCHANGES, DEFAULT_VHOST, TOPIC_EXCHANGE
from gateway.cli.importing.draft import Draft, Entry
from gateway.cli.importing.rabbitmq.definitions import Definitions, RabbitPermission, RabbitTopicPermission, RabbitUser
from gateway.cli.importing.rabbitmq.regexes import matcher, to_globs, to_key_patterns
from gateway.routes.password_hashes import read_hash

_DEFAULT_EXCHANGE: Final = "amq.default"  # its name in a permission
_EVERY_NAME: Final = ("*",)
_EVERY_KEY: Final = ["#"]


class _Rights(NamedTuple):
    configure: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    publish: tuple[str, ...] | None = None
    subscribe: tuple[str, ...] | None = None

    def include(self, other: "_Rights") -> bool:
        names = all(
            ours == _EVERY_NAME or set(theirs) <= set(ours) for ours, theirs in zip(self[:3], other[:3], strict=True)
        )
        keys = ((self.publish, other.publish, self.write), (self.subscribe, other.subscribe, self.read))
        return names and all(
            ours == theirs or (ours is None and _covers(globs, TOPIC_EXCHANGE)) for ours, theirs, globs in keys
        )


class _Names:
    """Those of one vhost."""

    def __init__(self) -> None:
        self.exchanges = {name: kind.value for name, kind in BUILT_IN_EXCHANGES.items() if name}  # with their types
        self.internal: set[str] = set()
        self.queues: dict[str, set[str]] = {}  # with the exchanges that each is bound to


def add_users(definitions: Definitions, draft: Draft) -> None:
    names: dict[str, _Names] = defaultdict(_Names)
    for exchange in definitions.exchanges:
        names[exchange.vhost].exchanges[exchange.name] = exchange.type
        if exchange.internal:
            names[exchange.vhost].internal.add(exchange.name)
    for queue in definitions.queues:
        names[queue.vhost].queues[queue.name] = set()
    for binding in definitions.bindings:
        if binding.destination_type == "queue":
            names[binding.vhost].queues.get(binding.destination, set()).add(binding.source)
    rights: dict[str, dict[str, _Rights]] = defaultdict(dict)
    for permission in definitions.permissions:
        whose = permission.user, permission.vhost
        topics = [each for each in definitions.topic_permissions if (each.user, each.vhost) == whose]
        rights[permission.user][permission.vhost] = _Translation(permission, names[permission.vhost], draft).of(topics)
        draft.section("queues", permission.vhost)  # which declares the vhost
    for user in definitions.users:
        if (login := _login(user, draft)) is not None:
            role = _role(user, draft)
            grants = _grants(user, rights[user.name], role, draft)
            draft.section("users")[user.name] = login | role | grants
            is_narrower = grants.keys() - {"vhosts"} or names.keys() - set(grants.get("vhosts", names))
            if role.get("role") == "admin" and is_narrower:
                why = "narrowed to its permissions; only an admin without `vhosts` and grants manages users or reloads"
                draft.omit(f"user {user.name}, tag administrator", why)
    for name in sorted(rights.keys() - {user.name for user in definitions.users}):
        draft.omit(f"permissions of {name}", "left out: the file has no such user")


def _login(user: RabbitUser, draft: Draft) -> Entry | None:
    what = f"user {user.name}"
    if not user.password_hash and not user.password:
        draft.omit(what, "left out: it has no password; if it logs in by certificate, LDAP or token, see `auth`")
        return None
    if user.limits:
        draft.omit(f"{what}, limits", "a user has no bound on connections or channels; see `limits`")
    if user.name == "guest":
        draft.omit(f"{what}, loopback only", "no user is held to loopback here; remove it before you add `listen`")
    if user.password_hash:
        try:
            read_hash(user.password_hash.strip())
            if re.fullmatch(r"rabbit_password_hashing_(sha256|sha512|md5)|", user.hashing_algorithm or ""):
                return {"password_hash": user.password_hash.strip()}
        except ValueError:
            pass
        draft.omit(f"{what}, password_hash", "it is not one of RabbitMQ's salted SHA-256, SHA-512 or MD5 hashes")
    return {"password": draft.variable(f"{user.name}_password", f"the password of the user {user.name}")}


def _role(user: RabbitUser, draft: Draft) -> Entry:
    tags = user.tags.replace(",", " ").split() if isinstance(user.tags, str) else user.tags
    trust: Entry = {"trust_user_id": True} if "impersonator" in tags else {}
    if "administrator" in tags:
        return {"role": "admin"} | trust
    for tag in tags:
        if tag == "impersonator":
            draft.omit(f"user {user.name}, tag {tag}", "narrowed: only as a linked site may it set another's `user_id`")
        elif tag != "monitoring":
            draft.omit(f"user {user.name}, tag {tag}", "the only roles are admin and monitor, which would allow more")
    return trust | ({"role": "monitor"} if "monitoring" in tags else {})


def _grants(user: RabbitUser, by_vhost: dict[str, _Rights], role: Entry, draft: Draft) -> Entry:
    """A user has the same grants in all of its vhosts: those of one, which as many others as possible include."""
    by_vhost = {vhost: rights for vhost, rights in by_vhost.items() if any(rights)}
    if not by_vhost:
        return {"vhosts": [], "configure": [], "write": [], "read": []}
    choices = [by_vhost[vhost] for vhost in sorted(by_vhost, key=lambda vhost: vhost != DEFAULT_VHOST)]
    chosen = max(choices, key=lambda choice: sum(rights.include(choice) for rights in choices))
    vhosts = [vhost for vhost, rights in by_vhost.items() if rights.include(chosen)]
    for vhost in (vhost for vhost, rights in by_vhost.items() if rights != chosen):
        outcome = "narrowed" if vhost in vhosts else "left out"
        why = f"{outcome}: a user has the same grants in all of its vhosts, so give this one a user of its own"
        draft.omit(f"user {user.name}, permissions in vhost {vhost}", why)
    entry: Entry = {} if vhosts == [DEFAULT_VHOST] else {"vhosts": vhosts}
    if chosen == _Rights(_EVERY_NAME, _EVERY_NAME, _EVERY_NAME) and role.get("role") != "monitor":
        return entry
    entry |= {"configure": list(chosen.configure), "write": list(chosen.write), "read": list(chosen.read)}
    topics = {"publish": chosen.publish, "subscribe": chosen.subscribe}
    return entry | {grant: {"key": list(keys)} for grant, keys in topics.items() if keys is not None}


class _Translation:
    def __init__(self, permission: RabbitPermission, names: _Names, draft: Draft) -> None:
        self._permission = permission
        self._names = names
        self._draft = draft

    def of(self, topics: Sequence[RabbitTopicPermission]) -> _Rights:
        configure, write, read = map(self._globs, ("configure", "write", "read"))
        bindable, write = write, self._without_new_ways_in(configure, write, read)
        read = self._without_new_ways_out(configure, bindable, read)
        write, publish = self._by_topic("write", write, {each.exchange: each.write for each in topics})
        read, subscribe = self._by_topic("read", read, {each.exchange: each.read for each in topics})
        return _Rights(configure, write, read, publish, subscribe)

    def _note(self, right: str, why: str) -> None:
        self._draft.omit(f"{self._permission.called('user', self._permission.user)}, {right}", why)

    def _globs(self, right: str) -> tuple[str, ...]:
        regex = getattr(self._permission, right)
        globs, is_exact = to_globs(regex)
        if not is_exact:
            self._note(right, f"narrowed: no glob says {regex}, so the names that match it now are listed")
            matches = matcher(regex)
            known = (*self._names.exchanges, *self._names.queues)
            globs += _literal(name for name in known if matches and matches(name) and not _covers(globs, name))
        return tuple(dict.fromkeys(globs))

    def _without_new_ways_in(
        self, configure: Sequence[str], write: tuple[str, ...], read: Sequence[str]
    ) -> tuple[str, ...]:
        """`write` on a queue lets a user publish to it. In RabbitMQ that takes the default exchange or a binding."""
        names, regex = self._names, self._permission.write
        if regex and (matches := matcher(regex)) and matches(_DEFAULT_EXCHANGE):
            if write != _EVERY_NAME:
                self._note("write", "narrowed: the default exchange reaches only the queues that `write` names")
            return write
        own = (name for name in _examples(configure) if not name.startswith("amq."))
        public = [name for name in names.exchanges if name not in names.internal]
        if any(_covers(write, name) and _covers(read, name) for name in (*public, *own)):
            return write  # it could bind any of those queues to an exchange that it publishes to
        exchanges = [name for name in public if _covers(write, name)]
        # A queue that is named like an exchange comes with it, which is no news if the exchange feeds it.
        kept = tuple(_literal(name for name in exchanges if name in names.queues.get(name, [name])))
        if set(kept) == set(write):
            return write
        self._note("write", "narrowed to the exchanges that match now, or it could publish straight to queues")
        return kept

    def _without_new_ways_out(
        self, configure: Sequence[str], write: Sequence[str], read: tuple[str, ...]
    ) -> tuple[str, ...]:
        """`read` on an exchange lets a user subscribe. In RabbitMQ that also takes a queue that it may bind."""
        names = self._names
        may_bind = any(_covers(write, name) and _covers(read, name) for name in (*names.queues, *_examples(configure)))
        if may_bind or not any(_covers(read, name) for name in names.exchanges):
            return read
        self._note("read", "narrowed to the queues that match now, or it could subscribe to exchanges")
        queues = [name for name in names.queues if _covers(read, name)]
        for name in (name for name in queues if name in names.exchanges):
            self._note(f"read of the queue {name}", "left out: it would also grant the exchange of that name")
        return tuple(_literal(name for name in queues if name not in names.exchanges))

    def _by_topic(
        self, right: str, globs: tuple[str, ...], regexes: dict[str, str]
    ) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
        """Patterns here narrow every topic exchange, and grant amq.topic."""
        allowed = {}
        for exchange, regex in regexes.items():
            for name, value in (("username", self._permission.user), ("vhost", self._permission.vhost)):
                regex = regex.replace(f"{{{name}}}", re.escape(value))
            keys, is_exact = to_key_patterns(regex, right == "read")
            if (
                keys != _EVERY_KEY
                and _covers(globs, exchange)
                and self._names.exchanges.get(exchange, "topic") == "topic"
            ):
                allowed[exchange] = keys
                if not is_exact:
                    self._note(f"topic {right} on {exchange}", f"narrowed: no key pattern says {regex}")
        if not allowed:
            return globs, None
        if not _covers(globs, TOPIC_EXCHANGE):
            grant = "publish" if right == "write" else "subscribe"
            why = f"`{grant}` patterns would also grant amq.topic; if that is fine, add them and the exchange"
            self._note(f"topic {right} on {', '.join(allowed)}", f"left out: {why}")
            known = (*self._names.exchanges, *self._names.queues)
            return tuple(_literal(name for name in known if _covers(globs, name) and name not in allowed)), None
        first, *others = allowed.values()
        self._note(f"topic {right}", "narrowed: its patterns now hold on every topic exchange")
        return globs, tuple(key for key in first if all(key in keys for keys in others))


def _covers(globs: Iterable[str], name: str) -> bool:
    return any(fnmatchcase(name, glob.replace("[", "[[]")) for glob in globs)


def _examples(globs: Iterable[str]) -> list[str]:
    """Names that a user could declare."""
    return [re.sub(r"[*?]", "x", glob) for glob in globs]


def _literal(names: Iterable[str]) -> list[str]:
    """Those that, as a glob, match only themselves."""
    return [name for name in dict.fromkeys(names) if name and not re.search(r"[*?{]", name)]
