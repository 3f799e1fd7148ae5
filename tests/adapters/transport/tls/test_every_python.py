"""Which authorities are trusted does not depend on the version of Python."""

import os
import subprocess
import sys

import pytest

from adapters.link.specs import RemoteTls
from gateway.auth.errors import client_context
from tests.adapters.transport.tls.conftest import USERS
from tests.adapters.transport.tls.strict_python import LAUNCHER
from tests.adapters.transport.tls.test_remotes import KINDS, send
from tests.gateway.auth.clients import listen, publish, stamp_on
from tests.support.build import search_path
from tests.support.certificates import Authority
from tests.support.wait import wait_until


@pytest.fixture(scope="module", params=["plain", "intermediate"])
def case(request, tmp_path_factory, authority):
    """An authority that some Pythons refuse by default, and the launcher of such a Python."""
    folder = tmp_path_factory.mktemp("certificates")
    if request.param == "plain":
        return Authority(folder, "plain", has_key_usage=False), LAUNCHER
    return Authority(folder, "intermediate", parent=authority), ("-m", "gateway")


@pytest.fixture(scope="module")
def remote(make_module_site, case):
    return make_module_site(USERS.replace("stamp: true}", "stamp: true, sites: edge}") + listen(case[0].issue().yaml))


def test_every_kind_of_remote(make_site, case, remote):
    (ca, launcher), remotes, shovels = case, "", ""
    for scheme, (protocol, to) in KINDS.items():
        url = f"{scheme}://ann:anns-password@127.0.0.1:{remote.port(protocol)}"
        remotes += f"  {scheme}: {{url: '{url}', tls: {{ca: {ca.file}}}}}\n"
        shovels += f"  {scheme}: {{from: {{queue: {scheme}}}, to: {{remote: {scheme}, {to}}}}}\n"
    edge = make_site(f"site: edge\nremotes:\n{remotes}shovels:\n{shovels}", ("http",), launcher=launcher)
    for scheme in KINDS:
        send(edge, scheme)
    wait_until(lambda: all(link["moved"] or link["error"] for link in edge.links().values()), show=edge.links)
    assert {name: link["error"] for name, link in edge.links().items() if not link["moved"]} == {}


def test_the_command_line(case, remote):
    ca, launcher = case
    url = f"https://ann:anns-password@127.0.0.1:{remote.port('http')}"
    words = ["pub", "--url", url, "--tls-ca", ca.file, "a", "b"]
    env = os.environ | {"PYTHONPATH": search_path(False)}
    done = subprocess.run([sys.executable, *launcher, *words], env=env, cwd=remote.folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert stamp_on(remote, "b") == "ann"


def test_the_context_for_directories_and_key_sets(case, remote):
    publish(remote, "http", "ann", "anns-password", client_context(RemoteTls(case[0].file), "ldap"), body=b"auth")
    assert stamp_on(remote, "auth") == "ann"
