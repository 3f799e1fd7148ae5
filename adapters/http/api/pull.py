"""Pulling from a queue, and settling what was pulled.

Pulled messages stay with their lease until they are settled, or until it runs out and they go back.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Final

from fastapi import Request, Response
from msgspec import Struct

from adapters.http.api.answers import delivery_of, messages_response
from adapters.http.errors import Failure, invalid, json_response, shown
from adapters.http.messages import Delivery
from adapters.http.server.limits import RequestLimits
from adapters.http.server.logins import HttpLogins
from adapters.http.urls import QueryOptions, name_in
from adapters.link.waiting import is_set_within
from broker.api import CancelReason, ConsumeOptions, Entry, Outcome, Session, Subscription
from broker.model.errors import Reason, Refused

MAX_MESSAGES: Final = 1000
MAX_WAIT_SECONDS: Final = 300
LEASE_SECONDS: Final = 30
MAX_LEASE_SECONDS: Final = 12 * 3600
_MIN_LEASE_SECONDS: Final = 0.1
_MAX_REQUEST: Final = 256 << 10
_POLL_SECONDS: Final = 0.1
# What the objects around one lease take.
_LEASE_COST: Final = 3000


class Pulled(Struct):
    """`lease` is null if no message came."""

    lease: str | None
    messages: list[Delivery]


class Ack(Struct, forbid_unknown_fields=True):
    """Names single messages by their `receipts`, or all that a `lease` still holds."""

    receipts: list[str] = []
    lease: str | None = None


class Nack(Ack):
    """Names messages as an ack does. Without `requeue` they are dead-lettered, or else dropped."""

    requeue: bool = True


class Extension(Struct, forbid_unknown_fields=True):
    """The lease then runs out `seconds` from now."""

    lease: str
    seconds: float = LEASE_SECONDS


class Settled(Struct):
    settled: int


class Lease:
    """The messages of one pull, held for its client."""

    def __init__(self, session: Session, queue: str, subscription: Subscription) -> None:
        self.name = secrets.token_hex(12)
        self.session = session
        self.place = (session.vhost_name, queue)
        self.subscription = subscription
        self.cost = 0  # as last counted in `Leases`
        self.timer: asyncio.TimerHandle | None = None

    def receipt(self, serial: int) -> str:
        return f"{self.name}.{serial}"


class Leases:
    """A listener's leases by name, and the memory that those of each queue take."""

    def __init__(self) -> None:
        self._by_name: dict[str, Lease] = {}
        self._costs: Counter[tuple[str, str]] = Counter()

    def cost(self, session: Session, queue: str) -> int:
        return self._costs[session.vhost_name, queue]

    def grant(self, session: Session, queue: str, subscription: Subscription, seconds: float) -> Lease:
        """The lease takes over the session, and closes it at its end."""
        session.login.detach()
        lease = Lease(session, queue, subscription)
        self._by_name[lease.name] = lease
        self._set_cost(lease, subscription.cost + _LEASE_COST)
        self.extend(lease, seconds)
        return lease

    def find(self, name: str, asker: Session, queue: str) -> Lease | None:
        lease = self._by_name.get(name)
        if lease is None or lease.place != (asker.vhost_name, queue) or not lease.subscription.held:
            return None
        return lease if lease.session.identity.user == asker.identity.user else None

    def extend(self, lease: Lease, seconds: float) -> None:
        if lease.timer is not None:
            lease.timer.cancel()
        lease.timer = asyncio.get_running_loop().call_later(seconds, self._end, lease)

    def settle(self, lease: Lease, serials: Iterable[int], how: Outcome) -> None:
        lease.subscription.settle(serials, how)
        if lease.subscription.held:
            self._set_cost(lease, lease.subscription.cost + _LEASE_COST)
        else:
            self._end(lease)

    def _end(self, lease: Lease) -> None:
        if lease.timer is not None:
            lease.timer.cancel()
        del self._by_name[lease.name]
        self._set_cost(lease, 0)
        lease.session.close()

    def _set_cost(self, lease: Lease, cost: int) -> None:
        self._costs[lease.place] += cost - lease.cost
        lease.cost = cost
        if not self._costs[lease.place]:
            del self._costs[lease.place]


