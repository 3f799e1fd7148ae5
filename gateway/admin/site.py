"""The parts of a running site that the admin routes use. All listeners that serve `admin` share them."""

import asyncio
from dataclasses import dataclass, field

from adapters.http.server.limits import RequestLimits
from broker.api import Broker
from gateway.auth.authenticator import Authenticator
from gateway.auth.dashboard_sessions import DashboardSessions
from gateway.links.manager import Links
from gateway.observe.health.monitor import Health
from gateway.observe.history import QueueCounts, Sampler
from gateway.reload.declare import Leftovers
from gateway.reload.reloader import Reloader
from gateway.routes.model import AppliedRoutes, Routes


@dataclass(slots=True)
class Site:
    """A running site, as the admin routes see it."""

    applied: AppliedRoutes
    broker: Broker
    authenticator: Authenticator
    sessions: DashboardSessions
    links: Links
    reloader: Reloader
    leftovers: Leftovers
    health: Health
    sampler: Sampler
    request_limits: RequestLimits
    queue_counts: QueueCounts = field(default_factory=QueueCounts)
    hashing: asyncio.Lock = field(default_factory=asyncio.Lock)  # each password hash takes a core and 32 MiB
    has_warned_of_openness: bool = False
    is_backing_up: bool = False  # one backup goes at a time, as each takes memory and the store's time
    last_backup_at: float | None = None  # in seconds since 1970

    @property
    def routes(self) -> Routes:
        return self.applied.routes
