"""One request to the API, and the table that finds its handler."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Final, TypeVar

from fastapi import Request, Response
from msgspec import Struct, structs

from adapters.http.errors import Failure, decode_json, invalid, shown
from broker.api import AdminSession
from broker.inspect.scope import Scope
from broker.model.errors import Inequivalent, Refused
from broker.model.identity import Identity
from broker.model.x_arguments import inequivalent
from gateway.admin.site import Site

T = TypeVar("T")
S = TypeVar("S", bound=Struct)
Json = dict[str, Any]

MAX_BODY: Final = 1 << 20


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


class Needs(Enum):
    """What a user must have to call an endpoint."""

    LOGIN = "login"
    MONITOR = "monitor"
    ADMIN = "admin"


Handler = Callable[[Call], Awaitable[Response]]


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


@dataclass(slots=True)
class Endpoints:
    """The endpoints of one module. FastAPI routes by the decoded path, in which the vhost `%2F` is lost."""

    all: list[Endpoint] = field(default_factory=list)

    def on(
        self, *routes: str, needs: Needs | None = None, body_limit: Callable[[Site], int] = lambda _: MAX_BODY
    ) -> Callable[[Handler], Handler]:
        """Each is a method and a path below /api. Unless told otherwise, GET needs a monitor and all else an admin."""

        def add(handler: Handler) -> Handler:
            for route in routes:
                method, path = route.split()
                role = needs or (Needs.MONITOR if method == "GET" else Needs.ADMIN)
                self.all.append(Endpoint(method, path.split("/"), handler, role, body_limit))
            return handler

        return add
