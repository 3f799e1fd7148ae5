"""Copying retained values into a subscription's or a link's queue. A long copy outlasts its session and a restart."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Final

from msgspec import Struct, msgpack
from msgspec.structs import replace

from broker.queues.queue import Queue
from broker.routing.publish import PublishPipeline, PublishResult
from broker.routing.retained import Retained
from broker.routing.retained_search import KeyCheck, RetainedSearch
from broker.runtime.context import Context

_RECORD: Final = "retained copy"
_LOOK_SECONDS: Final = 0.25


class RetainedCopy(Struct, frozen=True):
    """What to copy. The queue must get the live messages of the same patterns."""

    name: bytes  # it takes the place of the queue's unfinished copy of this name
    patterns: tuple[bytes, ...]
    is_subscriber: bool = False  # see `RetainedSearch`
    hidden: tuple[bytes, ...] = ()  # keys that begin so are left out
    exchange: str = ""  # the copies name this one instead of their own
    with_clears: bool = False
    is_new_attempt: bool = False  # so no dedup stops them


class RetainedCopies:
    """One vhost's unfinished copies. Those into one queue are made in turn."""

    def __init__(self, context: Context, retained: Retained, pipeline: PublishPipeline) -> None:
        self._context = context
        self._retained = retained
        self._pipeline = pipeline
        self._unfinished: dict[Queue, dict[bytes, tuple[RetainedCopy, RetainedSearch]]] = {}
        retained.filling = self._unfinished

    def begin(self, queue: Queue, copy: RetainedCopy, allows: KeyCheck | None) -> None:
        """What is at hand is copied in this step. `allows` ends with the process, but deliveries are checked too."""
        self.cancel(queue, copy.name)
        search = self._search(copy, allows)
        self._copy_part(queue, copy, search)
        if not search.is_done:
            self._add(queue, copy, search)
            self._save(queue, copy.name)

    def resume(self, queue: Queue, copy: RetainedCopy, position: bytes, number: int) -> None:
        self._add(queue, copy, self._search(copy, None, position, number))

    def cancel(self, queue: Queue, name: bytes) -> None:
        if (found := self._unfinished.get(queue, {}).pop(name, None)) is not None:
            found[1].close()
            self._save(queue, name)

    def _search(
        self, copy: RetainedCopy, allows: KeyCheck | None, position: bytes = b"", number: int = 0
    ) -> RetainedSearch:
        return RetainedSearch(
            self._retained,
            copy.patterns,
            lambda key: not key.startswith(copy.hidden) and (allows is None or allows(key)),
            is_subscriber=copy.is_subscriber,
            with_clears=copy.with_clears,
            position=position,
            number=number,
        )

    def _add(self, queue: Queue, copy: RetainedCopy, search: RetainedSearch) -> None:
        if queue not in self._unfinished:
            self._unfinished[queue] = {}
            self._context.spawn(self._fill(queue))
        self._unfinished[queue][copy.name] = copy, search

    async def _fill(self, queue: Queue) -> None:
        copies = self._unfinished[queue]
        while copies:
            await wait_for_room(self._context, queue)
            due = deque(copies.values())
            while due:
                copy, search = due[0]
                if not queue.is_deleted:
                    await search.load()
                if queue.is_deleted:
                    search.close()
                count = self._copy_part(queue, copy, search)
                if search.is_done:
                    due.popleft()
                    if copies.get(copy.name) == (copy, search):
                        del copies[copy.name]
                if count or search.is_done:
                    self._save(queue, copy.name)
                if count:
                    await wait_for_room(self._context, queue)
        del self._unfinished[queue]

    def _copy_part(self, queue: Queue, copy: RetainedCopy, search: RetainedSearch) -> int:
        messages, state = search.take(), self._context.journal.state
        for message in messages:
            if copy.exchange:
                message = replace(message, exchange=copy.exchange)
            if copy.is_new_attempt:
                message = replace(message, attempt=state.last_serial + 1)
            if self._pipeline.enqueue(queue, message, False, False) is PublishResult.REFUSED:
                self._context.drops.count("refused", queue.place)
        return len(messages)

    def _save(self, queue: Queue, name: bytes) -> None:
        """In the commit that has the part, so that a restart neither skips a value nor repeats one."""

        def encode() -> bytes | None:
            found = self._unfinished.get(queue, {}).get(name)
            return found and msgpack.encode((found[0], found[1].position, found[1].number))

        if queue.is_durable:
            self._context.records.put_later(
                _RECORD, msgpack.encode((self._retained.index.vhost, queue.number, name)), encode
            )


async def wait_for_room(context: Context, queue: Queue) -> None:
    """Between the parts that go into a queue, so that they cannot pile up in memory or fill a low disk."""
    room = context.backpressure
    await context.journal.committed()
    while not queue.is_deleted and (room.links_blocked or room.disk_shares.obstacle([queue], True)):
        await asyncio.sleep(_LOOK_SECONDS)


def restore_copies(context: Context, of_vhost: Callable[[str], tuple[RetainedCopies, Iterable[Queue]]]) -> None:
    """A record names its queue by number, which a new name leaves as it is."""
    by_number: dict[str, dict[int, Queue]] = {}
    for key, progress in context.records.take_decoded(_RECORD, tuple[str, int, bytes], tuple[RetainedCopy, bytes, int]):
        vhost, number, _ = key
        copies, queues = of_vhost(vhost)
        if vhost not in by_number:
            by_number[vhost] = {queue.number: queue for queue in queues}
        if number in by_number[vhost]:
            copies.resume(by_number[vhost][number], *progress)
        else:
            context.records.put(_RECORD, msgpack.encode(key), None)
