"""What the route file says about encryption at rest."""

from dataclasses import dataclass, field
from typing import Final

MIN_KEY_LENGTH: Final = 32
AES: Final = "aes-256-gcm"
CHACHA: Final = "chacha20-poly1305"
NO_CIPHER: Final = "none"  # turns encryption off, given the key that the store has
CIPHERS: Final = (AES, CHACHA, NO_CIPHER)


@dataclass(frozen=True)
class Encryption:
    key: str = field(repr=False)
    old_keys: tuple[str, ...] = field(default=(), repr=False)
    cipher: str = AES
