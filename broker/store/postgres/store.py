"""The rows in PostgreSQL. A commit is one statement, and so one round trip."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

import psycopg
from psycopg import errors

from broker.store import Store, StoreError, StoreFull, StoreStatus
from broker.store.postgres import tables
from broker.store.postgres.connection import PostgresConnection, Silent, cause_of, connect, is_gone, is_passing, name_of
from broker.store.postgres.lease import Lease
from broker.store.postgres.settings import Database
from broker.store.rows import LAST_ROW

log = logging.getLogger("crossdock.store")

T = TypeVar("T")
Row = tuple[int, bytes]

_BATCH_ROWS: Final = 1024
_TAIL_BYTES: Final = 1 << 20
_BATCH_BYTES: Final = 1 << 20
_RETRY_SECONDS: Final = 0.1
_LAST_COMMIT_SECONDS: Final = 3.0

# Each try has a higher number than the last, so one that was given up cannot land after its successor. A lower number
# in the table than the last confirmed one means that the database has lost commits. The statement itself asks to be
# durable, so that no default, and nothing that another client left in a pooled session, can weaken it.
_COMMIT: Final = """
WITH owner AS (SELECT epoch, token FROM fence FOR SHARE),
step AS (
    UPDATE progress SET commits = %(number)b::bigint
    WHERE (SELECT token FROM owner) = %(token)b::bigint
        AND commits >= %(confirmed)b::bigint AND commits < %(number)b::bigint
    RETURNING commits
),
deleted AS (DELETE FROM rows WHERE id = ANY (%(deleted)s::bigint[]) AND EXISTS (SELECT FROM step)),
written AS (
    INSERT INTO rows SELECT * FROM unnest(%(ids)s::bigint[], %(data)b::bytea[]) WHERE EXISTS (SELECT FROM step)
    ON CONFLICT (id) DO UPDATE SET data = excluded.data
)
SELECT EXISTS (SELECT FROM step), epoch, commits, set_config(
    'synchronous_commit',
    CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END,
    true
) FROM owner, progress
"""
# The fence's row comes back in any case, with the rows or alone, and shows whether they are still this node's.
_READ: Final = """
SELECT token, epoch, commits, id, data FROM fence CROSS JOIN progress LEFT JOIN rows ON id = ANY (%s::bigint[])
"""
_SCAN: Final = f"""
SELECT token, epoch, commits, id, data FROM fence CROSS JOIN progress LEFT JOIN (
    SELECT id, data, sum(octet_length(data)) OVER (ORDER BY id) - octet_length(data) AS start
    FROM (SELECT * FROM rows WHERE id BETWEEN %s::bigint AND %s::bigint ORDER BY id LIMIT {_BATCH_ROWS}) AS next
) AS batch ON start < {_BATCH_BYTES}
"""
_FILL_DRAFT: Final = "INSERT INTO draft SELECT * FROM unnest(%s::bigint[], %b::bytea[])"
_USE_DRAFT: Final = "DROP TABLE rows; ALTER TABLE draft RENAME TO rows; ALTER INDEX draft_pkey RENAME TO rows_pkey"
# A statement that has half arrived holds its locks, and no timeout of the server's ends it.
END_OTHER_WRITERS: Final = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND starts_with(application_name, %s)
"""


class _WaitCancelled(psycopg.OperationalError):
    """The server says that it committed, but the standbys may not have the commit."""


