"""Bindings, with the one that the default exchange has to each queue."""

from collections.abc import Iterable
from itertools import chain
from typing import Final
from urllib.parse import quote

from fastapi import Response

from adapters.http.errors import shown
from adapters.transport.text import bytes_text
from broker.api import Vhost
from broker.inspect import views as inspection
from broker.inspect.views import BindingView
from broker.model.settings import Binding
from gateway.admin.rabbitmq_api import listing, shapes
from gateway.admin.rabbitmq_api.calls import Call, Table, not_found, owned_by_file
from gateway.admin.rabbitmq_api.changes import Changes
from gateway.admin.rabbitmq_api.forms import BindingForm
from gateway.admin.rabbitmq_api.topology import exchange_in, exchange_name, queue_in

table: Final = Table()
_BETWEEN: Final = "bindings/{vhost}/e/{source}/{kind}/{destination}"


@table.on("GET bindings", "GET bindings/{vhost}")
async def list_bindings(call: Call) -> Response:
    broker, views = call.site.broker, list[BindingView]()
    for name in call.vhost_names():
        implicit = [] if call.flag("declared_only") else _implicit(broker.vhosts[name])
        views += chain(implicit, inspection.bindings(broker, name))
    return _listed(call, views)


@table.on("GET exchanges/{vhost}/{name}/bindings/source")
async def list_from_exchange(call: Call) -> Response:
    return _listed(call, _from(call.vhost, exchange_in(call).name))


@table.on("GET exchanges/{vhost}/{name}/bindings/destination")
async def list_to_exchange(call: Call) -> Response:
    return _listed(call, _to(call.vhost, exchange_in(call).name, True))


@table.on("GET queues/{vhost}/{name}/bindings")
async def list_to_queue(call: Call) -> Response:
    return _listed(call, _to(call.vhost, queue_in(call).name, False))


@table.on(f"GET {_BETWEEN}")
async def list_between(call: Call) -> Response:
    return _listed(call, _between(call))


@table.on(f"POST {_BETWEEN}")
async def bind(call: Call) -> Response:
    form, changes = call.read(BindingForm), Changes(call.site, call.scope)
    form.source, form.destination, to_exchange = _ends(call)
    form.vhost, form.destination_type = call.path["vhost"], "exchange" if to_exchange else "queue"
    binding = changes.binding(form)
    changes.apply()
    location = f"{quote(form.destination, safe='')}/{quote(shapes.properties_key(binding), safe='')}"
    return await call.done(True, {"Location": location})


@table.on(f"GET {_BETWEEN}/{{key}}")
async def show_binding(call: Call) -> Response:
    return listing.one(call, shapes.binding(call.site, _named(call)))


@table.on(f"DELETE {_BETWEEN}/{{key}}")
async def unbind(call: Call) -> Response:
    view = _named(call)
    call.scope.check_binding(view.vhost, view.binding)
    if shapes.is_files_binding(call.site, view):
        raise owned_by_file(f"the binding from {shown(view.binding.source)} to {shown(view.binding.destination)}")
    with call.as_operator() as session:
        session.unbind(view.binding)
    return await call.done()


def _listed(call: Call, views: Iterable[BindingView]) -> Response:
    seen = (view for view in views if call.scope.has_binding(view.vhost, view.binding))
    ordered = sorted(
        seen, key=lambda view: (view.vhost, view.binding.source, view.binding.destination, view.binding.key)
    )
    return listing.many(
        call,
        ordered,
        lambda view: shapes.binding(call.site, view),
        lambda view: (view.binding.source, view.binding.destination, bytes_text(view.binding.key)),
    )


def _implicit(vhost: Vhost, names: Iterable[str] | None = None) -> list[BindingView]:
    names = chain(vhost.queues, vhost.streams) if names is None else names
    return [BindingView(vhost.name, Binding("", name, name.encode()), False) for name in names]


def _from(vhost: Vhost, source: str) -> list[BindingView]:
    if not source:
        return _implicit(vhost)
    return [
        BindingView(vhost.name, edge.binding, edge.is_from_file) for edge in vhost.exchanges[source].bindings.values()
    ]


def _to(vhost: Vhost, name: str, to_exchange: bool) -> list[BindingView]:
    target = vhost.exchanges.get(name) if to_exchange else vhost.queues.get(name) or vhost.streams.get(name)
    if target is None:
        return []
    views = [BindingView(vhost.name, edge.binding, edge.is_from_file) for edge in vhost.edges_to(target)]
    return views if to_exchange else _implicit(vhost, [name]) + views


def _ends(call: Call) -> tuple[str, str, bool]:
    kind, destination = call.path["kind"], call.path["destination"]
    if kind not in ("q", "e"):
        raise not_found(f"kind of destination {shown(kind)}; it is `q` or `e`")
    return exchange_name(call.path["source"]), exchange_name(destination) if kind == "e" else destination, kind == "e"


def _between(call: Call) -> list[BindingView]:
    source, destination, to_exchange = _ends(call)
    call.scope.check_exchange(call.vhost.name, None, source)
    (call.scope.check_exchange if to_exchange else call.scope.check_queue)(call.vhost.name, None, destination)
    return [view for view in _to(call.vhost, destination, to_exchange) if view.binding.source == source]


def _named(call: Call) -> BindingView:
    """Many clients give the routing key itself, where RabbitMQ decodes once more."""
    key, views = call.path["key"], _between(call)
    by_properties = (view for view in views if shapes.properties_key(view.binding) == key)
    by_key = (view for view in views if not view.binding.arguments and shapes.shown_key(view.binding) == key.encode())
    found = next(chain(by_properties, by_key), None)
    if found is None:
        raise not_found(f"binding with the properties key {shown(key)}")
    return found
