"""One request to the API with its ways to answer, and the table that finds its handler."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct, json, structs
from starlette import types

from adapters.http.errors import Failure, decode_json, invalid, json_response, shown
from broker.api import AdminSession
from broker.inspect.scope import Scope
from broker.inspect.turns import VIEWED, gathered, in_turns, sorted_in_turns
from broker.model.errors import Inequivalent, Refused
from broker.model.identity import Identity
from broker.model.regex_permissions import matcher
from broker.model.x_arguments import inequivalent
from gateway.admin.auth import AdminAuth
from gateway.admin.site import Site

T = TypeVar("T")
S = TypeVar("S", bound=Struct)
Json = dict[str, Any]
Columns = dict[str, "Columns | None"]  # None takes the whole value

MAX_BODY: Final = 1 << 20
MAX_PAGE_SIZE: Final = 500
_PAGE_SIZE: Final = 100
_LONGEST_FILTER: Final = 255
_LONGEST_COLUMNS: Final = 2048


def not_found(what: str) -> Failure:
    return Failure(404, "not_found", f"Not Found: no {what}")


def owned_by_file(what: str) -> Failure:
    return invalid(f"{what} belongs to the route file, and is read-only here; change it there", route_file=True)


def reason_of(error: Failure | Refused) -> str:
    """An error's text, in RabbitMQ's words where clients know those."""
    return (inequivalent(error) if isinstance(error, Inequivalent) else error).text


def describe(kind: str, name: str, vhost: str) -> str:
    return f"{kind} {shown(name)} in vhost {shown(vhost)}"


def decode(body: bytes, kind: type[T]) -> T:
    """Not strictly: rabbitmqadmin sends numbers and flags as text."""
    return decode_json(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}", kind, strict=False)


@dataclass(slots=True)
class Call:
    """One request to the management API, with its login and its body."""

    site: Site
    request: Request
    scope: Scope  # the vhost in the path is within it
    path: dict[str, str]
    body: bytes

    @property
    def who(self) -> Identity:
        return self.scope.who

    def read(self, kind: type[S], **names: str) -> S:
        """The body, with the names that the path gives in place of its own."""
        return structs.replace(decode(self.body, kind), **names)

    def flag(self, name: str) -> bool:
        value = self.request.query_params.get(name, "false").lower()
        if value not in ("true", "false", ""):
            raise invalid(f"`{name}` must be true or false, not {shown(value)}")
        return value == "true"

    @property
    def vhost(self) -> str:
        name = self.path["vhost"]
        if name not in self.site.authenticator.vhosts:
            raise not_found(f"vhost {shown(name)}")
        return name

    def vhost_names(self) -> list[str]:
        """The one in the path, or else all that the user sees."""
        if "vhost" in self.path:
            return [self.vhost]
        return sorted(filter(self.scope.has_vhost, self.site.authenticator.vhosts))

    def user_names(self) -> list[str]:
        """The user in the path, or else all that the caller sees."""
        if "user" not in self.path:
            return sorted(filter(self._sees_user, {*self.site.routes.users, *self.site.authenticator.stored.users}))
        if not self.site.authenticator.users.has(self.path["user"]) or not self._sees_user(self.path["user"]):
            raise not_found(f"user {shown(self.path['user'])}")
        return [self.path["user"]]

    def sees(self, user: str, vhost: str) -> bool:
        """Whether the caller sees this user's permissions and connections in the vhost."""
        return user == self.who.user or self.scope.has_all_of(vhost)

    def _sees_user(self, name: str) -> bool:
        """A limited admin sees itself, and the users of the vhosts in which it has every right."""
        if self.scope.is_site_wide or name == self.who.user:
            return True
        declared = self.site.routes.users.get(name)
        stored = self.site.authenticator.stored.rights.get(name, ())
        return any(map(self.scope.has_all_of, (*(declared.vhosts if declared else ()), *stored)))

    @property
    def admin(self) -> AdminSession:
        """It has every right in the vhost, so ask the scope first."""
        return self.site.broker.admin(self.vhost)

    async def done(self, is_new: bool = False, headers: Mapping[str, str] | None = None) -> Response:
        """The answer to a change, once it is durable."""
        await self.site.request_limits.stored()
        return Response(status_code=201 if is_new else 204, headers=headers)

    def one(self, item: Json) -> Response:
        """Answers with the `columns` of one item."""
        return json_response(_picked(item, _columns(self.request)))

    async def many(
        self,
        items: Iterable[T],
        render: Callable[[T], Json],
        names: Callable[[T], Iterable[str]],
        keys: Mapping[str, Callable[[T], Any]] | None = None,
    ) -> Response:
        """Answers with a list that is filtered, sorted and paged. Only what is sent is rendered, so a page is cheap.

        `items` are in their usual order. The filter looks at `names`, and `keys` sort without rendering. A long list
        is worked on in turns, and sent as the client reads it.
        """
        query, columns, chosen = self.request.query_params, _columns(self.request), list(items)
        total = len(chosen)
        if query.get("name"):
            is_wanted = _filter(query["name"], self.flag("use_regex"))
            chosen = await gathered((item if any(map(is_wanted, names(item))) else None for item in chosen), VIEWED)
        if sort := query.get("sort"):
            ranks = await gathered(
                map((keys or {}).get(sort) or (lambda item: _rank(render(item), sort)), chosen), VIEWED
            )
            chosen = [chosen[place] for place in await sorted_in_turns(range(len(chosen)), ranks.__getitem__)]
        if self.flag("sort_reverse"):
            chosen.reverse()
        if "page" not in query:
            rendered = (_picked(render(item), columns) for item in chosen)
            if len(chosen) <= MAX_PAGE_SIZE:
                return json_response(list(rendered))
            return LongAnswer(_json_list(rendered), media_type="application/json")
        page, size = _whole(query["page"]), _whole(query.get("page_size", str(_PAGE_SIZE)))
        if page < 1 or not 1 <= size <= MAX_PAGE_SIZE:
            reason = f"`page` counts from 1, and `page_size` is from 1 to {MAX_PAGE_SIZE}"
            raise invalid(f"Invalid pagination parameters: {reason}", error="invalid_pagination_parameters")
        pages = -(-len(chosen) // size)
        if (page - 1) * size > len(chosen):  # as on RabbitMQ, a full last page is followed by an empty one
            reason = f"Page out of range, page: {page} page size: {size}, len: {len(chosen)}"
            raise invalid(reason, error="page_out_of_range")
        sent = [_picked(render(item), columns) for item in chosen[(page - 1) * size : page * size]]
        counts = {"total_count": total, "filtered_count": len(chosen), "item_count": len(sent)}
        return json_response({**counts, "page": page, "page_size": size, "page_count": pages, "items": sent})

    async def rendered(self, items: Iterable[Json], name: str = "name") -> Response:
        return await self.many(items, lambda item: item, lambda item: (item[name],))


Handler = Callable[[Call], Awaitable[Response]]
Needs = Callable[[AdminAuth, Request], Awaitable[Scope]]  # the method that checks the login and the role


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One method and path of the management API, with its handler."""

    method: str
    segments: list[str]
    handler: Handler
    needs: Needs
    body_limit: Callable[[Site], int]

    def match(self, segments: list[str]) -> dict[str, str] | None:
        if len(segments) != len(self.segments):
            return None
        pairs = list(zip(self.segments, segments, strict=True))
        if any(not ours.startswith("{") and ours != theirs for ours, theirs in pairs):
            return None
        return {ours[1:-1]: theirs for ours, theirs in pairs if ours.startswith("{")}


class Endpoints(list[Endpoint]):
    """The endpoints of one module. FastAPI routes by the decoded path, in which the vhost `%2F` is lost."""

    def on(
        self, *routes: str, needs: Needs | None = None, body_limit: Callable[[Site], int] = lambda _: MAX_BODY
    ) -> Callable[[Handler], Handler]:
        """Each is a method and a path below /api. Unless told otherwise, GET needs a monitor and all else an admin."""

        def add(handler: Handler) -> Handler:
            for route in routes:
                method, path = route.split()
                role = needs or (AdminAuth.monitor_scope if method == "GET" else AdminAuth.admin_scope)
                self.append(Endpoint(method, path.split("/"), handler, role, body_limit))
            return handler

        return add


class LongAnswer(StreamingResponse):
    """It ends by itself, so nothing need watch for the client's leaving, which would load anyio's backend."""

    async def __call__(self, scope: types.Scope, receive: types.Receive, send: types.Send) -> None:
        await self.stream_response(send)


async def _json_list(items: Iterable[Json]) -> AsyncIterator[bytes]:
    """Of at least one item."""
    before = b"["
    async for some in in_turns(items, VIEWED):
        yield before + json.encode(some)[1:-1]
        before = b","
    yield b"]\n"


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


def _columns(request: Request) -> Columns | None:
    text = request.query_params.get("columns")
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
