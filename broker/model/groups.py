"""Items by key, where there are very many keys and most have only one or two."""

from typing import Final, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")

_FEW: Final = 8


class Groups(Generic[K, T]):
    """A few items are a tuple, which takes a quarter of the memory of a table. Each keeps the order of adding."""

    def __init__(self) -> None:
        self._groups: dict[K, tuple[T, ...] | dict[T, None]] = {}

    def add(self, key: K, item: T) -> None:
        """One that the key does not have yet."""
        group = self._groups.get(key, ())
        if isinstance(group, dict):
            group[item] = None
        else:
            self._groups[key] = (*group, item) if len(group) < _FEW else dict.fromkeys((*group, item))

    def remove(self, key: K, item: T) -> None:
        group = self._groups[key]
        if isinstance(group, dict):
            del group[item]
        else:
            at = group.index(item)
            group = self._groups[key] = group[:at] + group[at + 1 :]
        if not group:
            del self._groups[key]

    def has(self, key: K) -> bool:
        return key in self._groups

    def of(self, key: K) -> list[T]:
        return list(self._groups.get(key, ()))
