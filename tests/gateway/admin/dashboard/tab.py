"""A browser tab on a dashboard, which notes whatever a page should never do."""

import itertools
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.gateway.admin.dashboard.world import PASSWORD

IN_A_BROWSER = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("dashboard")]
PATIENCE_MS = 30_000
DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 375, "height": 740}
PAGES = {
    "overview": "Overview",
    "charts": "Charts",
    "links": "Links",
    "sites": "Sites",
    "routes": "Route file",
    "parked": "Parked",
    "trace": "Trace",
    "publish": "Publish",
    "queues": "Queues",
    "streams": "Streams",
    "exchanges": "Exchanges",
    "bindings": "Bindings",
    "connections": "Connections",
    "consumers": "Consumers",
}
_GO = (
    "hash => new Promise(done => { addEventListener('hashchange', () => done(), {once: true}); location.hash = hash })"
)


class Tab:
    def __init__(self, browser, site, scheme="http", **options):
        self.url = f"{scheme}://127.0.0.1:{site.port('http')}/"
        self.context = browser.new_context(**{"viewport": DESKTOP, **options})
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = page = self.context.new_page()
        self.main, self.dialog, self.toasts = page.locator("main"), page.locator("dialog"), page.locator("#toasts")
        self._faults, self._allowed, self._visits = [], [], itertools.count()
        page.on("console", lambda line: line.type in ("error", "warning") and self._faults.append(line.text))
        page.on("pageerror", lambda error: self._faults.append(f"uncaught: {error}"))
        page.on("request", lambda request: request.url.startswith(self.url) or self._faults.append(request.url))
        page.goto(self.url)

    def allow(self, *patterns):
        """Chromium logs each request that fails, also one that the test means to."""
        self._allowed += patterns

    def check(self):
        faults = [fault for fault in self._faults if not any(re.search(each, fault) for each in self._allowed)]
        self._faults, self._allowed = [], []
        assert faults == []

    def submit_login(self, user, password=PASSWORD):
        self.page.get_by_label("User").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def log_in(self, user):
        self.submit_login(user)
        expect(self.main).to_be_visible()
        return self

    def open(self, page, /, **query):
        """Returns once the page shows its data. Each address is new, so that the page loads anew."""
        self.page.evaluate(_GO, f"#/{page}?{urlencode({**query, 'visit': next(self._visits)})}")
        expect(self.main).to_have_attribute("aria-busy", "false")
        return self.main

    def row(self, text):
        return self.main.locator("tbody tr").filter(has_text=text)

    def press(self, name, within=None):
        (within or self.main).get_by_role("button", name=name, exact=True).click()

    def fill(self, within, values):
        for label, value in values.items():
            field = within.get_by_label(label, exact=True)
            field.select_option(**value) if isinstance(value, dict) else field.fill(value)

    def answer(self, verb, values=None):
        """Fills in the open dialog, and waits until the site has done what it asks."""
        self.fill(self.dialog, values or {})
        self.press(verb, self.dialog)
        expect(self.dialog).to_have_count(0)

    def overflow(self):
        """By how many pixels the page is wider than the window."""
        return self.page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
