"""Waiting for the lease, and taking the store over, or making it if that leaves no former one behind."""

import os
import platform
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import psycopg
from psycopg import sql

from broker.store import FORMAT_VERSION, Deposed, StoreError, StoreInUse
from broker.store.postgres import tables
from broker.store.postgres.connection import PostgresConnection, cause_of, is_gone, is_passing, name_of
from broker.store.postgres.lease import NOTE_GOING_BACK, Claim, Lease, connect_for_lease, report_going_back
from broker.store.postgres.settings import SCHEMA_PREFIX, Database, digest_of
from broker.store.postgres.store import END_OTHER_WRITERS, PostgresStore

# Release 0.1.0 left no note. Those of its stores that have a default name may be this file's.
_SUSPECTS: Final = """
SELECT nspname FROM pg_namespace
    JOIN pg_class AS fence ON fence.relnamespace = pg_namespace.oid AND fence.relname = 'fence'
    JOIN pg_class AS lease ON lease.relnamespace = pg_namespace.oid AND lease.relname = 'lease'
WHERE has_schema_privilege(pg_namespace.oid, 'USAGE') AND has_table_privilege(lease.oid, 'SELECT')
    AND coalesce(obj_description(fence.oid, 'pg_class') = %s, starts_with(nspname, %s))
ORDER BY nspname
"""
_LEASE: Final = "SELECT epoch > 0, expires < clock_timestamp(), expires::text FROM {}.lease"
_NOTE: Final = "SELECT obj_description('fence'::regclass, 'pg_class')"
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
# The node that takes over migrates an older format, which older versions must refuse from then on.
_RAISE_FENCE: Final = f"""
UPDATE fence SET epoch = %(epoch)s, token = %(token)s, format = greatest(format, {FORMAT_VERSION})
WHERE epoch < %(epoch)s
"""


@dataclass(slots=True)
class Ownership:
    """Refuses to make an empty store while the database holds the one that the route file ran before.

    Several sites may share a database, so each store notes which route file runs it, in a comment on its table `fence`.
    """

    file: Path
    may_be_new: bool  # the operator's word that a former store may stay behind
    _first_seen: dict[str, str] = field(default_factory=dict)  # by schema, when its lease was to end

    def check_before_creating(self, connection: PostgresConnection, database: Database) -> None:
        """Raises `StoreInUse` while it cannot tell whether the holder of a lease still runs."""
        suspects = connection.execute(_SUSPECTS, (self._note, SCHEMA_PREFIX)).fetchall()
        idle = [schema for (schema,) in suspects if self._is_idle(connection, schema)]
        if idle and not self.may_be_new:
            raise StoreError(
                f"the site would start with an empty store in {database}, and leave the one in the schema "
                f"{' or '.join(idle[:5])} behind. To keep it, set `store.db_schema` to that schema, and for a new site "
                "name run once with --rename-site. To start empty, run once with --new-store"
            )
        for schema in idle:
            tables.note_owner(connection, schema, tables.NO_OWNER)

    def note(self, connection: PostgresConnection, database: Database) -> None:
        if connection.execute(_NOTE).fetchone() != (self._note,):
            tables.note_owner(connection, database.schema, self._note)

    @property
    def _note(self) -> str:
        return f"route file {digest_of(ascii(str(self.file.absolute())))}"

    def _is_idle(self, connection: PostgresConnection, schema: str) -> bool:
        statement = sql.SQL(_LEASE).format(sql.Identifier(schema))
        ((was_run, is_free, expires),) = connection.execute(statement, prepare=False)
        if not is_free and self._first_seen.setdefault(schema, expires) == expires:
            raise StoreInUse(f"it waits to see whether a node still runs the store in the schema {schema}")
        return bool(was_run and is_free)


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
