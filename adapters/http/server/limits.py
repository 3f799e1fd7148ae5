"""What the requests of one listener share: the room for bodies, the wait for a commit, and the shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, TypeVar

from fastapi import Request
from starlette.types import Receive

from adapters.http.errors import Failure, decode_json
from adapters.http.urls import header
from adapters.link.waiting import is_set_within
from adapters.transport.connections import CloseReason, Connections
from adapters.transport.input_room import FREE_BYTES, InputShare
from broker.model.settings import usual_message_size

T = TypeVar("T")

_SMALL_LIMIT: Final = 64 << 10
# The server has buffered up to this much of a request that waits for room, so only a few may.
_BUFFERED_BYTES: Final = 320 << 10
_WAIT_SECONDS: Final = 2.0
# Less than the server gives unfinished requests at shutdown.
_LAST_COMMIT_SECONDS: Final = 0.6


def blocked(reason: str, what: str = "a queue or stream on the message's way") -> Failure:
    return Failure(503, "blocked", f"{what} takes no messages for now: {reason}")


class RequestLimits:
    """Bounds the bodies of requests and their waits. It is a member of `Connections` only to hear of the shutdown."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.broker = connections.broker
        self.is_stopping = False
        self._sleepers: set[asyncio.Event] = set()
        self._commits: set[asyncio.Future[bool]] = set()
        connections.all.add(self)

    @property
    def batch_size(self) -> int:
        limits = self.broker.limits
        return max(limits.message_size, usual_message_size(limits.memory)) * 3 // 2  # the largest fits, in base64

    def check_running(self) -> None:
        if self.is_stopping:
            raise Failure(503, "stopping", "the site is shutting down")

    def check_unblocked(self) -> None:
        self.check_running()
        if self.broker.backpressure.blocked:
            raise blocked(self.broker.backpressure.blocked, "the site")

    def body(self, request: Request, limit: int, what: str = "the request") -> "_Body":
        """For `async with`: the request's body, which takes up room until the block ends.

        A route that allows only small bodies takes none, so that a stranger's login cannot crowd out others' requests.
        """
        return _Body(self, request, limit, what)

    async def read(self, request: Request, kind: type[T], limit: int, default: bytes = b"") -> T:
        """The request's JSON body as a `kind`. `default` stands for an empty body."""
        async with self.body(request, limit) as body:
            return decode_json(body or default, kind)

    async def stored(self) -> None:
        """Return once all that was done so far is durable."""
        outcome: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.broker.after_commit(lambda: None if outcome.done() else outcome.set_result(True))
        self._commits.add(outcome)
        try:
            if not await outcome:
                raise Failure(503, "stopping", "the site stopped before it could confirm this; send it again")
        finally:
            self._commits.discard(outcome)

    @contextmanager
    def watch(self, receive: Receive, wake: asyncio.Event) -> Iterator[Callable[[], bool]]:
        """Sets `wake` at shutdown or when the client leaves, and yields a test for whether it has left."""

        async def notice_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            wake.set()

        leaving = asyncio.create_task(notice_leaving())
        self._sleepers.add(wake)
        try:
            yield leaving.done
        finally:
            self._sleepers.discard(wake)
            leaving.cancel()

    def _abandon_commits(self) -> None:
        for outcome in self._commits:
            if not outcome.done():
                outcome.set_result(False)

    # For `Connections`

    def expel(self, reason: CloseReason) -> None:
        self.is_stopping = True
        self.connections.all.discard(self)
        for wake in self._sleepers:
            wake.set()
        asyncio.get_running_loop().call_later(_LAST_COMMIT_SECONDS, self._abandon_commits)

    def wind_down(self) -> None: ...
    def flush(self) -> None: ...
    def backpressure_changed(self) -> None: ...
    def sweep(self, now: float) -> None: ...


class _Body:
    """Not a generator, which the loop would have to keep track of for each request."""

    def __init__(self, limits: RequestLimits, request: Request, limit: int, what: str) -> None:
        self._limits = limits
        self._request = request
        self._limit = limit
        self._what = what
        self._share: InputShare | None = None

    async def __aenter__(self) -> bytes:
        announced = int(header(self._request, b"content-length") or 0)
        received = bytearray()
        try:
            await self._make_room(0, announced)
            while True:
                event = await self._request.receive()
                if event["type"] != "http.request":
                    raise Failure(400, "invalid", "the request ended before its body did")
                chunk: bytes = event["body"]
                size = len(received) + len(chunk)
                await self._make_room(size, max(size, announced), event["more_body"])
                if not event["more_body"] and not received:
                    return chunk
                received += chunk
                if not event["more_body"]:
                    return bytes(received)
        except BaseException:
            received.clear()  # the error's traceback leads here
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._share is not None:
            self._share.close()

    async def _make_room(self, size: int, needed: int, is_more: bool = True) -> None:
        if needed > self._limit:
            raise Failure(413, "too_large", f"{self._what} is larger than the limit of {self._limit} bytes")
        if needed <= FREE_BYTES or self._limit <= _SMALL_LIMIT:
            return
        room = self._limits.connections.input
        share = self._share = self._share or InputShare(room, lambda: None)
        share.update(size, needed)
        if not is_more or share.may_read():
            return
        woken = asyncio.Event()
        share.resume = woken.set
        if len(room.waiting) * _BUFFERED_BYTES > room.size() or not await is_set_within(woken, _WAIT_SECONDS):
            room.was_refused = True
            raise Failure(503, "busy", "too many large requests are under way; send this one again shortly")
