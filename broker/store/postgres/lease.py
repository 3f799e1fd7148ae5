"""Holding the lease, which says who is active. It runs on the database's clock, and has a thread and a connection.

No stored message depends on its timing: the fence, which each commit checks, sees to that.
"""

import logging
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Final, Self

import psycopg

from broker.store import Deposed, StoreStatus
from broker.store.postgres.connection import PostgresConnection, cause_of, connect, is_gone, name_of, patient_for
from broker.store.postgres.settings import Database

log = logging.getLogger("crossdock.store")

# None of this needs a special right.
_SURVEY: Final = """
SELECT current_setting('synchronous_standby_names'), current_setting('fsync')::boolean,
    (SELECT count(*) FROM pg_stat_get_wal_senders()),
    array_agg(coalesce(wait_event, '')) FILTER (WHERE starts_with(application_name, %(store)s)),
    array_agg(substr(application_name, length(%(standby)s) + 1))
        FILTER (WHERE starts_with(application_name, %(standby)s))
FROM pg_stat_activity WHERE datname = current_database()
"""
_RENEWALS_PER_LEASE: Final = 10
_LONGEST_PAUSE_SECONDS: Final = 1.0  # each renewal also looks at the standbys, for `status`
_TRUSTED_SHARE: Final = 0.9  # this node stops before the others may start
_RETRY_SECONDS: Final = 0.1
_RELEASE_SECONDS: Final = 1.0
_LEAST_STALL_SECONDS: Final = 10.0

_RENEW: Final = """
WITH renewed AS (
    UPDATE lease SET expires = clock_timestamp() + make_interval(secs => %s) WHERE token = %s RETURNING token
)
SELECT EXISTS (SELECT FROM renewed), epoch, commits, extract(epoch FROM went_back_at)::float8 FROM lease, progress
"""
_RELEASE: Final = "UPDATE lease SET expires = '-infinity' WHERE token = %s"
NOTE_GOING_BACK: Final = "UPDATE lease SET went_back_at = now()"


@dataclass(frozen=True, slots=True)
class Survey:
    """What the primary says, at each renewal, of its standbys and of this site's connections."""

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


@dataclass(frozen=True, slots=True)
class Claim:
    """What a node wrote in the lease when it won it."""

    node: str
    epoch: int
    token: int  # random, as a database that went backwards can give out an epoch twice
    asked_at: float  # by the steady clock


