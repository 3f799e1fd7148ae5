"""The thread on which a store waits for its disk. An executor's futures and locks would cost as much as a commit."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Work = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]


class StoreThread:
    """Does one piece of work at a time, in order. Work goes on if whoever waits for it is cancelled."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: _Work = SimpleQueue()
        self._is_overdue = False
        self.stop = weakref.finalize(self, self._work.put, None)  # a start that is refused closes nothing
        threading.Thread(target=_serve, args=(self._work, loop), name="store", daemon=True).start()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        if not self.stop.alive:
            raise RuntimeError("the store is closed")
        done: asyncio.Future[T] = self._loop.create_future()
        self._work.put((work, done))
        return done

    def run_now(self, work: Callable[[], T], seconds: float) -> T | None:
        """Holds the loop until it is done. None if that takes too long, and then until the thread has caught up."""
        if self._is_overdue:
            return None
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        done = self.run(attempt)
        if wait([outcome], seconds).done:
            return outcome.result()
        self._is_overdue = True
        done.add_done_callback(lambda _: setattr(self, "_is_overdue", False))
        return None


def _serve(queue: _Work, loop: asyncio.AbstractEventLoop) -> None:
    while _do_next(queue, loop):
        pass


def _do_next(queue: _Work, loop: asyncio.AbstractEventLoop) -> bool:
    """A call of its own, so that nothing of the work is kept while the thread waits."""
    item = queue.get()
    if item is None:
        return False
    work, done = item
    result = error = None
    try:
        result = work()
    except Exception as failure:
        error = failure
    with suppress(RuntimeError):  # the loop has ended
        loop.call_soon_threadsafe(_finish, done, result, error)
    return True


def _finish(done: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
    if done.done():
        return
    if error is None:
        done.set_result(result)
    else:
        done.set_exception(error)
