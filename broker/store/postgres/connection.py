"""A connection to the primary whose every wait can be given up, and whose settings hold also behind a pooler."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final, TypeVar

import psycopg
from psycopg import errors, pq, sql
from psycopg.abc import PQGen

from broker.store.postgres.settings import Database, digest_of

T = TypeVar("T")
Row = tuple[Any, ...]

_DEFAULTS: Final = {
    "connect_timeout": "2",  # for each host, and the least that libpq allows
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
# Whatever the server or the role has by default. A plan made for an empty table would scan all of a full one.
_SETTINGS: Final = {
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "client_min_messages": "warning",
    "enable_seqscan": "off",
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
}
# By the first version of the server that has each.
_NEWER_TIMEOUTS: Final = {"idle_session_timeout": 140000, "transaction_timeout": 170000}
_PROBE: Final = "SELECT pg_backend_pid(), current_setting('transaction_read_only')::boolean"
_WHY_READ_ONLY: Final = "SELECT source FROM pg_settings WHERE name = 'default_transaction_read_only'"
_TIMED_OUT: Final = ("25P03", "25P04")  # a transaction that stood idle, or took too long
_LASTING_CLASSES: Final = ("54", "58")  # a limit of the server's, and an I/O error


class Silent(psycopg.OperationalError):
    """The server has not answered in time."""


class PostgresConnection(psycopg.Connection[Row]):
    # Told how many seconds the server has been silent. It raises to end the wait, and with it the connection.
    watch: Callable[[float], None] = staticmethod(lambda _: None)
    # Behind a pooler, each transaction may meet another session of the server's, so each begins with these.
    _begin = ""
    _set_locally = ""

    def apply(self, settings: dict[str, str], is_pooled: bool) -> None:
        """From now on, every statement runs under these settings."""
        calls = (sql.SQL("set_config({}, {}, {})").format(*each, is_pooled) for each in settings.items())
        statement = f"SELECT {sql.SQL(', ').join(calls).as_string(self)}"
        if is_pooled:
            # A transaction takes these two from their defaults before any statement can change those.
            self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            self.read_only = False if "default_transaction_read_only" in settings else None
            self._begin = "BEGIN ISOLATION LEVEL READ COMMITTED" + (" READ WRITE" if self.read_only is False else "")
            self._set_locally = statement
            with self.transaction():
                pass  # a pooler that allows none says so now, and not when the store is to be rewritten
        else:
            self.execute(statement)
            self.prepare_threshold = 1

    def execute(self, *args: Any, **options: Any) -> psycopg.Cursor[Row]:
        if not self._begin or self.info.transaction_status != pq.TransactionStatus.IDLE:
            return super().execute(*args, **options)
        try:
            with self.pipeline():  # one round trip
                super().execute(self._begin)
                super().execute(self._set_locally)
                cursor = super().execute(*args, **options)
                super().execute("COMMIT")
        except errors.DiskFull:  # the one error after which a connection is used again
            self.rollback()
            raise
        return cursor

    @contextmanager
    def transaction(self, *args: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        with super().transaction(*args, **options) as transaction:
            if self._set_locally:
                self.execute(self._set_locally)
            yield transaction

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(self._watched(gen), *args, **options)

    def _watched(self, steps: PQGen[T]) -> PQGen[T]:
        heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                else:
                    try:
                        self.watch(time.monotonic() - heard_at)
                    except Exception:
                        # Not a cancel request, which would end a commit's wait for the standbys as if it had succeeded.
                        self.close()
                        raise
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


def connect(database: Database, name: str, watch: Callable[[float], None], *, may_wait: bool) -> PostgresConnection:
    """Without `may_wait`, a commit waits neither for the disk nor for the synchronous standbys."""
    options: dict[str, Any] = _DEFAULTS | dict(database.server.options)
    options |= {"application_name": name, "client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}
    settings = _SETTINGS | {
        "search_path": sql.Identifier(database.schema).as_string(),
        "idle_in_transaction_session_timeout": str(database.lease_ms),  # or a frozen node could block a takeover
    }
    if not may_wait:
        settings["synchronous_commit"] = "off"
    connection = PostgresConnection.connect(target_session_attrs="primary", **options)
    try:
        connection.watch = watch
        ((pid, is_read_only),) = connection.execute(_PROBE)
        if is_read_only and (writable := _writable_host(connection, options)) is not None:
            connection.close()
            connection, writable.watch = writable, watch
            ((pid, _),) = connection.execute(_PROBE)
        elif is_read_only:
            settings["default_transaction_read_only"] = "off"
        settings |= {name: "0" for name, since in _NEWER_TIMEOUTS.items() if connection.info.server_version >= since}
        # A pooler makes up the process id that it tells at the login.
        connection.apply(settings, is_pooled=pid != connection.info.backend_pid)
    except BaseException:
        connection.close()
        raise
    return connection


def _writable_host(read_only: PostgresConnection, options: dict[str, Any]) -> PostgresConnection | None:
    """Another of the URL's hosts. None if there is none, and this one only has a default that we may override.

    A whole server is made read-only to keep writers out, as before a switchover, so for that it raises.
    """
    try:
        return PostgresConnection.connect(target_session_attrs="read-write", **options)
    except psycopg.OperationalError:
        if read_only.execute(_WHY_READ_ONLY).fetchall()[0][0] in ("database", "user", "database user"):
            return None
        raise


def name_of(database: Database, purpose: str, node: str = "") -> str:
    """A connection's `application_name`, by which the nodes of a site find each other's."""
    return f"crossdock {digest_of(database.schema)[:12]} {purpose} {node}"


def patient_for(seconds: float) -> Callable[[float], None]:
    def watch(silence: float) -> None:
        if silence > seconds:
            raise Silent(f"no answer for {seconds:g} s")

    return watch


def is_passing(error: psycopg.Error) -> bool:
    """Whether a new connection, perhaps to another server, may do better."""
    if isinstance(error, errors.ReadOnlySqlTransaction) or error.sqlstate in _TIMED_OUT:
        return True
    return isinstance(error, psycopg.OperationalError) and not (error.sqlstate or "").startswith(_LASTING_CLASSES)


def is_gone(error: psycopg.Error) -> bool:
    """Whether the store's tables are missing."""
    return isinstance(error, errors.UndefinedTable)


def cause_of(error: psycopg.Error) -> str:
    """One line, without the statement or its values."""
    if error.diag.message_primary:
        return error.diag.message_primary
    lines = str(error).splitlines() or [type(error).__name__]
    tried = [line.partition(": connection failed: ")[2] or line[2:] for line in lines if line.startswith("- host")]
    return " ".join("; ".join(tried or [lines[0].removeprefix("connection failed: ")]).split())
