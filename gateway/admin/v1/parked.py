"""The routes under /v1/parked."""

import logging
from typing import Annotated, Final, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from msgspec import structs

from adapters.http.convert import to_delivery
from adapters.http.errors import Failure, invalid, json_response, shown
from adapters.http.urls import QueryOptions, whole_number
from broker.api import Parking, ParkingResult
from broker.inspect import views
from broker.inspect.queue_scans import Holding, holding_queues
from broker.inspect.scope import Scope
from broker.model.identity import Identity, Right
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import body_like, options
from gateway.admin.site import Site
from gateway.parking.inspect import Filter, case_of, listed
from gateway.parking.replay import Choice, ReplayChoice
from gateway.routes.problems import did_you_mean

log = logging.getLogger("crossdock.links")

_TEXT_FILTERS: Final = ("id", "reason", "key", "origin")
_MOST_LISTED: Final = 1000
_BESIDE_THE_BODY: Final = 1 << 20
_LARGEST: Final = (1 << 63) - 1

_QUEUE: Final = {"queue": "Required; /v1/parked lists them", "vhost": "By default /"}
_LIST_OPTIONS: Final = options(
    **_QUEUE,
    offset="How many to skip",
    limit=f"100 by default, and at most {_MOST_LISTED}",
    older_than="Seconds that it has waited here",
    id="Its id",
    reason="Part of its reason",
    key="Its key, where * is any text",
    origin="The site where it was first published",
)
_CHOOSING: Final = "Choose by `serials`, by a filter as in the list, or with `all`. `dry_run` only counts."
_CHOICE: Final = body_like({"queue": "up.parked", "all": True, "dry_run": True})

C = TypeVar("C", bound=Choice)


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["parked messages"])
    monitor, admin = Depends(auth.monitor_scope), Depends(auth.admin_scope)

    @router.get("/v1/parked", summary="The parking and dead-letter queues")
    async def queues(scope: Annotated[Scope, monitor]) -> Response:
        return json_response(_holdings(site, scope))

    @router.get(
        "/v1/parked/messages",
        summary="What waits in one of them, and why",
        openapi_extra=_LIST_OPTIONS,
    )
    async def messages(request: Request, scope: Annotated[Scope, monitor]) -> Response:
        options = QueryOptions(request, ("queue", "vhost", "offset", "limit", "older_than", *_TEXT_FILTERS))
        queue = _find(site, scope, options.text("vhost"), options.text("queue"))
        wanted = Filter(older_than=options.seconds("older_than", 0, 0, 1e9) or None)
        wanted = structs.replace(wanted, **{name: options.text(name) or None for name in _TEXT_FILTERS})
        offset, limit = options.number("offset", 0, 0, _LARGEST), options.number("limit", 100, 1, _MOST_LISTED)
        cases = await listed(site.broker, queue, wanted, offset, limit + 1)
        return json_response({"messages": cases[:limit], "more": len(cases) > limit})

    @router.get(
        "/v1/parked/messages/{serial}",
        summary="One message, with its headers and body",
        openapi_extra=options(**_QUEUE),
    )
    async def message(serial: str, request: Request, scope: Annotated[Scope, admin]) -> Response:
        options = QueryOptions(request, ("queue", "vhost"))
        queue = _enter(site, scope, options.text("vhost"), options.text("queue"))
        entry = await queue.find(whole_number(serial, "the serial", 0, _LARGEST))
        if entry is None:
            raise Failure(404, "not_found", f"no message {serial} waits in {queue.place}")
        case = structs.asdict(case_of(site.broker, queue, entry))
        return json_response(case | {"message": to_delivery(entry.message)})

    @router.post(
        "/v1/parked/replay",
        summary="Send messages back to what parked or dead-lettered them",
        description=f"{_CHOOSING} `to_queue` names another queue, and `change` a new `body`, `key` or `headers`.",
        openapi_extra=_CHOICE,
    )
    async def replay(request: Request, scope: Annotated[Scope, admin]) -> Response:
        choice = await _read(site, request, ReplayChoice)
        queue = _enter(site, scope, choice.vhost, choice.queue)
        if choice.to_queue is not None:
            _find(site, scope, choice.vhost, choice.to_queue, Right.WRITE)
        if choice.change is not None:
            scope.check_all_of(choice.vhost or "/")  # a new key or header could lead anywhere
            choice.change.check(site.broker.limits.message_size)
            if choice.change.new_body is not None and len(choice.serials or ()) != 1:
                raise invalid("a new body is for one message, so name exactly one serial")
        result = await queue.replay(choice.selection(site.broker, queue), choice.options(site.links, scope))
        return _answer(result, choice, queue, "replayed", scope.who)

    @router.post("/v1/parked/drop", summary="Delete messages for good", description=_CHOOSING, openapi_extra=_CHOICE)
    async def drop(request: Request, scope: Annotated[Scope, admin]) -> Response:
        choice = await _read(site, request, Choice)
        queue = _enter(site, scope, choice.vhost, choice.queue)
        return _answer(await queue.drop(choice.selection(site.broker, queue)), choice, queue, "dropped", scope.who)

    return router


def _holdings(site: Site, scope: Scope) -> list[Holding]:
    return [each for each in holding_queues(site.broker) if scope.has_queue(each.vhost, each.queue)]


def _enter(site: Site, scope: Scope, vhost_name: str | None, name: str | None) -> Parking:
    """To see or move messages, even an admin of the whole site must be one of the vhost's users."""
    scope.who.check_vhost(vhost_name or "/")
    return _find(site, scope, vhost_name, name)


def _find(site: Site, scope: Scope, vhost_name: str | None, name: str | None, right: Right = Right.READ) -> Parking:
    vhost_name = vhost_name or "/"
    scope.check_vhost(vhost_name)
    if not name:
        raise invalid("name a `queue`; /v1/parked lists them")
    if vhost_name not in views.vhosts(site.broker):
        raise Failure(404, "no_vhost", f"vhost {shown(vhost_name)} not found")
    scope.check_queue(vhost_name, right, name)
    if views.stream(site.broker, vhost_name, name):
        raise Failure(404, "not_found", f"{shown(name)} is a stream, not a queue")
    if views.queue(site.broker, vhost_name, name) is None:
        known = [holding.queue for holding in _holdings(site, scope) if holding.vhost == vhost_name]
        raise Failure(404, "not_found", f"no queue {shown(name)} in vhost {vhost_name!r}{did_you_mean(name, known)}")
    return site.broker.admin(vhost_name).parking(name, scope.who.user)


async def _read(site: Site, request: Request, kind: type[C]) -> C:
    choice = await site.request_limits.read(request, kind, 2 * site.broker.limits.message_size + _BESIDE_THE_BODY)
    if [choice.serials is not None, not choice.is_empty, choice.all].count(True) != 1:
        raise invalid("choose the messages in one way: by `serials`, by a filter, or with `all`")
    return choice


def _answer(result: ParkingResult, choice: Choice, queue: Parking, action: str, who: Identity) -> Response:
    if choice.serials is not None and not result.matched:
        raise Failure(404, "not_found", f"no such message waits in {queue.place}")
    if result.done:
        by = f"the user {who.user!r}" if who.user else "an operator"
        fields = {"queue": queue.name, "event": f"parked_{action}", "user": who.user}
        log.info("%s %s %d of the messages in %s", by, action, result.done, queue.place, extra=fields)
    return json_response(result)
