"""A start does not leave the route file's store in the database behind."""

import psycopg
import pytest

from tests.support.postgres import PASSWORD, new_name
from tests.system.failover.nodes import PATIENCE, routes_for
from tests.system.store.clients import PROTOCOLS, drain, send

QUEUES = "queues: {q: {}}"


@pytest.fixture
def url(postgres):
    """Of a database of its own."""
    postgres.query(f"CREATE DATABASE {(name := new_name())} OWNER site")
    return f"postgresql://site:{PASSWORD}@127.0.0.1:{postgres.port}/{name}"


def refusal_of(site):
    offset = site.log_size()
    site.spawn()
    assert site.wait_for_exit(PATIENCE) == 1
    return site.log(offset)


def test_a_new_name_is_refused_until_the_operator_says_which_store(make_site, url):
    site = make_site(routes_for("old", url, "2s", QUEUES), PROTOCOLS)
    assert send(site, "http", 1)
    site.kill()  # so that its lease is still running
    site.rewrite(routes_for("new", url, "2s", QUEUES))
    assert "leave the one in the schema crossdock_old behind" in refusal_of(site)

    make_site(routes_for("another-file", url, "2s"), PROTOCOLS).stop()

    site.rewrite(routes_for("new", url, "2s, db_schema: crossdock_old", QUEUES))
    site.flags = ["--rename-site"]
    assert drain(site.start()) == [1]
    site.stop()

    site.rewrite(routes_for("really-new", url, "2s", QUEUES))
    site.flags = ["--new-store"]
    site.start().stop()


def test_a_store_without_a_note_stops_a_new_site_only_while_it_is_idle(make_site, url):
    first = make_site(routes_for("first", url, "1m"), PROTOCOLS)
    with psycopg.connect(url) as connection:
        connection.execute("COMMENT ON TABLE crossdock_first.fence IS NULL")  # as format 1 was first written
    make_site(routes_for("second", url, "1m"), PROTOCOLS)
    first.stop()
    assert "schema crossdock_first behind" in refusal_of(make_site(routes_for("third", url, "1m"), start=False))
