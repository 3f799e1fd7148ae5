"""The vhosts, users and permissions that were made through the management API, and are kept in the store."""

from collections.abc import Collection, Mapping
from typing import Final

from msgspec import Struct, msgpack, structs

from broker.api import Broker
from broker.model.regex_permissions import Permission, RegexPermissions, TopicPermission

_VHOST: Final = "api vhost"
_USER: Final = "api user"
_RIGHTS: Final = "api rights"
_IN_FILE: Final = "file users"


class StoredVhost(Struct, frozen=True, omit_defaults=True):
    description: str = ""
    tags: tuple[str, ...] = ()


class StoredUser(Struct, frozen=True, omit_defaults=True):
    password_hash: str = ""  # without one it can log in only by a certificate
    tags: tuple[str, ...] = ()
    is_limited: bool | None = None  # see `StoredUsers.is_limited`; None until its permissions change

    def __repr__(self) -> str:
        return f"StoredUser(tags={self.tags!r})"


class StoredRights(Struct, frozen=True, omit_defaults=True):
    """One user's permissions in one vhost. Without `names` it may not enter."""

    names: Permission | None = None
    topics: tuple[TopicPermission, ...] = ()


class StoredUsers:
    """The vhosts, users and permissions in the store.

    It checks nothing. A change goes into the next commit, and reaches live sessions by `Authenticator.enforce`.
    """

    _broker: Broker

    def __init__(self) -> None:
        self.vhosts: dict[str, StoredVhost] = {}
        self.users: dict[str, StoredUser] = {}
        self.rights: dict[str, dict[str, StoredRights]] = {}  # by user and vhost
        self._in_file: set[str] = set()

    def read(self, broker: Broker) -> None:
        self._broker = broker
        for key, value in broker.recall(_VHOST).items():
            self.vhosts[key.decode()] = msgpack.decode(value, type=StoredVhost)
        for key, value in broker.recall(_USER).items():
            self.users[key.decode()] = msgpack.decode(value, type=StoredUser)
        for key, value in broker.recall(_RIGHTS).items():
            self.rights[key.decode()] = msgpack.decode(value, type=dict[str, StoredRights])
        if names := broker.recall(_IN_FILE).get(b""):
            self._in_file = msgpack.decode(names, type=set[str])

    def follow_file(self, users: Collection[str]) -> set[str]:
        """Returns those who have left the route file since the last call, which may have been in an earlier run."""
        earlier, self._in_file = self._in_file, set(users)
        if earlier != self._in_file:
            self._broker.remember(_IN_FILE, b"", lambda: msgpack.encode(self._in_file))
        return earlier - self._in_file

    def rights_in(self, user: str, vhost: str) -> StoredRights:
        return self.rights.get(user, {}).get(vhost, StoredRights())

    def permits(self, user: str) -> list[RegexPermissions]:
        return [
            RegexPermissions(vhosts=(vhost,), names=rights.names, topics=rights.topics)
            for vhost, rights in self.rights.get(user, {}).items()
            if rights.names is not None
        ]

    def is_limited(self, user: str) -> bool:
        """Whether a stored user's permissions also bound what it may do as an admin.

        They do once another user has set any, also after the last is taken away. What it gives itself limits nothing.
        """
        stored = self.users[user].is_limited
        return user in self.rights if stored is None else stored

    def set_vhost(self, name: str, vhost: StoredVhost) -> None:
        self.vhosts[name] = vhost
        self._save(_VHOST, name, self.vhosts)

    def delete_vhost(self, name: str) -> None:
        self.vhosts.pop(name, None)
        self._save(_VHOST, name, self.vhosts)
        for user in [user for user, rights in self.rights.items() if name in rights]:
            self.set_rights(user, name, StoredRights())

    def set_user(self, name: str, user: StoredUser) -> None:
        self.users[name] = user
        self._save(_USER, name, self.users)

    def delete_user(self, name: str, keep_rights: bool = False) -> None:
        self.users.pop(name, None)
        if not keep_rights:
            self.rights.pop(name, None)
        self._save(_USER, name, self.users)
        self._save(_RIGHTS, name, self.rights)

    def set_rights(self, user: str, vhost: str, rights: StoredRights, by: str | None = None) -> None:
        """`by` is the user who sets them, if one does."""
        if user in self.users:
            is_limited = self.is_limited(user) or by not in (None, user)
            self.set_user(user, structs.replace(self.users[user], is_limited=is_limited))
        by_vhost = self.rights.setdefault(user, {})
        by_vhost[vhost] = rights
        if rights == StoredRights():
            del by_vhost[vhost]
        if not by_vhost:
            del self.rights[user]
        self._save(_RIGHTS, user, self.rights)

    def _save(self, kind: str, name: str, table: Mapping[str, object]) -> None:
        self._broker.remember(kind, name.encode(), lambda: msgpack.encode(table[name]) if name in table else None)
