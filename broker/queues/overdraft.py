"""What keeps a ring of full buffers moving.

If each buffer in a ring refused what the link before it brings, none could ever drain. So a full buffer keeps some room
for messages in transit, which publishers cannot take. Where several links feed it, one from outside the ring can use
that up. So a buffer that stands still takes a few more from each link, but never more than it has passed on since that
link's last such turn, so it cannot go on growing during an outage.
"""

from typing import Final

from broker.model.settings import QueueSettings

_MESSAGES: Final = 1000
_BYTES: Final = 16 << 20
_STILL_MS: Final = 5000
_MOST_PER_TURN: Final = 64


def within_headroom(settings: QueueSettings, count: int, size: int) -> bool:
    """Whether so much may wait in the buffer, if the last of it is in transit."""
    max_length, max_bytes = settings.max_length, settings.max_bytes
    return (max_length is None or count <= max_length + min(max_length, _MESSAGES)) and (
        max_bytes is None or size <= max_bytes + min(max_bytes, _BYTES)
    )


class Overdraft:
    """Lets a few more messages into one buffer whose headroom is used up."""

    def __init__(self, passed_on: int, now: int) -> None:
        self._passed_on = passed_on
        self._moved_at = now
        self._turns: dict[str, tuple[int, int]] = {}  # by link: `passed_on` at its last turn, and what is left of that

    def admits(self, link: str, passed_on: int, now: int) -> bool:
        """`passed_on` counts the messages that have left the buffer."""
        if passed_on != self._passed_on:
            self._passed_on, self._moved_at = passed_on, now
        before, left = self._turns.get(link, (passed_on - 1, 0))
        if not left and now - self._moved_at >= _STILL_MS:
            before, left = passed_on, min(passed_on - before, _MOST_PER_TURN)
        self._turns[link] = before, max(left - 1, 0)
        return left > 0
