"""Every error is JSON: `error` names the cause for a person, and `code` for a program."""

from collections.abc import Mapping
from typing import Any, Final, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from msgspec import DecodeError, json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from broker.model.errors import Reason, Refused

T = TypeVar("T")

_SHOWN: Final = 100
_LONGEST_CAUSE: Final = 200  # it may quote the body
_BY_REASON: Final = {
    Reason.LOGIN: (401, "login"),
    Reason.DENIED: (403, "denied"),
    Reason.BUSY: (503, "busy"),
    Reason.NO_VHOST: (404, "no_vhost"),
    Reason.NOT_FOUND: (404, "not_found"),
    Reason.LOCKED: (409, "locked"),
    Reason.PRECONDITION: (409, "precondition"),
    Reason.TOO_LARGE: (413, "too_large"),
}
_RETRY: Final = {"Retry-After": "1"}
_HEADERS: Final = {401: {"WWW-Authenticate": 'Basic realm="crossdock", charset="UTF-8"'}, 429: _RETRY, 503: _RETRY}


class Failure(Exception):
    """An error that is the answer to an HTTP request. `details` are further fields of its JSON."""

    def __init__(self, status: int, code: str, text: str, **details: Any) -> None:
        super().__init__(text)
        self.status = status
        self.code = code
        self.text = text
        self.details = details
        self.headers = _HEADERS.get(status)

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        content = {"error": self.text, "code": self.code, **self.details}
        return json_response(content, self.status, headers or self.headers)


def invalid(text: str, **details: Any) -> Failure:
    return Failure(400, "invalid", text, **details)


def from_refusal(refused: Refused) -> Failure:
    return Failure(*_BY_REASON.get(refused.reason, (403, "denied")), refused.text)


def shown(text: str) -> str:
    """A client's own text, fit to quote in an error."""
    return repr(text[:_SHOWN]) + "..." * (len(text) > _SHOWN)


def decode_json(body: bytes, kind: type[T], strict: bool = True) -> T:
    """A request's body as a `kind`. Raises Failure."""
    try:
        return json.decode(body, type=kind, strict=strict)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"the body is not the JSON that this route takes: {str(error)[:_LONGEST_CAUSE]}") from None


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.encode(content) + b"\n", status, headers, "application/json")


def answer_errors_as_json(app: FastAPI) -> None:
    for kind in (Failure, Refused, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer)


async def answer(request: Request, error: Exception) -> Response:
    if isinstance(error, Failure):
        return error.response()
    if isinstance(error, Refused):
        return from_refusal(error).response()
    if isinstance(error, ClientDisconnect):
        return invalid("the request's body was cut off").response()
    if isinstance(error, RequestValidationError):
        causes = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        return invalid("; ".join(causes)).response()
    if not isinstance(error, HTTPException):
        return Failure(500, "internal", "internal error; the site's log has the details").response()
    path = shown(request.scope["path"])
    if error.status_code == 404 and error.detail == "Not Found":
        return Failure(404, "no_route", f"this listener serves nothing at {path}; /docs lists its routes").response()
    if error.status_code == 405:
        return Failure(405, "method", f"{path} does not take {request.method}").response(error.headers)
    return Failure(error.status_code, "refused", str(error.detail)).response(error.headers)
