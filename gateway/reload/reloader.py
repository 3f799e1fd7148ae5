"""Applies the route file to the running site, whole or not at all."""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Final

from adapters.link.waiting import serve_clients
from adapters.transport.certificates import BadCertificate
from broker.api import Broker
from gateway.auth.authenticator import Authenticator
from gateway.auth.dashboard_sessions import DashboardSessions
from gateway.auth.errors import BadSetting
from gateway.links.manager import Links
from gateway.links.plan import LinkPlan
from gateway.listeners.manager import Listeners
from gateway.listeners.sockets import CannotListen
from gateway.reload.declare import Leftovers, LinkNeeds, declare
from gateway.reload.plan import Plan, plan, taken_names
from gateway.reload.snapshot import Outline, differences, files_named, outline
from gateway.routes.inputs import Inputs
from gateway.routes.model import AppliedRoutes, Routes
from gateway.routes.problems import printable
from gateway.routes.result import CheckResult
from gateway.routes.units import counted

log = logging.getLogger("crossdock.reload")

_CHANGES_IN_LOG: Final = 50
_WATCH_SECONDS: Final = 0.25


@dataclass(eq=False)
class Reloader:
    """Plans and applies reloads, one at a time."""

    _applied: AppliedRoutes
    inputs: Inputs
    _broker: Broker
    _authenticator: Authenticator
    _sessions: DashboardSessions
    _links: Links
    _listeners: Listeners
    _leftovers: Leftovers
    _load_for: Callable[[Routes, LinkPlan], None]  # imports what they need

    def __post_init__(self) -> None:
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[Plan] | None = None  # one that has not yet read the file
        self._is_closed = False
        for path in files_named(self._applied.routes):
            self.inputs.add(path)

    def request(self) -> "asyncio.Task[Plan]":
        """Starts a reload. All who ask during one reload share the next."""
        if self._next is None:
            self._next = asyncio.create_task(self._reload_in_turn())
        return self._next

    async def preview(self, other: Outline | None) -> Plan:
        """What a reload would do with the site's own file, or with the one given."""
        if other is None:
            return (await self._plan(await asyncio.to_thread(self._read)))[0]
        routes = self._applied.routes
        old = await asyncio.to_thread(outline, routes, self._applied.file.path.parent, other.salt)
        return await plan(self._broker, self._links, self._authenticator.stored, routes, old, other)

    async def watch(self) -> None:
        """Reloads when the files change. It polls, since a network mount or a symlink's target sends no events."""
        seen = self.inputs.as_read
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            before, seen = seen, await asyncio.to_thread(self.inputs.look)
            # Only once they have stood still, or a file would be read while it is half written.
            if seen == before and seen != self.inputs.as_read:
                await asyncio.shield(self.request())

    async def close(self) -> None:
        """A reload under way ends first."""
        self._is_closed = True
        async with self._turn:
            pass

    async def _reload_in_turn(self) -> Plan:
        async with self._turn:
            self._next = None
            if self._is_closed:
                return Plan([], [], ["the site is shutting down"])
            outcome = await self._reload()
            self._record(outcome)
            return outcome

    async def _reload(self) -> Plan:
        report = await asyncio.to_thread(self._read)
        self.inputs = report.inputs
        for path in files_named(report.routes or self._applied.routes):
            self.inputs.add(path)
        # Whatever the file says: a mistake in it must not keep a renewed certificate out.
        stale = self._listeners.reload_certificates(report.routes or self._applied.routes)
        outcome, new = await self._plan(report)
        if report.routes is not None and new is not None and not outcome.errors:
            outcome = replace(outcome, errors=await self._apply(report.routes, new))
        self._authenticator.reload()
        return replace(outcome, warnings=outcome.warnings + stale)

    def _read(self) -> CheckResult:
        """Nearly all that this makes is freed at its end. Each collection before then would stop the loop in vain."""
        from gateway.routes import loader  # a site starts without it

        gc.disable()
        try:
            return loader.check(self._applied.file.path)
        finally:
            gc.enable()

    async def _plan(self, report: CheckResult) -> tuple[Plan, Outline | None]:
        """Also returns the outline of what is new in the file, unless that cannot be used."""
        warnings, routes, folder = list(map(str, report.warnings)), self._applied.routes, self._applied.file.path.parent
        if report.routes is None:
            return Plan([], warnings, list(map(str, report.errors))), None
        old, new = await asyncio.to_thread(differences, routes, report.routes, folder, secrets.token_hex(16))
        found = await plan(self._broker, self._links, self._authenticator.stored, routes, old, new)
        return replace(found, warnings=warnings + found.warnings), new

    async def _apply(self, routes: Routes, new: Outline) -> list[str]:
        """Returns why nothing was changed. All that can fail comes first."""
        link_plan = self._links.renames.plan(routes)
        await asyncio.to_thread(self._load_for, routes, link_plan)
        needs = await asyncio.to_thread(LinkNeeds.of, link_plan)
        try:
            apply_logins = self._authenticator.prepare(routes)
            pending = self._listeners.prepare(routes)
        except (BadCertificate, BadSetting, CannotListen) as error:
            return [str(error)]
        try:
            await self._links.stop_changed(link_plan)
            await serve_clients()
            if errors := list(taken_names(self._broker, new)):  # by a client, while the links stopped
                pending.abandon()
                self._links.take_on(self._links.plan, self._applied.routes.vhosts)
            else:
                self._take_on(routes, link_plan, needs)
                apply_logins()
                self._sessions.sweep()
                await self._listeners.switch(pending)
            await self._links.start_changed()
        except Exception as error:  # the site now follows neither file, and a restart mends that
            self._broker.fail(error)
            return ["internal error; the site stops"]
        self._listeners.dismiss_former()
        await self._leftovers.follow()
        return errors

    def _take_on(self, routes: Routes, link_plan: LinkPlan, needs: LinkNeeds) -> None:
        """One step of the loop, so no message meets a mixture of the two files."""
        self._applied.routes = routes
        if routes.limits != self._broker.limits:
            self._broker.set_limits(routes.limits)
        with ExitStack() as stack:  # what is not declared again in here is the route file's no more
            for admin in self._broker.admins():
                stack.enter_context(admin.replacing_file())
            declare(self._broker, routes)
            self._links.take_on(link_plan, routes.vhosts)
        self._leftovers.needs = needs

    def _record(self, outcome: Plan) -> None:
        file = self._applied.file
        file.errors = tuple(outcome.errors)
        if outcome.errors:
            file.refused += 1
            _log_some(logging.ERROR, outcome.errors)
            log.error("the route file is refused, and the routes from before go on")
            return
        file.applied, file.applied_at = file.applied + 1, time.time()
        _log_some(logging.WARNING, outcome.warnings)
        _log_some(logging.INFO, outcome.changes)
        log.info("the route file is applied: %s", counted(len(outcome.changes), "change"))


def _log_some(level: int, lines: Sequence[object]) -> None:
    for line in lines[:_CHANGES_IN_LOG]:
        log.log(level, "%s", printable(str(line)))
    if len(lines) > _CHANGES_IN_LOG:
        log.log(level, "and %d more", len(lines) - _CHANGES_IN_LOG)
