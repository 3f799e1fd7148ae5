"""The parts of a running site, as the operator's routes see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from adapters.transport.connections import Connections
from adapters.transport.tcp import Server
from broker.api import Broker
from broker.store import Store
from gateway.auth.authenticator import Authenticator
from gateway.links.manager import Links
from gateway.routes.model import Protocol, Routes

if TYPE_CHECKING:
    from gateway.reload.reloader import Reloader

T = TypeVar("T")


@dataclass(slots=True)
class RouteFile:
    path: Path
    applied_at: float  # seconds since 1970
    errors: tuple[str, ...] = ()  # why the last reload was refused; the routes from `applied_at` still run
    applied: int = 0  # reloads since the start, as is the next
    refused: int = 0


@dataclass(slots=True, eq=False)
class Running:
    routes: Routes  # replaced at each reload
    route_file: RouteFile
    store: Store
    broker: Broker
    authenticator: Authenticator
    links: Links
    connections: Connections
    servers: Mapping[Protocol, Server]
    reloader: "Reloader" = field(init=False)
    _shared: dict[Callable[["Running"], Any], Any] = field(default_factory=dict)

    def shared(self, make: Callable[["Running"], T]) -> T:
        """The site's one `make(site)`, for what several listeners or routes have in common."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(T, self._shared[make])
