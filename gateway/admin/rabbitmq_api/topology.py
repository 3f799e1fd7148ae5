"""Exchanges, queues and bindings, with the binding that the default exchange has to each queue."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Final, TypeVar
from urllib.parse import quote

from fastapi import Response

from adapters.http.errors import shown
from adapters.transport.text import bytes_text
from broker.api import Broker
from broker.inspect import views
from broker.inspect.turns import READ, VIEWED, gathered, sorted_in_turns
from broker.inspect.views import BindingView, ExchangeView, QueueView
from broker.model.identity import Right
from broker.model.settings import Binding
from gateway.admin.rabbitmq_api import shapes
from gateway.admin.rabbitmq_api.calls import Call, Endpoints, describe, not_found, owned_by_file
from gateway.admin.rabbitmq_api.changes import BindingForm, Changes, ExchangeForm, QueueForm, apply_one

T = TypeVar("T")

DEFAULT_EXCHANGE: Final = "amq.default"

endpoints: Final = Endpoints()
_in_order: Final = attrgetter("vhost", "name")
_QUEUE_KEYS: Final[dict[str, Callable[[QueueView], object]]] = {
    "vhost": attrgetter("vhost"),
    "type": attrgetter("settings.kind"),
    "consumers": attrgetter("consumers"),
    "messages": lambda view: view.ready + view.unacknowledged,
    "messages_ready": attrgetter("ready"),
    "messages_unacknowledged": attrgetter("unacknowledged"),
    "message_bytes": attrgetter("ready_bytes"),
    "oldest_age_ms": attrgetter("oldest_ms"),
}
_BETWEEN: Final = "bindings/{vhost}/e/{source}/{kind}/{destination}"


def exchange_name(given: str) -> str:
    return "" if given == DEFAULT_EXCHANGE else given


def _exchange_in(call: Call, right: Right | None = None) -> ExchangeView:
    vhost, name = call.vhost, exchange_name(call.path["name"])
    call.scope.check_exchange(vhost, right, name)
    found = views.exchange(call.site.broker, vhost, name)
    if found is None:
        raise not_found(describe("exchange", name, vhost))
    return found


def _queue_in(call: Call, right: Right | None = None) -> QueueView:
    broker, vhost, name = call.site.broker, call.vhost, call.path["name"]
    call.scope.check_queue(vhost, right, name)
    found = views.queue_or_stream(broker, vhost, name)
    if found is None:
        raise not_found(describe("queue", name, vhost))
    return found


@endpoints.on("GET exchanges", "GET exchanges/{vhost}")
async def list_exchanges(call: Call) -> Response:
    listed = (view for vhost in call.vhost_names() for view in views.exchanges(call.site.broker, vhost))
    seen = (view for view in listed if call.scope.has_exchange(view.vhost, view.name))
    return await call.many(sorted(seen, key=_in_order), shapes.exchange, lambda view: (view.name,))


@endpoints.on("GET exchanges/{vhost}/{name}")
async def show_exchange(call: Call) -> Response:
    return call.one(shapes.exchange(_exchange_in(call)))


@endpoints.on("PUT exchanges/{vhost}/{name}")
async def declare_exchange(call: Call) -> Response:
    form = call.read(ExchangeForm, vhost=call.path["vhost"], name=exchange_name(call.path["name"]))
    return await apply_one(call, Changes.exchange, form)


@endpoints.on("DELETE exchanges/{vhost}/{name}")
async def delete_exchange(call: Call) -> Response:
    view = _exchange_in(call, Right.CONFIGURE)
    if view.is_from_file:
        raise owned_by_file(describe("exchange", view.name, view.vhost))
    call.admin.delete_exchange(view.name, call.flag("if-unused"))
    return await call.done()


@endpoints.on("GET queues", "GET queues/detailed", "GET queues/{vhost}")
async def list_queues(call: Call) -> Response:
    site, broker, listed = call.site, call.site.broker, list[views.Listed]()
    for vhost in call.vhost_names():
        seen = (each if call.scope.has_queue(vhost, each.name) else None for each in views.listed(broker, vhost))
        listed += await sorted_in_turns(await gathered(seen, _turn_size(call)), attrgetter("name"))

    def of_view(read: Callable[[QueueView], T]) -> Callable[[views.Listed], T]:
        return lambda each: read(views.view_of(broker, each))

    keys = {name: of_view(read) for name, read in _QUEUE_KEYS.items()} | {"name": attrgetter("name")}
    return await call.many(listed, of_view(partial(shapes.queue, site)), lambda each: (each.name,), keys)


@endpoints.on("GET queues/{vhost}/{name}")
async def show_queue(call: Call) -> Response:
    view, broker = _queue_in(call), call.site.broker
    finders = (views.consumers, views.stream_readers)
    consumers = [shapes.consumer(each) for find in finders for each in find(broker, view.vhost, view.name)]
    return call.one(shapes.queue(call.site, view) | {"consumer_details": consumers})


@endpoints.on("PUT queues/{vhost}/{name}")
async def declare_queue(call: Call) -> Response:
    return await apply_one(call, Changes.queue, call.read(QueueForm, **call.path))


@endpoints.on("DELETE queues/{vhost}/{name}")
async def delete_queue(call: Call) -> Response:
    view = _queue_in(call, Right.CONFIGURE)
    if view.is_from_file or shapes.is_link_buffer(call.site, view.vhost, view.name):
        raise owned_by_file(describe("queue", view.name, view.vhost))
    call.admin.delete_queue(view.name, call.flag("if-unused"), call.flag("if-empty"))
    return await call.done()


@endpoints.on("DELETE queues/{vhost}/{name}/contents")
async def purge_queue(call: Call) -> Response:
    call.admin.purge_queue(_queue_in(call, Right.READ).name)
    return await call.done()


@endpoints.on("GET bindings", "GET bindings/{vhost}")
async def list_bindings(call: Call) -> Response:
    broker, listed = call.site.broker, list[BindingView]()
    for name in call.vhost_names():
        implicit = () if call.flag("declared_only") else _implicit(broker, name)
        listed += await gathered(chain(implicit, views.bindings(broker, name)), VIEWED)
    return await _listed(call, listed)


@endpoints.on("GET exchanges/{vhost}/{name}/bindings/source")
async def list_from_exchange(call: Call) -> Response:
    broker, vhost, source = call.site.broker, call.vhost, _exchange_in(call).name
    return await _listed(call, views.bindings(broker, vhost, source) if source else _implicit(broker, vhost))


@endpoints.on("GET exchanges/{vhost}/{name}/bindings/destination")
async def list_to_exchange(call: Call) -> Response:
    return await _listed(call, _to(call, _exchange_in(call).name, True))


@endpoints.on("GET queues/{vhost}/{name}/bindings")
async def list_to_queue(call: Call) -> Response:
    return await _listed(call, _to(call, _queue_in(call).name, False))


@endpoints.on(f"GET {_BETWEEN}")
async def list_between(call: Call) -> Response:
    return await _listed(call, _between(call))


@endpoints.on(f"POST {_BETWEEN}")
async def bind(call: Call) -> Response:
    form, changes = call.read(BindingForm), Changes(call.site, call.scope)
    form.source, form.destination, to_exchange = _ends(call)
    form.vhost, form.destination_type = call.path["vhost"], "exchange" if to_exchange else "queue"
    binding = changes.binding(form)
    changes.apply()
    location = f"{quote(form.destination, safe='')}/{quote(shapes.properties_key(binding), safe='')}"
    return await call.done(True, {"Location": location})


@endpoints.on(f"GET {_BETWEEN}/{{key}}")
async def show_binding(call: Call) -> Response:
    return call.one(shapes.binding(call.site, _named(call)))


@endpoints.on(f"DELETE {_BETWEEN}/{{key}}")
async def unbind(call: Call) -> Response:
    view = _named(call)
    call.scope.check_binding(view.vhost, view.binding)
    if shapes.is_files_binding(call.site, view):
        raise owned_by_file(f"the binding from {shown(view.binding.source)} to {shown(view.binding.destination)}")
    call.admin.unbind(view.binding)
    return await call.done()


async def _listed(call: Call, listed: Iterable[BindingView]) -> Response:
    seen = (view if call.scope.has_binding(view.vhost, view.binding) else None for view in listed)
    order = attrgetter("vhost", "binding.source", "binding.destination", "binding.key")
    ordered = await sorted_in_turns(await gathered(seen, _turn_size(call)), order)
    return await call.many(
        ordered,
        lambda view: shapes.binding(call.site, view),
        lambda view: (view.binding.source, view.binding.destination, bytes_text(view.binding.key)),
    )


def _turn_size(call: Call) -> int:
    """For a limited admin, each thing costs a check of its rights."""
    return READ if call.scope.is_site_wide else VIEWED


def _implicit(broker: Broker, vhost: str) -> Iterator[BindingView]:
    return (_by_name(vhost, each.name) for each in views.listed(broker, vhost))


def _by_name(vhost: str, queue: str) -> BindingView:
    return BindingView(vhost, Binding("", queue, queue.encode()), False)


def _to(call: Call, name: str, to_exchange: bool) -> list[BindingView]:
    listed = views.bindings_to(call.site.broker, call.vhost, name, to_exchange)
    is_queue = not to_exchange and views.queue_or_stream(call.site.broker, call.vhost, name) is not None
    return [_by_name(call.vhost, name), *listed] if is_queue else listed


def _ends(call: Call) -> tuple[str, str, bool]:
    kind, destination = call.path["kind"], call.path["destination"]
    if kind not in ("q", "e"):
        raise not_found(f"kind of destination {shown(kind)}; it is `q` or `e`")
    return exchange_name(call.path["source"]), exchange_name(destination) if kind == "e" else destination, kind == "e"


def _between(call: Call) -> list[BindingView]:
    source, destination, to_exchange = _ends(call)
    call.scope.check_exchange(call.vhost, None, source)
    (call.scope.check_exchange if to_exchange else call.scope.check_queue)(call.vhost, None, destination)
    return [view for view in _to(call, destination, to_exchange) if view.binding.source == source]


def _named(call: Call) -> BindingView:
    """Many clients give the routing key itself, where RabbitMQ decodes once more."""
    key, listed = call.path["key"], _between(call)
    by_properties = (view for view in listed if shapes.properties_key(view.binding) == key)
    by_key = (view for view in listed if not view.binding.arguments and shapes.shown_key(view.binding) == key.encode())
    found = next(chain(by_properties, by_key), None)
    if found is None:
        raise not_found(f"binding with the properties key {shown(key)}")
    return found
