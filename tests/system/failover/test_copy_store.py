"""`crossdock copy-store`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from broker.store import StoreError
from broker.store.sqlite.store import SqliteStore
from gateway.backups import copy_store as copying
from gateway.cli.backup import copy_store
from tests.support.postgres import PASSWORD, new_name
from tests.system.store.clients import Client, drain, send

app = typer.Typer()
app.command()(copy_store)


def copy(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert PASSWORD not in result.output
    return result


def refusal(*arguments):
    result = copy(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def test_an_encrypted_store_moves_to_postgres_and_back(postgres, make_site, tmp_path):
    name = new_name()

    def routes(store):
        return f"site: {name}\nstore: {{url: '{store}', encrypt: {{key: {'k' * 32}}}}}\nqueues: {{q: {{dedup: 1h}}}}\n"

    site = make_site(routes(tmp_path / "first"), ("amqp",))
    with Client(site) as client:
        client.fill(range(300), size=9000)
    assert send(site, "amqp", 300)
    assert "is in use by another process" in refusal(site.file, postgres.url)
    site.stop()
    assert "there is no store in postgresql://" in refusal(postgres.url, tmp_path / "none", "--site", name)
    assert "name the site with --site" in refusal(tmp_path / "first", postgres.url)
    there = json.loads(copy(site.file, postgres.url, "--json").stdout)
    assert there["bytes"] > 300 * 9000
    assert "has been used" in refusal(site.file, postgres.url)

    site.rewrite(routes(postgres.url))
    assert send(site.start(), "amqp", 301)
    assert "is in use by the node" in refusal(site.file, tmp_path / "second")
    site.stop()
    assert "has been used" in refusal(site.file, tmp_path / "first")
    assert "Copied and verified" in copy(site.file, tmp_path / "second").stdout

    site.rewrite(routes(tmp_path / "second"))
    assert send(site.start(), "amqp", 300)
    assert drain(site) == list(range(302))


def test_bad_arguments_are_refused_and_make_nothing(tmp_path):
    (tmp_path / "memory.yaml").write_text("store: memory\n")
    missing, target = tmp_path / "missing", tmp_path / "target"
    assert "there is no store in" in refusal(missing, target)
    assert "the same store" in refusal(missing, missing)
    assert "`memory` store" in refusal(tmp_path / "memory.yaml", target)
    assert "missing.yaml" in refusal(tmp_path / "missing.yaml", target)
    assert "not a URL of another kind" in refusal(f"mysql://u:{PASSWORD}@h/db", target)
    assert [path.name for path in tmp_path.iterdir()] == ["memory.yaml"]


def test_a_copy_that_reads_back_wrong_is_refused_and_emptied(tmp_path, monkeypatch):
    replace = SqliteStore.replace
    monkeypatch.setattr(SqliteStore, "replace", lambda store, rows: replace(store, ((n, d[::-1]) for n, d in rows)))
    with pytest.raises(StoreError, match="differs from the source"):
        copying.copy_into([(1, b"abc")], tmp_path)
    monkeypatch.undo()
    assert copying.copy_into([(1, b"abc")], tmp_path).rows == 1
