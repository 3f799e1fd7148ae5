"""Finds the handler of a request under /api, checks the role that it needs, and words its errors."""

from typing import Final
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from adapters.http.errors import Failure, shown
from adapters.http.errors import from_refusal as as_failure
from broker.model.errors import Refused
from gateway.admin.auth import AdminAuth
from gateway.admin.rabbitmq_api import (
    bindings,
    checks,
    clients,
    definitions,
    messages,
    node,
    permissions,
    topology,
    users,
    vhosts,
)
from gateway.admin.rabbitmq_api.calls import ApiError, Call, Entry, Needs, bad_request, from_refusal
from gateway.admin.site import Site

_ENTRIES: Final = [
    entry
    for part in (node, checks, vhosts, users, permissions, topology, bindings, clients, messages, definitions)
    for entry in part.table.entries
]
# RabbitMQ spells the first for a failed login, and the second for a missing right.
_ERRORS: Final = {401: "not_authorized", 403: "not_authorised", 503: "service_unavailable"}


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # the name of an MQTT session's queue can hold a line break


def routes(site: Site, gate: AdminAuth) -> APIRouter:
    register_url_convertor("any_text", _AnyText())
    router, traffic = APIRouter(), site.management.traffic
    gates = {Needs.LOGIN: gate.login_scope, Needs.MONITOR: gate.monitor_scope, Needs.ADMIN: gate.admin_scope}

    async def serve(request: Request) -> Response:
        entry, path = _find(request)
        try:
            scope = await gates[entry.needs](request)
        except Refused as refused:
            raise as_failure(refused) from None
        traffic.check_running()
        async with traffic.body(request, entry.body_limit(site), "the request") as body:
            # A body can be sent slowly, and the user removed meanwhile.
            if body and site.authenticator.review(scope.who) != scope.who:
                scope = await gates[entry.needs](request)
            if "vhost" in path:
                scope.check_vhost(path["vhost"])
            return await entry.handler(Call(site, traffic, request, scope, path, body))

    @router.get(
        "/api/overview",
        tags=["management API"],
        summary="RabbitMQ's management API is under /api",
        description="It has RabbitMQ's paths and JSON for vhosts, users, permissions, exchanges, queues, bindings, "
        "connections and definitions. This route stands for them all.",
    )
    @router.api_route("/api/{rest:any_text}", methods=["GET", "HEAD", "PUT", "POST", "DELETE"], include_in_schema=False)
    async def answer(request: Request) -> Response:
        try:
            return await serve(request)
        except ApiError as error:
            return error.response()
        except Refused as refused:
            return from_refusal(refused).response()
        except Failure as failure:
            headers = {name: value for name, value in failure.response().headers.items() if "content-" not in name}
            status = 401 if failure.status == 403 else failure.status
            return ApiError(status, _ERRORS.get(failure.status, "bad_request"), failure.text).response(headers)

    return router


def _find(request: Request) -> tuple[Entry, dict[str, str]]:
    try:
        segments = [unquote_to_bytes(raw).decode() for raw in request.scope["raw_path"].split(b"/")[2:]]
    except UnicodeDecodeError:
        raise bad_request("a name in the path is not UTF-8") from None
    if segments and not segments[-1]:
        segments.pop()
    method = "GET" if request.method == "HEAD" else request.method
    found = [(entry, path) for entry in _ENTRIES if (path := entry.match(segments)) is not None]
    for entry, path in found:
        if entry.method == method:
            return entry, path
    where = shown(request.scope["raw_path"].decode("latin-1"))
    if found:
        methods = ", ".join(dict.fromkeys(entry.method for entry, _ in found))
        raise ApiError(405, "method_not_allowed", f"{where} takes {methods}, not {method}")
    raise ApiError(404, "Object Not Found", f"Not Found: this API has nothing at {where}; the vhost `/` is written %2F")
