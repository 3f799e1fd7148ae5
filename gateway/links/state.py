"""What links keep in the store: dedup ids, ids in doubt, parked messages, counts and pauses."""

from collections.abc import Iterable, Mapping
from typing import Final

from msgspec import Struct, msgpack
from msgspec.structs import replace

from broker.api import Broker, DedupWindow, LinkSession
from broker.model.message import Message
from broker.model.names import PARKED_SUFFIX
from gateway.links.replays import direction_of
from gateway.links.retry import Pacer
from gateway.routes.model import Shovel

_COUNTERS: Final = "link tally"
_IN_DOUBT: Final = "link doubts"
_PAUSE: Final = "link pause"


def _key(shovel: Shovel, name: str = "") -> str:
    """The two directions of a federation have one name."""
    name = name or shovel.lasting_name
    return name if shovel.federating is None else f"{name}\n{direction_of(shovel)}"


class Counters(Struct):
    """A link's counts. Stored in the commit that holds what it counts, so it is exact across crashes."""

    moved: int = 0
    duplicates: int = 0
    parked: int = 0
    dropped: int = 0
    destination: str = ""  # the exchange and the template that the link sends to
    moved_elsewhere: int = 0  # `moved` when those last changed
    # The latest run of messages that nobody listened to: its length, when it began, and `moved` at that time.
    unheard: int = 0
    unheard_since: int = 0
    unheard_after: int = 0
    moved_unmarked: int = 0  # `moved` when the destination last took a message that left no id in the link's dedup

    def sends_to(self, destination: str) -> None:
        if self.destination not in ("", destination):
            self.moved_elsewhere, self.unheard = self.moved, 0
        self.destination = destination

    def count_unheard(self, now: int) -> None:
        if not self.still_unheard():
            self.unheard, self.unheard_since, self.unheard_after = 0, now, self.moved
        self.unheard += 1

    def still_unheard(self) -> int:
        """How many were, if none has been heard since."""
        return self.unheard if self.unheard_after == self.moved else 0


class StoredCounters:
    """The counters of all links, also of those that have left the route file."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._all = {
            name.decode(): msgpack.decode(value, type=Counters) for name, value in broker.recall(_COUNTERS).items()
        }

    def of(self, link: str) -> Counters:
        return self._all.setdefault(link, Counters())

    def has(self, name: str) -> bool:
        """By a link's name. A federation has counters for each direction, whose key adds that after a newline."""
        return any(key.partition("\n")[0] == name for key in self._all)

    def move(self, name: str, to: str) -> None:
        """Add the counts of one name to those of another."""
        for key in [key for key in self._all if key.partition("\n")[0] == name != to]:
            gone, kept = self._all.pop(key), self.of(to + key.removeprefix(name))
            for field in ("moved", "duplicates", "parked", "dropped"):
                setattr(kept, field, getattr(kept, field) + getattr(gone, field))
            self.save(key)
            self.save(to + key.removeprefix(name))

    def save(self, link: str) -> None:
        self._broker.remember(
            _COUNTERS, link.encode(), lambda: msgpack.encode(self._all[link]) if link in self._all else None
        )


class LinkStates:
    """The stored state of all of a site's links. Made before the broker starts."""

    def __init__(self, broker: Broker, stored_counters: StoredCounters) -> None:
        self.broker = broker
        self.stored_counters = stored_counters
        self.stored_in_doubt = broker.recall(_IN_DOUBT)
        self._open: dict[str, LinkState] = {}

    def open(self, shovel: Shovel, session: LinkSession) -> "LinkState":
        """A link that a reload restarts goes on with its ids, those in doubt too, and its pace."""
        key = _key(shovel, shovel.dedup_name)
        self._open[key] = LinkState(self, shovel, session, self._open.get(key))
        return self._open[key]

    def close_all_but(self, shovels: Iterable[Shovel]) -> None:
        """As a restart would: their ids go, and those in doubt wait for their return."""
        for key in self._open.keys() - {_key(shovel, shovel.dedup_name) for shovel in shovels}:
            link_state = self._open.pop(key)
            self.broker.change_dedup(link_state.dedup, "", None)
            self.stored_in_doubt[key.encode()] = msgpack.encode(link_state.in_doubt)


