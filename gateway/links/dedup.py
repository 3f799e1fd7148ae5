"""A link's dedup. An id has passed only once the destination has its message, so ids in flight need care too."""

from collections.abc import Callable, Iterable
from typing import Final

from adapters.link.contract import Delivery
from adapters.link.steps import Stop, StopAction
from broker.api import DedupWindow, Seen
from broker.model.dead_letter import CONFLICT_REASON
from broker.model.settings import Conflict
from gateway.links.state import LinkState

REPEAT: Final = Stop(StopAction.DROP, "duplicate")
UNDECIDED: Final = Stop(StopAction.PARK, "undecided")  # never acted on: the message waits, and is asked about again
_NEW: Final = Seen.NEW  # quicker to look up, for each message
_ON_CONFLICT: Final = {
    Conflict.PARK: Stop(StopAction.PARK, CONFLICT_REASON),
    Conflict.DROP: Stop(StopAction.DROP, "conflict"),
}


class LinkDedup:
    """Finds the repeats among one transfer's messages. `site` is that of its source."""

    def __init__(self, link_state: LinkState, window: DedupWindow, site: str) -> None:
        self._link_state = link_state
        self._window = window
        self._site = site
        self._conflict = window.settings.conflict
        self._id_bytes = 16 if self._conflict is Conflict.PASS else 8  # the start of a mark
        # By each id in flight, the repeats that await its answer.
        self._followers: dict[bytes, list[Delivery] | None] = {}

    def mark(self, delivery: Delivery) -> bytes:
        return self._window.mark(delivery.message, delivery.message.origin or self._site)

    def read_ahead(self, deliveries: Iterable[Delivery], then: Callable[[], None]) -> None:
        """After UNDECIDED. What these need from the disk is read together, and the loop does not wait for it."""
        for delivery in deliveries:
            if mark := self.mark(delivery):
                self._window.check(mark)
        self._window.when_read(then)

    def holds_back(self, delivery: Delivery, mark: bytes) -> bool:
        """True if its id is in flight. `answered` then hands it back."""
        name = mark[: self._id_bytes]
        if name not in self._followers:
            return False
        earlier = self._followers[name]
        if earlier is None:
            self._followers[name] = [delivery]
        else:
            earlier.append(delivery)
        return True

    def stop_for(self, mark: bytes) -> Stop | None:
        seen = self._window.check(mark)
        if seen is _NEW:
            return None
        if seen is Seen.UNKNOWN:
            return UNDECIDED
        return REPEAT if seen is Seen.REPEAT else _ON_CONFLICT.get(self._conflict)

    def sent(self, mark: bytes) -> None:
        self._followers[mark[: self._id_bytes]] = None

    def passed(self, marks: Iterable[bytes]) -> None:
        window, is_whole = self._window, True
        for mark in marks:
            if mark:
                window.add(mark)
            else:
                is_whole = False
        if not is_whole:
            self._link_state.counters.moved_unmarked = self._link_state.counters.moved

    def forget(self, lost: int, newer: int) -> None:
        """The destination has lost these, so their ids must pass again. If in doubt, those of the newer go too."""
        counters = self._link_state.counters
        if counters.moved - counters.moved_unmarked >= lost + newer:
            self._window.forget(lost, newer)
        else:
            self._window.forget(lost + newer, 0)

    def answered(self, marks: Iterable[bytes]) -> list[Delivery]:
        """These have an answer, good or bad. Returns the repeats that waited for it."""
        pop, id_bytes = self._followers.pop, self._id_bytes
        return [late for mark in marks for late in pop(mark[:id_bytes], None) or ()]

    def disconnect(self) -> None:
        self._followers.clear()

    def add_in_doubt(self, marks: dict[int, bytes]) -> None:
        """By serial, before they are sent."""
        self._link_state.in_doubt.update(marks)
        self._link_state.save_in_doubt()

    def resolve_in_doubt(self, taken: list[int], still_held: set[int]) -> None:
        """Settles what an earlier source left in doubt.

        The source will send the messages again, under new serials, and dedup must know them.
        """
        link_state = self._link_state
        marks = [link_state.in_doubt[serial] for serial in taken if serial in link_state.in_doubt]
        self.passed(marks)
        link_state.counters.moved += len(marks)
        link_state.in_doubt = {serial: mark for serial, mark in link_state.in_doubt.items() if serial in still_held}
        link_state.save_in_doubt()
        link_state.save_counters()
