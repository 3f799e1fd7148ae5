"""Waiting for the lease, and taking the store over."""

import os
import platform
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

import psycopg

from broker.store import Deposed, StoreError, StoreInUse
from broker.store.postgres import tables
from broker.store.postgres.connection import PostgresConnection, cause_of, is_gone, is_passing, name_of
from broker.store.postgres.former import Ownership
from broker.store.postgres.lease import NOTE_GOING_BACK, Claim, Lease, connect_for_lease, report_going_back
from broker.store.postgres.settings import Database
from broker.store.postgres.store import END_OTHER_WRITERS, PostgresStore

# A failed connection has no error code. A server in another language is waited for, with its answer in the log.
_REFUSED: Final = re.compile(
    r'authentication failed|no password supplied|pg_hba\.conf|permission denied|(role|database) ".*" does not exist|'
    r"invalid \w+ value|invalid integer value|bad value for|certificate verify failed|does not match host name|"
    r"statement pooling"
)
_LOOK: Final = "SELECT expires < clock_timestamp(), node, commits FROM lease, progress"
_CLAIM: Final = """
UPDATE lease SET epoch = epoch + 1, token = %s, node = %s, expires = clock_timestamp() + make_interval(secs => %s)
WHERE expires < clock_timestamp() RETURNING epoch
"""
# It waits for the commit under way, which holds the row `FOR SHARE`. Every later one finds the new epoch.
_RAISE_FENCE: Final = "UPDATE fence SET epoch = %(epoch)s, token = %(token)s WHERE epoch < %(epoch)s"


def node_name() -> str:
    return f"{platform.node()}:{os.getpid()}"


class PostgresCandidate:
    """A node that waits to take the store. `look` and `take` raise `StoreInUse` or `Deposed` if it may try again."""

    def __init__(
        self,
        database: Database,
        node: str,
        is_stopping: Callable[[], bool] = lambda: False,
        may_create: bool = True,
        ownership: Ownership | None = None,
    ) -> None:
        self._database = database
        self._node = node
        self._is_stopping = is_stopping
        self._may_create = may_create
        self._ownership = ownership
        self._connection: PostgresConnection | None = None
        self._has_connected = False
        self._commits_seen = 0

    def look(self) -> None:
        with self._connected() as connection:
            ((is_free, node, commits),) = connection.execute(_LOOK)
            if commits < self._commits_seen:
                connection.execute(NOTE_GOING_BACK)
                report_going_back(self._commits_seen, commits)
            self._commits_seen = commits
        if not is_free:
            raise StoreInUse(f"the store {self._database} is in use by the node {node!r}")

    def take(self) -> PostgresStore:
        """When it returns, no earlier node can commit, and all that they did commit is on the synchronous standbys."""
        database, token, asked_at = self._database, secrets.randbits(63), time.monotonic()
        with self._connected() as connection:
            tables.give_identity(connection, "lease")
            won = connection.execute(_CLAIM, (token, self._node, database.lease_ms / 1000)).fetchone()
            if won is None:
                raise StoreInUse(f"the store {database} is in use by another node")
            claim = Claim(self._node, won[0], token, asked_at)
            name = name_of(database, "lease", self._node)
            connection.execute("SELECT set_config('application_name', %s, false)", (name,))
            connection.execute(END_OTHER_WRITERS, (name_of(database, "store"),))
            tables.give_identity(connection, "fence", "progress")
            connection.execute(_RAISE_FENCE, {"epoch": claim.epoch, "token": token})
            if self._ownership is not None:
                self._ownership.note(connection, database)
            ((commits,),) = connection.execute("SELECT commits FROM progress")
            lease, self._connection = Lease(database, claim, connection), None
        return PostgresStore(database, lease, commits, self._is_stopping)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _check_creating(self, connection: PostgresConnection) -> None:
        if not self._may_create:
            raise StoreError(f"there is no store in {self._database}")
        if self._ownership is not None:
            self._ownership.check_before_creating(connection, self._database)

    @contextmanager
    def _connected(self) -> Iterator[PostgresConnection]:
        try:
            if self._connection is None:
                self._connection = connect_for_lease(self._database, "standby", self._node)
                self._has_connected = True
                tables.prepare(self._connection, self._database, self._check_creating)
            yield self._connection
        except StoreError:  # also before the tables are checked, which the next connection does
            self.close()
            raise
        except psycopg.Error as error:
            self.close()
            text = f"cannot open the store {self._database}: {cause_of(error)}"
            is_refused = not self._has_connected and _REFUSED.search(text)
            may_pass = is_gone(error) or (is_passing(error) and not is_refused)
            raise (Deposed if may_pass else StoreError)(text) from None
