"""Connections and consumers, of every protocol."""

from operator import attrgetter
from typing import Final

from fastapi import Response

from adapters.http.errors import shown
from broker.inspect import views
from broker.inspect.views import ConnectionView
from gateway.admin.rabbitmq_api import listing, shapes
from gateway.admin.rabbitmq_api.calls import Call, Endpoints, not_found

endpoints: Final = Endpoints()
_LONGEST_REASON: Final = 100


@endpoints.on("GET connections", "GET vhosts/{vhost}/connections", "GET connections/username/{user}")
async def list_connections(call: Call) -> Response:
    return listing.many(
        call,
        sorted(_connections(call), key=attrgetter("vhost", "name")),
        lambda view: shapes.connection(call.site, view),
        attrgetter("name", "client", "user"),
        {"name": attrgetter("name"), "user": attrgetter("user"), "connected_at": attrgetter("since_ms")},
    )


@endpoints.on("GET connections/{name}")
async def show_connection(call: Call) -> Response:
    for view in _connections(call):
        if view.name == call.path["name"]:
            return listing.one(call, shapes.connection(call.site, view))
    raise not_found(f"connection {shown(call.path['name'])}")


@endpoints.on("DELETE connections/{name}")
async def close_connection(call: Call) -> Response:
    is_seen = any(view.name == call.path["name"] for view in _connections(call))
    if not is_seen or not views.close_connection(call.site.broker, call.path["name"], _reason(call)):
        raise not_found(f"connection {shown(call.path['name'])}")
    return Response(status_code=204)


@endpoints.on("DELETE connections/username/{user}")
async def close_connections_of_user(call: Call) -> Response:
    for session in list(call.site.broker.sessions):
        is_named = session.identity.user == call.path["user"] and _sees(call, session.vhost_name, call.path["user"])
        if session.login.peer is not None and is_named and not session.is_closed:
            session.login.dismiss(_reason(call))
    return Response(status_code=204)


@endpoints.on("GET consumers", "GET consumers/{vhost}")
async def list_consumers(call: Call) -> Response:
    vhost = call.vhost if "vhost" in call.path else None
    listed = [*views.consumers(call.site.broker, vhost), *views.stream_readers(call.site.broker, vhost)]
    listed = [view for view in listed if call.scope.has_queue(view.vhost, view.queue)]
    listed.sort(key=attrgetter("vhost", "queue", "tag"))
    return listing.many(call, listed, shapes.consumer, attrgetter("queue", "tag"))


def _connections(call: Call) -> list[ConnectionView]:
    listed = views.connections(call.site.broker, call.vhost if "vhost" in call.path else None)
    return [
        view for view in listed if call.path.get("user") in (None, view.user) and _sees(call, view.vhost, view.user)
    ]


def _sees(call: Call, vhost: str, user: str) -> bool:
    return user == call.who.user or call.scope.has_all_of(vhost)


def _reason(call: Call) -> str:
    given = call.request.headers.get("x-reason", "").encode("latin-1").decode(errors="replace")
    printable = "".join(letter for letter in given[:_LONGEST_REASON] if letter.isprintable())
    return f"closed by an operator: {printable}" if printable else "closed by an operator"
