"""Tells a site that has restarted from a second, live copy of its store. The one that has the link keeps it.

Both name the same earlier runs, so only a probe of the connected one can tell. A copy is remembered from its second
refusal on, so that it does not take the link while the first is merely cut off.
"""

from typing import Final

from adapters.link.contract import LinkError
from adapters.site.frames import Card
from adapters.site.peers import KnownPeer, KnownPeers

_MOST_COPIES: Final = 8


class StoreCopied(LinkError):
    """The dialler is refused, since another copy of its store has the link."""

    def __init__(self, site: str) -> None:
        super().__init__(f"two copies of the store of site {site} are running, and the other one has the link")


class Copies:
    """Decides which copy of each site's store may link in."""

    def __init__(self, known_peers: KnownPeers) -> None:
        self._known_peers = known_peers
        self._refused_once: dict[str, str] = {}  # by site, the run

    def refuse(self, other: KnownPeer, card: Card, address: str) -> StoreCopied:
        """One hello may be a late one from a run that has ended since. A second is not."""
        run, known = card.own_run, self._marked_run(other, card)
        if (known or self._refused_once.get(other.site) == run) and known != run:
            other.copies = [run, *[each for each in other.copies if each != known]][:_MOST_COPIES]
            other.copy_address = address
            self._known_peers.save(other)
        self._refused_once[other.site] = run
        return StoreCopied(other.site)

    def is_barred(self, other: KnownPeer, card: Card, timeout_ms: int, now: int) -> bool:
        """A known copy may take over once the first has said goodbye, and has stayed away for longer than a restart."""
        has_left = 0 < other.left_ms <= now - 2 * timeout_ms
        return bool(self._marked_run(other, card)) and not has_left

    def admit(self, other: KnownPeer, card: Card) -> None:
        if card.store != other.store or self._marked_run(other, card):
            other.copies = []
        other.holder, other.left_ms = card.own_run, 0

    def _marked_run(self, other: KnownPeer, card: Card) -> str:
        """That of a copy, if the card's run is one or descends from one."""
        for run in card.run.split(" ") if card.store == other.store else ():
            if run in other.copies:
                return run
            if run == other.holder:
                break
        return ""
