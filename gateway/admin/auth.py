"""Who may use the operator's routes."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request

from adapters.http.errors import Failure, from_refusal
from adapters.http.server.logins import HttpLogins
from broker.api import Broker
from broker.inspect.scope import Scope
from broker.model.errors import Reason, Refused
from broker.model.identity import Identity
from gateway.auth.dashboard_sessions import PROOF_HEADER, DashboardSessions


@contextmanager
def without_password_prompt() -> Iterator[None]:
    """Words a refused login for the dashboard. With the usual `Basic` challenge, the browser would ask by itself."""
    try:
        yield
    except Refused as refused:
        if refused.reason is not Reason.LOGIN:
            raise
        failure = from_refusal(refused)
        failure.headers = {"WWW-Authenticate": 'Bearer realm="crossdock"'}
        raise failure from None


class AdminAuth:
    """Checks the login and the role of a request to an admin route.

    Its coroutines are FastAPI dependencies.

    `monitor` and `admin` refuse an admin who is limited to a part of the site. A route that takes such admins too asks
    for a scope, and keeps to it.
    """

    def __init__(self, broker: Broker, sessions: DashboardSessions, logins: HttpLogins) -> None:
        self._broker = broker
        self._sessions = sessions
        self._logins = logins

    async def identify(self, request: Request) -> Identity:
        if PROOF_HEADER not in request.headers:
            return await self._logins.identify(request)
        with without_password_prompt():
            return self._sessions.find(request) or await self._logins.identify(request)

    async def monitor(self, request: Request) -> Identity:
        return _site_wide(await self.monitor_scope(request))

    async def admin(self, request: Request) -> Identity:
        return _site_wide(await self.admin_scope(request))

    async def login_scope(self, request: Request) -> Scope:
        """For a route that needs no role, and tells users only of themselves."""
        return Scope(self._broker, await self.identify(request))

    async def monitor_scope(self, request: Request) -> Scope:
        return Scope(self._broker, check_monitor(await self.identify(request)))

    async def admin_scope(self, request: Request) -> Scope:
        who = await self.identify(request)
        if not who.may_administer:
            raise Failure(403, "denied", f"the user {who.user!r} needs the role `admin` for this")
        return Scope(self._broker, who)


def _site_wide(scope: Scope) -> Identity:
    scope.check_site()
    return scope.who


def check_monitor(who: Identity) -> Identity:
    if not who.may_monitor:
        raise Failure(403, "denied", f"the user {who.user!r} needs the role `admin` or `monitor` for this")
    return who
