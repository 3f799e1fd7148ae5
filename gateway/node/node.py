"""One node of a site: gets the store, starts its parts in order, and stops them in reverse."""

import asyncio
import gc
import logging
import signal
import time
from contextlib import AsyncExitStack
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Final, cast

from adapters.kinds import kind_of
from adapters.mqtt.server.server import MqttServer
from adapters.transport.certificates import BadCertificate
from adapters.transport.connections import Connections
from broker.api import Broker
from broker.model.errors import Refused
from broker.store import Deposed, Store, StoreError
from broker.store.postgres.settings import Database
from gateway.auth.authenticator import Authenticator
from gateway.auth.dashboard_sessions import DashboardSessions
from gateway.auth.errors import BadSetting
from gateway.links.manager import Links
from gateway.links.plan import LinkPlan
from gateway.links.renames import Renames
from gateway.listeners.manager import Listeners, MakeWeb, make_servers
from gateway.listeners.sockets import CannotListen, PendingListeners, describe, tls_acceptor
from gateway.node.memory_gauge import watch_memory
from gateway.node.open_store import RunOptions, acquire, mark_owner
from gateway.node.tuning import tune_process
from gateway.observe.health.monitor import Health
from gateway.observe.history import Sampler
from gateway.reload.declare import Leftovers, declare
from gateway.reload.reloader import Reloader
from gateway.routes.inputs import Inputs
from gateway.routes.model import AppliedRoutes, Protocol, RouteFileStatus, Routes

log = logging.getLogger("crossdock")

_fixed: Final = attrgetter("site", "store", "encryption")  # what only a restart may change


class SiteError(Exception):
    """The site cannot start, or cannot go on. The text is for the operator."""


