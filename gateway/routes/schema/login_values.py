"""The values under `users`, `auth` and `store.encrypt`. No message shows a secret."""

import re
from typing import Final
from urllib.parse import urlsplit

from broker.store.encryption.settings import MIN_KEY_LENGTH
from gateway.routes.auth_settings import Directory
from gateway.routes.model import is_loopback
from gateway.routes.password_hashes import PasswordHash, read_hash
from gateway.routes.problems import BadValue
from gateway.routes.schema import values
from gateway.routes.yaml.tree import Scalar

_LDAP_PORTS: Final = {"ldap": 389, "ldaps": 636}


def password_hash(value: Scalar) -> PasswordHash:
    try:
        return read_hash(value.text.strip())
    except ValueError as error:
        raise BadValue(str(error)) from None


def encryption_key(value: Scalar) -> str:
    if len(value.text) < MIN_KEY_LENGTH:
        raise BadValue(f"needs {MIN_KEY_LENGTH} characters or more; make one with `openssl rand -base64 32`")
    return value.text


def directory(value: Scalar) -> Directory:
    try:
        url = urlsplit(value.text.strip())
        if url.scheme in _LDAP_PORTS and url.hostname and url.path in ("", "/") and not (url.query or url.username):
            return Directory(url.hostname, url.port or _LDAP_PORTS[url.scheme], url.scheme == "ldaps")
    except ValueError:
        pass
    raise BadValue("expected `ldaps://host:port` or `ldap://host:port`, without a login or a path")


def jwks_url(value: Scalar) -> str:
    text = values.printable_text(value).text.strip()
    try:
        url = urlsplit(text)
        if url.hostname and url.port != 0 and url.scheme in ("https", "http" if is_loopback(url.hostname) else "https"):
            return text
    except ValueError:
        pass
    raise BadValue("expected an `https://` URL; `http://` is only for loopback, since these keys decide who may log in")


def ldap_name(value: Scalar) -> Scalar:
    if not re.match(r"\s*[A-Za-z0-9.-]+\s*=.", values.printable_text(value).text):
        raise BadValue(f"{value.shown} is not a distinguished name such as `ou=people,dc=example,dc=com`")
    return value


def ldap_filter(value: Scalar) -> Scalar:
    text = values.printable_text(value).text
    if not re.fullmatch(r"\(.+=.*\)", text) or text.count("(") != text.count(")"):
        raise BadValue(f"{value.shown} is not an LDAP filter such as `(objectClass=person)`")
    return value


def ldap_attribute(value: Scalar) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", value.text):
        raise BadValue(f"{value.shown} is not the name of an attribute, such as `uid`")
    return value.text
