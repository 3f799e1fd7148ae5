"""Refuses to make an empty store while the database holds the one that the route file ran before.

Several sites may share a database, so each store notes which route file runs it, in a comment on its table `fence`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from psycopg import sql

from broker.store import StoreError, StoreInUse
from broker.store.postgres import tables
from broker.store.postgres.connection import PostgresConnection
from broker.store.postgres.settings import SCHEMA_PREFIX, Database, digest_of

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


@dataclass(slots=True)
class Ownership:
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
