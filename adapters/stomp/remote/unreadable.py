"""Keeps what did not come whole from the link. Such a message is never acknowledged, so it stays at the broker."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Final

from adapters.stomp.codec import Frame
from adapters.stomp.remote.artemis import Management, in_delivery
from adapters.stomp.remote.bodies import is_whole_at_artemis, is_whole_at_classic, is_whole_by_type
from adapters.stomp.remote.dialects import Dialect
from adapters.stomp.remote.history import History
from adapters.transport.client import peer_text

_SELECTOR_CHARS: Final = 6000  # with its escapes it must fit Classic's 10 KiB for a header
_FIRST_LOOK_SECONDS: Final = 1.0
_LOOK_SECONDS: Final = 60.0


def notice(ids: Collection[str], dialect: Dialect, can_ask: bool) -> str:
    if not ids:
        return ""
    text = (
        f"{len(ids)} left at the broker, first {peer_text(next(iter(ids)))}: STOMP cannot carry the body of a JMS Map, "
        "Object or Stream message, or an AMQP map or list; pause the link and take them with a JMS or AMQP client"
    )
    if dialect.is_classic:
        return f"{text}. An empty JMS text message looks the same, so send that as bytes"
    if can_ask:
        return text
    return f"{text}. Give the login `manage`, or empty texts stay too, and after 10 cuts all go to the dead letters"


def exclusion(ids: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """As many of the ids as fit a selector of Classic, and the header that leaves those messages alone."""
    chosen, size = [], 0
    for id in ids:
        if (size := size + len(id) + 3) < _SELECTOR_CHARS:
            chosen.append(id)
    listed = ",".join("'" + id.replace("'", "''") + "'" for id in chosen)
    return chosen, {"selector": f"JMSMessageID NOT IN ({listed})"} if chosen else {}


async def renew(management: Management, queue: str, history: History) -> None:
    """Moves each worn message to the end of its own queue, where Artemis counts its deliveries from nought."""
    ids = [id for id in history.worn if history.is_renewable(id) and id.isdecimal()]
    moves = [management.call(f"queue.{queue}", "moveMessage", int(id), queue) for id in ids]
    for id, has_moved in zip(ids, await asyncio.gather(*moves), strict=True):
        if has_moved:
            del history.worn[id]
        elif has_moved is not None or management.is_available:  # it is gone, or a dead connection still holds it
            history.worn[id] += 1


class Screen:
    """Sorts a connection's messages into `whole` and `unreadable`, in their order.

    `unreadable` gets a message's id, and its frame if one came. `sorted_late` follows what was sorted outside `add`.
    """

    def __init__(
        self,
        dialect: Dialect,
        whole: Callable[[Frame], None],
        unreadable: Callable[[str, Frame | None], None],
        sorted_late: Callable[[], None],
    ) -> None:
        self.unsorted: deque[Frame] = deque()  # the first waits for Artemis to tell its type
        self._dialect = dialect
        self._whole = whole
        self._unreadable = unreadable
        self._sorted_late = sorted_late
        self._types: dict[str, int | None] = {}
        self._in_doubt = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def watch(self, management: Management, queue: str, session: str, known: Callable[[], set[str]]) -> None:
        """`known` gives the ids that have been sorted and not acknowledged."""
        self._task = asyncio.get_running_loop().create_task(self._keep_asking(management, queue, session, known))

    def add(self, frame: Frame) -> None:
        self.unsorted.append(frame)
        self._sort()

    def close(self) -> None:
        self.unsorted.clear()
        if self._task is not None:
            self._task.cancel()

    def _sort(self) -> None:
        dialect, unsorted = self._dialect, self.unsorted
        while unsorted:
            frame = unsorted[0]
            if dialect.is_artemis:
                is_whole = is_whole_at_artemis(frame)
            else:
                is_whole = not dialect.is_classic or is_whole_at_classic(frame)
            if is_whole is None:
                if self._task is not None and dialect.broker_id(frame) not in self._types:
                    self._in_doubt.set()
                    return
                is_whole = is_whole_by_type(frame, self._types.get(dialect.broker_id(frame)))
            unsorted.popleft()
            self._whole(frame) if is_whole else self._unreadable(dialect.broker_id(frame), frame)

    async def _keep_asking(
        self, management: Management, queue: str, session: str, known: Callable[[], set[str]]
    ) -> None:
        """Also finds the messages that Artemis failed to write a frame for, and yet counts as delivered."""
        unseen: set[str] = set()
        pause = _FIRST_LOOK_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._in_doubt.wait()
            self._in_doubt.clear()
            asked, seen = set(map(self._dialect.broker_id, self.unsorted)), known()
            pause = min(2 * pause, _LOOK_SECONDS)
            if not asked and (await management.attribute(f"queue.{queue}", "deliveringCount") or 0) <= len(seen):
                continue
            types = await in_delivery(management, queue, session) or {}
            self._types = dict.fromkeys(asked) | types
            self._sort()
            # A frame can be a moment behind the listing, so it takes two.
            before, unseen = unseen, types.keys() - seen - known() - set(map(self._dialect.broker_id, self.unsorted))
            for id in sorted(unseen & before):
                self._unreadable(id, None)
            if asked or unseen - before:
                pause = _FIRST_LOOK_SECONDS
            self._sorted_late()
