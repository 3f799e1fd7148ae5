import signal
import socket

import pytest
from typer.testing import CliRunner

from gateway.cli.commands import make_app


@pytest.fixture(autouse=True)
def _commands_start_afresh(nothing_names_a_site):
    """For every test of this folder."""


@pytest.fixture(scope="session")
def crossdock():
    """Runs a command in this process, by the route file of `at`."""
    app = make_app()

    def invoke(*arguments, at=None, **env):
        handler, routes = signal.getsignal(signal.SIGTERM), ["--routes", str(at.file)] if at else []
        try:
            return CliRunner().invoke(app, [*map(str, arguments), *routes], env=env, catch_exceptions=False)
        finally:
            signal.signal(signal.SIGTERM, handler)

    return invoke


@pytest.fixture(scope="session")
def closed_port():
    """Ours, and refusing."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]
