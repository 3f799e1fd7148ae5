"""The serials that this site has finished with, kept until their sender has durably settled them."""

from collections.abc import Iterable
from typing import Final

from msgspec import msgpack

from broker.api import Broker

_KIND: Final = "receipts"
# A link that fails over between sites must still know its place with each. A wiped store never returns, hence a bound.
_STORES_PER_LINK: Final = 4

_decode: Final = msgpack.Decoder(dict[str, set[int]]).decode


class Receipts:
    """One link's receipts. Each change is part of the next commit, with the messages that it is about."""

    def __init__(self, broker: Broker, key: bytes, by_store: dict[str, set[int]]) -> None:
        self._broker = broker
        self._key = key
        self._by_store = by_store
        self._serials: set[int] = set()

    def __len__(self) -> int:
        return sum(map(len, self._by_store.values()))

    def attach(self, store: str, unsettled: Iterable[int]) -> set[int]:
        """Begin a session with a sender. Returns those of its unsettled serials that we have; the rest is forgotten."""
        before = len(self)
        self._serials = self._by_store.pop(store, set()).intersection(unsettled)
        others = [(name, serials) for name, serials in self._by_store.items() if serials]
        self._by_store = dict([*others[1 - _STORES_PER_LINK :], (store, self._serials)])
        if len(self) != before:
            self._save()
        return set(self._serials)

    def add(self, serials: list[int]) -> None:
        if serials:
            self._serials.update(serials)
            self._save()

    def forget(self, serials: list[int]) -> None:
        self._serials.difference_update(serials)
        # While others remain, more traffic is coming, and this can ride on its commit.
        if not self._serials:
            self._save()

    def _save(self) -> None:
        self._broker.remember(_KIND, self._key, lambda: msgpack.encode(self._by_store) if len(self) else None)


class ReceiptBook:
    """The receipts of all links at this site."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._all = {key: Receipts(broker, key, _decode(value)) for key, value in broker.recall(_KIND).items()}

    def of(self, site: str, link: str) -> Receipts:
        """`site` is the one whose route file names the link, and "" for this one."""
        key = f"{site}/{link}".encode()
        if key not in self._all:
            self._all[key] = Receipts(self._broker, key, {})
        return self._all[key]

    def count(self, site: str) -> int:
        prefix = f"{site}/".encode()
        return sum(len(receipts) for key, receipts in self._all.items() if key.startswith(prefix))