class Node:
    """One process of a site, which is either active or a standby."""

    def __init__(self, options: RunOptions, routes: Routes, inputs: Inputs) -> None:
        self._options = options
        self._routes = routes
        self._inputs = inputs
        self._reloader: Reloader | None = None  # while this node is the active one
        self._owes_reload = False

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        while not stop.is_set():
            try:
                async with AsyncExitStack() as parts:
                    await self._serve(stop, parts)
            except Deposed as cause:
                log.warning("%s; this node has dropped its clients, and stands by", cause)
            except (BadCertificate, BadSetting, CannotListen, Refused, StoreError) as error:
                raise SiteError(error) from None

    def _reload(self) -> None:
        self._owes_reload = self._reloader is None
        if self._reloader is not None:
            self._reloader.request()

    async def _serve(self, stop: asyncio.Event, parts: AsyncExitStack) -> None:
        options = self._options
        pending, authenticator = self._prepare(parts)
        if not options.standby and not isinstance(self._routes.store, Database):
            pending.bind_all()  # a taken port is the likelier mistake, and no store should be made for it
        store = await acquire(pending, options, stop)
        if store is None:
            return
        parts.callback(gc.enable)
        gc.disable()  # a start makes very many objects, which last; `tune_process` ends this
        try:
            if self._catch_up():
                pending.abandon()
                pending, authenticator = self._prepare(parts)
                pending.bind_all()
            routes = self._routes
            broker = await Broker.open(store, routes.site, routes.limits, routes.vhosts, authenticator, options.rename)
        except BaseException:
            store.close()
            raise
        parts.push_async_callback(broker.close)
        if isinstance(routes.store, Path):
            mark_owner(routes.store, options.file)
        applied, reloader = await self._start(broker, store, authenticator, pending, parts)
        parts.callback(tune_process(broker))
        parts.callback(watch_memory(broker))
        listening = ", ".join(describe(each) + " with TLS" * bool(each.tls) for each in routes.listeners)
        log.info("site %s is ready: %s", routes.site, listening or "no listeners")
        self._reloader = reloader
        if self._owes_reload:
            self._reload()
        if options.watch:
            parts.callback(asyncio.create_task(reloader.watch()).cancel)
        await _until_either(stop, broker.failure)
        self._reloader, self._routes, self._inputs = None, applied.routes, reloader.inputs
        if broker.failure.done():
            raise _reason_to_stop(broker.failure.result())
        log.info("site %s is stopping", routes.site)

    def _prepare(self, parts: AsyncExitStack) -> tuple[PendingListeners, Authenticator]:
        routes = self._routes
        pending = PendingListeners(
            routes, acceptors={each: tls_acceptor(each, routes) for each in routes.listeners if each.tls}
        )
        parts.callback(pending.abandon)
        return pending, Authenticator(routes)

    def _catch_up(self) -> bool:
        """A standby may have waited through reloads. Starting on its older file would unbind the newer links."""
        if self._inputs.look() == self._inputs.as_read:
            return False
        from gateway.routes import loader  # a site starts without it

        old, report = self._routes, loader.check(self._options.file)
        new = report.routes
        if new is None or _fixed(new) != _fixed(old) or (new.is_open and not old.is_open):
            self._owes_reload = True  # which will say what is wrong
            return False
        self._routes, self._inputs = new, report.inputs
        return True

    async def _start(
        self,
        broker: Broker,
        store: Store,
        authenticator: Authenticator,
        pending: PendingListeners,
        parts: AsyncExitStack,
    ) -> tuple[AppliedRoutes, Reloader]:
        routes, options = self._routes, self._options
        declare(broker, routes)
        renames = Renames(broker)
        await renames.prepare(renames.plan(routes))
        links = Links(broker, routes, renames=renames)
        servers = make_servers(broker)
        authenticator.attach(broker, cast(MqttServer, servers[Protocol.MQTT]).end_sessions)
        broker.start()
        for server in servers.values():
            parts.callback(server.close)
        connections = Connections(broker)
        applied, leftovers = (
            AppliedRoutes(routes, RouteFileStatus(options.file, time.time())),
            Leftovers(broker, links.plan),
        )
        await leftovers.follow()
        sessions = DashboardSessions(broker, authenticator.review)

        @cache
        def web_maker() -> MakeWeb:
            """For the first HTTP listener, by when all the parts below exist."""
            from adapters.http.server.limits import RequestLimits
            from gateway.admin.site import Site
            from gateway.node.http_app import make_web

            limits = RequestLimits(connections)
            site = Site(applied, broker, authenticator, sessions, links, reloader, leftovers, health, sampler, limits)
            return partial(make_web, site)

        listeners = Listeners(connections, servers, lambda *given: web_maker()(*given), options.file)
        reloader: Reloader = Reloader(
            applied, self._inputs, broker, authenticator, sessions, links, listeners, leftovers, _load_for
        )
        health, sampler = Health(broker, store, connections, links, applied, leftovers), Sampler(broker, links, applied)
        parts.callback(health.stop)  # after the links, whose ends may count drops as they close
        parts.push_async_callback(listeners.close)
        parts.push_async_callback(connections.close)
        parts.push_async_callback(links.close)
        parts.callback(listeners.stop_accepting)
        parts.push_async_callback(reloader.close)
        await listeners.switch(pending)
        links.start()
        sampler.start()
        parts.callback(sampler.stop)
        health.start()
        return applied, reloader


def _load_for(routes: Routes, links: LinkPlan) -> None:
    """Imports what these routes may be the first to need. A reload calls it in a thread, so that no client waits."""
    if any(listener.protocol is Protocol.HTTP for listener in routes.listeners):
        import_module("gateway.node.http_app")
    for kind in {kind_of(remote) for remote in links.remotes.values()}:
        if not kind.is_site:
            resolve_name(kind.connector)


async def _until_either(stop: asyncio.Event, failure: asyncio.Future[Exception]) -> None:
    stopping: asyncio.Future[Any] = asyncio.create_task(stop.wait())
    await asyncio.wait([stopping, failure], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()


def _reason_to_stop(error: Exception) -> Exception:
    if isinstance(error, Deposed):
        return error
    if not isinstance(error, StoreError):
        log.error("internal error", exc_info=error)
    return SiteError(f"{error}; the site stops, and what it had not confirmed must be sent again")
