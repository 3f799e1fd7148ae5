"""A store that forgets everything when the process ends."""

from collections.abc import Callable, Iterator

from broker.store import Store, StoreStatus


class MemoryStore(Store):
    waits_for_disk = False

    def __init__(self) -> None:
        self._rows: dict[int, bytes] = {}
        self._bytes = 0

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        return iter(sorted(item for item in self._rows.items() if first <= item[0] <= last))

    def read(self, rows: list[int]) -> dict[int, bytes]:
        return {row: self._rows[row] for row in rows if row in self._rows}

    def commit(self, changes: dict[int, bytes | None]) -> None:
        for row, data in changes.items():
            self._bytes -= len(self._rows.pop(row, b""))
            if data is not None:
                self._rows[row] = data
                self._bytes += len(data)

    def rewrite(self, convert: Callable[[int, bytes], bytes]) -> None:
        self.commit({row: convert(row, data) for row, data in self._rows.items()})

    def memory_bytes(self) -> int:
        return self._bytes

    def status(self) -> StoreStatus:
        return StoreStatus("memory", "nothing outlasts the process, confirmed or not", copies=0)

    def close(self) -> None:
        """The rows stay, so that a test can start a second broker on them."""