class Pulling:
    """The handlers of the routes that pull and settle."""

    def __init__(self, limits: RequestLimits, logins: HttpLogins) -> None:
        self._limits = limits
        self._logins = logins
        self._leases = Leases()

    async def pull(self, request: Request) -> Response:
        queue, options = name_in(request, "queue"), QueryOptions(request, ("max", "wait", "lease", "vhost"))
        with ExitStack() as unless_leased:
            session = await self._logins.connect(request, options.text("vhost"))
            unless_leased.callback(session.close)
            given = await self._limits.read(request, dict[str, str | int | float], _MAX_REQUEST, b"{}")
            for name, value in given.items():
                if name == "vhost":
                    raise invalid("`vhost` belongs in the query")
                options.add(name, str(value))
            most, wait = options.number("max", 1, 1, MAX_MESSAGES), options.seconds("wait", 0, 0, MAX_WAIT_SECONDS)
            seconds = options.seconds("lease", LEASE_SECONDS, _MIN_LEASE_SECONDS, MAX_LEASE_SECONDS)
            self._check_room(session, queue)
            poll = _Poll(session, queue, most)
            session.login.on_expiry = poll.wake.set
            with self._limits.watch(request.receive, poll.wake) as has_left:
                subscription = await poll.run(wait, lambda: has_left() or self._limits.is_stopping)
                if subscription is not None and (has_left() or self._limits.is_stopping):
                    subscription.settle(list(subscription.held), Outcome.RELEASED)
            session.login.check_current()
            if subscription is None or not subscription.held:
                self._limits.check_running()
                return json_response(Pulled(None, []))
            lease = self._leases.grant(session, queue, subscription, seconds)
            entries = [entry for entry in poll.entries if entry.serial in subscription.held]
            unless_leased.pop_all()
        deliveries, bodies = [_leased(lease, entry) for entry in entries], [entry.message.body for entry in entries]
        poll.entries = []  # the lease leads here, and must not keep them from being paged out
        return messages_response(self._limits.connections.output, Pulled(lease.name, deliveries), deliveries, bodies)

    async def ack(self, request: Request) -> Response:
        with closing(await self._connect(request)) as session:
            ack = await self._limits.read(request, Ack, _MAX_REQUEST)
            return await self._settle(session, name_in(request, "queue"), ack, Outcome.ACCEPTED)

    async def nack(self, request: Request) -> Response:
        with closing(await self._connect(request)) as session:
            nack = await self._limits.read(request, Nack, _MAX_REQUEST)
            how = Outcome.MODIFIED if nack.requeue else Outcome.REJECTED
            return await self._settle(session, name_in(request, "queue"), nack, how)

    async def extend(self, request: Request) -> Response:
        with closing(await self._connect(request)) as session:
            extension = await self._limits.read(request, Extension, _MAX_REQUEST)
            if not _MIN_LEASE_SECONDS <= extension.seconds <= MAX_LEASE_SECONDS:
                raise invalid(f"`seconds` must be from {_MIN_LEASE_SECONDS} to {MAX_LEASE_SECONDS}")
            self._leases.extend(self._lease(extension.lease, session, name_in(request, "queue")), extension.seconds)
        return json_response(extension)

    async def _connect(self, request: Request) -> Session:
        return await self._logins.connect(request, QueryOptions(request, ("vhost",)).text("vhost"))

    def _check_room(self, session: Session, queue: str) -> None:
        """All who pull from one queue may hold as much as one consumer, or they could fill the memory."""
        self._limits.check_running()
        if self._leases.cost(session, queue) >= self._limits.broker.backpressure.consumer_allowance():
            raise Failure(429, "leased", f"too much of queue {shown(queue)} is leased; ack or nack some of it first")

    def _lease(self, name: str, session: Session, queue: str) -> Lease:
        lease = self._leases.find(name, session, queue)
        if lease is None:
            cause = "it ran out, was settled already, or is from another queue, user or run of the site"
            raise Failure(410, "lease_gone", f"there is no lease {shown(name)}: {cause}")
        return lease

    async def _settle(self, session: Session, queue: str, named: Ack, how: Outcome) -> Response:
        if (named.lease is None) == (not named.receipts):
            raise invalid("give one of `receipts` and `lease`")
        found: dict[Lease, list[int]] = {}
        gone: list[str] = []
        if named.lease is not None:
            whole = self._lease(named.lease, session, queue)
            found[whole] = list(whole.subscription.held)
        for receipt in dict.fromkeys(named.receipts):
            name, _, digits = receipt.partition(".")
            lease = self._leases.find(name, session, queue)
            serial = int(digits) if digits.isdecimal() and len(digits) <= 20 else -1
            if lease is not None and serial in lease.subscription.held and receipt == lease.receipt(serial):
                found.setdefault(lease, []).append(serial)
            else:
                gone.append(receipt)
        for lease, serials in found.items():
            self._leases.settle(lease, serials, how)
        await self._limits.stored()
        settled = sum(map(len, found.values()))
        if gone:
            cause = "the receipts in `gone` ran out or were settled already; a message whose lease ran out comes again"
            raise Failure(410, "lease_gone", cause, settled=settled, gone=gone)
        return json_response(Settled(settled))


