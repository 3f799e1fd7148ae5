"""What the requests of one listener share: the room for bodies, the wait for a commit, and the shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final, TypeVar

from fastapi import Request
from starlette.types import Receive

from adapters.http.errors import Failure, decode_json
from adapters.http.urls import header
from adapters.transport.connections import CloseReason, Connections

T = TypeVar("T")

_MIB: Final = 1 << 20
# The server has buffered this much before a route can refuse it, so refusing would save nothing.
_ALWAYS_FITS: Final = 64 << 10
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
        self.taken = 0  # by the bodies under way
        self._sleepers: set[asyncio.Event] = set()
        self._commits: set[asyncio.Future[bool]] = set()
        connections.all.add(self)

    @property
    def batch_size(self) -> int:
        return max(self.broker.limits.message_size, 16 * _MIB) * 3 // 2  # the largest message fits, in base64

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

    def check_size(self, size: int, more: int, limit: int, what: str) -> None:
        if size > limit:
            raise Failure(413, "too_large", f"{what} is larger than the limit of {limit} bytes")
        if size > _ALWAYS_FITS and self.taken + more > max(self.broker.limits.memory // 8, self.batch_size, limit):
            raise Failure(503, "busy", "too many large requests are under way; send this one again shortly")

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
        self._taken = 0

    async def __aenter__(self) -> bytes:
        limits, limit, what = self._limits, self._limit, self._what
        announced = int(header(self._request, b"content-length") or 0)
        limits.check_size(announced, announced, limit, what)
        received = bytearray()
        try:
            while True:
                event = await self._request.receive()
                if event["type"] != "http.request":
                    raise Failure(400, "invalid", "the request ended before its body did")
                chunk: bytes = event["body"]
                limits.check_size(len(received) + len(chunk), len(chunk), limit, what)
                if limit > _ALWAYS_FITS:
                    self._taken += len(chunk)
                    limits.taken += len(chunk)
                if not event["more_body"] and not received:
                    return chunk
                received += chunk
                if not event["more_body"]:
                    return bytes(received)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._limits.taken -= self._taken
