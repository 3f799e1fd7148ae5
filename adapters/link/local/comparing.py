"""The questions by which a federated source finds out which retained values its destination lacks."""

import asyncio
from collections.abc import Callable

from adapters.link.control import Control, RetainedAnswer, RetainedDigest, RetainedOffer
from broker.api import Departures, Offer


class Comparing:
    """Runs one comparison at a time, and matches answers to its questions."""

    def __init__(self, departures: Departures, send: Callable[[Control], None]) -> None:
        self._departures = departures
        self._send = send
        self._task: asyncio.Task[None] | None = None
        self._number = 0
        self._answer: asyncio.Future[RetainedAnswer] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, ended: Callable[[], None]) -> None:
        self._task = self._departures.send_newer_retained(self)
        self._task.add_done_callback(lambda task: None if task.cancelled() else ended())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def receive(self, answer: RetainedAnswer) -> None:
        if self._answer is not None and not self._answer.done() and answer.number == self._number:
            self._answer.set_result(answer)

    async def differs(self, first: bytes, last: bytes, digest: int) -> bool:
        return (await self._ask(RetainedDigest(self._number + 1, first, last, digest))).differs

    async def lacking(self, offer: Offer) -> list[int]:
        return (await self._ask(RetainedOffer(self._number + 1, offer))).lacking

    async def _ask(self, question: RetainedDigest | RetainedOffer) -> RetainedAnswer:
        answer: asyncio.Future[RetainedAnswer] = asyncio.get_running_loop().create_future()
        self._number, self._answer = question.number, answer
        # Not from the core's task, where an error of the link would end the process.
        asyncio.get_running_loop().call_soon(lambda: None if answer.done() else self._send(question))
        return await answer
