"""Finds the handler of a request under /api, checks the role that it needs, and words its errors."""

from typing import Final
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from adapters.http.errors import Failure, from_refusal, invalid, json_response, shown
from broker.model.errors import Reason, Refused
from gateway.admin.auth import AdminAuth
from gateway.admin.rabbitmq_api import accounts, definitions, messages, monitoring, topology
from gateway.admin.rabbitmq_api.calls import Call, Endpoint, reason_of
from gateway.admin.site import Site

_ENDPOINTS: Final = [
    each for part in (monitoring, accounts, topology, messages, definitions) for each in part.endpoints
]
# RabbitMQ's `error`. It spells "not_authorized" for a failed login, and "not_authorised" for a missing right.
_BY_STATUS: Final = {
    401: "not_authorized",
    403: "not_authorised",
    404: "Object Not Found",
    405: "method_not_allowed",
    503: "service_unavailable",
}
_BY_REASON: Final = {
    Reason.LOGIN: (401, "not_authorized"),
    Reason.DENIED: (401, "not_authorised"),
    Reason.REPLY_ADDRESS: (401, "not_authorised"),
    Reason.NO_VHOST: (404, "not_found"),
    Reason.NOT_FOUND: (404, "not_found"),
    Reason.BUSY: (503, "service_unavailable"),
}


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # the name of an MQTT session's queue can hold a line break


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    register_url_convertor("any_text", _AnyText())
    router, request_limits = APIRouter(), site.request_limits

    async def serve(request: Request) -> Response:
        endpoint, path = _find(request)
        try:
            scope = await endpoint.needs(auth, request)
        except Refused as refused:
            raise from_refusal(refused) from None  # with the headers that ask for a login
        request_limits.check_running()
        async with request_limits.body(request, endpoint.body_limit(site)) as body:
            # A body can be sent slowly, and the user removed meanwhile.
            if body and site.authenticator.review(scope.who) != scope.who:
                scope = await endpoint.needs(auth, request)
            if "vhost" in path:
                scope.check_vhost(path["vhost"])
            return await endpoint.handler(Call(site, request, scope, path, body))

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
        except (Failure, Refused) as error:
            return _as_rabbitmq(error)

    return router


def _as_rabbitmq(error: Failure | Refused) -> Response:
    """RabbitMQ has no 403. A failure's details may hold an `error` that is more exact than its status."""
    if isinstance(error, Refused):
        status, name = _BY_REASON.get(error.reason, (400, "bad_request"))
        return json_response({"error": name, "reason": reason_of(error)}, status)
    content = {"error": _BY_STATUS.get(error.status, "bad_request"), "reason": error.text, **error.details}
    return json_response(content, 401 if error.status == 403 else error.status, error.headers)


def _find(request: Request) -> tuple[Endpoint, dict[str, str]]:
    try:
        segments = [unquote_to_bytes(raw).decode() for raw in request.scope["raw_path"].split(b"/")[2:]]
    except UnicodeDecodeError:
        raise invalid("a name in the path is not UTF-8") from None
    if segments and not segments[-1]:
        segments.pop()
    method = "GET" if request.method == "HEAD" else request.method
    found = [(endpoint, path) for endpoint in _ENDPOINTS if (path := endpoint.match(segments)) is not None]
    for endpoint, path in found:
        if endpoint.method == method:
            return endpoint, path
    where = shown(request.scope["raw_path"].decode("latin-1"))
    if found:
        methods = ", ".join(dict.fromkeys(endpoint.method for endpoint, _ in found))
        raise Failure(405, "method", f"{where} takes {methods}, not {method}")
    raise Failure(404, "no_route", f"Not Found: this API has nothing at {where}; the vhost `/` is written %2F")
