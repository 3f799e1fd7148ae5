"""A store that cannot be used gets a clear error, and stays as it is."""

import contextlib
import shutil
import sqlite3

import pytest

from broker.store import FORMAT_VERSION, StoreError
from broker.store.sqlite.store import SqliteStore
from tests.system.store.clients import PROTOCOLS, drain, send
from tests.system.store.launcher import trick

ROUTES = "site: {}\nstore: {}\nqueues: {{q: {{}}}}\n"


@pytest.fixture(scope="module")
def sample(make_module_site):
    """The folder of a store of the site `one`, with the message 1 in it."""
    site = make_module_site(ROUTES.format("one", "store"), PROTOCOLS)
    assert send(site, "amqp", 1)
    site.stop()
    return site.folder / "store"


@pytest.fixture
def folder(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "store")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}


def refusal(make_site, folder, name="one", **options):
    before = contents(folder)
    site = make_site(ROUTES.format(name, folder), PROTOCOLS, start=False, **options)
    site.spawn()
    assert site.wait_for_exit() == 1
    assert contents(folder) == before
    (line,) = site.log().splitlines()
    assert line.startswith("error: ")
    return line


def change(folder, script):
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as database:
        database.executescript(script)


def test_in_use(make_site, folder):
    first = make_site(ROUTES.format("one", folder), PROTOCOLS)
    assert send(first, "amqp", 2)
    assert f"{folder} is in use by another process (pid {first.pid})" in refusal(make_site, folder)
    assert drain(first) == [1, 2]


def test_an_older_format_is_marked_as_todays_only_by_a_start_that_is_not_refused(make_site, folder):
    def marked():
        with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    change(folder, "PRAGMA user_version = 1")
    SqliteStore(folder).close()
    assert marked() == 1
    make_site(ROUTES.format("one", folder), PROTOCOLS).stop()
    assert marked() == FORMAT_VERSION


def test_of_a_newer_format(make_site, folder):
    change(folder, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    assert f"has format {FORMAT_VERSION + 1}, newer than format {FORMAT_VERSION}" in refusal(make_site, folder)


def test_a_new_name_does_not_silently_leave_the_default_store_behind(make_site):
    site = make_site("queues: {q: {}}", PROTOCOLS)
    assert send(site, "amqp", 1)
    site.stop()
    data = site.folder / "data"
    site.rewrite("site: depot\nqueues: {q: {}}")
    site.flags = ["--rename-site"]
    site.spawn()
    assert site.wait_for_exit() == 1
    assert f"no store to rename; first move the site's own there from {data / 'local'}" in site.log()
    assert not (data / "depot").exists()

    site.flags = []
    site.spawn()
    assert site.wait_for_exit() == 1
    assert f"would start with an empty store, and leave the one in {data / 'local'} behind" in site.log()
    assert not (data / "depot").exists()
    (data / "local").rename(data / "depot")
    site.flags = ["--rename-site"]
    assert drain(site.start()) == [1]
    assert "renamed nothing" not in site.log()
    site.restart()
    assert "renamed nothing" in site.log()


@pytest.mark.parametrize("change", ["store: elsewhere", "store: memory", "store: postgresql://127.0.0.1:1/none"])
def test_nor_does_another_place_for_the_store(make_site, change):
    site = make_site("", PROTOCOLS)
    site.stop()
    site.rewrite(change)
    site.spawn()
    assert site.wait_for_exit() == 1
    assert f"in {site.folder / 'data/local'} behind" in site.log()


def test_nor_does_a_move_between_folders_that_are_far_apart(make_site, tmp_path):
    site = make_site(f"store: {tmp_path}/var/store", PROTOCOLS)
    site.stop()
    (tmp_path / "var/store/lock").write_text("1")  # after a reboot, another process may have its pid
    site.rewrite(f"store: {tmp_path}/mnt/store")
    site.spawn()
    assert site.wait_for_exit() == 1
    assert f"in {tmp_path}/var/store behind" in site.log()


def test_a_store_is_left_behind_at_the_operators_word_and_another_files_is_no_obstacle(make_site):
    site = make_site("queues: {q: {}}", PROTOCOLS)
    assert send(site, "amqp", 1)
    site.stop()
    site.rewrite("site: depot\nqueues: {q: {}}")
    site.flags = ["--new-store"]
    assert drain(site.start()) == []
    site.stop()
    site.file, site.flags = site.folder / "second.yaml", []
    site.rewrite("site: second")
    site.start()
    assert sorted(path.name for path in (site.folder / "data").iterdir()) == ["depot", "local", "second"]


def test_of_another_site_until_it_is_renamed(make_site, folder):
    line = refusal(make_site, folder, "two")
    assert "belongs to the site 'one', not 'two'" in line
    assert "--rename-site" in line
    make_site(ROUTES.format("two", folder), PROTOCOLS, **trick("rename")).stop()
    assert drain(make_site(ROUTES.format("two", folder), PROTOCOLS)) == [1]


def test_not_a_database(make_site, folder):
    (folder / "store.db").write_text("notes that happen to be here\n" * 100)
    assert f"{folder / 'store.db'}: file is not a database" in refusal(make_site, folder)


def test_unwritable(make_site, folder):
    for path in folder.iterdir():
        path.chmod(0o400)
    line = refusal(make_site, folder, **trick("another user"))
    assert str(folder) in line
    assert "Permission denied" in line


def test_another_programs_database(folder):
    (folder / "store.db").unlink()
    change(folder, "CREATE TABLE rows (id, data)")
    before = contents(folder)
    with pytest.raises(StoreError, match="is a database, but not a crossdock store"):
        SqliteStore(folder)
    assert contents(folder) == before


def test_cut_short(folder):
    path = folder / "store.db"
    path.write_bytes(path.read_bytes()[:20_000])
    before = contents(folder)
    with pytest.raises(StoreError, match="malformed"):
        SqliteStore(folder)
    assert contents(folder) == before


def test_a_file_where_a_folder_belongs_and_the_reverse(folder):
    with pytest.raises(StoreError, match="as the store's folder: File exists"):
        SqliteStore(folder / "store.db")
    (folder / "other" / "store.db").mkdir(parents=True)
    with pytest.raises(StoreError, match="Is a directory"):
        SqliteStore(folder / "other")
