"""Finding the message that a broker hangs up on, among those of all links that share the connection."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final

from xxhash import xxh3_64_intdigest

from broker.message import Message

# A broker works in order, so the message that it hung up on is among the first that have no answer.
_SUSPECTS: Final = 16
# Ahead of it come again those whose acknowledgements were lost, if the link's source is this broker too.
_REDELIVERED: Final = 256
_ATTEMPTS: Final = 5


class Suspicions:
    """Outlives the connections. `sourced_here` are the links that also take their messages from this broker."""

    def __init__(self, sourced_here: Collection[str]) -> None:
        self.alone: Counter[str] = Counter()  # by link, how many more must have the connection to themselves
        self._sourced_here = sourced_here
        # Such a link loses its source with each hang-up, and with it the runner's count of attempts.
        self._strikes: dict[str, tuple[int, int]] = {}

    def hung_up_on(self, unanswered: Sequence[tuple[str, Message]]) -> None:
        for link, count in Counter(link for link, _ in unanswered[:_SUSPECTS]).items():
            self.alone[link] = max(self.alone[link], count + (_REDELIVERED if link in self._sourced_here else 0))
        if len(unanswered) == 1 and unanswered[0][0] in self._sourced_here:
            link, message = unanswered[0]
            digest = _digest(message)
            earlier, count = self._strikes.get(link, (digest, 0))
            self._strikes[link] = digest, count + 1 if earlier == digest else 1

    def verdict(self, link: str, message: Message) -> str:
        """Why a message that is to go alone should be parked instead, if it should."""
        digest, count = self._strikes.get(link, (0, 0))
        if count < _ATTEMPTS or digest != _digest(message):
            return ""
        return f"failed {count} times: the remote closed the connection"


def _digest(message: Message) -> int:
    return xxh3_64_intdigest(message.body, xxh3_64_intdigest(message.key))
