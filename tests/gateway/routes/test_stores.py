"""`store` with a PostgreSQL URL."""

import pytest


def test_a_url_may_have_several_hosts_options_and_any_password(folder):
    url = "postgresql://me:${PASSWORD}@one,[::1]:6432/db?sslmode=require&target_session_attrs=read-write"
    routes = folder.load(f"site: plant-1\nstore: '{url}'", PASSWORD="hunter2/@?%:")
    assert dict(routes.store.server.options) == {
        "user": "me",
        "password": "hunter2/@?%:",
        "host": "one,::1",
        "port": "5432,6432",
        "dbname": "db",
        "sslmode": "require",
    }
    assert str(routes.store) == "postgresql://one:5432,[::1]:6432/db (schema crossdock_plant-1)"
    assert routes.store.lease_ms == 5000
    assert "hunter2" not in repr(routes)


def test_the_lease_the_schema_and_a_socket_can_be_named(folder):
    store = folder.load("store: {url: 'postgres:///db?host=/run/postgresql', lease: 30s, db_schema: mine}").store
    assert (dict(store.server.options)["host"], store.lease_ms, store.schema) == ("/run/postgresql", 30_000, "mine")


def test_long_site_names_keep_apart_in_what_postgres_keeps_of_a_name(folder):
    schemas = {folder.load(f"site: {'s' * 80}{end}\nstore: postgresql://h/db").store.schema for end in "ab"}
    assert [len(schema) for schema in schemas] == [63, 63]


def test_a_file_can_be_checked_without_its_secrets(folder):
    for store in ("postgresql://me:${PASSWORD}@h/db", "${URL}"):
        assert folder.check(f"store:\n  url: {store}\n  lease: 9s", needs_secrets=False).errors == ()


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("postgresql://u:hunter2@/db", "host is missing"),
        ("postgresql://u:hunter2@h:0/db", "port must be a number"),
        ("postgresql://u:hunter2@h,/db", "host is missing"),
        ("postgresql://u:hunter2/x@h/db", "write `%2F` for `/`"),
        ("postgresql://u:hunter2%00@h/db", "control character"),
        ("postgresql://h/db?hunter2", "option 1 is not `NAME=VALUE`"),
        ("postgresql://h/db?password=hunter2&sslmod=require", "`sslmode`"),
        ("postgresql://h/db?target_session_attrs=any", "the server that takes writes"),
        ("postgresq://u:hunter2@h/db", "not a URL of another kind"),
        ("{url: 'postgresql://h/db', lease: 10ms}", "from 1s to 1h"),
        ("{url: 'postgresql://h/db', db_schema: 'a;b'}", "ASCII letters"),
        ("{url: folder, lease: 5s}", "`lease` is only for a store with a `postgresql://` URL"),
    ],
)
def test_a_mistake_is_named_and_the_password_is_not(folder, store, cause):
    error = folder.error(f"store: {store}")
    assert cause in error
    assert "hunter2" not in error
