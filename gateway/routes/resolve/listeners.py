"""Resolves `listen`."""

from typing import Final

from adapters.transport.certificates import ListenerTls, VerifyClient
from broker.model.settings import DEFAULT_VHOST
from gateway.routes.model import DEFAULT_PORTS, LOOPBACK, Listener, Protocol, Serve, is_loopback
from gateway.routes.problems import Position
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.remotes import tls_files
from gateway.routes.schema.auth import ListenerTlsSection
from gateway.routes.schema.sections import ListenerSection, ListenSection
from gateway.routes.yaml.tree import describe_earlier

_EVERY_IPV4: Final = "0.0.0.0"
_EVERY_IPV6: Final = "::"


def resolve_listeners(section: ListenSection | None, names: Names, *, is_open: bool) -> tuple[Listener, ...]:
    if section is None:
        return tuple(
            Listener(protocol, LOOPBACK, port, serve=_default_serve(protocol, LOOPBACK))
            for protocol, (port, _) in DEFAULT_PORTS.items()
            if protocol is not Protocol.STREAM
        )
    placed: list[tuple[Listener, Position]] = []
    for protocol in Protocol:
        for written in getattr(section, protocol.value):
            if listener := _listener(protocol, written, names):
                placed.append((listener, written.place_of("address")))
    by_port: dict[int, list[tuple[Listener, Position]]] = {}
    for listener, place in sorted(placed, key=lambda pair: pair[1]):
        if is_open and not listener.is_loopback:
            cause = "without `users` anyone may do anything here, so only loopback is allowed; add `users`"
            names.findings.error(place, f"this listener is beyond loopback on an open site: {cause}")
        for other, earlier in by_port.setdefault(listener.port, []):
            if _collide(listener.host, other.host):
                where = describe_earlier(earlier, place)
                cause = f"port {listener.port} at this address is taken by the {other.protocol.value} listener {where}"
                names.findings.error(place, cause)
                break
        by_port[listener.port].append((listener, place))
    return tuple(listener for listener, _ in placed)


def _listener(protocol: Protocol, section: ListenerSection, names: Names) -> Listener | None:
    if section.vhost:
        names.check_vhost(section.vhost)
    if protocol is not Protocol.HTTP:
        for key in filter(section.has, ("serve", "origins")):
            section.error(f"`{key}` is only for an `http` listener", key)
    if section.advertise and protocol is not Protocol.STREAM:
        section.error("`advertise` is only for a `stream` listener", "advertise")
    elif section.advertise and section.advertise[0] in (_EVERY_IPV4, _EVERY_IPV6):
        section.error("`advertise` needs a host that clients can dial", "advertise")
    tls = _tls(section.tls) if section.tls else None
    if not section.address and not section.lacks("address"):
        return None
    plain, secure = DEFAULT_PORTS[protocol]
    host, port = section.address or (LOOPBACK, secure if section.has("tls") else plain)
    serve = _default_serve(protocol, host) if section.serve is None else frozenset(section.serve)
    vhost = section.vhost.text if section.vhost else DEFAULT_VHOST
    return Listener(protocol, host, port, vhost, serve, tuple(dict.fromkeys(section.origins)), tls, section.advertise)


def _tls(section: ListenerTlsSection) -> ListenerTls | None:
    if section.lacks("cert"):
        section.error("`tls` needs a `cert`")
    if section.verify_client is not VerifyClient.NEVER and section.lacks("ca"):
        section.error("`verify_client` needs the `ca` that signs the clients", "verify_client")
    if section.has("ca") and section.lacks("verify_client"):
        section.warn("without `verify_client`, `ca` has no effect and no client is checked", "ca")
    files = tls_files(section)
    return ListenerTls(files.cert, files.key, files.ca, section.verify_client) if files.cert else None


def _default_serve(protocol: Protocol, host: str) -> frozenset[Serve]:
    if protocol is not Protocol.HTTP:
        return frozenset()
    return frozenset(Serve) if is_loopback(host) else frozenset({Serve.CLIENTS, Serve.LINKS})


def _collide(first: str, second: str) -> bool:
    return any(
        a == b or (_EVERY_IPV6 if ":" in a else _EVERY_IPV4) == b or (_EVERY_IPV6 if ":" in b else _EVERY_IPV4) == a
        for a in _addresses(first)
        for b in _addresses(second)
    )


def _addresses(host: str) -> tuple[str, ...]:
    return (LOOPBACK, "::1") if host == "localhost" else (host,)
