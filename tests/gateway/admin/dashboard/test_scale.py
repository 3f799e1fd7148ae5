"""A site with nothing, a site that goes away, and sites with very much."""

import contextlib
import re

from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import IN_A_BROWSER, PAGES, PHONE
from tests.support import amqp

pytestmark = IN_A_BROWSER


def test_an_empty_site_needs_no_login_and_says_when_it_is_lost(make_site, make_tab):
    bare = make_site("store: memory")
    tab = make_tab(bare)
    for page in sorted(PAGES.keys() - {"routes", "publish", "exchanges"}):
        expect(tab.open(page).locator(".empty strong").last).to_have_text(re.compile("^No|stands alone|^Where"))
    expect(tab.page.get_by_role("button", name="Log out")).to_have_count(0)
    tab.check()

    tab.allow("ERR_CONNECTION", "ERR_EMPTY_RESPONSE")
    expect(tab.open("overview")).to_contain_text("All is well")
    bare.kill()
    expect(tab.page.get_by_role("alert")).to_contain_text(re.compile(r"does not answer. What you see is from \d\d:"))
    expect(tab.page).to_have_title(re.compile("^No answer"))
    expect(tab.main).not_to_contain_text("All is well")
    bare.start()
    expect(tab.main).to_contain_text("All is well")
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_ten_thousand_queues_are_searched_ordered_and_paged_at_the_site(make_site, make_tab):
    bare = make_site("store: memory")
    queues = [{"vhost": "/", "name": f"device-{number:05}", "durable": False} for number in range(10_000)]
    world.api(bare, "POST", "definitions", body={"queues": queues})
    amqp.publish(bare, "device-07777", amqp.numbered(3))
    tab = make_tab(bare)
    rows = tab.main.locator("tbody tr")
    with tab.page.expect_response(re.compile("api/queues")) as fetched:
        expect(tab.open("queues")).to_contain_text("1–50 of 10,000 queues")  # noqa: RUF001
    assert len(fetched.value.json()["items"]) == rows.count() == 50
    tab.press("Next")
    expect(rows.first).to_contain_text("device-00050")
    tab.main.get_by_role("link", name="Waiting").click()
    expect(rows.first).to_contain_text("device-07777")
    search = tab.main.get_by_label("Search queues")
    search.press_sequentially("e-0999")
    expect(rows).to_have_count(10)
    tab.page.keyboard.type("9")  # the box has kept the focus
    expect(rows).to_have_text([re.compile("device-09999")])
    search.fill("none such")
    expect(tab.main).to_contain_text("No queues match")


def test_a_hub_with_two_hundred_sites_shows_the_worst_first(make_site, make_tab):
    hub = make_site(world.HUB.partition("remotes:")[0] + "store: memory\nvhosts: {lab: {}}")
    with contextlib.ExitStack() as visits:
        for number in range(200):
            with contextlib.ExitStack() as short_visit:
                (short_visit if number % 25 == 24 else visits).enter_context(world.visitor(hub, f"plant-{number:03}"))
        tab = make_tab(hub).log_in("mo")
        expect(tab.main.locator(".crowd")).to_contain_text(re.compile("195 more sites 3 away 192 connected"))
        expect(tab.main.locator(".lane")).to_have_text([re.compile("away")] * 5)
        expect(tab.main.locator(".tile")).to_have_count(195)
        assert tab.main.locator(".map").bounding_box()["height"] < 600
        expect(tab.main.locator(".problems .badge")).to_have_count(5)
        tab.main.get_by_role("link", name="Show all 8").click()
        expect(tab.main.locator(".problems .badge")).to_have_count(8)
        tab.page.set_viewport_size(PHONE)
        assert tab.overflow() == 0
        tab.main.locator(".tile").last.click()
        expect(tab.main.locator("tbody tr")).to_have_text([re.compile("plant-198.*connected")])
