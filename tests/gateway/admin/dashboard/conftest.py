"""One browser, one hub and one plant for all tests of the dashboard."""

import contextlib
import os

import pytest
from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import PATIENCE_MS, Tab
from tests.support import amqp
from tests.support.browser import chromium
from tests.support.install import UnavailableError


@pytest.fixture(scope="package")
def browser():
    with contextlib.ExitStack() as cleanup:
        try:
            opened = cleanup.enter_context(chromium())
        except UnavailableError as error:
            (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
        expect.set_options(timeout=PATIENCE_MS)
        yield opened


@pytest.fixture(scope="package")
def make_shared_site(make_session_site):
    def make(*args, **options):
        site = make_session_site(*args, **options)
        cleanup.callback(lambda: site.is_running and site.stop())
        return site

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.fixture(scope="package")
def hub(make_shared_site):
    site = make_shared_site(world.HUB, auth=world.ADMIN)
    amqp.publish(site, "alarms.boiler", amqp.numbered(1284), "amq.topic")
    return site


@pytest.fixture(scope="package")
def plant(make_shared_site, hub):
    return world.start_plant(make_shared_site, hub)


@pytest.fixture(scope="package")
def admins_tab(browser, hub, plant):
    tab = Tab(browser, hub)
    with contextlib.closing(tab.context):
        yield tab.log_in("ada")


@pytest.fixture
def admin(admins_tab):
    """The hub's dashboard, as an admin sees it."""
    yield admins_tab
    admins_tab.open("trace")  # which asks for nothing that the next test might find gone
    admins_tab.check()


@pytest.fixture
def make_tab(browser):
    def make(site, **options):
        tab = Tab(browser, site, **options)
        cleanup.callback(tab.context.close)
        cleanup.callback(tab.check)
        return tab

    with contextlib.ExitStack() as cleanup:
        yield make
