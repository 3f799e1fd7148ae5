import os
import re
import subprocess
import sys

import pytest

from tests.adapters.amqp.server.support import url
from tests.support.build import PROJECT
from tests.support.process import Process
from tests.support.wait import wait_until

EXAMPLES = PROJECT / "examples"

pytestmark = pytest.mark.slow


def run(broker, name, *arguments):
    command, env = [sys.executable, EXAMPLES / name, *arguments], os.environ | {"AMQP_URL": url(broker)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_orders(broker):
    output = run(broker, "orders.py")
    order = re.search(r"published (\S+)", output)[1]
    assert f"billing refused {order}\n" in output
    assert f"parked {order} with the key billing.failed: rejected\n" in output


def test_workers(broker):
    output = run(broker, "workers.py")
    assert "worker 1 died during job 1\n" in output
    assert "finished job 1 (second try)\n" in output
    assert sorted(re.findall(r"finished job (\d)", output)) == list("123456789")


def test_rpc(broker, tmp_path):
    log = tmp_path / "server.log"
    server = Process([sys.executable, EXAMPLES / "rpc_server.py"], log, {"AMQP_URL": url(broker)})
    try:
        wait_until(lambda: "waiting" in log.read_text(), 60, show=log.read_text)
        assert run(broker, "rpc_client.py", "7", "12") == "7 squared is 49\n12 squared is 144\n"
    finally:
        server.kill()