def _leased(lease: Lease, entry: Entry) -> Delivery:
    delivery = delivery_of(entry.message)
    delivery.receipt, delivery.redelivered = lease.receipt(entry.serial), entry.redelivered
    delivery.deliveries = entry.count + 1
    return delivery


class _Poll:
    """One pull's wait for its first messages."""

    def __init__(self, session: Session, queue: str, most: int) -> None:
        self.wake = asyncio.Event()
        self.entries: list[Entry] = []  # as they were handed over, since the subscription's own may be paged out
        self._session = session
        self._queue = queue
        self._most = most
        self._subscription: Subscription | None = None

    async def run(self, seconds: float, must_end: Callable[[], bool]) -> Subscription | None:
        settings = self._session.inspect_queue(self._queue).settings
        if settings.single_consumer:
            # Only a consumer waits its turn, and it keeps the turn for as long as the lease lasts.
            return await self._consume(max(seconds, _POLL_SECONDS))
        now = asyncio.get_running_loop().time
        deadline = now() + seconds
        while True:
            subscription, self.entries, _ = await self._session.get(self._queue, ConsumeOptions(), self._most)
            left = deadline - now()
            if self.entries or left <= 0 or must_end():
                return subscription
            # The end of a consumer would delete an auto-delete queue, so such a queue is asked again and again.
            if not settings.auto_delete:
                subscription = await self._consume(left)
                subscription.cancel()
                return subscription
            await self._sleep(min(left, _POLL_SECONDS))

    async def _consume(self, seconds: float) -> Subscription:
        self._subscription = self._session.subscribe(self._queue, self, ConsumeOptions(prefetch=self._most))
        await self._sleep(seconds)
        self._subscription.pause()
        if not self._session.has_queue(self._queue):
            raise Refused(Reason.NOT_FOUND, f"the queue {shown(self._queue)} was deleted")
        return self._subscription

    async def _sleep(self, seconds: float) -> None:
        await is_set_within(self.wake, seconds)

    # For the core

    def deliver(self, entries: list[Entry]) -> None:
        self.entries += entries
        if self._subscription is not None:
            self._subscription.pause()
        self.wake.set()

    def ended(self, why: CancelReason) -> None:
        self.wake.set()
