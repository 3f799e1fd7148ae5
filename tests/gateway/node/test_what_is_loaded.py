"""A site loads only the libraries that its route file needs, since loaded code is most of a small site's memory."""

import pickle
import signal
import sys

import pytest

from gateway.routes import loader
from tests.gateway.routes import test_examples
from tests.support.wait import wait_until

LAUNCHER = """
import os, signal, sys
at_first = set(sys.modules)

def tell(*_):
    names = {name.partition(".")[0] for name in sys.modules.keys() - at_first} - sys.stdlib_module_names
    with open("loaded.new", "w") as file:
        print(*(name for name in names if not name.startswith(("_", "cython", "crossdock"))), file=file)
    os.rename("loaded.new", "loaded")

signal.signal(signal.SIGUSR1, tell)
from gateway.cli.main import main
main()
"""
EDGE = """
site: edge
remotes: {{hub: "crossdock://127.0.0.1:{port}"}}
shovels: {{up: {{from: {{topic: "sensors/#"}}, to: {{remote: hub, queue: readings}}}}}}
"""
NEEDED = {
    *("broker", "adapters", "gateway"),
    *("aiohappyeyeballs", "msgspec", "tenacity", "typing_extensions", "uvloop", "websockets", "xxhash", "zstandard"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a site reads its route file itself")
def test_a_site_with_mqtt_and_a_link_loads_no_parser_and_no_web_stack_until_a_reload_needs_them(make_site, tmp_path):
    hub = make_site("site: hub")
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    routes = EDGE.format(port=hub.port("http"))
    edge = make_site(routes, protocols=["mqtt"], launcher=[tmp_path / "launcher.py"])
    wait_until(lambda: any(site["connected"] for site in hub.http("GET", "/v1/sites").json()))
    edge.signal(signal.SIGUSR1)
    wait_until((edge.folder / "loaded").exists)
    assert set((edge.folder / "loaded").read_text().split()) - NEEDED == set()

    edge.protocols = ["mqtt", "http"]
    edge.rewrite(routes)
    edge.signal(signal.SIGHUP)
    wait_until(lambda: "the route file is applied: 1 change" in edge.log(), show=edge.log)
    assert edge.links()["up"]["state"] == "running"


def test_routes_cross_from_the_child_that_reads_them_unchanged(tmp_path):
    crossed = 0
    for text in (*test_examples.EXAMPLES, test_examples.EDGE, test_examples.HQ):
        (tmp_path / "routes.yaml").write_text(text)
        report = loader.check(tmp_path / "routes.yaml", {"HQ_PASSWORD": "secret", "ADMIN_PASSWORD": "secret"})
        copy = pickle.loads(pickle.dumps(report))
        assert (copy.routes, copy.errors, copy.warnings) == (report.routes, report.errors, report.warnings)
        assert copy.inputs.as_read == report.inputs.as_read
        crossed += report.routes is not None
    assert crossed > 3
