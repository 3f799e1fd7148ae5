"""Fixtures for real sites, lines and other brokers."""

import asyncio
import contextlib
import inspect
import os
import signal

import pytest

from tests.support import faults
from tests.support.artemis import Artemis
from tests.support.install import UnavailableError
from tests.support.line import Line
from tests.support.peers import Mosquitto, NatsServer, RabbitMQ
from tests.support.released import released_packages
from tests.support.site import Site

pytest_plugins = ["tests.support.schedule"]

SIGNS_OF_A_CRASH = ("Traceback (most recent call last)", "Fatal Python error")

# The sites that exist now, each with how much of its log earlier tests have answered for.
_checked_log_sizes = {}


def pytest_configure():
    # A script's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    wanted = inspect.signature(test).parameters
    asyncio.run(test(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for site, size in _checked_log_sizes.items():
            report.sections.append((f"log of {site.folder}", site.log(size)[-8000:]))
    return report


def _check_log(site):
    size, _checked_log_sizes[site] = _checked_log_sizes[site], site.log_size()
    log = site.log(size)
    for sign in SIGNS_OF_A_CRASH:
        if sign in log:
            start = max(0, log.index(sign) - 500)
            pytest.fail(f"the site in {site.folder} logged a traceback:\n{log[start : start + 8000]}", pytrace=False)


@pytest.fixture(autouse=True)
def _no_tracebacks_in_shared_sites():
    """Blames the test that caused a traceback, not the last one to use the site."""
    yield
    with contextlib.ExitStack() as checks:
        for site in _checked_log_sizes:
            checks.callback(_check_log, site)


def _site_factory(tmp_path_factory):
    def make(routes="", *args, start=True, **options):
        # Another launcher may count on running before the product is imported.
        options.setdefault("forked", options.get("launcher", faults.LAUNCHER) == faults.LAUNCHER)
        site = Site(tmp_path_factory.mktemp("site"), routes, *args, **options)
        _checked_log_sizes[site] = 0
        cleanup.callback(_checked_log_sizes.pop, site)
        cleanup.callback(_check_log, site)
        cleanup.callback(site.close)
        cleanup.callback(lambda: site.is_running and site.stop())
        return site.start() if start else site

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.fixture
def make_site(tmp_path_factory):
    """`make_site(routes, protocols, env=, launcher=, auth=, start=True)`. A site left running must stop cleanly."""
    yield from _site_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def make_module_site(tmp_path_factory):
    """`make_site` for a fixture that the tests of a module share."""
    yield from _site_factory(tmp_path_factory)


@pytest.fixture(scope="session")
def make_session_site(tmp_path_factory):
    """`make_site` for a fixture that all tests of a worker share."""
    yield from _site_factory(tmp_path_factory)


@pytest.fixture(scope="session")
def site(make_session_site):
    """An open site with a disk store. It is shared: use names of your own, and do not stop it."""
    return make_session_site()


@pytest.fixture
def nothing_names_a_site(monkeypatch, tmp_path):
    """Neither a variable nor a routes.yaml tells a command where to go."""
    for name in ("URL", "USER", "PASSWORD"):
        monkeypatch.delenv(f"CROSSDOCK_{name}", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make_line():
    """`make_line(target_port, delay=, bandwidth=)`."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(Line(*args, **options))


def _running_peer(kind, tmp_path_factory, age=None):
    try:
        peer = kind(tmp_path_factory.mktemp(kind.__name__.lower()), age=age)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    with contextlib.closing(peer):
        yield peer.start()


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    """Shared, like the other peers: use names of your own, and leave it running."""
    yield from _running_peer(RabbitMQ, tmp_path_factory)


@pytest.fixture(scope="session")
def oldest_rabbitmq(tmp_path_factory):
    yield from _running_peer(RabbitMQ, tmp_path_factory, "oldest")


@pytest.fixture(scope="session")
def artemis(tmp_path_factory):
    yield from _running_peer(Artemis, tmp_path_factory)


@pytest.fixture(scope="session")
def newest_nats_server(tmp_path_factory):
    yield from _running_peer(NatsServer, tmp_path_factory, "newest")


@pytest.fixture(scope="session")
def newest_mosquitto(tmp_path_factory):
    yield from _running_peer(Mosquitto, tmp_path_factory, "newest")


@pytest.fixture(scope="session")
def mosquitto(tmp_path_factory):
    yield from _running_peer(Mosquitto, tmp_path_factory)


@pytest.fixture(scope="session")
def nats_server(tmp_path_factory):
    yield from _running_peer(NatsServer, tmp_path_factory)


@pytest.fixture
def release():
    """The folder with the last release's packages."""
    try:
        return released_packages()
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def postgres():
    """Shared: use a schema of your own, and leave it running."""
    from tests.support.postgres import Postgres, running

    with running(Postgres) as server:
        yield server
