"""The store by itself, where the lease is long, so that only the database can stop a node."""

import contextlib
from dataclasses import replace

import psycopg
import pytest

from broker.store import FORMAT_VERSION, Deposed, StoreError, StoreFull
from broker.store.postgres import lease
from broker.store.postgres.election import PostgresCandidate
from broker.store.postgres.lease import standbys_awaited
from gateway.backups.copy_store import hold
from gateway.routes.schema.store import server_url
from tests.broker.rig import Rig
from tests.support.line import FROM_TARGET, TO_TARGET
from tests.support.postgres import url_for
from tests.support.wait import wait_until
from tests.system.store.clients import in_background

PATIENCE = 60


class Schema:
    def __init__(self, postgres, cleanup):
        self.postgres = postgres
        self.database = postgres.database(lease_ms=3_600_000)
        self._cleanup = cleanup

    def take(self, url=None, **changes):
        database = replace(self.database, server=server_url(url or self.postgres.url), **changes)
        return self._cleanup.enter_context(contextlib.closing(hold(database, may_create=True)))

    def query(self, statement):
        return self.postgres.query(statement.replace("$.", f"{self.database.schema}."))

    def expire_lease(self):
        self.query("UPDATE $.lease SET expires = '-infinity'")

    def rows(self):
        return dict(self.query("SELECT id, data FROM $.rows"))

    def wait_for_lock(self, statement):
        waiting = "SELECT query FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        wait_until(lambda: any(statement in text for (text,) in self.query(waiting)), PATIENCE)


@pytest.fixture
def schema(postgres, monkeypatch):
    monkeypatch.setattr(lease, "_LONGEST_PAUSE_SECONDS", 3600)
    with contextlib.ExitStack() as cleanup:
        yield Schema(postgres, cleanup)


@pytest.mark.parametrize("act", ["commit", "read", "rewrite"])
def test_a_deposed_node_that_trusts_its_lease_can_neither_write_nor_read(schema, act):
    old = schema.take()
    old.commit({1: b"old"})
    schema.expire_lease()
    schema.take().commit({1: b"new"})
    old.check()
    argument = {"commit": {1: b"late", 2: b"late"}, "read": [1], "rewrite": lambda *_: b"late"}[act]
    with pytest.raises(Deposed, match="another node has taken the store"):
        getattr(old, act)(argument)
    with pytest.raises(Deposed):
        old.check()
    assert schema.rows() == {1: b"new"}


async def test_once_the_lease_has_run_out_not_even_what_needs_no_write_is_confirmed(schema):
    rig, confirmed = Rig(schema.database), []
    await rig.start()
    await rig.stored()
    rig.store.inner._lease._good_until = 0
    rig.session.after_commit(lambda: confirmed.append(True))
    assert isinstance(await rig.broker.failure, Deposed)
    await rig.stop()
    assert not confirmed


def test_a_takeover_waits_for_the_commit_under_way_and_then_loads_it(schema, postgres):
    schema.take().close()
    superuser = f"postgresql://postgres@127.0.0.1:{postgres.port}/postgres"
    old = schema.take(superuser)  # whose connections the new node may not end
    old.commit({1: b"first"})
    with psycopg.connect(superuser) as obstacle:
        obstacle.execute(f"SELECT FROM {schema.database.schema}.rows FOR UPDATE")
        committing = in_background(old.commit, {1: b"second"})
        schema.wait_for_lock("WITH owner")
        schema.expire_lease()
        taking = in_background(schema.take)
        schema.wait_for_lock("UPDATE fence")
    committing.result(PATIENCE)
    assert taking.result(PATIENCE).read([1]) == {1: b"second"}


def test_a_node_that_froze_within_a_transaction_does_not_block_a_takeover(schema, postgres):
    old = schema.take()
    timeout = old._connection.execute("SHOW idle_in_transaction_session_timeout").fetchall()
    assert timeout == [("1h",)]
    old._connection.execute("BEGIN; SELECT FROM fence FOR SHARE", prepare=False)
    schema.expire_lease()
    in_background(schema.take).result(PATIENCE).commit({1: b"new"})
    assert schema.rows() == {1: b"new"}


