"""What is wanted from one exchange, here and beyond, and telling that to the sites that send to it.

Each selector carries the sites that it came through, and is never told to one of them. So it cannot circle, and once
its binding is gone it dies out. A site tells all paths that no shorter one makes needless, up to a few, so that every
path to a subscriber carries the traffic and none has to be found when another fails. Paths with a limit on hops are
chosen apart from the others: a sender must know of them, to forward again a copy that came by a shorter path.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Final

from broker.model.federation import MAX_HOPS, MAX_PATHS, UNLIMITED_REACH, Changes, InterestPath, narrowed

# Withdrawals wait this long, to go together. Additions go at once, since a message may be about to need them.
_SETTLE_SECONDS: Final = 0.1


class Audience:
    """A site that sends to this exchange."""

    def __init__(self, site: str, patterns: Sequence[bytes], tell: Callable[[Changes], None]) -> None:
        self.site = site
        self.patterns = patterns
        self.tell = tell
        self.told: Changes = {}


class Interest:
    """The selectors of one exchange, its own and those learned from other sites."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._own_path = InterestPath((site,))
        self._local: Counter[bytes] = Counter()
        self._learned: dict[bytes, dict[Hashable, list[InterestPath]]] = {}  # by selector, and by who told it
        self._audiences: dict[Audience, None] = {}
        self._changed: dict[bytes, None] = {}
        self._loop = asyncio.get_running_loop()
        self._is_due_now = self._is_due_later = False

    def count_local(self, selector: bytes, change: int) -> None:
        self._local[selector] += change
        if not self._local[selector]:
            del self._local[selector]
            self._note(selector, is_urgent=False)
        elif self._local[selector] == change:
            self._note(selector, is_urgent=True)

    def learn(self, selector: bytes, teller: Hashable, paths: Iterable[InterestPath]) -> None:
        """What a site that we send to wants. `reach` already allows for the link to it."""
        onward = [
            InterestPath((self._site, *path.sites), path.reach)
            for path in paths
            if path.reach and self._site not in path.sites and len(path.sites) < MAX_HOPS
        ]
        tellers = self._learned.setdefault(selector, {})
        is_new = teller not in tellers
        if onward:
            tellers[teller] = onward
        else:
            tellers.pop(teller, None)
        if not tellers:
            del self._learned[selector]
        self._note(selector, is_urgent=is_new and bool(onward))

    def add_audience(self, audience: Audience) -> None:
        """Its `told` is then all that it should know, and `tell` gets the changes."""
        self._audiences[audience] = None
        for selector in {**self._local, **self._learned}:
            self._update(audience, selector, self._paths(selector))

    def remove_audience(self, audience: Audience) -> None:
        self._audiences.pop(audience, None)

    def _note(self, selector: bytes, is_urgent: bool) -> None:
        if not self._audiences:
            return
        self._changed[selector] = None
        if is_urgent and not self._is_due_now:
            self._is_due_now = True
            self._loop.call_soon(self._tell_changes, True)
        elif not is_urgent and not self._is_due_later:
            self._is_due_later = True
            self._loop.call_later(_SETTLE_SECONDS, self._tell_changes, False)

    def _tell_changes(self, was_urgent: bool) -> None:
        if was_urgent:
            self._is_due_now = False
        else:
            self._is_due_later = False
        changed, self._changed = {selector: self._paths(selector) for selector in self._changed}, {}
        for audience in list(self._audiences):
            news = [selector for selector, paths in changed.items() if self._update(audience, selector, paths)]
            if news:
                audience.tell({selector: audience.told.get(selector, ()) for selector in news})

    def _paths(self, selector: bytes) -> list[InterestPath]:
        paths = [path for told in self._learned.get(selector, {}).values() for path in told]
        if selector in self._local:
            paths = [self._own_path, *(path for path in paths if path.reach < UNLIMITED_REACH)]
        return sorted(paths, key=lambda path: (-path.reach, len(path.sites), path.sites))

    def _update(self, audience: Audience, selector: bytes, paths: list[InterestPath]) -> bool:
        unlimited: list[InterestPath] = []
        limited: list[InterestPath] = []
        for path in paths if narrowed(selector, audience.patterns) else ():
            rivals = limited if path.reach < UNLIMITED_REACH else unlimited
            is_open = len(rivals) < MAX_PATHS and audience.site not in path.sites
            if is_open and not any(set(better.sites) <= set(path.sites) for better in rivals):
                rivals.append(path)
        chosen = (*unlimited, *limited)
        if chosen == audience.told.get(selector, ()):
            return False
        if chosen:
            audience.told[selector] = chosen
        else:
            del audience.told[selector]
        return True
