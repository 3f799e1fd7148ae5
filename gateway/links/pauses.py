"""Links that an operator has paused or resumed against what the route file says."""

from collections.abc import Mapping
from typing import Final

from broker.broker import Broker

_KIND: Final = "link pause"


class Pauses:
    """The operator's word outlasts restarts and reloads, until the file agrees with it or drops the link."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._ordered = {name.decode(): value == b"1" for name, value in broker.recall(_KIND).items()}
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
        self._broker.remember(_KIND, name.encode(), lambda: b"%d" % on)

    def _forget(self, name: str) -> None:
        if self._ordered.pop(name, None) is not None:
            self._broker.remember(_KIND, name.encode(), lambda: None)
