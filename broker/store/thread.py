"""The thread on which a store waits for its disk. An executor's futures and locks would cost as much as a commit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class StoreThread:
    """Does one piece of work at a time, in order. Work goes on if whoever waits for it is cancelled."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._work: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._is_stopped = False
        threading.Thread(target=self._serve, name="store", daemon=True).start()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        if self._is_stopped:
            raise RuntimeError("the store is closed")
        done: asyncio.Future[T] = self._loop.create_future()
        self._work.put((work, done))
        return done

    def stop(self) -> None:
        self._is_stopped = True
        self._work.put(None)

    def _serve(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        """A call of its own, so that nothing of the work is kept while the thread waits."""
        item = self._work.get()
        if item is None:
            return False
        work, done = item
        result = error = None
        try:
            result = work()
        except Exception as failure:
            error = failure
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(_finish, done, result, error)
        return True


def _finish(done: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
    if done.done():
        return
    if error is None:
        done.set_result(result)
    else:
        done.set_exception(error)
