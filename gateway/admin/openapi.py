"""Describes the options and the body of an admin route for `/docs`."""

from typing import Any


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
