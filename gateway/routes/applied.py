"""Which routes a running site follows now, and how the reloads of its route file went."""

from dataclasses import dataclass
from pathlib import Path

from gateway.routes.model import Routes


@dataclass(slots=True)
class RouteFile:
    """The route file of a running site, as its status shows it."""

    path: Path
    applied_at: float  # seconds since 1970
    errors: tuple[str, ...] = ()  # why the last reload was refused; the routes from `applied_at` still run
    applied: int = 0  # reloads since the start, as is the next
    refused: int = 0


@dataclass(slots=True)
class AppliedRoutes:
    """The routes in force. A reload replaces `routes`, so a part that outlasts one keeps this and not them."""

    routes: Routes
    file: RouteFile