class PostgresStore(Store):
    """It never shrinks itself: that is autovacuum's job."""

    waits_for_disk = True

    def __init__(self, database: Database, lease: Lease, commits: int, is_stopping: Callable[[], bool]) -> None:
        self._database = database
        self._lease = lease
        self._tries = commits
        self._connection: PostgresConnection | None = None
        self._was_wait_cancelled = False
        self._is_stopping = is_stopping
        self._began_at = 0.0
        try:
            self._run("open", lambda _: None)
        except BaseException:
            self.close()
            raise

    def scan(self, first: int, last: int) -> Iterator[Row]:
        while first <= last and (batch := sorted(self._select(_SCAN, first, last))):
            yield from batch
            first = batch[-1][0] + 1

    def read(self, rows: list[int]) -> dict[int, bytes]:
        return dict(self._select(_READ, _array(rows))) if rows else {}

    def commit(self, changes: dict[int, bytes | None]) -> None:
        """A commit of unknown outcome is made again: that changes nothing twice, and waits for the standbys anew."""
        self._run("write", lambda connection: self._commit(connection, changes))

    def rewrite(self, convert: Callable[[int, bytes], bytes]) -> None:
        self.replace((row, convert(row, data)) for row, data in self.scan(0, LAST_ROW))

    def replace(self, new_rows: Iterable[Row]) -> None:
        """Hold these rows and no others, all or none. They go into a new table, so no dead version of a row is left."""
        self.commit({})  # on a connection that works, as a transaction cannot move to another
        connection = self._connection
        assert connection is not None
        try:
            with connection.transaction():
                tables.create_rows(connection, "draft")
                for batch in _batches(new_rows):
                    self._lease.check()
                    connection.execute(_FILL_DRAFT, (_array(batch), list(batch.values())))
                self._apply(connection, {})
                connection.execute(_USE_DRAFT, prepare=False)
        except psycopg.Error as error:
            text = f"cannot rewrite the store {self._database}: {cause_of(error)}"
            if is_passing(error) and not isinstance(error, errors.DiskFull):
                raise self._lease.lose(text) from None  # only the header can tell whether it was done
            raise StoreError(text) from None
        self.commit({})

    def tail_room(self) -> int:
        return _TAIL_BYTES

    def check(self) -> None:
        self._lease.check()
        self._lease.pulse_at = time.monotonic()

    def status(self) -> StoreStatus:
        return self._lease.status()

    def close(self) -> None:
        self._disconnect()
        self._lease.release()

    def _select(self, statement: str, *values: object) -> list[Row]:
        found = self._run("read", lambda connection: connection.execute(statement, values, binary=True).fetchall())
        token, epoch, commits = found[0][:3]
        self._lease.judge(token == self._lease.claim.token, epoch, commits, self._lease.confirmed)
        if self._lease.pulse_at is not None:  # a long load is no stall
            self.check()
        return [(row, data) for *_, row, data in found if row is not None]

    def _commit(self, connection: PostgresConnection, changes: dict[int, bytes | None]) -> None:
        self._was_wait_cancelled = False
        self._apply(connection, changes)
        if self._was_wait_cancelled:
            raise _WaitCancelled("the wait for the synchronous standbys was cancelled")
        self._lease.confirmed = self._tries

    def _apply(self, connection: PostgresConnection, changes: dict[int, bytes | None]) -> None:
        lease, written = self._lease, {row: data for row, data in changes.items() if data is not None}
        self._tries += 1
        values = {
            "token": lease.claim.token,
            "number": self._tries,
            "confirmed": lease.confirmed,
            "deleted": _array(changes.keys() - written.keys()),
            "ids": _array(written),
            "data": list(written.values()),
        }
        ((is_done, epoch, commits, _),) = connection.execute(_COMMIT, values, prepare=True)
        if not is_done:
            lease.judge(False, epoch, commits, lease.confirmed)

    def _run(self, action: str, work: Callable[[PostgresConnection], T]) -> T:
        """Try on one connection after another, while the lease holds."""
        self._began_at, give_up_at = time.monotonic(), None
        while True:
            self._check_waiting()
            try:
                return work(self._connection or self._connect())
            except errors.DiskFull:
                raise StoreFull(f"the disk that holds {self._database} is full") from None
            except psycopg.Error as error:
                self._disconnect()
                text = f"cannot {action} the store {self._database}: {cause_of(error)}"
                if is_gone(error):
                    raise self._lease.find_gone_back(0) from None
                if not is_passing(error):
                    raise StoreError(text) from None
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._lease.seconds
                    self._lease.reconnects += 1
                    log.warning("%s; connecting again", text)
                elif time.monotonic() > give_up_at and not isinstance(error, _WaitCancelled):
                    raise self._lease.lose(text) from None
                else:
                    time.sleep(_RETRY_SECONDS)

    def _connect(self) -> PostgresConnection:
        name = name_of(self._database, "store", f"{self._lease.claim.token:x}")
        connection = self._connection = connect(self._database, name, self._watch, may_wait=True)
        connection.add_notice_handler(self._notice)
        connection.execute(f"{END_OTHER_WRITERS} AND pid <> pg_backend_pid()", (name,))
        # Once this is through, every earlier try has ended, and all that can be read is on the synchronous standbys.
        self._commit(connection, {})
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _notice(self, notice: errors.Diagnostic) -> None:
        self._was_wait_cancelled |= notice.source_file == "syncrep.c"  # its text depends on the server's language

    def _watch(self, silence: float) -> None:
        """A server that is seen to be at work gets all the time that it needs."""
        self._check_waiting()
        patience = self._lease.seconds / 2
        if silence > patience and time.monotonic() - self._lease.working_at > patience:
            raise Silent(f"no answer for {patience:g} s")

    def _check_waiting(self) -> None:
        self._lease.check()
        if self._is_stopping() and time.monotonic() - self._began_at > _LAST_COMMIT_SECONDS:
            log.warning("the site stops without its last commit, as PostgreSQL does not answer")
            raise self._lease.lose("the node is stopping")


def _array(numbers: Iterable[int]) -> str:
    """As text, since psycopg would look at each number to choose the array's type."""
    return f"{{{','.join(map(str, numbers))}}}"


def _batches(rows: Iterable[Row]) -> Iterator[dict[int, bytes]]:
    batch, size = {}, 0
    for row, data in rows:
        batch[row], size = data, size + len(data)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
