"""The broker: opens the store, admits sessions and keeps time."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import Final, Self, TypeVar

from msgspec.structs import replace

from broker.access.authorizer import UserState
from broker.model.clock import Clock
from broker.model.errors import Reason, Refused
from broker.model.identity import Credentials, Identity, IdentityProvider
from broker.model.settings import DedupSettings, Limits
from broker.model.stream_settings import StreamLimits
from broker.restore import restore
from broker.routing.vhost import Vhost
from broker.runtime.backpressure import Holder
from broker.runtime.context import Context
from broker.runtime.trace_log import LinkTrace
from broker.runtime.turnstile import Turnstile
from broker.session.admin_session import AdminSession
from broker.session.link_session import LinkSession
from broker.session.login import Login
from broker.session.merging import merge
from broker.session.session import Session
from broker.session.stream_consumers import ConsumerGroups
from broker.store import Store, StoreError
from broker.store.compaction import keep_store_small
from broker.store.dedup import DedupWindow
from broker.store.scratch import Scratch, delete_scratch
from broker.store.snapshot import Snapshot

log = logging.getLogger("crossdock.broker")

_TICK_SECONDS: Final = 0.25
_TICKS_PER_REPORT: Final = 40
_CLOCK_STEP_MS: Final = 5000
_COMMITS_IN_A_SLICE: Final = 4  # of a snapshot

_S = TypeVar("_S", bound=Session)


class Broker:
    """One site's core: its vhosts, its store and its sessions."""

    def __init__(self, context: Context, vhosts: Collection[str], authenticator: IdentityProvider) -> None:
        self.site = context.site
        self.limits = context.limits
        self.clock = context.clock
        self.started_at = context.clock.now()
        self.backpressure = context.backpressure
        self.workload = context.workload
        self.turnstile = Turnstile()
        self.drops = context.drops
        self.store_id = context.journal.state.store_id
        # Resolves when the store can no longer be trusted. Nothing more is confirmed then, and the process must end.
        self.failure = context.journal.failure
        self.is_stored = context.journal.store.status().kind != "memory"  # what it confirms outlasts the process
        self._context = context  # like `_vhosts`, it is read by broker.inspect, and by nothing outside the core
        self._authenticator = authenticator
        # A client may hold its identity between login and admission, across a change of users.
        self.review: Callable[[Identity], Identity] = lambda who: who
        self.served = set(vhosts)  # a vhost that left the route file keeps its messages, but admits nobody
        self._vhosts: dict[str, Vhost] = {}
        self.sessions: set[Session] = set()
        self.limit_watchers: set[Callable[[], None]] = set()  # called when `limits` is replaced
        self._connected: set[Login] = set()  # those that count toward `limits.connections`
        self._user_states: dict[str, UserState] = {}
        self.backpressure.disk_shares.holders = self._places

    @classmethod
    async def open(
        cls,
        store: Store,
        site: str,
        limits: Limits,
        vhosts: Collection[str],
        authenticator: IdentityProvider,
        rename: bool = False,
        clock: Clock | None = None,
        stream_limits: StreamLimits | None = None,
    ) -> Self:
        """Read the store. Once the route file is applied, call `start`."""
        context = Context(store, site, limits, clock or Clock(), stream_limits or StreamLimits())
        state = context.journal.state
        if state.site != site and not rename:
            raise StoreError(
                f"the store belongs to the site {state.site!r}, not {site!r}; if the site has a new name, "
                "run once with --rename-site"
            )
        if state.site == site and rename:
            log.warning("--rename-site renamed nothing: the store is new, or has the name %s already", site)
        state.site = site
        delete_scratch(context.journal)
        broker = cls(context, vhosts, authenticator)
        await restore(context, broker._vhost)
        return broker

    def start(self) -> None:
        context = self._context
        context.dedup.drop_unopened()
        context.journal.save_state()
        context.has_started, now = True, context.clock.now()
        for vhost in self._vhosts.values():
            for queue in vhost.queues.values():
                queue.last_used = now  # no client could have used it sooner
                if queue.backlog.count:
                    queue.set_alarm()
        self.backpressure.check()
        context.spawn(self._keep_time())
        context.spawn(keep_store_small(context.pages))

    async def close(self) -> None:
        for session in list(self.sessions):
            session.close()
        for vhost in self._vhosts.values():
            vhost.close()
        self.drops.report()
        await self._context.close()

    def fail(self, error: Exception) -> None:
        """For an error that leaves the core in doubt. It resolves `failure`."""
        self._context.journal.fail(error)

    def snapshot(self) -> Snapshot:
        """For a backup."""
        return Snapshot(self._context.journal, _COMMITS_IN_A_SLICE * self.backpressure.commit_bytes)

    def serve(self, vhosts: Collection[str]) -> None:
        """From now on only these admit clients."""
        self.served = set(vhosts)
        for name in vhosts:
            self._vhost(name)

    def set_limits(self, limits: Limits) -> None:
        self.limits = self._context.limits = limits
        for session in self.sessions:
            session.max_message_size = limits.message_size
        for vhost in self._vhosts.values():
            vhost.reapply_settings()
        self.backpressure.set_limits(limits)
        self.backpressure.check()
        for watcher in list(self.limit_watchers):
            watcher()

    # Sessions

    async def identify(self, credentials: Credentials) -> Identity:
        return await self._authenticator.identify(credentials)

    def connect(self, who: Identity, vhost: str, client: str = "") -> Session:
        """`client` is what `{client}` stands for in the user's grants."""
        return self._open(Session, vhost, self._admit(who, vhost, client, False))

    def connect_link(self, who: Identity, vhost: str, site: str) -> LinkSession:
        return self._open(LinkSession, vhost, self._admit(who, vhost, site, True))

    def connect_site(self, vhost: str) -> LinkSession:
        """A session with every right, for the site's own links and for what it does in place of absent clients."""
        login = Login(self.clock, self._vhost(vhost), UserState(), Identity(""), "", False, set())
        return self._open(LinkSession, vhost, login)

    def admin(self, vhost: str) -> AdminSession:
        """The vhost is made if it is new, though it admits nobody until it is served."""
        return AdminSession(self._context, self._vhost(vhost))

    def admins(self) -> list[AdminSession]:
        """One for each vhost, also for those that admit nobody."""
        return [self.admin(name) for name in self._vhosts]

    async def log_in(self, credentials: Credentials, default_vhost: str, client: str = "") -> Session:
        """For a protocol with no field for the vhost, where the user name may be `vhost:user`."""
        vhost, colon, user = (credentials.user or "").rpartition(":")
        if colon and vhost in self.served:
            return self.connect(await self.identify(replace(credentials, user=user)), vhost, client)
        return self.connect(await self.identify(credentials), default_vhost, client)

    # What adapters and links keep in the store

    def recall(self, kind: str) -> dict[bytes, bytes]:
        """What an earlier run remembered. It is handed out once."""
        return self._context.records.take(kind)

    def remember(self, kind: str, key: bytes, encode: Callable[[], bytes | None]) -> None:
        """Store what `encode` returns just before the next commit, as part of it. None deletes the record."""
        self._context.records.put_later(kind, key, encode)

    async def merge_queues(self, pairs: Collection[tuple[str, str]]) -> None:
        """In each vhost that has both of a pair, move the first queue's messages to the end of the second."""
        found = [
            (vhost.queues[source], vhost.queues[target])
            for source, target in pairs
            for vhost in self._vhosts.values()
            if source in vhost.queues and target in vhost.queues
        ]
        await merge(self._context, found)

    def change_dedup(
        self, window: DedupWindow | None, owner: str, settings: DedupSettings | None
    ) -> DedupWindow | None:
        return self._context.dedup.change(window, owner, settings)

    def link_trace(self, vhost: str, link: str) -> LinkTrace:
        return LinkTrace(self._context.trace, vhost, link)

    def consumer_groups(self, kind: str) -> ConsumerGroups:
        """One protocol's consumers of streams, with the durable ones of the last run. Call it once for a kind."""
        return ConsumerGroups(self._context, self._vhosts, kind)

    def after_commit(self, callback: Callable[[], None]) -> None:
        self._context.journal.after_commit(callback)

    async def stored(self) -> None:
        await self._context.journal.committed()

    async def ids_read(self) -> None:
        """Until an obstacle of READING_IDS is worth asking about again."""
        await self._context.dedup.reader.caught_up()

    @property
    def is_disk_full(self) -> bool:
        """So no commit can be made."""
        return self._context.journal.full

    def new_scratch(self) -> Scratch | None:
        """None unless the store has a disk, with room to spare."""
        journal = self._context.journal
        return Scratch(journal) if journal.store.waits_for_disk and not self.backpressure.is_disk_tight else None

    def after_ids_read(self, callback: Callable[[], None]) -> None:
        self._context.dedup.reader.when_read(callback)

    @property
    def uncommitted(self) -> int:
        """The cost of what waits for a commit. Past `backpressure.commit_bytes`, publishers should wait for it."""
        return self._context.journal.pending_bytes

    @property
    def durable_commits(self) -> int:
        """How many commits the store has ever made. A peer that knew of more has seen it go backwards."""
        return self._context.journal.durable_commits

    def _open(self, kind: type[_S], vhost: str, login: Login) -> _S:
        session = kind(self._context, self._vhost(vhost), login, self.sessions.discard)
        self.sessions.add(session)
        return session

    def _admit(self, who: Identity, vhost: str, client: str, is_link: bool) -> Login:
        who = self.review(who)
        if vhost not in self.served:
            raise Refused(Reason.NO_VHOST, f"vhost {vhost!r} not found")
        who.check_vhost(vhost)
        most = self.limits.connections
        if most is not None and len(self._connected) >= most:
            raise Refused(Reason.BUSY, f"the site has reached its limit of {most} connections")
        if who.user not in self._user_states:
            self._user_states[who.user] = UserState()
        user_state = self._user_states[who.user]
        return Login(self.clock, self._vhost(vhost), user_state, who, client, is_link, self._connected)

    def _vhost(self, name: str) -> Vhost:
        if name not in self._vhosts:
            self._vhosts[name] = Vhost(self._context, name)
        return self._vhosts[name]

    def _places(self) -> list[Holder]:
        places: list[Holder] = [place for vhost in self._vhosts.values() for place in vhost.places()]
        return places + [vhost.retained for vhost in self._vhosts.values()]

    async def _keep_time(self) -> None:
        clock, ticks = self.clock, 0
        before, lead = clock.now(), clock.wall() - clock.now()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._context.journal.store.check()
            now, ticks = clock.now(), ticks + 1
            self.backpressure.set_aside(self._context.dedup.memory)
            self.backpressure.check()
            for vhost in list(self._vhosts.values()):
                vhost.pass_time(now, now - before)
            before = now
            if abs(clock.wall() - now - lead) > _CLOCK_STEP_MS:
                # Stored now, or the next start would take the step for downtime.
                lead = clock.wall() - now
                self._context.journal.save_state()
                for session in self.sessions:
                    session.login.follow_clock()
            if not ticks % 4:
                for session in list(self.sessions):
                    session.check_ack_timeouts(now)
            if not ticks % _TICKS_PER_REPORT:
                self.drops.report()
                self._user_states = {
                    user: each for user, each in self._user_states.items() if not each.can_be_forgotten()
                }
                for vhost in self._vhosts.values():
                    vhost.retained.drop_expired()
