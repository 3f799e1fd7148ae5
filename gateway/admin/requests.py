"""Reads the JSON body of a request to an operator's route, and describes such bodies and options for `/docs`."""

from typing import Any, Final, TypeVar

from fastapi import Request
from msgspec import DecodeError, json

from adapters.http.errors import Failure, invalid

T = TypeVar("T")

_LONGEST_CAUSE: Final = 200  # it may quote the body


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Failure(413, "too_large", f"the request is larger than the limit of {limit} bytes")
    return bytes(body)


def decode_body(body: bytes, kind: type[T]) -> T:
    try:
        return json.decode(body, type=kind)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"the body is not the JSON that this route takes: {str(error)[:_LONGEST_CAUSE]}") from None


def options(**descriptions: str) -> dict[str, Any]:
    return {
        "parameters": [
            {"in": "query", "name": name, "description": text, "required": False, "schema": {"type": "string"}}
            for name, text in descriptions.items()
        ]
    }


def body_like(example: dict[str, Any] | list[Any]) -> dict[str, Any]:
    schema = {"type": "object" if isinstance(example, dict) else "array"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}
