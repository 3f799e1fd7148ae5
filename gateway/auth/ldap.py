"""Logins by a bind to an LDAP directory, with rights by its groups."""

import logging
import re
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final

from adapters.link.specs import join_address
from broker.model.identity import Identity
from gateway.auth.errors import (
    NO_GROUP,
    WRONG_PASSWORD,
    BadSetting,
    Rejected,
    Unavailable,
    client_context,
    is_usable_name,
    why_unreachable,
)
from gateway.auth.identity import LoginMethod, unjudged
from gateway.auth.pool import CheckPool
from gateway.routes.model import Directory, LdapAuth

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of names that it imports from pyasn1
    import ldap3
    from ldap3.core.exceptions import LDAPException
    from ldap3.utils.conv import escape_bytes

log = logging.getLogger("crossdock.auth")

_THREADS: Final = 8
_SUCCESS: Final = 0
_SIZE_LIMIT_EXCEEDED: Final = 4
_NO_SUCH_OBJECT: Final = 32
# The answers to a bind that are about the person: a wrong password, no such entry, or an account that is locked or has
# no password. Any other is the directory's fault, and would meet the right password too.
_ABOUT_THE_PERSON: Final = frozenset({16, 19, _NO_SUCH_OBJECT, 34, 48, 49, 50, 53})
_NEEDS_TLS: Final = (8, 13)  # strongerAuthRequired and confidentialityRequired
_OUT_OF_REACH: Final = (10, 50)  # referral and insufficientAccessRights


class _Trouble(Exception):
    """This directory cannot answer. Another may."""


class _OutOfReach(_Trouble):
    """The directory works, but does not show this entry."""


