"""`crossdock demo`, from the built package."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import psutil
import pytest

from gateway.cli.demo.scenario import LOOPBACK, Counts, DemoSites, count
from tests.support.build import PROJECT
from tests.support.wait import wait_until

PACKAGES = ("broker", "adapters", "gateway")


def test_the_counts_show_a_loss_and_a_repeat():
    devices = [SimpleNamespace(name="a", sent=3)]
    consumer = SimpleNamespace(deliveries={("a", 0): 1, ("a", 2): 2}, received=3, out_of_order=0)
    assert count(devices, consumer) == Counts(sent=3, received=3, lost=1, repeated=1, out_of_order=0)


async def test_a_port_stays_reserved_while_its_server_is_down(tmp_path):
    sites = DemoSites(tmp_path, web=None)
    with socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind((LOOPBACK, sites.mqtt_port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((LOOPBACK, sites.mqtt_port))
    await sites.close()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_demo_runs_from_a_wheel_that_was_built_without_a_compiler(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for package in PACKAGES:
        shutil.copytree(PROJECT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, source],
        check=True,
        env=os.environ | {"CC": "no-such-compiler", "CROSSDOCK_COMPILE": ""},
    )
    with zipfile.ZipFile(next(tmp_path.glob("crossdock-*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(installed)
    command = [sys.executable, "-m", "gateway", "demo", "--quick", "--json"]
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    version = subprocess.check_output([*command[:3], "--version"], cwd=tmp_path, env=environment, text=True)
    assert version.endswith("(plain Python)\n")
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert counts["sent"] == counts["received"] > 0
    assert counts["lost"] == counts["repeated"] == counts["out_of_order"] == 0


@pytest.mark.slow
def test_an_interrupted_demo_leaves_no_process_and_no_folder(tmp_path):
    command = [sys.executable, "-m", "gateway", "demo"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with psutil.Popen(command, cwd=PROJECT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as demo:
        sites = wait_until(lambda: len(children := demo.children()) == 2 and children, 60)
        demo.send_signal(signal.SIGTERM)
        assert demo.stderr.read() == b""
    assert demo.returncode == 130
    assert not any(site.is_running() for site in sites)
    assert list(tmp_path.iterdir()) == []
