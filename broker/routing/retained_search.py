"""Reading the retained values that match some patterns, a part at a time, while they go on changing."""

from collections.abc import Callable, Sequence
from typing import Final

from broker.model.message import Message
from broker.routing.retained import WALK_EFFORT, Retained
from broker.routing.topic_seeker import TopicSeeker
from broker.store.retained_index import Slot
from broker.store.retained_values import EFFORT_OF_A_VALUE

PART: Final = 256
_PART_BYTES: Final = 256 << 10
_COUNTED_AT_ONCE: Final = 2000
_MOST_ABANDONED: Final = 4

KeyCheck = Callable[[bytes], bool]


class RetainedSearch:
    """For one who gets the live messages of the same patterns from the step in which it is opened. It must be closed.

    So it leaves out a value that has been set since. For a subscriber it also leaves out one on whose key another
    message has been published since, which it must not follow. Values come in the order of their keys.
    """

    def __init__(
        self,
        retained: Retained,
        patterns: Sequence[bytes],
        allows: KeyCheck | None = None,
        *,
        is_subscriber: bool = True,
        with_clears: bool = False,
        position: bytes = b"",
        number: int = 0,
    ) -> None:
        """`position` and `number` are for one that goes on after a restart."""
        self.position = position
        self.number = retained.open_search(is_subscriber, number)
        self.is_done = False
        self.on_taken: Callable[[Message], None] | None = None
        self._retained = retained
        self._values = retained.values
        self._patterns = patterns
        self._seeker: TopicSeeker | None = None
        self._allows = allows
        self._is_subscriber = is_subscriber
        self._with_clears = with_clears
        self._has_turn = False

    def take(self) -> list[Message]:
        """The next that are at hand, each with what is left of its time to live. Unless it is done, `load` more."""
        has_turn, self._has_turn = self._has_turn, False
        if self.is_done or (self._values.is_busy and not has_turn):
            return []
        slots, following = self._next_part()
        found = []
        for slot in slots:
            if self._is_overtaken(slot):
                self._retained.context.drops.count("superseded")
                continue
            message = self._values.at_hand(slot)
            if message is None:
                following = slot.key
                break
            found.append(self._retained.aged(slot, message))
            if self.on_taken is not None:
                self.on_taken(message)
        self._values.spend(len(found) * EFFORT_OF_A_VALUE)
        self._move_to(following)
        return found

    async def load(self) -> None:
        """What it brings is at hand until the caller next waits."""
        await self._values.load(self._retained.index, self._plan)
        self._has_turn = True

    def load_then(self, then: Callable[[], None]) -> None:
        def loaded() -> None:
            self._has_turn = True
            then()

        self._values.request(self._retained.index, self._plan, loaded)

    def note_heard(self, key: bytes) -> None:
        """For a live message that came by a binding from another exchange, which the core cannot tell."""
        self._retained.note_overtaken(key)

    def close(self) -> None:
        if not self.is_done:
            self.is_done = True
            self._retained.close_search(self._is_subscriber)

    def abandon(self, count: Callable[[int], None]) -> None:
        """Close it, and tell in parts how many values it had yet to give.

        Clients can leave faster than a million keys are counted. Then only the first part is.
        """
        retained = self._retained
        is_thorough = retained.abandoned < _MOST_ABANDONED
        retained.abandoned += is_thorough

        def count_part() -> list[Slot]:
            if not self.is_done:
                slots, following = self._walk(_COUNTED_AT_ONCE)
                count(len(slots))
                self._move_to(following if is_thorough else None)
            return []

        def go_on() -> None:
            if self.is_done:
                retained.abandoned -= is_thorough
            else:
                self._values.request(retained.index, count_part, go_on)

        go_on()

    def _plan(self) -> list[Slot]:
        if self.is_done:
            return []
        slots, following = self._next_part()
        self._move_to(slots[0].key if slots else following)
        return [slot for slot in slots if not self._is_overtaken(slot)]

    def _next_part(self) -> tuple[list[Slot], bytes | None]:
        slots, following = self._walk(PART)
        count = fitting(slots)
        return slots[:count], slots[count].key if count < len(slots) else following

    def _walk(self, most: int) -> tuple[list[Slot], bytes | None]:
        if not self._retained.has_any():
            return [], None
        seeker = self._seeker = self._seeker or TopicSeeker(self._patterns)
        before, now, allows = seeker.effort, self._retained.context.clock.now(), self._allows
        slots, following = self._retained.index.walk(seeker, seeker.rewind(self.position), most, WALK_EFFORT)
        self._values.spend(seeker.effort - before)
        return [
            slot
            for slot in slots
            if slot.set_in < self.number
            and (self._with_clears or not slot.is_clear)
            and not 0 < slot.expires <= now
            and (allows is None or allows(slot.key))
        ], following

    def _is_overtaken(self, slot: Slot) -> bool:
        return self._is_subscriber and slot.overtaken_in >= self.number

    def _move_to(self, position: bytes | None) -> None:
        if position is None:
            self.close()
        else:
            self.position = position


def is_at_hand(retained: Retained, patterns: Sequence[bytes]) -> bool:
    """Whether a search that is opened now could take its first part at once."""
    values = retained.values
    if not retained.has_any():
        return True
    return not values.is_busy and all(values.at_hand(slot) is not None for slot in _first_part(retained, patterns))


async def load_first_part(retained: Retained, patterns: Sequence[bytes]) -> None:
    """It is at hand until the caller next waits."""
    await retained.values.load(retained.index, lambda: _first_part(retained, patterns))


def _first_part(retained: Retained, patterns: Sequence[bytes]) -> list[Slot]:
    seeker = TopicSeeker(patterns)
    slots = retained.index.walk(seeker, seeker.rewind(b""), PART, WALK_EFFORT)[0]
    retained.values.spend(seeker.effort)
    return slots[: fitting(slots)]


def fitting(slots: list[Slot]) -> int:
    """How many of these make one part: at least one, however large."""
    size = 0
    for count, slot in enumerate(slots):
        size += slot.size
        if count and (size > _PART_BYTES or count >= PART):
            return count
    return len(slots)
