"""What a database's owner has set for its other users does not stop the store."""

import contextlib
import time

import psycopg
import pytest

from broker.store import Deposed
from broker.store.postgres.settings import Database
from gateway.backups.copy_store import hold
from gateway.routes.schema.store import server_url
from tests.support.postgres import PASSWORD, PgBouncer, Postgres, new_name, running, url_for
from tests.support.wait import wait_until
from tests.system.failover.nodes import PATIENCE, routes_for, store_status
from tests.system.store.clients import PROTOCOLS, drain, in_background, send

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("newest postgres")]

QUEUES = "queues: {q: {}}"
TIMEOUTS = ("statement_timeout", "lock_timeout", "transaction_timeout", "idle_session_timeout")


@pytest.fixture(scope="module")
def server():
    with running(Postgres, age="newest") as server:
        yield server


@contextlib.contextmanager
def changed(server, statement, undoing):
    server.query(statement)
    try:
        yield
    finally:
        server.query(undoing)


def published(server):
    return changed(server, "CREATE PUBLICATION every FOR ALL TABLES", "DROP PUBLICATION every")


def test_a_publication_of_all_tables(make_site, server):
    name = new_name()
    with published(server):
        site = make_site(routes_for(name, server.url, "5s", QUEUES), PROTOCOLS, start=False).start(20)
        assert send(site, "http", 1)
        site.stop()
    # As format 1 was first written.
    for table in ("lease", "fence", "progress"):
        server.query(f"ALTER TABLE crossdock_{name}.{table} REPLICA IDENTITY DEFAULT")
    with published(server):
        assert send(site.start(), "http", 2)
        assert drain(site) == [1, 2]


def test_a_dump_does_not_hold_up_a_takeover(server):
    database = server.database()
    hold(database, may_create=True).close()
    server.query(f"ALTER TABLE {database.schema}.fence REPLICA IDENTITY DEFAULT")
    with psycopg.connect(server.url) as dump:
        dump.execute(f"LOCK {database.schema}.fence IN ACCESS SHARE MODE")
        hold(database, may_create=False).close()


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        *(f"{name} = 250" for name in TIMEOUTS),
        "default_transaction_isolation = serializable",
        "default_transaction_read_only = on",
    ],
)
def test_a_default_of_the_role(make_site, server, setting, is_pooled):
    with contextlib.ExitStack() as stack:
        stack.enter_context(changed(server, f"ALTER ROLE site SET {setting}", "ALTER ROLE site RESET ALL"))
        url, name = stack.enter_context(running(PgBouncer, server.port)).url if is_pooled else server.url, new_name()
        site = make_site(routes_for(name, url, "10m", QUEUES), PROTOCOLS, start=False).start(20)
        time.sleep(0.3)  # The stimulus: its connections are idle for longer than the timeouts.
        with psycopg.connect(f"postgresql://postgres@127.0.0.1:{server.port}/postgres") as obstacle:
            obstacle.execute(f"UPDATE crossdock_{name}.progress SET commits = commits")
            sending = in_background(send, site, "http", 1)
            wait_until(lambda: server.query("SELECT pid FROM pg_locks WHERE now() - waitstart > '300 ms'"), PATIENCE)
        assert sending.result(PATIENCE)
        assert store_status(site)["reconnects"] == 0
        site.stop()


def test_a_read_only_default_gives_way_to_a_writable_host_and_a_read_only_server_is_respected(server, postgres):
    server.query("CREATE DATABASE frozen OWNER site")
    server.query("ALTER DATABASE frozen SET default_transaction_read_only = on")
    frozen = Database(server_url(f"postgresql://site:{PASSWORD}@127.0.0.1:{server.port}/frozen"), "one")
    with contextlib.closing(hold(frozen, may_create=True)) as store:
        store.commit({1: b"a"})

    both = Database(server_url(url_for(server.port, postgres.port)), new_name())
    with changed(server, "ALTER ROLE site SET default_transaction_read_only = on", "ALTER ROLE site RESET ALL"):
        hold(both, may_create=True).close()
    assert postgres.query(f"SELECT epoch FROM {both.schema}.fence") == [(1,)]

    server.configure("default_transaction_read_only", "on")
    try:
        with pytest.raises(Deposed, match="read-only"):
            hold(server.database(), may_create=True)
    finally:
        server.configure("default_transaction_read_only", "off")
