"""What the primary says of its standbys and of this site's connections."""

import re
from dataclasses import dataclass
from typing import Final, Self

from broker.store.postgres.connection import PostgresConnection, name_of
from broker.store.postgres.settings import Database

# None of this needs a special right.
_SURVEY: Final = """
SELECT current_setting('synchronous_standby_names'), current_setting('fsync')::boolean,
    (SELECT count(*) FROM pg_stat_get_wal_senders()),
    array_agg(coalesce(wait_event, '')) FILTER (WHERE starts_with(application_name, %(store)s)),
    array_agg(substr(application_name, length(%(standby)s) + 1))
        FILTER (WHERE starts_with(application_name, %(standby)s))
FROM pg_stat_activity WHERE datname = current_database()
"""


@dataclass(frozen=True, slots=True)
class Survey:
    """The state of replication at one moment."""

    synchronous: int = 0  # how many standbys each commit waits for
    has_fsync: bool = True
    replicas: int = 0
    is_working: bool = False  # the server has a statement of the store's in hand
    standby_nodes: tuple[str, ...] = ()

    @classmethod
    def take(cls, connection: PostgresConnection, database: Database) -> Self:
        prefixes = {purpose: name_of(database, purpose) for purpose in ("store", "standby")}
        ((names, has_fsync, replicas, waits, nodes),) = connection.execute(_SURVEY, prefixes)
        is_working = any(wait not in ("ClientRead", "ClientWrite") for wait in waits or ())
        standby_nodes = tuple(sorted(set(nodes or ())))
        return cls(standbys_awaited(names), has_fsync, replicas, is_working, standby_nodes)

    @property
    def meaning(self) -> str:
        if self.synchronous:
            standbys = "a synchronous standby" if self.synchronous == 1 else f"{self.synchronous} synchronous standbys"
            return f"a confirmed message is on {1 + self.synchronous} machines: PostgreSQL's primary and {standbys}"
        return "a confirmed message is only sure to be on PostgreSQL's primary, which has no synchronous standby"

    @property
    def problem(self) -> str:
        if self.replicas < self.synchronous:
            return (
                f"each commit waits for {self.synchronous} of PostgreSQL's standbys, and {self.replicas} are "
                "connected, so nothing is confirmed"
            )
        return "" if self.has_fsync else "PostgreSQL runs with `fsync` off, so a power cut can lose confirmed messages"


def standbys_awaited(names: str) -> int:
    """From `synchronous_standby_names`: `ANY 2 (a, b, c)`, `FIRST 2 (…)`, `2 (…)`, or a bare list, which means one."""
    if counted := re.match(r"(?i)\s*(?:(?:any|first)\s+)?([0-9]+)\s*\(", names):
        return int(counted[1])
    return 1 if names.strip() else 0
