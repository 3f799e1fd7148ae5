"""The sites in the tests run the build that they are meant to."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.build import BUILD, PROJECT, search_path


@pytest.mark.skipif(
    BUILD == PROJECT or os.environ.get("CROSSDOCK_COMPILE") != "1", reason="no compiled build is demanded"
)
def test_the_sites_are_compiled_and_the_version_says_so(site):
    assert any("crossdock__mypyc" in mapped.path for mapped in psutil.Process(site.pid).memory_maps())
    command = [sys.executable, "-P", "-m", "gateway", "--version"]
    version = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search_path()}, text=True)
    assert version.endswith("(compiled with mypyc)\n")