class Lease:
    """This node's right to be the active one, which a thread renews."""

    def __init__(self, database: Database, claim: Claim, connection: PostgresConnection) -> None:
        self.claim = claim
        self.seconds = database.lease_ms / 1000
        self.confirmed = 0  # the number of the last commit that this node knows to be durable
        self.reconnects = 0
        self.working_at = 0.0  # when the server was last seen with a statement of the store's in hand
        self.pulse_at: float | None = None  # the last sign of life from the site, once it runs
        self._database = database
        self._connection: PostgresConnection | None = connection
        self._good_until = claim.asked_at + self.seconds * _TRUSTED_SHARE
        self._lost = ""
        self._trouble = ""  # why the last renewal failed
        self._has_gone_back = False
        self._went_back_at: float | None = None
        self._survey = Survey()
        self._renew(connection)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._lost and time.monotonic() > self._good_until:
            self.lose(f"this node's lease has run out: {self._trouble or 'the process or the database stood still'}")
        if self._lost:
            raise Deposed(self._lost)

    def lose(self, reason: str) -> Deposed:
        """It is lost for good: whatever happened meanwhile, only a new load of the store is sure to match it."""
        self._lost = self._lost or reason
        return Deposed(self._lost)

    def judge(self, is_ours: bool, epoch: int, commits: int, confirmed: int) -> None:
        """Raise unless the store is as this node left it. `confirmed` is from before the database was asked."""
        if confirmed and (commits < confirmed or epoch < self.claim.epoch):
            raise self.find_gone_back(commits)
        if not is_ours:
            raise self.lose("another node has taken the store")

    def find_gone_back(self, commits: int) -> Deposed:
        if not self._has_gone_back:
            self._has_gone_back = True
            report_going_back(self.confirmed, commits)
        return self.lose("the database went backwards")

    def status(self) -> StoreStatus:
        survey, problem = self._survey, self._survey.problem
        if self._trouble:
            problem = f"PostgreSQL cannot be reached: {self._trouble}"
        return StoreStatus(
            "postgres",
            survey.meaning,
            str(self._database),
            copies=1 + survey.synchronous,
            problem=problem,
            node=self.claim.node,
            epoch=self.claim.epoch,
            standby_nodes=survey.standby_nodes,
            replicas=survey.replicas,
            reconnects=self.reconnects,
            went_back_at=self._went_back_at,
        )

    def release(self) -> None:
        """If the database cannot be told soon, the lease is left to run out."""
        self.lose("the store is closed")
        self._closing.set()
        self._thread.join(_RELEASE_SECONDS)

    def _keep(self) -> None:
        pause = min(self.seconds / _RENEWALS_PER_LEASE, _LONGEST_PAUSE_SECONDS)
        with suppress(Deposed):
            while not self._closing.wait(_RETRY_SECONDS if self._trouble else pause):
                self._check_pulse()
                self.check()
                self._try_to_renew()
        self._closing.wait()  # until then this node may still have clients
        with suppress(psycopg.Error), self._connected() as connection:
            if self._has_gone_back:
                connection.execute(NOTE_GOING_BACK)
            connection.execute(_RELEASE, (self.claim.token,))

    def _check_pulse(self) -> None:
        """This thread may be all that still runs."""
        limit = max(2 * self.seconds, _LEAST_STALL_SECONDS)
        if self.pulse_at is not None and time.monotonic() - self.pulse_at > limit:
            self.check()
            self.lose(f"this node has been stuck for {limit:g} s")

    def _try_to_renew(self) -> None:
        try:
            self._renew(self._connected())
        except psycopg.Error as error:
            if self._connection is not None:
                self._connection.close()
            self._connection = None
            if is_gone(error):
                raise self.find_gone_back(0) from None
            if not self._trouble:
                log.warning("cannot renew the lease, and will try until it runs out: %s", cause_of(error))
            self._trouble = cause_of(error)
        else:
            if self._trouble:
                log.info("the lease is renewed")
            self._trouble = ""

    def _renew(self, connection: PostgresConnection) -> None:
        asked_at, confirmed = time.monotonic(), self.confirmed
        renewal = connection.execute(_RENEW, (self.seconds, self.claim.token))
        ((is_ours, epoch, commits, self._went_back_at),) = renewal
        self.judge(is_ours, epoch, commits, confirmed)
        self._good_until = asked_at + self.seconds * _TRUSTED_SHARE
        before, self._survey = self._survey, Survey.take(connection, self._database)
        if self._survey.is_working:
            self.working_at = time.monotonic()
        if self._survey.synchronous != before.synchronous:
            level = logging.INFO if self._survey.synchronous > before.synchronous else logging.WARNING
            log.log(level, "from now on %s", self._survey.meaning)
        if self._survey.problem not in ("", before.problem):
            log.warning("%s", self._survey.problem)

    def _connected(self) -> PostgresConnection:
        if self._connection is None:
            self._connection = connect_for_lease(self._database, "lease", self.claim.node)
        return self._connection


def connect_for_lease(database: Database, purpose: str, node: str) -> PostgresConnection:
    """A third of the lease leaves time for another try."""
    return connect(database, name_of(database, purpose, node), patient_for(database.lease_ms / 3000), may_wait=False)


def report_going_back(known: int, found: int) -> None:
    log.error(
        "the database went backwards, from commit %d to %d, as after a restored backup or a failover to an "
        "asynchronous standby; what was confirmed in between is lost, and what was settled may come again",
        known,
        found,
    )
