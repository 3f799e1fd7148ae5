"""A site's tables, in a schema of its own."""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

from psycopg import errors, sql

from broker.store import FORMAT_VERSION, StoreError, check_format
from broker.store.postgres.connection import PostgresConnection
from broker.store.postgres.settings import Database, digest_of

NO_OWNER: Final = "no route file"

# Compressing would take longer than writing, and gains nothing on encrypted rows. A queue's rows are short-lived, so
# they are vacuumed early and at full speed.
_ROWS: Final = """
CREATE TABLE {0} (id bigint PRIMARY KEY, data bytea NOT NULL) WITH (
    autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_cost_delay = 0, toast.autovacuum_vacuum_cost_delay = 0
);
ALTER TABLE {0} ALTER data SET STORAGE EXTERNAL;
"""
# One row each. They are apart so that a commit that waits for a standby holds up no renewal of the lease.
_CONTROL: Final = f"""
CREATE TABLE fence (format integer NOT NULL, epoch bigint NOT NULL, token bigint NOT NULL);
COMMENT ON TABLE fence IS '{NO_OWNER}';
INSERT INTO fence VALUES ({FORMAT_VERSION}, 0, 0);
CREATE TABLE progress (commits bigint NOT NULL) WITH (vacuum_truncate = false);
INSERT INTO progress VALUES (0);
CREATE TABLE lease (
    epoch bigint NOT NULL, token bigint NOT NULL, node text NOT NULL, expires timestamptz NOT NULL,
    went_back_at timestamptz
) WITH (vacuum_truncate = false);
INSERT INTO lease VALUES (0, 0, '', '-infinity');
"""
_NAMES: Final = frozenset({"rows", "fence", "progress", "lease"})
_LIST: Final = """
SELECT relname FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid AND relkind = 'r'
WHERE nspname = %s
"""
_LACKS_IDENTITY: Final = "SELECT relreplident <> 'f' FROM pg_class WHERE oid = %s::regclass"


def create_rows(connection: PostgresConnection, name: str) -> None:
    connection.execute(sql.SQL(_ROWS).format(sql.Identifier(name)), prepare=False)


def prepare(
    connection: PostgresConnection, database: Database, check_creating: Callable[[PostgresConnection], None]
) -> None:
    """Check the tables, after creating them if there are none. `check_creating` raises to prevent that."""
    found = {name for (name,) in connection.execute(_LIST, (database.schema,))}
    if found <= {None}:
        check_creating(connection)
        _create(connection, database)
    elif not found >= _NAMES:
        raise StoreError(f"{database} has tables, but is not a crossdock store; name another with `store.db_schema`")
    for (version,) in connection.execute("SELECT format FROM fence"):
        check_format(version, database)


def give_identity(connection: PostgresConnection, *names: str) -> None:
    """A table without a key needs a replica identity, or a publication `FOR ALL TABLES` forbids its updates.

    Where that cannot be done now, as during a dump, the store still works until there is such a publication.
    """
    for name in names:
        if connection.execute(_LACKS_IDENTITY, (name,)).fetchone() == (True,):
            _alter_if_free(connection, sql.SQL("ALTER TABLE {} REPLICA IDENTITY FULL").format(sql.Identifier(name)))


def note_owner(connection: PostgresConnection, schema: str, owner: str) -> None:
    _alter_if_free(connection, sql.SQL("COMMENT ON TABLE {}.fence IS {}").format(sql.Identifier(schema), owner))


def _alter_if_free(connection: PostgresConnection, statement: sql.Composed) -> None:
    """A takeover must not wait for this, or fail for it."""
    with suppress(errors.LockNotAvailable, errors.InsufficientPrivilege), connection.transaction():
        connection.execute("SET LOCAL lock_timeout = '100ms'", prepare=False)
        connection.execute(statement, prepare=False)


def _create(connection: PostgresConnection, database: Database) -> None:
    with connection.transaction():
        # Nodes that start together take turns.
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (int(digest_of(database.schema), 16) >> 1,))
        found = {name for (name,) in connection.execute(_LIST, (database.schema,))}
        if not found:  # `IF NOT EXISTS` needs the right to create schemas even if this one is there
            connection.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(database.schema)))
        if found <= {None}:
            create_rows(connection, "rows")
            connection.execute(_CONTROL, prepare=False)
