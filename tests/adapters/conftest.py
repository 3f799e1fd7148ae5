"""The kits' servers, and sites that are linked to them."""

import contextlib
import os

import pytest

from tests.adapters.in_process import InProcess
from tests.adapters.link.kit import kits_by_server
from tests.adapters.link.rig import Rig
from tests.support.install import UnavailableError
from tests.support.schedule import PEER_FIXTURES


@pytest.fixture(scope="session")
def server_of(request, tmp_path_factory):
    """`server_of(KitClass)`: its running server, shared by the worker. Use names of your own, and leave it running."""
    servers = {}

    def get(kit):
        name = kit.server_name
        if name in PEER_FIXTURES:  # other tests run this server too
            return request.getfixturevalue(name)
        if name not in servers:
            try:
                server = kit.make_server(tmp_path_factory.mktemp(name))
            except UnavailableError as error:
                (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
            cleanup.callback(server.close)
            server.start()
            servers[name] = server
        return servers[name]

    with contextlib.ExitStack() as cleanup:
        yield get


@pytest.fixture
def make_kit(server_of):
    """`make_kit(KitClass)`, on its shared server."""
    with contextlib.ExitStack() as cleanup:
        yield lambda kit: cleanup.enter_context(contextlib.closing(kit(server_of(kit))))


@pytest.fixture
def kits(server, make_kit):
    """All kits of the server that the test's parameter `server` names."""
    return [make_kit(kit) for kit in kits_by_server()[server]]


@pytest.fixture
def make_rig(make_kit, make_line, make_site):
    """Asks for the kits and the lines first, so that they outlast the site."""
    return lambda **sections: Rig(make_site, make_line, sections)


@pytest.fixture
def in_process():
    with contextlib.closing(InProcess()) as running:
        yield running
