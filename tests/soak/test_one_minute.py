"""The soak as `make soak` runs it, for a minute."""

import os
import sys

import pytest

from tests.soak import faults
from tests.support.build import search_path
from tests.support.install import UnavailableError, debian_program, rabbitmq_prefix
from tests.support.process import Process

SEED = 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_minute_of_faults_breaks_no_promise(tmp_path):
    try:
        rabbitmq_prefix()
        debian_program("nats-server")
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    log = tmp_path / "soak.log"
    command = [sys.executable, "-m", "tests.soak", "--minutes", "1", "--seed", str(SEED), "--rate", "10", "--forked"]
    run = Process(command, log, {"PYTHONPATH": search_path(), "TMPDIR": str(tmp_path)})
    try:
        assert run.wait(600) == 0, log.read_text()
    finally:
        run.kill()
    assert "Every promise was kept." in log.read_text()
    for kind in {"regular cut"} | {fault.kind for its in faults.plan(SEED, 3600).values() for fault in its}:
        assert f" {kind}: " in log.read_text()
