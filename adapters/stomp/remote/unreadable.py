"""Keeps what did not come whole from the link. Such a message is never acknowledged, so it stays at the broker.

ActiveMQ can put only text and bytes into a STOMP frame. For a JMS Map, Object or Stream message, or an AMQP map or
list, Classic sends no body, and Artemis none or a few meaningless characters. Classic's `transformation` is no way out:
it has the broker deserialise objects, leaves Stream messages empty, and ends the connection where XStream is missing.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from adapters.link.waiting import is_set_within
from adapters.stomp.codec import Frame
from adapters.stomp.remote.artemis import ArtemisManagement, in_delivery
from adapters.stomp.remote.dialects import Dialect
from adapters.stomp.remote.end import SourceReconnectState
from adapters.transport.client import peer_text

_SELECTOR_CHARS: Final = 6000  # with its escapes it must fit Classic's 10 KiB for a header
_FIRST_LOOK_SECONDS: Final = 1.0
_LOOK_SECONDS: Final = 60.0
# The ids that Classic gives to what a STOMP client sends have the session -1.
_is_from_stomp: Final = re.compile(r".*:-1:[0-9]+:[0-9]+").fullmatch
_AMQP_COLLECTIONS: Final = ("3", "7", "8")  # Artemis's numbers for a sequence, a map and a list
_JAVA_OBJECT: Final = "application/x-java-serialized-object"
_FROM_JMS: Final = "__AMQ_CID"
_NO_BODY, _TEXT, _BYTES = 0, 3, 4  # Artemis's types of message


def _is_whole_at_classic(frame: Frame) -> bool:
    """A JMS client's empty text looks just like a Map message, so it does not count as whole."""
    headers = frame.headers
    if frame.body or headers.get("content-length") == "0":
        return True
    return "transformation" not in headers and bool(_is_from_stomp(headers.get("message-id", "")))


def _is_whole_at_artemis(frame: Frame) -> bool | None:
    """None if only the message's type can tell."""
    headers, body = frame.headers, frame.body
    # For bytes, the length comes before the message's own headers. For what Artemis read as text, it comes last.
    if "content-length" in (islice(headers, 2) if body else headers):
        return True
    if (encoding := headers.get("JMS_AMQP_ORIGINAL_ENCODING")) is not None:
        return encoding not in _AMQP_COLLECTIONS and headers.get("JMS_AMQP_ContentType") != _JAVA_OBJECT
    if not body:
        return True if "mqtt.qos.level" in headers else None
    # A map read as text begins with a NUL, and a stream with a control character or one outside ASCII.
    is_odd = body[0] == 0 or (_FROM_JMS in headers and not 0x20 <= body[0] < 0x7F)
    return None if is_odd else True


def _is_whole_by_type(frame: Frame, type: int | None) -> bool:
    """For a message that its frame left in doubt. `type` is None if Artemis did not tell."""
    if type is None:
        return frame.body[:1] not in (b"", b"\0")
    return type in (_TEXT, _BYTES) or (type == _NO_BODY and _FROM_JMS in frame.headers and not frame.body)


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


async def renew(management: ArtemisManagement, queue: str, state: SourceReconnectState) -> None:
    """Moves each returned message to the end of its own queue, where Artemis counts its deliveries from nought."""
    ids = [id for id in state.returned if state.is_renewable(id) and id.isdecimal()]
    moves = [management.call(f"queue.{queue}", "moveMessage", int(id), queue) for id in ids]
    for id, has_moved in zip(ids, await asyncio.gather(*moves), strict=True):
        if has_moved:
            del state.returned[id]
        elif has_moved is not None or management.is_available:  # it is gone, or a dead connection still holds it
            state.returned[id] += 1


@dataclass
class BodyScreen:
    """Sorts a connection's messages into `whole` and `unreadable`, in their order.

    `unreadable` gets a message's id, and its frame if one came. `sorted_late` follows what was sorted outside `add`.
    """

    _dialect: Dialect
    _whole: Callable[[Frame], None]
    _unreadable: Callable[[str, Frame | None], None]
    _sorted_late: Callable[[], None]
    unsorted: deque[Frame] = field(default_factory=deque)  # the first waits for Artemis to tell its type
    asking: asyncio.Task[None] | None = None  # runs `keep_asking`, where Artemis answers
    _types: dict[str, int | None] = field(default_factory=dict)
    _in_doubt: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, frame: Frame) -> None:
        self.unsorted.append(frame)
        self._sort()

    def close(self) -> None:
        self.unsorted.clear()
        if self.asking is not None:
            self.asking.cancel()

    def _sort(self) -> None:
        dialect, unsorted = self._dialect, self.unsorted
        while unsorted:
            frame = unsorted[0]
            if dialect.is_artemis:
                is_whole = _is_whole_at_artemis(frame)
            else:
                is_whole = not dialect.is_classic or _is_whole_at_classic(frame)
            if is_whole is None:
                if self.asking is not None and dialect.broker_id(frame) not in self._types:
                    self._in_doubt.set()
                    return
                is_whole = _is_whole_by_type(frame, self._types.get(dialect.broker_id(frame)))
            unsorted.popleft()
            self._whole(frame) if is_whole else self._unreadable(dialect.broker_id(frame), frame)

    async def keep_asking(
        self, management: ArtemisManagement, queue: str, session: str, known: Callable[[], set[str]]
    ) -> None:
        """Also finds the messages that Artemis failed to write a frame for, and yet counts as delivered.

        `known` gives the ids that have been sorted and not acknowledged.
        """
        unseen: set[str] = set()
        pause = _FIRST_LOOK_SECONDS
        while True:
            await is_set_within(self._in_doubt, pause)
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
