"""The routes for clients, and how OpenAPI describes them. Each handler takes only the request: see `Dispatcher`."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct, json
from starlette.types import ASGIApp, Receive, Scope, Send

from adapters.http.api import pull
from adapters.http.api.events import Subscribing
from adapters.http.api.publish import BODIES, MAX_LINES, MESSAGES, OFF, Accepted, AcceptedBatch, Publishing
from adapters.http.api.streams import MAX_RANGE_MESSAGES, RANGE_MESSAGES, Range, StreamReading
from adapters.http.convert import JSON_TYPE
from adapters.http.errors import Failure, answer
from adapters.http.messages import Delivery, Draft
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.server.server import send_at_once
from adapters.http.urls import EXCHANGES, QUEUES, STREAMS, TOPICS
from broker.model.errors import Refused

Json = dict[str, Any]


class Error(Struct):
    """`error` names the cause for a person, and `code` for a program."""

    error: str
    code: str


_MODELS: Final = (
    *(Accepted, AcceptedBatch, Draft, Delivery, Range, Error),
    *(pull.Pulled, pull.Ack, pull.Nack, pull.Extension, pull.Settled),
)


def schemas() -> Json:
    return json.schema_components(_MODELS, ref_template="#/components/schemas/{name}")[1]


def _ref(model: type) -> Json:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def _content(schema: Json, description: str, media_type: str = JSON_TYPE) -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def parameter(place: str, name: str, description: str, kind: str = "string", **schema: object) -> Json:
    required = place == "path"
    return {
        "in": place,
        "name": name,
        "description": description,
        "required": required,
        "schema": {"type": kind} | schema,
    }


def _takes(model: type, example: Json) -> Json:
    return {"required": True, "content": {JSON_TYPE: {"schema": _ref(model), "example": example}}}


_ERRORS: Final = {
    400: "The request is malformed",
    401: "A login is needed, or it is wrong",
    403: "The user, or the web page, may not do this",
    404: "No such vhost, exchange, queue or stream",
    409: "The queue is another connection's own",
    410: "The lease ran out, or was settled already",
    413: "Past a size limit; nothing was published",
    429: "A queue is full, or too much of it is leased; see Retry-After",
    503: "The site is blocked, busy or stopping; see Retry-After",
}
_VHOST: Final = parameter("query", "vhost", "By default the listener's")
_EXCHANGE: Final = parameter("path", "exchange", "The exchange's name")
_QUEUE: Final = parameter("path", "queue", "The queue's name")
_PUBLISH_PARAMETERS: Final = (
    parameter("header", "Idempotency-Key", "The message's id; without it, the site makes one"),
    parameter("header", "Reply-To", f"A queue's name, or {TOPICS} and a topic"),
    parameter("header", "Correlation-Id", "Ties a reply to its request"),
    parameter("header", "Expiration", "Milliseconds for which it may wait in a queue", "integer", minimum=0),
    parameter("query", "priority", "For a queue with max_priority", "integer", minimum=0, maximum=255),
    parameter("query", "batch", "What the lines of the body are", enum=[BODIES, MESSAGES, OFF]),
)
_PUBLISH: Final = {
    "description": "The body is the message, and each header X-Header-NAME becomes its header NAME. As "
    f"application/x-ndjson, each of up to {MAX_LINES} lines is one message's body, or with batch={MESSAGES} a Draft.",
    "requestBody": {
        "content": {
            "text/plain": {"schema": {"type": "string"}, "example": "hello"},
            "application/x-ndjson": {"schema": {"type": "string"}},
            "*/*": {"schema": {"type": "string", "format": "binary"}},
        }
    },
    "responses": {"202": _content({"oneOf": [_ref(Accepted), _ref(AcceptedBatch)]}, "Committed to the store")},
}
_SUBSCRIBE: Final = {
    "description": "Server-Sent Events, each with one Delivery as its data. An event of the type `dropped` counts "
    "the messages that a slow reader missed.",
    "responses": {"200": _content(_ref(Delivery), "Subscribed", "text/event-stream")},
}
_STREAM: Final = parameter("path", "stream", "The stream's name")
_POINTS: Final = "first, last, next, a sequence number, a time such as 2030-01-31T08:00:00Z or a span such as 10m"
_AFTER: Final = parameter("query", "after", "Go on after an event's id or a range's `after`, whatever `start` says")
_FOLLOW: Final = {
    "description": "Server-Sent Events, each with one Delivery as its data and an id to resume by. An event of the "
    "type `dropped` counts the messages that were removed before they were read, `reset` says that the stream was "
    "made anew and is read from its beginning, and `error` that it was deleted or that the login has ended.",
    "responses": {"200": _content(_ref(Delivery), "Reading", "text/event-stream")},
}
_FOLLOW_PARAMETERS: Final = (
    parameter("query", "start", _POINTS, default="next"),
    _AFTER,
    parameter("header", "Last-Event-ID", "As `after`, and goes before it; EventSource sends it when it reconnects"),
)
_RANGE_PARAMETERS: Final = (
    parameter("query", "start", _POINTS, default="first"),
    parameter("query", "end", "In the same forms: up to and with that message, or up to that time"),
    _AFTER,
    parameter("query", "max", "At most this many", "integer", default=RANGE_MESSAGES, maximum=MAX_RANGE_MESSAGES),
)
_SETTLED: Final = {"200": _content(_ref(pull.Settled), "Committed to the store")}
_PULL_PARAMETERS: Final = (
    parameter("query", "max", "At most this many messages", "integer", default=1, maximum=pull.MAX_MESSAGES),
    parameter("query", "wait", "Seconds to wait for the first", "number", default=0, maximum=pull.MAX_WAIT_SECONDS),
    parameter("query", "lease", "Seconds until what is unsettled goes back", "number", default=pull.LEASE_SECONDS),
)


def client_routes(limits: RequestLimits, logins: HttpLogins) -> APIRouter:
    router = APIRouter()
    publishing, subscribing = Publishing(limits, logins), Subscribing(limits, logins)
    pulling, reading = pull.Pulling(limits, logins), StreamReading(limits, logins)

    def add(
        tag: str, path: str, handler: Callable[[Request], Awaitable[Response]], summary: str, about: Json, *given: Json
    ) -> None:
        own_errors = {"publish": (413, 429), "pull": (409, 429), "settle": (410,)}.get(tag, ())
        errors = {
            str(status): _content(_ref(Error), _ERRORS[status])
            for status in sorted((400, 401, 403, 404, 503, *own_errors))
        }
        router.add_api_route(
            path,
            handler,
            methods=["GET" if tag in ("subscribe", "read") else "POST"],
            tags=[tag],
            summary=summary,
            operation_id=tag if handler.__name__ == tag else f"{tag}_{handler.__name__}",
            status_code=202 if tag == "publish" else 200,
            response_class=Response,
            openapi_extra=about | {"parameters": [*given, _VHOST], "responses": about["responses"] | errors},
        )

    topic, exchange, queue = TOPICS + "{topic:path}", EXCHANGES + "{exchange}", QUEUES + "{queue}"
    stream = STREAMS + "{stream}"
    name = parameter("path", "topic", "Levels divided by slashes, such as sensors/a/temp")
    retain = parameter("query", "retain", "Keep it for later subscribers; an empty body clears", "boolean")
    key = parameter("query", "key", "The routing key")
    for path, handler, summary, own in (
        (topic, publishing.to_topic, "Publish to a topic", [name, retain]),
        (exchange, publishing.to_exchange, "Publish to an exchange", [_EXCHANGE, key]),
        (queue, publishing.to_queue, "Publish to a queue", [_QUEUE]),
        (stream, publishing.to_stream, "Append to a stream", [_STREAM]),
    ):
        add("publish", path, handler, summary, _PUBLISH, *own, *_PUBLISH_PARAMETERS)

    pattern = parameter("path", "topic", "A pattern: + is one level, and # (%23 in a URL) the rest")
    retained = parameter("query", "retained", "Send the retained messages first", "boolean", default=True)
    add("subscribe", topic, subscribing.to_topics, "Listen to topics", _SUBSCRIBE, pattern, retained)
    key = parameter("query", "key", "A binding key; by default everything")
    add("subscribe", exchange, subscribing.to_exchange, "Listen to an exchange", _SUBSCRIBE, _EXCHANGE, key)

    about: Json = {"responses": {"200": _content(_ref(pull.Pulled), "What came in time, which may be nothing")}}
    add("pull", queue + "/pull", pulling.pull, "Take messages under a lease", about, _QUEUE, *_PULL_PARAMETERS)
    about = {"requestBody": _takes(pull.Ack, {"receipts": [""]}), "responses": _SETTLED}
    add("settle", queue + "/ack", pulling.ack, "Remove pulled messages", about, _QUEUE)
    about = {"requestBody": _takes(pull.Nack, {"receipts": [""], "requeue": True}), "responses": _SETTLED}
    add("settle", queue + "/nack", pulling.nack, "Give pulled messages back, or reject them", about, _QUEUE)
    extended = {"200": _content(_ref(pull.Extension), "Extended")}
    about = {"requestBody": _takes(pull.Extension, {"lease": "", "seconds": 30}), "responses": extended}
    add("settle", queue + "/extend", pulling.extend, "Keep a lease for longer", about, _QUEUE)

    add("read", stream, reading.follow, "Follow a stream", _FOLLOW, _STREAM, *_FOLLOW_PARAMETERS)
    about = {"responses": {"200": _content(_ref(Range), "What is there now, which may be nothing")}}
    add("read", stream + "/messages", reading.range, "Read a range of a stream", about, _STREAM, *_RANGE_PARAMETERS)
    return router


class Dispatcher:
    """Calls the handlers of the clients' routes directly, since FastAPI's own layers would be a third of a publish.

    `app` has those routes too, for OpenAPI and wrong methods, and serves the rest.
    """

    def __init__(self, app: ASGIApp, router: APIRouter) -> None:
        self._app = app
        routes = [route for route in router.routes if isinstance(route, APIRoute)]
        self._routes = {verb: [route for route in routes if verb in (route.methods or ())] for verb in ("GET", "POST")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith((TOPICS, EXCHANGES, QUEUES, STREAMS)):
            # The path as it was sent, or publishing to the queue `a%2Fpull` would pull from the queue `a`.
            scope["path"] = scope["raw_path"].decode("latin-1")
            for route in self._routes.get(scope["method"], ()):
                if match := route.path_regex.match(scope["path"]):
                    scope["path_params"] = match.groupdict()
                    await _serve(route, Request(scope, receive), send)
                    return
        await self._app(scope, receive, send)


async def _serve(route: APIRoute, request: Request, send: Send) -> None:
    try:
        response = await route.endpoint(request)
    except Exception as error:
        response = await answer(request, error)
        if not isinstance(error, Failure | Refused):
            await response(request.scope, request.receive, send)
            raise  # for the log
    if not send_at_once(send, response):
        await response(request.scope, request.receive, send)
