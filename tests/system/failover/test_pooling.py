"""The store behind PgBouncer, where each transaction may meet another session of the server's."""

import contextlib
from dataclasses import replace

import psycopg
import pytest

from broker.store import Deposed, StoreFull
from gateway.backups.copy_store import hold
from gateway.routes.schema.store import server_url
from tests.support.postgres import SMALL, PgBouncer, Postgres, new_name, running
from tests.support.wait import wait_until
from tests.system.failover.nodes import PATIENCE, routes_for, wait_for_active, wait_for_role
from tests.system.store.clients import PROTOCOLS, drain, in_background, send

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SETTINGS = "SELECT name, setting FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"


@pytest.fixture
def pooler(postgres):
    with running(PgBouncer, postgres.port) as pooler:
        yield pooler


@pytest.fixture
def take(postgres, pooler):
    """Takes one store over, each time as another node."""
    database = replace(postgres.database(lease_ms=600_000), server=server_url(pooler.url))
    with contextlib.ExitStack() as cleanup:

        def take():
            return cleanup.enter_context(contextlib.closing(hold(database, may_create=True)))

        take.query = lambda statement: postgres.query(statement.replace("$.", f"{database.schema}."))
        yield take


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_a_crash_of_the_database_loses_nothing_confirmed(make_site, mode):
    # With so slow a writer, a commit that does not wait for the disk is sure to be lost.
    slow = SMALL | {"wal_writer_delay": "10s"}
    with running(Postgres, settings=slow) as server, running(PgBouncer, server.port, mode) as pooler:
        routes = routes_for(new_name(), pooler.url, "3s", "queues: {q: {}}")
        nodes = [make_site(routes, PROTOCOLS), make_site(routes, PROTOCOLS, start=False)]
        nodes[1].spawn()
        wait_for_role(nodes[1], "standby")
        confirmed = [number for number in range(100) if send(nodes[0], "http", number)]
        assert confirmed
        for node in nodes:
            node.kill()
        server.crash()
        server.start()
        nodes[0].spawn()
        assert set(confirmed) - set(drain(wait_for_active(nodes))) == set()
        nodes[0].stop()


def test_the_store_and_other_clients_of_the_pool_leave_each_other_alone(take, pooler):
    with psycopg.connect(pooler.url, autocommit=True, prepare_threshold=None) as other:
        store = take()
        store.commit({1: b"a", 2: b"b"})
        assert other.execute(SETTINGS).fetchall() == []
        assert other.execute("SELECT name FROM pg_prepared_statements").fetchall() == []
        take.query("""
            CREATE FUNCTION $.check_settings() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                PERFORM pg_sleep(0.15);
                ASSERT current_setting('synchronous_commit') = 'on';
                ASSERT current_setting('transaction_isolation') = 'read committed';
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER settings AFTER UPDATE ON $.progress INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION $.check_settings()
        """)
        for change in (lambda: store.commit({2: None}), lambda: store.rewrite(lambda _, data: data + b"!")):
            other.execute(
                "SET synchronous_commit = off; SET search_path = public; SET statement_timeout = 100;"
                "SET default_transaction_isolation = serializable"
            )
            change()
    assert list(store.scan(0, 9)) == [(1, b"a!")]
    assert store.status().reconnects == 0


def test_a_deposed_node_cannot_write(take):
    old = take()
    old.commit({1: b"old"})
    take.query("UPDATE $.lease SET expires = '-infinity'")
    take().commit({1: b"new"})
    with pytest.raises(Deposed, match="another node has taken the store"):
        old.commit({1: b"late"})
    assert take.query("SELECT data FROM $.rows") == [(b"new",)]


def test_a_full_disk_changes_nothing_and_the_commit_can_be_made_again(take):
    store = take()
    take.query("""
        CREATE FUNCTION $.no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER no_room AFTER INSERT ON $.rows FOR EACH ROW EXECUTE FUNCTION $.no_room()
    """)
    with pytest.raises(StoreFull):
        store.commit({1: b"a"})
    take.query("DROP TRIGGER no_room ON $.rows")
    store.commit({2: b"b" * (4 << 20)})
    assert store.read([1, 2]) == {2: b"b" * (4 << 20)}
    assert store.status().reconnects == 0


def test_a_cancelled_wait_for_the_standbys_confirms_nothing():
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with running(Postgres) as server, running(PgBouncer, server.port) as pooler:
        database = replace(server.database(lease_ms=600_000), server=server_url(pooler.url))
        with contextlib.closing(hold(database, may_create=True)) as store:
            server.configure("synchronous_standby_names", "absent")
            wait_until(lambda: "nothing is confirmed" in store.status().problem, PATIENCE)
            committing = in_background(store.commit, {1: b"a"})
            ((pid,),) = wait_until(lambda: server.query(waiting), PATIENCE)
            server.query(f"SELECT pg_cancel_backend({pid})")
            wait_until(lambda: store.status().reconnects and server.query(waiting), PATIENCE)
            assert not committing.done()
            server.configure("synchronous_standby_names", "")
            committing.result(PATIENCE)


def test_a_pooler_that_allows_no_transactions_refuses_the_start(make_site, postgres):
    with running(PgBouncer, postgres.port, "statement") as pooler:
        site = make_site(routes_for(new_name(), pooler.url, "5s"), start=False)
        site.spawn()
        assert site.wait_for_exit(PATIENCE) == 1
    assert "transaction blocks not allowed in statement pooling mode" in site.log()
