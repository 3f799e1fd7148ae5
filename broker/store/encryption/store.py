"""Encryption at rest, around any kind of store. All rows of a store have one key, which its header row names."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Final

from msgspec import msgpack

from broker.store import Store, StoreError, StoreStatus, rows
from broker.store.encryption.settings import NO_CIPHER, Encryption
from broker.store.header import StoreHeader

if TYPE_CHECKING:
    from broker.store.encryption.cipher import Cipher

log = logging.getLogger("crossdock.store")

_TOO_NEW: Final = "the store is encrypted in a way that this crossdock does not know; upgrade crossdock"


class EncryptedStore:
    """Takes and gives plain rows. Its work is done where the store's is: on the store's thread."""

    def __init__(self, store: Store, cipher: "Cipher") -> None:
        self.waits_for_disk = store.waits_for_disk
        self.inner = store
        self._cipher = cipher

    def scan(self, first: int, last: int) -> Iterator[tuple[int, bytes]]:
        return ((row, self._cipher.decrypt(row, data)) for row, data in self.inner.scan(first, last))

    def read(self, rows: list[int]) -> dict[int, bytes]:
        return {row: self._cipher.decrypt(row, data) for row, data in self.inner.read(rows).items()}

    def commit(self, changes: dict[int, bytes | None]) -> None:
        self.inner.commit(changes | self._cipher.encrypt({row: data for row, data in changes.items() if data}))

    def rewrite(self, convert: Callable[[int, bytes], bytes]) -> None:
        cipher = self._cipher
        self.inner.rewrite(lambda row, data: _recode(row, convert(row, cipher.decrypt(row, data)), None, cipher))

    def shrink(self, spare_bytes: int) -> bool:
        return self.inner.shrink(spare_bytes)

    def tail_room(self) -> int:
        return self.inner.tail_room()

    def free_bytes(self) -> int | None:
        return self.inner.free_bytes()

    def memory_bytes(self) -> int:
        return self.inner.memory_bytes()

    def check(self) -> None:
        self.inner.check()

    def status(self) -> StoreStatus:
        return dataclasses.replace(self.inner.status(), encrypted=True)

    def close(self) -> None:
        self.inner.close()


def unlock(store: Store, wanted: Encryption | None, site: str | None = None) -> Store:
    """The store with its rows in the clear, rewritten first if it is not encrypted as wanted.

    A store that the broker is going to refuse, for its header or because it is not `site`'s, is not rewritten.
    """
    header = dict(store.scan(rows.STATE, rows.STATE)).get(rows.STATE)
    if header is None:
        return _through(store, _new_cipher(wanted))
    protection = rows.protection_of(rows.STATE, header)
    if protection is None:
        return store
    if protection not in (rows.PLAIN, rows.ENCRYPTED):
        raise StoreError(_TOO_NEW)
    if wanted is None:
        if protection == rows.ENCRYPTED:
            raise StoreError("the store is encrypted, and the route file has no key for it; set `store.encrypt.key`")
        return store
    cipher, has_old_key = (None, False) if protection == rows.PLAIN else _find_cipher(header, wanted)
    state = rows.unseal(rows.STATE, header if cipher is None else cipher.decrypt(rows.STATE, header))
    if state is None or site not in (None, msgpack.decode(state, type=StoreHeader).site):
        return _through(store, cipher)
    if has_old_key or wanted.cipher != (NO_CIPHER if cipher is None else cipher.name):
        old, cipher = cipher, _new_cipher(wanted)
        purpose = "encrypt it" if old is None else "decrypt it" if cipher is None else "change its key or cipher"
        log.info("rewriting the store to %s; the site starts when that is done", purpose)
        store.rewrite(lambda row, data: _recode(row, data, old, cipher))
    if cipher is None:
        log.warning("the store is not encrypted, as its `cipher` is none; `store.encrypt` can be removed")
    else:
        hint = "; `old_keys` can be removed" if wanted.old_keys else ""
        log.info("all of the store is encrypted with the current key (%s)%s", cipher.name, hint)
    return _through(store, cipher)


def _through(store: Store, cipher: "Cipher | None") -> Store:
    return store if cipher is None else EncryptedStore(store, cipher)


def _new_cipher(wanted: Encryption | None) -> "Cipher | None":
    if wanted is None or wanted.cipher == NO_CIPHER:
        return None
    from broker.store.encryption.cipher import Cipher

    return Cipher.new(wanted.key, wanted.cipher)


def _find_cipher(header: bytes, wanted: Encryption) -> tuple["Cipher", bool]:
    """The cipher that the store has now, and whether its key is an old one."""
    from broker.store.encryption.cipher import Cipher, Label

    label = Label.of(header)
    if label is None:
        raise StoreError(_TOO_NEW)
    for place, key in enumerate((wanted.key, *wanted.old_keys)):
        cipher = Cipher.fitting(key, label)
        if cipher is not None:
            return cipher, place > 0
    raise StoreError(
        "the store is encrypted with a key that is neither `store.encrypt.key` nor among its `old_keys`; "
        "to change keys, keep the last one in `old_keys` for one start"
    )


def _recode(row: int, data: bytes, old: "Cipher | None", new: "Cipher | None") -> bytes:
    plain = data if old is None else old.decrypt(row, data)
    if rows.protection_of(row, plain) != rows.PLAIN:
        return b""  # still damaged, and so reported when it is needed, but no longer readable in part
    return plain if new is None else new.encrypt({row: plain})[row]
