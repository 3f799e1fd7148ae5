"""Exchanges and queues."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Final

from fastapi import Response

from broker.inspect import views as inspection
from broker.inspect.views import ExchangeView, QueueView
from broker.model.identity import Right
from gateway.admin.rabbitmq_api import listing, shapes
from gateway.admin.rabbitmq_api.calls import Call, Table, describe, not_found, owned_by_file
from gateway.admin.rabbitmq_api.changes import Changes
from gateway.admin.rabbitmq_api.forms import ExchangeForm, QueueForm

DEFAULT_EXCHANGE: Final = "amq.default"

table: Final = Table()
_in_order: Final = attrgetter("vhost", "name")
_QUEUE_KEYS: Final[dict[str, Callable[[QueueView], object]]] = {
    "name": attrgetter("name"),
    "vhost": attrgetter("vhost"),
    "type": attrgetter("settings.kind"),
    "consumers": attrgetter("consumers"),
    "messages": lambda view: view.ready + view.unacknowledged,
    "messages_ready": attrgetter("ready"),
    "messages_unacknowledged": attrgetter("unacknowledged"),
    "message_bytes": attrgetter("ready_bytes"),
    "oldest_age_ms": attrgetter("oldest_ms"),
}


def exchange_name(given: str) -> str:
    return "" if given == DEFAULT_EXCHANGE else given


def exchange_in(call: Call, right: Right | None = None) -> ExchangeView:
    vhost, name = call.vhost.name, exchange_name(call.path["name"])
    call.scope.check_exchange(vhost, right, name)
    found = next((view for view in inspection.exchanges(call.site.broker, vhost) if view.name == name), None)
    if found is None:
        raise not_found(describe("exchange", name, vhost))
    return found


def queue_in(call: Call, right: Right | None = None) -> QueueView:
    broker, vhost, name = call.site.broker, call.vhost.name, call.path["name"]
    call.scope.check_queue(vhost, right, name)
    streams = (view for view in inspection.streams_as_queues(broker, vhost) if view.name == name)
    found = inspection.queue(broker, vhost, name) or next(streams, None)
    if found is None:
        raise not_found(describe("queue", name, vhost))
    return found


@table.on("GET exchanges", "GET exchanges/{vhost}")
async def list_exchanges(call: Call) -> Response:
    views = (view for vhost in call.vhost_names() for view in inspection.exchanges(call.site.broker, vhost))
    seen = (view for view in views if call.scope.has_exchange(view.vhost, view.name))
    return listing.many(call, sorted(seen, key=_in_order), shapes.exchange, lambda view: (view.name,))


@table.on("GET exchanges/{vhost}/{name}")
async def show_exchange(call: Call) -> Response:
    return listing.one(call, shapes.exchange(exchange_in(call)))


@table.on("PUT exchanges/{vhost}/{name}")
async def declare_exchange(call: Call) -> Response:
    form, changes = call.read(ExchangeForm), Changes(call.site, call.scope)
    form.vhost, form.name = call.path["vhost"], exchange_name(call.path["name"])
    is_new = changes.exchange(form)
    changes.apply()
    return await call.done(is_new)


@table.on("DELETE exchanges/{vhost}/{name}")
async def delete_exchange(call: Call) -> Response:
    view = exchange_in(call, Right.CONFIGURE)
    if view.is_from_file:
        raise owned_by_file(describe("exchange", view.name, view.vhost))
    with call.as_operator() as session:
        session.delete_exchange(view.name, call.flag("if-unused"))
    return await call.done()


@table.on("GET queues", "GET queues/detailed", "GET queues/{vhost}")
async def list_queues(call: Call) -> Response:
    site, views = call.site, list[QueueView]()
    for vhost in call.vhost_names():
        found = chain(inspection.queues(site.broker, vhost), inspection.streams_as_queues(site.broker, vhost))
        views += sorted((view for view in found if call.scope.has_queue(vhost, view.name)), key=attrgetter("name"))
    return listing.many(call, views, lambda view: shapes.queue(site, view), lambda view: (view.name,), _QUEUE_KEYS)


@table.on("GET queues/{vhost}/{name}")
async def show_queue(call: Call) -> Response:
    view, broker = queue_in(call), call.site.broker
    finders = (inspection.consumers, inspection.stream_readers)
    consumers = [shapes.consumer(each) for find in finders for each in find(broker, view.vhost, view.name)]
    return listing.one(call, shapes.queue(call.site, view) | {"consumer_details": consumers})


@table.on("PUT queues/{vhost}/{name}")
async def declare_queue(call: Call) -> Response:
    form, changes = call.read(QueueForm), Changes(call.site, call.scope)
    form.vhost, form.name = call.path["vhost"], call.path["name"]
    is_new = changes.queue(form)
    changes.apply()
    return await call.done(is_new)


@table.on("DELETE queues/{vhost}/{name}")
async def delete_queue(call: Call) -> Response:
    view = queue_in(call, Right.CONFIGURE)
    if view.is_from_file or shapes.is_link_buffer(call.site, view.vhost, view.name):
        raise owned_by_file(describe("queue", view.name, view.vhost))
    with call.as_operator() as session:
        session.delete_queue(view.name, call.flag("if-unused"), call.flag("if-empty"))
    return await call.done()


@table.on("DELETE queues/{vhost}/{name}/contents")
async def purge_queue(call: Call) -> Response:
    with call.as_operator() as session:
        session.purge_queue(queue_in(call, Right.READ).name)
    return await call.done()