class LinkState:
    """The stored state of one link.

    Every change is part of the next commit, so all that one step does is stored whole or not at all.
    """

    def __init__(
        self, link_states: LinkStates, shovel: Shovel, session: LinkSession, former: "LinkState | None"
    ) -> None:
        self._broker = link_states.broker
        self._name, self._key = shovel.name, _key(shovel, shovel.dedup_name)
        self.label = shovel.name if shovel.federating is None else f"{shovel.name} ({direction_of(shovel)})"
        self._session = session
        self._stored_counters = link_states.stored_counters
        self.counters = link_states.stored_counters.of(self._key)
        to = shovel.destination
        self.counters.sends_to(repr((to.remote and to.remote.name, to.vhost, to.exchange, to.template.text)))
        window = None if former is None else former.dedup
        self.dedup: DedupWindow | None = self._broker.change_dedup(window, f"link {self._key}", shovel.dedup)
        # Between a source without lasting serials and a destination with receipts: the dedup mark of each serial that
        # was sent and has no answer. After a cut, the receipts say which of those ids have passed.
        stored = link_states.stored_in_doubt.pop(self._key.encode(), None)
        self.in_doubt: dict[int, bytes] = msgpack.decode(stored, type=dict[int, bytes]) if stored else {}
        if former is not None:
            self.in_doubt = former.in_doubt
        self.pacer: Pacer = Pacer(self._broker.clock.now) if former is None else former.pacer

    def park(self, message: Message, origin: str, reason: str) -> None:
        self._session.park(self._name, replace(message, origin=message.origin or origin), reason)
        self.counters.parked += 1

    def drop(self, cause: str, is_routine: bool = False) -> None:
        self._broker.drops.count(cause, "" if is_routine else f"link {self._name!r}")
        self.counters.dropped += 1

    def count_unheard(self) -> None:
        self.counters.count_unheard(self._broker.clock.now())

    def count_duplicate(self) -> None:
        self._broker.drops.count("duplicate")
        self.counters.duplicates += 1

    def in_parking(self) -> int:
        depth = self._session.depth(self._name + PARKED_SUFFIX)
        return depth.waiting + depth.unsettled

    def save_counters(self) -> None:
        self._stored_counters.save(self._key)

    def save_in_doubt(self) -> None:
        self._broker.remember(
            _IN_DOUBT, self._key.encode(), lambda: msgpack.encode(self.in_doubt) if self.in_doubt else None
        )


class Pauses:
    """Which links are paused.

    The operator's word outlasts restarts and reloads, until the file agrees with it or drops the link.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._ordered = {name.decode(): value == b"1" for name, value in broker.recall(_PAUSE).items()}
        self._in_file: Mapping[str, bool] = {}

    def follow(self, in_file: Mapping[str, bool]) -> None:
        self._in_file = in_file
        for name, on in list(self._ordered.items()):
            if in_file.get(name, on) == on:
                self._forget(name)

    def rename(self, old: str, new: str) -> None:
        """Before `follow`."""
        if old in self._ordered:
            self._set(new, self._ordered[old])

    def is_paused(self, name: str) -> bool:
        return self._ordered.get(name, self._in_file[name])

    def order(self, name: str, on: bool) -> None:
        if self._in_file[name] == on:
            self._forget(name)
        else:
            self._set(name, on)

    def _set(self, name: str, on: bool) -> None:
        self._ordered[name] = on
        self._broker.remember(_PAUSE, name.encode(), lambda: b"%d" % on)

    def _forget(self, name: str) -> None:
        if self._ordered.pop(name, None) is not None:
            self._broker.remember(_PAUSE, name.encode(), lambda: None)
