"""Vhosts."""

import logging
from typing import Final

from fastapi import Response

from adapters.http.errors import invalid, shown
from broker.model.message import Message
from broker.model.settings import BUILT_IN_EXCHANGES, CLASSIC, TOPIC_EXCHANGE
from broker.model.topic_syntax import REST
from gateway.admin.rabbitmq_api import listing, shapes
from gateway.admin.rabbitmq_api.calls import Call, Json, Table, owned_by_file
from gateway.admin.rabbitmq_api.changes import Changes
from gateway.admin.rabbitmq_api.forms import VhostForm
from gateway.admin.site import Site
from gateway.auth.stored_users import StoredVhost

log = logging.getLogger("crossdock.management")

table: Final = Table()


def vhost_definition(site: Site, name: str) -> Json:
    stored = site.authenticator.stored.vhosts.get(name, StoredVhost())
    about = {"description": stored.description, "tags": stored.tags}
    return {"name": name, **about, "metadata": {**about, "default_queue_type": CLASSIC}}


def unsupported_in(form: VhostForm) -> list[str]:
    types = {each.default_queue_type for each in (form, form.metadata) if each is not None}
    wishes = {
        "default_queue_type": types - {None, "", "undefined", CLASSIC},
        "tracing": form.tracing,
        "protected_from_deletion": form.protected_from_deletion,
        "limits": form.limits,
    }
    return [name for name, is_wanted in wishes.items() if is_wanted]


@table.on("GET vhosts")
async def list_vhosts(call: Call) -> Response:
    return listing.many(call, call.vhost_names(), lambda name: _vhost(call, name), lambda name: (name,))


@table.on("GET vhosts/{vhost}")
async def show_vhost(call: Call) -> Response:
    return listing.one(call, _vhost(call, call.vhost.name))


@table.on("PUT vhosts/{vhost}")
async def set_vhost(call: Call) -> Response:
    form, changes = call.read(VhostForm), Changes(call.site, call.scope)
    form.name = call.path["vhost"]
    if unsupported := unsupported_in(form):
        raise invalid(f"a vhost here has no setting `{unsupported[0]}`")
    is_new = changes.vhost(form)
    if is_new:  # as on RabbitMQ
        changes.admit_maker(form.name)
    changes.apply()
    return await call.done(is_new)


@table.on("DELETE vhosts/{vhost}")
async def delete_vhost(call: Call) -> Response:
    call.scope.check_site()
    vhost = call.vhost
    if vhost.name in call.site.routes.vhosts:
        raise owned_by_file(f"the vhost {shown(vhost.name)}")
    call.site.authenticator.remove_vhost(vhost.name)
    for buffer in list(vhost.federation.downstreams):
        vhost.federation.close_downstream(buffer)
    count = sum(vhost.delete_queue(queue) for queue in list(vhost.queues.values()) if not queue.is_deleted)
    count += sum(vhost.delete_stream(stream) for stream in list(vhost.streams.values()))
    for exchange in list(vhost.exchanges.values()):
        for edge in list(exchange.bindings.values()):
            vhost.unbind(edge)
        if exchange.name not in BUILT_IN_EXCHANGES:
            vhost.delete_exchange(exchange)
    for retained in vhost.retained.match(REST):
        vhost.retained.set(vhost.retained.versioned(Message(TOPIC_EXCHANGE, retained.key, b"", retain=True)))
        call.site.broker.drops.count("vhost deleted")
        count += 1
    log.warning("user %r deleted the vhost %r; messages in it: %d", call.who.user, vhost.name, count)
    return await call.done()


def _vhost(call: Call, name: str) -> Json:
    site, totals = call.site, call.scope.totals(name)
    return vhost_definition(site, name) | {
        "default_queue_type": CLASSIC,
        "tracing": False,
        "protected_from_deletion": name in site.routes.vhosts,
        "cluster_state": {shapes.node_name(site): "running"},
        "messages": totals.ready + totals.unacknowledged,
        "messages_ready": totals.ready,
        "messages_unacknowledged": totals.unacknowledged,
        "route_file": name in site.routes.vhosts,
    }
