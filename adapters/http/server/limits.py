"""What the requests of one listener share: the room for bodies, the wait for a commit, and the shutdown."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Final, TypeVar

from fastapi import Request
from starlette.types import Receive

from adapters.http.errors import Failure, decode_json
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
        self._taken = 0  # by the bodies under way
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

    @asynccontextmanager
    async def body(self, request: Request, limit: int, what: str = "the request") -> AsyncIterator[bytes]:
        """The request's body, which takes up room until the block ends.

        A route that allows only small bodies takes none, so that a stranger's login cannot crowd out others' requests.
        """
        announced = int(request.headers.get("content-length", 0))
        self._check_size(announced, announced, limit, what)
        received, taken, has_more = bytearray(), 0, True
        try:
            while has_more:
                event = await request.receive()
                if event["type"] != "http.request":
                    raise Failure(400, "invalid", "the request ended before its body did")
                chunk, has_more = event["body"], event["more_body"]
                self._check_size(len(received) + len(chunk), len(chunk), limit, what)
                received += chunk
                if limit > _ALWAYS_FITS:
                    taken += len(chunk)
                    self._taken += len(chunk)
            whole = bytes(received)
            del received
            yield whole
        finally:
            self._taken -= taken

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

    def _check_size(self, size: int, more: int, limit: int, what: str) -> None:
        if size > limit:
            raise Failure(413, "too_large", f"{what} is larger than the limit of {limit} bytes")
        if size > _ALWAYS_FITS and self._taken + more > max(self.broker.limits.memory // 8, self.batch_size, limit):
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
