"""The database restarts, loses a standby, or fails over."""

import contextlib

import pytest

from broker.store import Deposed
from broker.store.postgres.settings import Database
from gateway.backups.copy_store import hold
from gateway.routes.schema.store import server_url
from tests.support.postgres import Postgres, running, url_for
from tests.support.wait import wait_until
from tests.system.failover.nodes import PATIENCE, Load, start_round_trip, store_status, wait_for_active, wait_for_role
from tests.system.failover.patroni import Cluster
from tests.system.store.clients import in_background

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def server():
    with running(Postgres) as server:
        yield server


def test_a_restart_within_the_lease_only_delays_the_confirms(server, make_site):
    (node,) = nodes = start_round_trip(make_site, [server.url], "10m")
    with Load(nodes) as load:
        load.wait_for_more()
        server.crash()
        wait_until(lambda: "connecting again" in node.log(), PATIENCE)
        server.start()
        load.wait_for_more()
    load.check_round_trip(nodes)
    assert store_status(node)["epoch"] == 1
    assert "stands by" not in node.log()
    server.configure("synchronous_standby_names", "*")
    wait_until(lambda: "nothing is confirmed" in store_status(node)["problem"], PATIENCE)
    assert not node.http("GET", "/v1/status").json()["healthy"]
    server.crash()
    node.stop()  # without waiting for the lease to run out


def test_only_a_synchronous_standby_makes_a_commit_safe(server, make_line, caplog):
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    line = make_line(server.port)
    server.query("ALTER ROLE site SET synchronous_commit = off")
    with running(Postgres, line.port) as replica:
        database = Database(server_url(url_for(replica.port, server.port)), "one", lease_ms=600_000)
        with contextlib.closing(hold(database, may_create=True)) as store:
            assert not store.status().is_replicated
            server.configure("synchronous_standby_names", "*")
            wait_until(lambda: store.status().is_replicated, PATIENCE)
            assert "on 2 machines" in store.status().text

            line.cut()
            committing = in_background(store.commit, {1: b"safe"})
            cancelled = []
            for end_the_wait in ("pg_cancel_backend", "pg_terminate_backend", None):
                ((pid,),) = wait_until(
                    lambda: set(server.query(waiting)) - set(cancelled) or committing.done(), PATIENCE
                )
                if end_the_wait:
                    server.query(f"SELECT {end_the_wait}({pid})")
                    cancelled.append((pid,))
            wait_until(lambda: "nothing is confirmed" in store.status().problem, PATIENCE)
            assert server.query("SELECT data FROM one.rows") == [(b"safe",)]
            assert not committing.done()
            line.restore()
            committing.result(PATIENCE)

            server.configure("synchronous_standby_names", "")
            wait_until(lambda: "which has no synchronous standby" in caplog.text, PATIENCE)
            line.cut()
            store.commit({2: b"on one machine"})
            server.crash()
            replica.query("SELECT pg_promote()")
            with pytest.raises(Deposed, match="went backwards"):
                store.commit({3: b"on top of what is gone"})
        assert replica.query("SELECT data FROM one.rows") == [(b"safe",)]


def test_patroni_loses_its_primary_and_the_site_loses_nothing(make_site):
    with running(Cluster) as cluster:
        nodes = start_round_trip(make_site, [cluster.url] * 2, "3s")
        with Load(nodes) as load:
            load.wait_for_more()
            assert store_status(wait_for_active(nodes))["replicated"]
            active = wait_for_active(nodes)
            cluster.wait_for_primary(standbys=2).kill()
            wait_for_role(active, "standby")
            cluster.wait_for_primary(standbys=1)
            load.wait_for_more()
        load.check_round_trip(nodes)
        assert store_status(wait_for_active(nodes))["replicated"]
        assert not any("went backwards" in node.log() for node in nodes)
        for node in nodes:
            node.stop()
