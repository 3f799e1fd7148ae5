"""The kinds of remote. A new one needs its folder, with a descriptor, and a line in this list."""

from pkgutil import resolve_name
from typing import Final

from adapters.link.descriptor import RemoteKind
from adapters.link.specs import Remote

KINDS: Final[list[RemoteKind]] = [
    resolve_name("adapters.site.remote.descriptor:SiteKind")(),
    resolve_name("adapters.amqp.remote.descriptor:AmqpKind")(),
    resolve_name("adapters.mqtt.remote.descriptor:MqttKind")(),
    resolve_name("adapters.stomp.remote.descriptor:StompKind")(),
    resolve_name("adapters.nats.remote.descriptor:NatsKind")(),
    resolve_name("adapters.http.remote.descriptor:WebhookKind")(),
]


def kinds_by_scheme() -> dict[str, RemoteKind]:
    return {scheme: kind for kind in KINDS for scheme in kind.ports}


def kind_of(remote: Remote) -> RemoteKind:
    return next(kind for kind in KINDS if remote.urls[0].scheme in kind.ports)
