"""Encrypting rows. This module is imported only for a store that is encrypted, or is about to be.

Each batch of rows has a key of its own, derived from 192 random bits, and a row's id is its nonce. So no counter has to
survive a crash or a restored backup, no key wears out, and a row cannot be read under another id.
"""

import os
import struct
from hmac import compare_digest
from typing import Final, NamedTuple, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from broker.store import rows
from broker.store.encryption.settings import AES, CHACHA

# A suite fixes the cipher and the whole derivation of keys. Any change to either takes a new number.
_SUITES: Final = {AES: 1, CHACHA: 2}
_AEADS: Final[dict[int, type[AESGCM] | type[ChaCha20Poly1305]]] = {1: AESGCM, 2: ChaCha20Poly1305}
_SCRYPT_COST: Final = 1 << 14  # in case a key is less random than it should be
_LABEL: Final = struct.Struct("B16s16s")
_BATCH_SALT_BYTES: Final = 24
_NONCE_BYTES: Final = 12


class Label(NamedTuple):
    """Stands in the clear at the start of the header row, and says which key opens the store."""

    suite: int
    salt: bytes  # another for each store and each change of key
    check: bytes

    @classmethod
    def of(cls, header: bytes) -> Self | None:
        """None if a later version wrote it."""
        is_known = len(header) >= rows.PREFIX_BYTES + _LABEL.size and header[rows.PREFIX_BYTES] in _AEADS
        return cls(*_LABEL.unpack_from(header, rows.PREFIX_BYTES)) if is_known else None


class Cipher:
    def __init__(self, key: str, suite: int, salt: bytes) -> None:
        self.name = next(name for name, number in _SUITES.items() if number == suite)
        self._aead = _AEADS[suite]
        self._root = Scrypt(salt, 32, _SCRYPT_COST, 8, 1).derive(key.encode(errors="surrogateescape"))
        self._check = self._derive(b"crossdock check", 16)
        self._label = _LABEL.pack(suite, salt, self._check)
        self._last: tuple[bytes, AESGCM | ChaCha20Poly1305] | None = None  # neighbours often share their batch

    @classmethod
    def new(cls, key: str, name: str) -> Self:
        return cls(key, _SUITES[name], os.urandom(16))

    @classmethod
    def fitting(cls, key: str, label: Label) -> Self | None:
        cipher = cls(key, label.suite, label.salt)
        return cipher if compare_digest(cipher._check, label.check) else None

    def encrypt(self, plain: dict[int, bytes]) -> dict[int, bytes]:
        """The encrypted form of each of these plain rows."""
        salt = os.urandom(_BATCH_SALT_BYTES)
        encrypt, encrypted = self._batch_aead(salt).encrypt, {}
        for row, data in plain.items():
            secret = encrypt(row.to_bytes(_NONCE_BYTES), memoryview(data)[rows.PREFIX_BYTES :], self._label)
            start = self._label + salt if row == rows.STATE else salt
            encrypted[row] = rows.seal(row, start + secret, rows.ENCRYPTED)
        return encrypted

    def decrypt(self, row: int, data: bytes) -> bytes:
        """The plain form of a row. One that this key did not write as this row comes back empty, which is damaged."""
        if rows.protection_of(row, data) != rows.ENCRYPTED:
            return b""
        start = rows.PREFIX_BYTES + (_LABEL.size if row == rows.STATE else 0)
        end = start + _BATCH_SALT_BYTES
        try:
            aead = self._batch_aead(data[start:end])
            return rows.seal(row, aead.decrypt(row.to_bytes(_NONCE_BYTES), memoryview(data)[end:], self._label))
        except InvalidTag:
            return b""

    def _batch_aead(self, salt: bytes) -> AESGCM | ChaCha20Poly1305:
        if self._last is None or self._last[0] != salt:
            self._last = salt, self._aead(self._derive(b"crossdock batch" + salt, 32))
        return self._last[1]

    def _derive(self, purpose: bytes, size: int) -> bytes:
        return HKDFExpand(SHA256(), size, purpose).derive(self._root)
