"""Filtering, sorting, paging and `columns`. Only what is sent is turned into JSON, so a page of many is cheap."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeVar

from fastapi import Response

from adapters.http.errors import invalid, json_response, shown
from broker.model.regex_permissions import matcher
from gateway.admin.rabbitmq_api.calls import Call, Json

T = TypeVar("T")
Columns = dict[str, "Columns | None"]  # None takes the whole value

MAX_PAGE_SIZE: Final = 500
_PAGE_SIZE: Final = 100
_LONGEST_FILTER: Final = 255
_LONGEST_COLUMNS: Final = 2048


def one(call: Call, item: Json) -> Response:
    return json_response(_picked(item, _columns(call)))


def many(
    call: Call,
    items: Iterable[T],
    render: Callable[[T], Json],
    names: Callable[[T], Iterable[str]],
    keys: Mapping[str, Callable[[T], Any]] | None = None,
) -> Response:
    """`items` are in their usual order. The filter looks at `names`, and `keys` sort without rendering."""
    query, columns, chosen = call.request.query_params, _columns(call), list(items)
    total = len(chosen)
    if query.get("name"):
        is_wanted = _filter(query["name"], call.flag("use_regex"))
        chosen = [item for item in chosen if any(map(is_wanted, names(item)))]
    if sort := query.get("sort"):
        chosen.sort(key=(keys or {}).get(sort) or (lambda item: _rank(render(item), sort)))
    if call.flag("sort_reverse"):
        chosen.reverse()
    if "page" not in query:
        return json_response([_picked(render(item), columns) for item in chosen])
    page, size = _whole(query["page"]), _whole(query.get("page_size", str(_PAGE_SIZE)))
    if page < 1 or not 1 <= size <= MAX_PAGE_SIZE:
        reason = f"Invalid pagination parameters: `page` counts from 1, and `page_size` is from 1 to {MAX_PAGE_SIZE}"
        raise invalid(reason, error="invalid_pagination_parameters")
    pages = -(-len(chosen) // size)
    if (page - 1) * size > len(chosen):  # as on RabbitMQ, a full last page is followed by an empty one
        reason = f"Page out of range, page: {page} page size: {size}, len: {len(chosen)}"
        raise invalid(reason, error="page_out_of_range")
    sent = [_picked(render(item), columns) for item in chosen[(page - 1) * size : page * size]]
    counts = {"total_count": total, "filtered_count": len(chosen), "item_count": len(sent)}
    return json_response({**counts, "page": page, "page_size": size, "page_count": pages, "items": sent})


def rendered(call: Call, items: Iterable[Json], name: str = "name") -> Response:
    return many(call, items, lambda item: item, lambda item: (item[name],))


def _whole(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else 0


def _filter(text: str, is_regex: bool) -> Callable[[str], bool]:
    if len(text) > _LONGEST_FILTER:
        raise invalid(f"`name` is longer than {_LONGEST_FILTER} characters")
    if not is_regex:
        folded = text.casefold()
        return lambda name: folded in name.casefold()
    try:
        matches = matcher(f"(?i){text}")
    except ValueError as error:
        raise invalid(f"`name` is not a usable regular expression, {shown(text)}: {error}") from None
    return lambda name: matches(name.encode())


def _rank(value: Any, path: str) -> tuple[int, float, str]:
    """Orders values of any types."""
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    if isinstance(value, int | float):
        return 1, value, ""
    return (0, 0, "") if value is None else (2, 0, str(value))


def _columns(call: Call) -> Columns | None:
    text = call.request.query_params.get("columns")
    if not text:
        return None
    if len(text) > _LONGEST_COLUMNS:
        raise invalid(f"`columns` is longer than {_LONGEST_COLUMNS} characters")
    tree: Columns = {}
    for column in text.split(","):
        *parents, last = column.strip().split(".")
        level: Columns | None = tree
        for step in parents:
            level = None if level is None else level.setdefault(step, {})
        if level is not None:
            level[last] = None
    return tree


def _picked(value: Any, columns: Columns | None) -> Any:
    if columns is None or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_picked(each, columns) for each in value]
    return {name: _picked(each, columns[name]) for name, each in value.items() if name in columns}
