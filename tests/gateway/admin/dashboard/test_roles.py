"""Logging in and out, and what each role sees."""

import re

from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import IN_A_BROWSER, PAGES

pytestmark = IN_A_BROWSER

HARMLESS = {"Previous", "Next", "Trace", "Look again"}


def test_a_monitor_logs_in_sees_no_control_and_is_logged_out(make_tab, hub):
    world.park(hub, "for-mo", [b"secret"], ["m-1"])
    tab = make_tab(hub)
    tab.allow("status of 40[13]")
    alert, title = tab.page.get_by_role("alert"), tab.page.get_by_role("heading", level=1)
    expect(tab.page.get_by_label("User")).to_be_focused()
    tab.submit_login("mo", "wrong")
    expect(alert).to_contain_text("password")
    tab.submit_login("app")
    expect(alert).to_contain_text("needs the role")
    tab.log_in("mo").check()
    assert tab.page.evaluate("document.cookie") == ""

    details = [("queue", {"name": "orders.in"}), ("exchange", {"name": "billing"}), ("peek", {"name": "invoices"})]
    details.append(("peek-stream", {"name": "audit"}))
    for page, query in [*((page, {}) for page in PAGES), *details, ("parking", {"queue": "payments.parked"})]:
        assert set(tab.open(page, **query).locator("button").all_inner_texts()) <= HARMLESS, page
        assert alert.count() == 0, page
    expect(tab.row("m-1")).to_contain_text("unroutable")
    expect(tab.page.get_by_role("link", name="Publish")).to_have_count(0)
    hub.http("POST", "/v1/parked/drop", {"queue": "payments.parked", "id": "m-1"})
    tab.check()

    tab.allow("status of 401")
    tab.open("links")
    try:
        hub.rewrite(world.HUB.replace("  mo: ", "  mo2: "))
        assert hub.http("POST", "/v1/reload").status == 200
        expect(tab.page.locator("form")).to_contain_text("Your session has ended.")
    finally:
        hub.rewrite(world.HUB)
        hub.http("POST", "/v1/reload")
    tab.log_in("mo")
    expect(title).to_have_text("Links")
    tab.press("Log out", tab.page)
    expect(title).to_have_text("Log in")
    expect(tab.page.locator("body")).not_to_contain_text(re.compile("hq|session has ended"))
    assert tab.context.cookies() == []


def test_a_limited_admin_gets_the_pages_of_its_vhosts(make_tab, make_site):
    users = f"users: {{lu: {{password: {world.PASSWORD}, role: admin, vhosts: lab}}}}"
    tab = make_tab(make_site(users + "\nqueues: {payroll: }\nvhosts: {lab: {queues: {samples: }}}"))
    tab.allow("status of 401")
    tab.log_in("lu")
    for page in PAGES:
        is_offered = page not in ("charts", "sites", "routes")
        expect(tab.page.locator(f"nav a[href^='#/{page}']")).to_have_count(int(is_offered))
        if is_offered:
            expect(tab.open(page)).not_to_contain_text("payroll")
            assert tab.page.get_by_role("alert").count() == 0, page
    expect(tab.open("queues")).to_contain_text("samples")
