"""`crossdock check`, as a process."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.build import PROJECT

WARNS = "queues: {q: {bind: {key: a*}}}"
NEEDS_A_SECRET = "users: {u: {password: '${CHECK_TEST_PASSWORD}'}}\n"


@pytest.fixture
def check(folder):
    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "gateway", "check", *arguments],
            cwd=folder.path,
            env=os.environ | {"PYTHONPATH": str(PROJECT)} | environment,
            capture_output=True,
            text=True,
        )

    return run


def test_a_good_file_passes_though_its_port_is_busy_and_gets_no_store(folder, check):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        file = folder.write(f"{NEEDS_A_SECRET}listen: {{amqp: {busy.getsockname()[1]}}}")
        result = check(CHECK_TEST_PASSWORD="word")
    assert (result.returncode, result.stdout, result.stderr) == (0, "routes.yaml: ok\n", "")
    assert list(folder.path.iterdir()) == [file]


def test_one_bad_file_fails_the_run_and_the_others_are_still_checked(folder, check):
    folder.write(NEEDS_A_SECRET + "sight: a", "bad.yaml")
    folder.write("site: a", "good.yaml")
    result = check("bad.yaml", "absent.yaml", "good.yaml")
    assert (result.returncode, result.stdout) == (1, "good.yaml: ok\n")
    places = [line.partition(" ")[0] for line in result.stderr.splitlines()]
    assert places == ["bad.yaml:1:23:", "bad.yaml:2:1:", "bad.yaml:", "absent.yaml:1:1:", "absent.yaml:"]
    assert "bad.yaml: failed, 2 errors" in result.stderr


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--strict",), 1)])
def test_a_warning_fails_only_when_strict(folder, check, flags, status):
    folder.write(WARNS)
    result = check("routes.yaml", *flags)
    assert result.returncode == status
    assert result.stderr.startswith("routes.yaml:1:26: warning: ")


def test_no_secrets_lists_them_and_passes(folder, check):
    folder.write(NEEDS_A_SECRET)
    result = check("--no-secrets", "--strict")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "routes.yaml:1:23: the variable `CHECK_TEST_PASSWORD` is not set",
        "routes.yaml: ok, 1 missing secret",
    ]


def test_a_name_beyond_the_locale(folder, check):
    folder.write("users: {u: {password: '${file:süd}'}}")
    result = check("--no-secrets", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (result.returncode, result.stderr) == (0, "")
    assert "`s\\xfcd`" in result.stdout


def test_json(folder, check):
    folder.write(f"{NEEDS_A_SECRET}{WARNS}\nstore:")
    result = check("--json", "--no-secrets")
    assert (result.returncode, result.stderr) == (1, "")
    answer = json.loads(result.stdout)
    (file,) = answer["files"]
    assert (answer["ok"], file["ok"], file["file"]) == (False, False, "routes.yaml")
    assert file["errors"] == [{"file": "routes.yaml", "line": 3, "column": 7, "message": "`url`: the value is empty"}]
    assert [warning["line"] for warning in file["warnings"]] == [2]
    assert [(secret["kind"], secret["name"]) for secret in file["missing"]] == [("variable", "CHECK_TEST_PASSWORD")]


def test_a_wrong_flag_is_a_usage_error(check):
    result = check("--stricter")
    assert result.returncode == 2
    assert "--strict" in result.stderr.replace("--stricter", "")
