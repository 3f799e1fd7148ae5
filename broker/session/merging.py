"""Joins two queues into one, for a link that was renamed after it had run under both names."""

import asyncio
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from broker.model.trace import traced_id
from broker.queues.queue import Queue
from broker.queues.subscription import CancelReason, ConsumeOptions
from broker.routing.vhost import Vhost
from broker.runtime.context import Context
from broker.store.pages import Entry

_CLAIMANT: Final = "merge"
_PAUSE_SECONDS: Final = 0.001


async def merge(context: Context, pairs: Sequence[tuple[Queue, Queue]]) -> None:
    """Move all messages of the first queue of each pair to the end of the second. It returns while all are empty."""
    movers = [_Mover(context, source, target) for source, target in pairs]
    try:
        while sum(mover.move_some() for mover in movers):
            await context.journal.committed()
            await asyncio.sleep(_PAUSE_SECONDS)  # for what is being read from the disk
    finally:
        for mover in movers:
            mover.subscription.close()


async def absorb(context: Context, vhost: Vhost, source: Queue, target: Queue) -> None:
    """Merge a queue that nothing fills or reads into another, and delete it."""
    if (
        source.is_deleted
        or source.consumers.members
        or vhost.edges_to(source)
        or source.name in vhost.federation.downstreams
    ):
        return
    await merge(context, [(source, target)])
    if not source.is_deleted and not source.backlog.count:
        vhost.delete_queue(source)


class _Mover:
    """A claimant, since only such a consumer is given what still waits for its commit."""

    def __init__(self, context: Context, source: Queue, target: Queue) -> None:
        self._context = context
        self._source = source
        self._target = target
        self._taken: list[Entry] = []
        source.release_claims(lambda queue, claimant: True)
        self.subscription = source.subscribe(self, ConsumeOptions(claimant=_CLAIMANT), lambda _: None)
        self.subscription.pause()

    def move_some(self) -> int:
        """Within one commit. Returns how many are left."""
        if self._target.is_deleted:
            return 0
        self.subscription.resume()
        self._source.run()
        self.subscription.pause()
        entries, self._taken = self._taken, []
        state, now = self._context.journal.state, self._context.clock.now()
        for entry in entries:
            message = entry.message
            if not message.id and not message.minted:  # it may have been sent under the id that its serial gave it
                message = replace(message, minted=traced_id(message, entry.serial, state.store_id))
            if message.ttl_ms >= 0:
                message = replace(message, ttl_ms=max(message.ttl_ms - (now - entry.stamp), 0), amended=True)
            state.last_serial += 1
            self._target.put(message, state.last_serial, entry.cost, True, True)
        self.subscription.settle([entry.serial for entry in entries])
        return self._source.backlog.count if self.subscription.is_active else 0

    def deliver(self, entries: list[Entry]) -> None:
        self._taken += entries

    def ended(self, why: CancelReason) -> None:
        """`move_some` notices."""
