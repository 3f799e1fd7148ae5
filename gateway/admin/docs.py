"""`/openapi.json`, and `/docs`: one page that shows it, lets the reader try each route, and loads nothing else."""

import base64
import hashlib
import json
from functools import cache
from html import escape
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from adapters.http.api.routes import Json, parameter, schemas
from adapters.http.errors import json_response


def add_docs(app: FastAPI) -> None:
    @cache
    def describe() -> Json:
        spec = app.openapi()
        spec["info"]["version"] = version("crossdock")
        components = spec.setdefault("components", {})
        components["schemas"] = components.get("schemas", {}) | schemas()
        # FastAPI lists its own 422 for each route with a name in its path, but any text passes there.
        for name in ("HTTPValidationError", "ValidationError"):
            components["schemas"].pop(name, None)
        for methods in spec["paths"].values():
            for about in methods.values():
                about["responses"].pop("422", None)
        components["securitySchemes"] = {"basic": {"type": "http", "scheme": "basic"}}
        spec["security"] = [{"basic": []}, {}]
        return spec

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(describe())

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        style, script = _asset("docs.css"), _asset("docs.js")
        # No other page may frame this one, or it could trick a user into pressing Send.
        policy = (
            f"default-src 'none'; connect-src 'self'; img-src data:; script-src {_digest(script)}; "
            f"style-src {_digest(style)}; frame-ancestors 'none'; form-action 'none'"
        )
        return HTMLResponse(_page(describe(), style, script), headers={"Content-Security-Policy": policy})


@cache
def _asset(name: str) -> str:
    """A file that the page holds inline, since a listener that serves only clients has no route for files."""
    return Path(__file__).with_name(name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _page(spec: Json, style: str, script: str) -> str:
    operations = [(method, path, about) for path, methods in spec["paths"].items() for method, about in methods.items()]
    tags = list(dict.fromkeys(map(_tag, operations)))
    operations.sort(key=lambda operation: tags.index(_tag(operation)))
    sections = "".join(
        f"<h2>{escape(tag)}</h2>" + "".join(_operation(*operation) for operation in members)
        for tag, members in groupby(operations, _tag)
    )
    models = "".join(_model(name, schema) for name, schema in spec["components"]["schemas"].items())
    return f"""<!doctype html><html lang="en"><meta charset="utf-8"><title>crossdock HTTP API</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,"><style>{style}</style>
<h1>crossdock HTTP API</h1>
<p>Open a route to try it on this site. <a href="/openapi.json">openapi.json</a> describes the same routes.</p>
<p id="login">If the site has users: <label>user <input autocomplete="username"></label>
<label>password <input type="password" autocomplete="current-password"></label></p>
{sections}<h2>Schemas</h2>{models}<script>{script}</script></html>"""


def _tag(operation: tuple[str, str, Json]) -> str:
    return str(operation[2].get("tags", ["other"])[0])


def _operation(method: str, path: str, about: Json) -> str:
    method, path = method.upper(), escape(path)
    fields = "".join(map(_field, about.get("parameters", ())))
    body = ""
    if "requestBody" in about:
        media_type, content = next(iter(about["requestBody"]["content"].items()))
        example = content.get("example", "")
        fields += _field({"in": "header", "name": "Content-Type", "schema": {}}, media_type)
        text = escape(example if isinstance(example, str) else json.dumps(example))
        body = f'<label>Body: {_type(content["schema"])}<textarea rows="3">{text}</textarea></label>'
    answers = "".join(
        f"<tr><th>{escape(status)}<td>{escape(answer['description'])}<td>"
        + ", ".join(_type(content.get("schema", {})) for content in answer.get("content", {}).values())
        for status, answer in about["responses"].items()
    )
    return (
        f'<details id="{escape(about["operationId"])}"><summary><code>{method} {path}</code>'
        f"{escape(about.get('summary', ''))}</summary><p>{escape(about.get('description', ''))}</p>"
        f'<form data-method="{method}" data-path="{path}"><table>{fields}</table>{body}<button>Send</button>'
        f'<pre aria-live="polite"></pre></form><table>{answers}</table></details>'
    )


def _field(given: Json, value: str = "") -> str:
    name, place, schema = escape(given["name"]), escape(given["in"]), given["schema"]
    hint = escape(json.dumps(schema["default"]) if "default" in schema else " | ".join(schema.get("enum", ())))
    return (
        f'<tr><th>{name} <small>{place}</small><td><input name="{name}" aria-label="{name}" data-in="{place}" '
        f'value="{escape(value)}" placeholder="{hint}"{" required" * bool(given.get("required"))}>'
        f"<td>{escape(given.get('description', ''))}"
    )


def _model(name: str, schema: Json) -> str:
    required = schema.get("required", ())
    rows = "".join(
        f"<tr><th>{escape(field)}<td>{_type(kind)}<td><small>{'' if field in required else 'optional'}</small>"
        for field, kind in schema.get("properties", {}).items()
    )
    return (
        f'<details><summary><code>{escape(name)}</code></summary><p id="schema-{escape(name)}">'
        f"{escape(schema.get('description', ''))}</p><table>{rows}</table></details>"
    )


def _type(schema: Json) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#schema-{name}">{name}</a>'
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(_type, choices))
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    return escape(str(schema.get("type", "any")))


def options(**descriptions: str) -> dict[str, Any]:
    """Describes a route's query options, as its `openapi_extra`."""
    return {"parameters": [parameter("query", name, text) for name, text in descriptions.items()]}


def body_like(example: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """Describes a route's JSON body by an example, as its `openapi_extra`."""
    schema = {"type": "object" if isinstance(example, dict) else "array"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}