@pytest.mark.parametrize("lost", [FROM_TARGET, TO_TARGET], ids=["answer", "request"])
def test_a_commit_that_is_cut_off_is_resolved(schema, postgres, make_line, lost):
    line = make_line(postgres.port)
    store = schema.take(url_for(line.port))
    store.commit({1: b"gone"})
    line.hold(lost)
    committing = in_background(store.commit, {1: None, 2: b"once"})
    wait_until(lambda: line.waiting(lost), PATIENCE)
    wait_until(lambda: schema.rows() == ({2: b"once"} if lost == FROM_TARGET else {1: b"gone"}))
    assert not committing.done()
    line.reset()
    line.restore()
    committing.result(PATIENCE)
    store.commit({3: b"next"})
    assert schema.rows() == {2: b"once", 3: b"next"}
    assert store.status().reconnects == 1


def test_a_connection_that_goes_silent_is_replaced_within_the_lease(schema, postgres, make_line):
    line = make_line(postgres.port)
    store = schema.take(url_for(line.port), lease_ms=6000)
    line.stall()
    store.commit({1: b"through"})
    assert schema.rows() == {1: b"through"}


def test_a_node_whose_event_loop_is_stuck_lets_the_lease_go(schema):
    store = schema.take(lease_ms=4000)
    store.check()
    store._lease.pulse_at -= 20
    wait_until(lambda: schema.query("SELECT expires < now() FROM $.lease") == [(True,)], PATIENCE)
    with pytest.raises(Deposed, match="has been stuck"):
        store.check()


def test_a_database_that_went_backwards_is_noticed_and_remembered(schema, caplog):
    store = schema.take()
    for number in range(5):
        store.commit({number: b"confirmed"})
    with contextlib.closing(PostgresCandidate(schema.database, "standby")) as standby:
        for change in ("0", "3"):
            schema.query(f"UPDATE $.progress SET commits = commits - {change}")
            with pytest.raises(StoreError, match="in use"):
                standby.look()
    assert caplog.text.count("the database went backwards, from commit 6 to 3") == 1
    schema.query("UPDATE $.lease SET went_back_at = NULL")
    with pytest.raises(Deposed, match="went backwards"):
        store.commit({9: b"on top of what is gone"})
    assert caplog.text.count("the database went backwards, from commit 6 to 3") == 2
    assert 9 not in schema.rows()
    store.close()
    assert schema.take().status().went_back_at is not None


def test_a_full_disk_changes_nothing_and_the_commit_can_be_made_again(schema):
    store = schema.take()
    schema.query("""
        CREATE FUNCTION $.no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER no_room AFTER INSERT ON $.rows FOR EACH ROW WHEN (NEW.id = 2) EXECUTE FUNCTION $.no_room()
    """)
    with pytest.raises(StoreFull):
        store.commit({1: b"a", 2: b"b"})
    assert schema.rows() == {}
    schema.query("DROP TRIGGER no_room ON $.rows")
    store.commit({1: b"a", 2: b"b"})
    assert schema.rows() == {1: b"a", 2: b"b"}


def test_a_newer_format_is_refused(schema):
    schema.take().close()
    schema.query(f"UPDATE $.fence SET format = {FORMAT_VERSION + 1}")
    with pytest.raises(StoreError, match=f"has format {FORMAT_VERSION + 1}, newer than format {FORMAT_VERSION}"):
        schema.take()


def test_an_older_format_is_marked_as_todays_by_the_node_that_takes_it(schema):
    schema.take().close()
    schema.query("UPDATE $.fence SET format = 1")
    schema.take().close()
    assert schema.query("SELECT format FROM $.fence") == [(FORMAT_VERSION,)]


def test_the_number_of_synchronous_standbys_is_read_from_each_form():
    forms = {"": 0, "*": 1, "a, b": 1, "2 (a, b)": 2, "ANY 2 (a,b,c)": 2, "first 3(a,b,c)": 3, '"2"': 1, "any2": 1}
    assert {names: standbys_awaited(names) for names in forms} == forms
