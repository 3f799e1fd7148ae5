"""Several files as one."""

import pytest

from gateway.routes import loader


def test_sections_are_merged(folder):
    folder.write("queues: {a: {bind: {exchange: e}}}\nlisten: {mqtt: 2}\nvhosts: {v: {queues: {x: }}}", "d/a.yaml")
    folder.write("version: 1\nqueues: {b: }\nvhosts: {v: {queues: {y: }}}", "d/b.yaml")
    folder.write("not: read", "d/.b.yaml")
    routes = folder.load("version: 1\ninclude: d/*.yaml\nlisten: {amqp: 1}\nexchanges: {e: fanout}\nvhosts: {v: }")
    assert list(routes.vhosts["/"].queues) == ["a", "b"]
    assert list(routes.vhosts["v"].queues) == ["x", "y"]
    assert [listener.port for listener in routes.listeners] == [1, 2]


def test_a_path_starts_at_the_folder_of_its_own_file(folder, monkeypatch):
    folder.write("include: inner/a.yaml", "site[1]/routes.yaml")
    folder.write("store: kept\ninclude: b*.yaml", "site[1]/inner/a.yaml")
    folder.write("users: {u: {password: '${file:secret}'}}", "site[1]/inner/b.yaml")
    folder.write("word", "site[1]/inner/secret")
    monkeypatch.chdir(folder.path)
    routes = loader.load("site[1]/routes.yaml", {})
    assert (routes.store, routes.users["u"].password) == (folder.path / "site[1]/inner/kept", "word")


@pytest.mark.parametrize(
    "text", ["queues: {q: }", "site: a", "store: memory", "listen: {amqp: 1}", "vhosts: {v: {exchanges: {e: topic}}}"]
)
def test_one_name_twice_is_an_error_that_names_both_files(folder, text):
    folder.write(text, "other.yaml")
    error = folder.error(f"include: other.yaml\n{text}")
    assert error.startswith("other.yaml:1:")
    assert "is given twice; the first is at routes.yaml:2:" in error


def test_errors_of_all_files_are_reported(folder):
    folder.write("queues: {a: {ttl: 1}}", "a.yaml")
    folder.write("queues: {", "b.yaml")
    errors = folder.errors("include: [a.yaml, b.yaml]\nsite: '?'")
    assert [error.partition(":")[0] for error in errors] == ["a.yaml", "b.yaml", "routes.yaml"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("absent.yaml", "does not exist"), ("absent/*.yaml", "folder that does not exist"), (".", "is not a file")],
)
def test_a_missing_file_is_the_only_error_though_names_may_be_in_it(folder, pattern, cause):
    text = f"include: {pattern}\nlisten: {{amqp: '0.0.0.0:1'}}\nqueues: {{q: {{bind: {{exchange: e}}}}}}"
    assert cause in folder.error(text)


def test_a_glob_that_matches_nothing_is_a_warning(folder):
    assert "matches no file" in folder.warning("include: '*.yml'")


def test_a_broken_link_is_not_passed_over(folder):
    (folder.path / "users.yml").symlink_to("gone")
    assert folder.error("include: '*.yml'") == "users.yml:1:1: the file does not exist"


def test_a_file_is_read_once_however_often_it_matches(folder):
    folder.write("queues: {a: }", "a.yaml")
    assert list(folder.load("include: ['*.yaml', a.yaml]\nqueues: {b: }").vhosts["/"].queues) == ["b", "a"]


def test_a_cycle(folder):
    folder.write("include: routes.yaml", "a.yaml")
    assert "in a cycle" in folder.error("include: a.yaml")


def test_the_depth_is_limited(folder):
    for n in range(1, 9):
        folder.write(f"include: {n + 1}.yaml", f"{n}.yaml")
    folder.write("site: deep", "9.yaml")
    assert folder.load("include: 2.yaml").site == "deep"
    assert "deeper than the limit of 8" in folder.error("include: 1.yaml")


def test_the_number_of_files_is_limited(folder):
    for n in range(1001):
        folder.write(b"version: 1", f"d/{n}.yaml")
    assert "more than the limit of 1000 files" in folder.error("include: d/*.yaml")
