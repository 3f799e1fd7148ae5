"""Password hashes: ours, RabbitMQ's and Mosquitto's."""

import base64
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from enum import Enum
from typing import Final

from gateway.routes.problems import BadValue

MAX_PASSWORD_BYTES: Final = 64 << 10
_OUR_COST: Final = (15, 8, 1)  # scrypt's log2(N), r and p: 32 MiB
_MOST_SCRYPT_BYTES: Final = 128 << 20
_MOST_SCRYPT_PASSES: Final = 16
_MOST_ROUNDS: Final = 2_000_000
_QUICK_ROUNDS: Final = 200  # up to here a check costs less than handing it to a thread
_RABBITMQ_SALT_BYTES: Final = 4
RABBITMQ_DIGESTS: Final = {16: "md5", 32: "sha256", 64: "sha512"}
_SALT_AND_DIGEST: Final = r"\$([A-Za-z0-9+/=]+)\$([A-Za-z0-9+/=]+)"
_UNKNOWN: Final = "this is not a whole hash from `crossdock hash-password`, RabbitMQ or Mosquitto"


class Scheme(Enum):
    SCRYPT = "scrypt"
    RABBITMQ = "rabbitmq"
    MOSQUITTO_SHA512 = "6"
    MOSQUITTO_PBKDF2 = "7"


@dataclass(frozen=True, slots=True)
class PasswordHash:
    scheme: Scheme
    salt: bytes = field(repr=False)
    digest: bytes = field(repr=False)
    cost: tuple[int, ...] = ()

    @property
    def is_slow(self) -> bool:
        return self.scheme is Scheme.SCRYPT or (self.scheme is Scheme.MOSQUITTO_PBKDF2 and self.cost[0] > _QUICK_ROUNDS)

    def matches(self, password: bytes) -> bool:
        if self.scheme is Scheme.SCRYPT:
            found = _scrypt(password, self.salt, self.cost)
        elif self.scheme is Scheme.MOSQUITTO_PBKDF2:
            found = hashlib.pbkdf2_hmac("sha512", password, self.salt, self.cost[0])
        elif self.scheme is Scheme.MOSQUITTO_SHA512:
            found = hashlib.sha512(password + self.salt).digest()
        else:
            found = hashlib.new(RABBITMQ_DIGESTS[len(self.digest)], self.salt + password).digest()
        return hmac.compare_digest(found, self.digest)


def make_hash(password: bytes) -> str:
    """It holds no character that YAML would need in quotes."""
    salt = secrets.token_bytes(16)
    encoded = (base64.b64encode(part).decode().rstrip("=") for part in (salt, _scrypt(password, salt, _OUR_COST)))
    return "$".join(["scrypt", *map(str, _OUR_COST), *encoded])


def read_hash(text: str) -> PasswordHash:
    """Raises `BadValue`, with a text that shows nothing of the hash."""
    if found := re.fullmatch(r"scrypt\$([1-9][0-9]?)\$([1-9][0-9]?)\$([1-9][0-9]?)" + _SALT_AND_DIGEST, text):
        size, block, passes = cost = tuple(map(int, found.groups()[:3]))
        if 128 * block << size > _MOST_SCRYPT_BYTES or passes > _MOST_SCRYPT_PASSES or size >= 16 * block:
            raise BadValue(f"this hash needs more than {_MOST_SCRYPT_BYTES >> 20}MiB or {_MOST_SCRYPT_PASSES} passes")
        return PasswordHash(Scheme.SCRYPT, _decode(found[4]), _decode(found[5], 32), cost)
    if found := re.fullmatch(r"\$7\$([1-9][0-9]{0,9})" + _SALT_AND_DIGEST, text):
        if int(found[1]) > _MOST_ROUNDS:
            raise BadValue(f"this hash has more than {_MOST_ROUNDS} rounds")
        return PasswordHash(Scheme.MOSQUITTO_PBKDF2, _decode(found[2]), _decode(found[3], 64), (int(found[1]),))
    if found := re.fullmatch(r"\$6" + _SALT_AND_DIGEST, text):
        return PasswordHash(Scheme.MOSQUITTO_SHA512, _decode(found[1]), _decode(found[2], 64))
    if re.search(r":\$[67]\$", text):
        raise BadValue("give only what follows the user's name and the colon in Mosquitto's file")
    if text.startswith(("$argon2", "$2")):
        raise BadValue("Argon2 and bcrypt hashes are not supported; make a new one with `crossdock hash-password`")
    raw = _decode(text)
    if len(raw) - _RABBITMQ_SALT_BYTES not in RABBITMQ_DIGESTS:
        raise BadValue(_UNKNOWN)
    return PasswordHash(Scheme.RABBITMQ, raw[:_RABBITMQ_SALT_BYTES], raw[_RABBITMQ_SALT_BYTES:])


def _scrypt(password: bytes, salt: bytes, cost: tuple[int, ...]) -> bytes:
    size, block, passes = cost
    return hashlib.scrypt(password, salt=salt, n=1 << size, r=block, p=passes, maxmem=2 * _MOST_SCRYPT_BYTES, dklen=32)


def _decode(text: str, length: int | None = None) -> bytes:
    try:
        raw = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadValue(_UNKNOWN) from None
    if length not in (None, len(raw)):
        raise BadValue(_UNKNOWN)
    return raw