class _Tls(ldap3.Tls):
    """Has OpenSSL check the certificate and its name. ldap3 would check neither unless told, and the name by itself."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context
        self.failure: OSError | None = None  # ldap3 keeps only its text

    def wrap_socket(self, connection: Any, do_handshake: bool = False) -> None:
        try:
            connection.socket = self._context.wrap_socket(connection.socket, server_hostname=connection.server.host)
        except OSError as error:
            self.failure = error
            raise


class Ldap:
    """Checks passwords against the directories of `auth.ldap`."""

    def __init__(self, settings: LdapAuth) -> None:
        self._settings = settings
        self._context = client_context(settings.tls, "ldap")
        self._directories = settings.directories  # the one that answered last comes first
        self._pool = CheckPool(_THREADS, settings.cache)
        self._skipped_groups: set[str] = set()  # each is logged once

    async def identify(self, name: str, password: bytes, key: bytes, origin: str) -> Identity:
        return await self._pool.check(key, origin, partial(self._ask_in_turn, name, password))

    def forget(self) -> None:
        self._pool.forget()
        with suppress(BadSetting):  # a file may be half written
            self._context = client_context(self._settings.tls, "ldap")

    def _ask_in_turn(self, name: str, password: bytes) -> Identity:
        directories, causes = self._directories, []
        for position, directory in enumerate(directories):
            try:
                with self._connect(directory) as connection:
                    self._directories = directories[position:] + directories[:position]
                    return self._ask(connection, name, password)
            except _Trouble as trouble:
                causes.append(f"the directory at {join_address(directory.host, directory.port)}: {trouble}")
                self._directories = directories[position + 1 :] + directories[: position + 1]
        raise Unavailable("; ".join(causes))

    @contextmanager
    def _connect(self, directory: Directory) -> Iterator[ldap3.Connection]:
        settings, tls = self._settings, _Tls(self._context)
        server = ldap3.Server(
            directory.host,
            directory.port,
            use_ssl=directory.is_secure,
            tls=tls,
            get_info=ldap3.NONE,
            connect_timeout=settings.timeout,
        )
        # A referral would take the password to a host that the route file does not name.
        connection: Any = ldap3.Connection(server, auto_referrals=False, read_only=True, check_names=False)
        try:
            connection.open(read_server_info=False)
            connection.socket.settimeout(settings.timeout)
            if settings.starttls and not directory.is_secure and not connection.start_tls(read_server_info=False):
                raise _Trouble("it does not offer StartTLS")
            yield connection
        except (LDAPException, OSError) as error:
            raise _Trouble(why_unreachable(tls.failure) if tls.failure else _describe(error)) from None
        except (LookupError, TypeError, ValueError):  # ldap3's decoder trusts what it reads
            raise _Trouble("its answer is not LDAP") from None
        finally:
            with suppress(LDAPException, OSError):
                connection.unbind()
            if connection.socket is not None:
                connection.socket.close()

    def _ask(self, connection: ldap3.Connection, name: str, password: bytes) -> Identity:
        settings = self._settings
        if settings.user_dn is not None:
            dn = settings.user_dn.replace("{user}", _escaped(name))
            self._bind_as_person(connection, dn, password)
            self._bind_as_service(connection)
            dn, name = self._find(connection, dn, name, is_entry=True)
        else:
            self._bind_as_service(connection)
            dn, name = self._find(connection, settings.user_base or "", name, is_entry=False)
            self._bind_as_person(connection, dn, password)
            self._bind_as_service(connection)
        filled = {"{dn}": _escaped(dn), "{user}": _escaped(name)}
        is_member = re.sub(r"\{dn\}|\{user\}", lambda found: filled[found[0]], settings.group_filter)
        groups = tuple(group for group in settings.groups if self._matches(connection, group, is_member))
        if not groups and settings.otherwise is None:  # refused here, so that it is not remembered
            raise Rejected(WRONG_PASSWORD, NO_GROUP)
        return unjudged(name, LoginMethod.DIRECTORY, groups)

    def _matches(self, connection: ldap3.Connection, group: str, is_member: str) -> bool:
        """A group that cannot be read gives no rights, and must not keep the other groups' members out."""
        try:
            return bool(_search(connection, group, is_member, True))
        except _OutOfReach as trouble:
            if group not in self._skipped_groups:
                self._skipped_groups.add(group)
                log.warning("the directory's group %r is skipped, and gives no rights: %s", group, trouble)
            return False

    def _find(self, connection: ldap3.Connection, base: str, name: str, *, is_entry: bool) -> tuple[str, str]:
        """The person's DN, and the name as the directory spells it: `Ann` and `ann` must be one user."""
        attribute = self._settings.user_attribute
        wanted = f"(&({attribute}={_escaped(name)}){self._settings.user_filter})"
        entries = _search(connection, base, wanted, is_entry, attribute)
        if len(entries) != 1:
            raise Rejected(WRONG_PASSWORD, f"the directory shows {'several people' if entries else 'nobody'} so named")
        values = [
            raw.decode(errors="replace") for found in entries[0]["raw_attributes"].values() for raw in found or ()
        ]
        spelt = values if len(values) == 1 else [value for value in values if value.casefold() == name.casefold()]
        if not spelt or not is_usable_name(spelt[0]):
            raise Rejected(WRONG_PASSWORD, f"the directory shows no usable `{attribute}` for that person")
        return entries[0]["dn"], spelt[0]

    def _bind_as_person(self, connection: ldap3.Connection, dn: str, password: bytes) -> None:
        if not _bind(connection, dn, password):
            raise Rejected(WRONG_PASSWORD, f"the directory says {connection.result['description']}")

    def _bind_as_service(self, connection: ldap3.Connection) -> None:
        dn = self._settings.bind_dn
        if dn is not None and not _bind(connection, dn, self._settings.bind_password.encode()):
            raise _Trouble(f"it refuses `bind_dn` with {connection.result['description']}")


def _bind(connection: ldap3.Connection, dn: str, password: bytes) -> bool:
    connection.authentication, connection.user, connection.password = ldap3.SIMPLE, dn, password
    connection.bind(read_server_info=False)
    code = connection.result["result"]
    if code != _SUCCESS and code not in _ABOUT_THE_PERSON:
        raise _Trouble(_answer_to("a bind", connection))
    return bool(code == _SUCCESS)


def _search(
    connection: ldap3.Connection, base: str, wanted: str, is_entry: bool, attribute: str = ldap3.NO_ATTRIBUTES
) -> list[dict[str, Any]]:
    connection.search(base, wanted, "BASE" if is_entry else "SUBTREE", attributes=[attribute], size_limit=2)
    if (code := connection.result["result"]) not in (_SUCCESS, _SIZE_LIMIT_EXCEEDED, _NO_SUCH_OBJECT):
        raise (_OutOfReach if code in _OUT_OF_REACH else _Trouble)(_answer_to("a search", connection))
    return [entry for entry in connection.response or () if entry["type"] == "searchResEntry"]


def _answer_to(request: str, connection: ldap3.Connection) -> str:
    advice = "; use `ldaps://` or `starttls: true`" if connection.result["result"] in _NEEDS_TLS else ""
    return f"it answers {request} with {connection.result['description']}{advice}"


def _escaped(text: str) -> str:
    """Every byte in hex, which means that byte and nothing more, both in a DN and in a filter."""
    return str(escape_bytes(text.encode()))


def _describe(error: Exception) -> str:
    return "no answer in time" if "timed out" in str(error) else repr(str(error)[:200])
