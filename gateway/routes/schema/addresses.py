"""Listener addresses, web origins and remote URLs.

A URL may hold a password, so no message quotes one.
"""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Final
from urllib.parse import quote, unquote

from adapters.kinds import kinds_by_scheme
from adapters.link.descriptor import RemoteKind, UrlPath
from adapters.link.specs import RemoteUrl, join_address
from broker.model.settings import DEFAULT_VHOST
from gateway.routes.model import LOOPBACK, MAX_NAME_BYTES
from gateway.routes.problems import BadValue, Position, did_you_mean, one_of
from gateway.routes.template import URL_CHARACTERS
from gateway.routes.yaml.tree import Scalar
from gateway.routes.yaml.variables import PieceOrigin

_WEB_PORTS: Final = {"http": 80, "https": 443}
SCHEME: Final = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_HOST_NAME: Final = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_STAND_IN: Final = "unknown"


class NotKnown(Exception):
    """The value cannot be checked, since a variable in it could not be filled in."""


@dataclass(frozen=True, slots=True)
class WrittenUrl:
    """One URL of a remote, and where the file has it."""

    place: Position
    kind: RemoteKind
    urls: tuple[RemoteUrl, ...]  # one for each of its hosts


def listener_address(value: Scalar) -> tuple[str, int]:
    text = value.text.strip()
    if re.fullmatch(r"-?[0-9]+", text):
        return LOOPBACK, port_number(text)
    if "://" in text or ":" not in text or text.endswith("]"):
        raise BadValue("expected a port or `host:port`, such as `5672` or `0.0.0.0:5672`")
    if re.fullmatch(r"\*?:[0-9]+", text):
        raise BadValue("the host is missing; write the port alone for loopback, or `0.0.0.0:PORT` for every interface")
    host, port = split_address(text)
    return host, port_number(port or "")


def split_address(text: str) -> tuple[str, str | None]:
    if found := re.fullmatch(r"(?s)\[([^\]]*)\](?::(.*))?", text):
        try:
            return str(IPv6Address(found[1])), found[2]
        except ValueError:
            raise BadValue("the host in brackets is not an IPv6 address") from None
    if text.count(":") > 1:
        raise BadValue("an IPv6 address needs brackets, as in `[::1]:5672`")
    host, colon, port = text.partition(":")
    return _host(host), port if colon else None


def _host(text: str) -> str:
    if not text:
        raise BadValue("the host is missing")
    try:
        if re.fullmatch(r"[0-9.]+", text):
            return str(IPv4Address(text))
        host = text.encode("idna").decode().lower() if len(text) <= 253 else ""
    except ValueError:
        host = ""
    if not _HOST_NAME.fullmatch(host):
        raise BadValue("the host is neither a host name nor an IP address")
    return host


def port_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise BadValue("the port must be a number from 1 to 65535")
    return int(text)


def web_origin(value: Scalar) -> str:
    """As a browser sends it: in lower case, and without the scheme's own port."""
    text = value.text.strip()
    if "*" in text:
        raise BadValue("an origin cannot hold a wildcard; list each one, as in `https://app.example.com`")
    if not (found := SCHEME.match(text)):
        raise BadValue("expected an origin such as `https://app.example.com` or `http://localhost:3000`")
    scheme, address = found[1].lower(), text[found.end() :].removesuffix("/")
    if scheme in ("ws", "wss", "file"):
        raise BadValue("an origin is where the page is served from, which starts with `http://` or `https://`")
    if re.search(r"[/?#@]", address):
        raise BadValue("an origin is a scheme, a host and perhaps a port, with no path, query or login")
    host, port = split_address(address)
    if port is None or port_number(port) == _WEB_PORTS.get(scheme):
        return f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
    return f"{scheme}://{join_address(host, port_number(port))}"


def remote_url(value: Scalar) -> WrittenUrl:
    text = protect_login(value).strip()
    if not (found := SCHEME.match(text)):
        raise BadValue("expected a URL such as `crossdock://user:password@host:15672`")
    scheme, kinds = found[1].lower(), kinds_by_scheme()
    if (kind := kinds.get(scheme)) is None:
        raise BadValue(f"the URL's scheme is not {one_of(kinds)}{did_you_mean(scheme, kinds)}")
    rest, target = text[found.end() :], ""
    if kind.url_path is UrlPath.RESOURCE:
        rest, target = _split_target(rest)
    login, at, location = rest.rpartition("@")
    if re.search(r"[?#]", location):
        raise BadValue("the URL cannot have a `?` or `#` part; settings go beside `url`")
    address, _, path = location.partition("/")
    hosts = list(map(split_address, address.split(",") if kind.has_host_list else [address]))
    user, colon, password = login.partition(":")
    if at and not user:
        raise BadValue("the URL's user is empty")
    if colon and not password:
        raise BadValue("the URL's password is empty")
    if path and kind.url_path is UrlPath.NONE:
        raise BadValue(f"a `{scheme}://` URL has no path; a topic or a subject goes in the shovel")
    vhost = unescape(path.removesuffix("/")) or DEFAULT_VHOST
    if len(vhost.encode()) > MAX_NAME_BYTES or not vhost.isprintable():
        raise BadValue(f"the URL's path must be a vhost name of at most {MAX_NAME_BYTES} printable bytes")
    is_secure = any(scheme == each.tls_name for each in kind.schemes)
    urls = []
    for host, port in hosts:
        number = kind.ports[scheme] if port is None else port_number(port)
        urls.append(
            RemoteUrl(
                scheme, host, number, vhost, unescape(user) or None, unescape(password) or None, target, is_secure
            )
        )
    return WrittenUrl(value.place, kind, tuple(urls))


def names_resource(url: str) -> bool:
    """Whether what follows the host is a path with a query, and not a vhost."""
    kind = kinds_by_scheme().get(url.strip().partition("://")[0].lower())
    return kind is not None and kind.url_path is UrlPath.RESOURCE


def _split_target(text: str) -> tuple[str, str]:
    """The login and address, and the path with the query, in which an `@` ends no login."""
    authority = re.split(r"[/?#]", text, maxsplit=1)[0]
    target = text[len(authority) :]
    if "#" in target:
        raise BadValue("the URL cannot have a `#` part; write `%23` for the character")
    if not target.isprintable():
        raise BadValue("the URL cannot hold a line break, a tab or another control character")
    return authority, quote(target, URL_CHARACTERS)


def protect_login(value: Scalar) -> str:
    """The URL, with whatever was filled into its user or password escaped so that it stays as it is."""
    typed = [(n, piece.text) for n, piece in enumerate(value.pieces) if piece.origin is PieceOrigin.TYPED]
    typed_ats = [n for n, text in typed if "@" in text]
    if names_resource(value.text):
        authority = re.split(r"[/?#]", "".join(text for _, text in typed).partition("://")[2])[0]
        typed_ats = typed_ats[: authority.count("@")]
    login_ends = typed_ats[-1] if typed_ats else 0
    text = ""
    for index, piece in enumerate(value.pieces):
        in_login = index < login_ends and "://" in text
        if piece.origin is PieceOrigin.UNKNOWN and not in_login:
            raise NotKnown
        if piece.origin is PieceOrigin.TYPED or not in_login:
            text += piece.text
        else:
            literal = _STAND_IN if piece.origin is PieceOrigin.UNKNOWN else piece.text
            text += "".join(f"%{byte:02X}" for byte in literal.encode())
    return text


def unescape(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise BadValue("a `%` escape in the URL is not UTF-8; write `%25` for the character itself") from None
