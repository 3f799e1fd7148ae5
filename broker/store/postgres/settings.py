"""What the route file says about a store in PostgreSQL."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final

DEFAULT_LEASE_MS: Final = 5000
MAX_SCHEMA_BYTES: Final = 63
SCHEMA_PREFIX: Final = "crossdock_"


@dataclass(frozen=True, slots=True)
class PostgresServer:
    address: str  # the URL without its login and options, which is all that may be shown
    options: tuple[tuple[str, str], ...] = field(repr=False)  # libpq's keywords, the password among them


@dataclass(frozen=True, slots=True)
class Database:
    server: PostgresServer
    schema: str
    lease_ms: int = DEFAULT_LEASE_MS

    def __str__(self) -> str:
        return f"{self.server.address} (schema {self.schema})"


def schema_of(site: str) -> str:
    """PostgreSQL would cut a long name short, and two sites would then share a schema."""
    name = SCHEMA_PREFIX + site
    return name if len(name) <= MAX_SCHEMA_BYTES else f"{name[: MAX_SCHEMA_BYTES - 17]}_{digest_of(name)}"


def digest_of(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:16]
