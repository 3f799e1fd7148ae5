"""The core's views and the site's accounts as RabbitMQ's JSON."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Final
from urllib.parse import quote_plus

from msgspec import Struct, msgpack, structs

from adapters.transport.text import bytes_text, plain_value
from broker.api import UNLIMITED
from broker.inspect import views
from broker.inspect.views import BindingView, ConnectionView, ConsumerView, ExchangeView, QueueView, Totals
from broker.model.names import BUFFER_SUFFIX
from broker.model.settings import CLASSIC, Binding
from broker.model.x_arguments import declaration_of
from gateway.admin.rabbitmq_api.calls import Json
from gateway.admin.site import Site
from gateway.auth.users import StoredUser, StoredVhost
from gateway.routes.password_hashes import RABBITMQ_DIGESTS, Scheme, read_hash

_PROTOCOLS: Final = {"amqp": "AMQP 0-9-1", "amqp10": "AMQP 1-0", "link": "Site link"}


def node_name(site: Site) -> str:
    return f"crossdock@{site.broker.site}"


def is_link_buffer(site: Site, vhost: str, queue: str) -> bool:
    """Of a link in this site's route file."""
    declared = site.routes.vhosts.get(vhost)
    if declared is None or not queue.endswith(BUFFER_SUFFIX) or queue in declared.queues:
        return False
    found = views.queue(site.broker, vhost, queue)
    return found is not None and (found.is_from_file or found.is_federated)


def queue_definition(view: QueueView) -> Json:
    declared = declaration_of(view.stream.settings if view.stream else view.settings)
    return {
        "name": view.name,
        "vhost": view.vhost,
        "durable": declared.durable,
        "auto_delete": declared.auto_delete,
        "arguments": {"x-queue-type": CLASSIC} | plain_value(declared.arguments),  # as RabbitMQ adds it
    }


def queue(site: Site, view: QueueView) -> Json:
    return queue_definition(view) | {
        "type": view.settings.kind,
        "exclusive": view.settings.exclusive,
        "node": node_name(site),
        "state": "running",
        "policy": None,
        "consumers": view.consumers,
        **message_counts(view),
        "message_bytes": view.ready_bytes,
        "message_bytes_ready": view.ready_bytes,
        "message_stats": message_stats(view),
        "oldest_age_ms": view.oldest_ms,
        "dropped": view.dropped,
        "messages_dlx": view.dead_letters,
        "route_file": view.is_from_file or is_link_buffer(site, view.vhost, view.name),
    }


def message_counts(of: QueueView | Totals) -> Json:
    return {
        "messages": of.ready + of.unacknowledged,
        "messages_ready": of.ready,
        "messages_unacknowledged": of.unacknowledged,
    }


def message_stats(of: QueueView | Totals) -> Json:
    return {"publish": of.published, "deliver_get": of.delivered, "ack": of.acknowledged}


def exchange_definition(view: ExchangeView) -> Json:
    settings = view.settings
    return {
        "name": view.name,
        "vhost": view.vhost,
        "type": settings.type.value,
        "durable": settings.durable,
        "auto_delete": settings.auto_delete,
        "internal": settings.internal,
        "arguments": plain_value(declaration_of(settings).arguments),
    }


def exchange(view: ExchangeView) -> Json:
    return exchange_definition(view) | {"route_file": view.is_from_file, "federated": view.is_federated}


def shown_key(binding: Binding) -> bytes:
    return b"#" if binding.every else binding.key


def binding_definition(vhost: str, binding: Binding) -> Json:
    return {
        "source": binding.source,
        "vhost": vhost,
        "destination": binding.destination,
        "destination_type": "exchange" if binding.to_exchange else "queue",
        "routing_key": bytes_text(shown_key(binding)),
        "arguments": plain_value(binding.arguments),
    }


def is_files_binding(site: Site, view: BindingView) -> bool:
    return view.is_from_file or is_link_buffer(site, view.vhost, view.binding.destination)


def binding(site: Site, view: BindingView) -> Json:
    added = {"properties_key": properties_key(view.binding), "route_file": is_files_binding(site, view)}
    return binding_definition(view.vhost, view.binding) | added


def properties_key(binding: Binding) -> str:
    """Tells apart the bindings between one source and one destination."""
    key = quote_plus(shown_key(binding)).replace("~", "%7E")
    if not binding.arguments:
        return key or "~"
    digest = hashlib.blake2b(msgpack.encode(binding.arguments, order="deterministic"), digest_size=9).digest()
    return f"{key}~{base64.urlsafe_b64encode(digest).decode()}"


def connection(site: Site, view: ConnectionView) -> Json:
    protocol = _PROTOCOLS.get(view.protocol) or "Web " * view.is_websocket + view.protocol.upper()
    return {
        "name": view.name,
        "node": node_name(site),
        "type": "network",
        "state": "running",
        "protocol": protocol,
        "user": view.user,
        "vhost": view.vhost,
        **_peer(view),
        "ssl": view.is_tls,
        "connected_at": view.since_ms,
        "client_properties": plain_value(view.properties) or ({"client_id": view.client} if view.client else {}),
        "user_provided_name": view.client,
        "consumers": view.consumers,
    }


def consumer(view: ConsumerView) -> Json:
    owner, options = view.connection, view.options
    return {
        "consumer_tag": view.tag,
        "queue": {"name": view.queue, "vhost": view.vhost},
        "arguments": {"x-priority": options.priority}
        if options.priority and owner is not None and owner.protocol != "link"
        else {},
        "ack_required": not options.auto_ack,
        "exclusive": options.exclusive,
        "prefetch_count": 0 if options.prefetch >= UNLIMITED else options.prefetch,
        "active": view.is_active,
        "activity_status": "up" if view.is_active else "waiting",
        "channel_details": {} if owner is None else {"connection_name": owner.name, "user": owner.user, **_peer(owner)},
        "messages_unacknowledged": view.unacknowledged,
    }


def _peer(view: ConnectionView) -> dict[str, Any]:
    host, _, port = view.address.rpartition(":")
    return {"peer_host": host.strip("[]"), "peer_port": int(port) if port.isdecimal() else 0}


def vhost_definition(site: Site, name: str) -> Json:
    stored = site.authenticator.stored.vhosts.get(name, StoredVhost())
    about = {"description": stored.description, "tags": stored.tags}
    return {"name": name, **about, "metadata": {**about, "default_queue_type": CLASSIC}}


def user_definition(name: str, user: StoredUser) -> Json:
    algorithm = "rabbit_password_hashing_sha256"
    if user.password_hash:
        read = read_hash(user.password_hash)
        is_rabbits = read.scheme is Scheme.RABBITMQ
        algorithm = f"rabbit_password_hashing_{RABBITMQ_DIGESTS[len(read.digest)]}" if is_rabbits else "crossdock"
    return {
        "name": name,
        "password_hash": user.password_hash,
        "hashing_algorithm": algorithm,
        "tags": user.tags,
        "limits": {},
    }


def file_gives_rights(site: Site, user: str, vhost: str) -> bool:
    return user in site.routes.users and vhost in site.routes.vhosts


def stored_permissions(site: Site, users: Sequence[str], vhosts: Sequence[str], topics: bool) -> Iterator[Json]:
    wanted = set(vhosts)
    for user in users:
        for vhost, rights in sorted(site.authenticator.stored.rights.get(user, {}).items()):
            if vhost in wanted and not file_gives_rights(site, user, vhost):
                found: Sequence[Struct] = rights.topics if topics else [rights.names] if rights.names else []
                yield from ({"user": user, "vhost": vhost, **structs.asdict(each)} for each in found)
