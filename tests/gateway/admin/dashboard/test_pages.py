"""What the pages show."""

import re

from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import DESKTOP, IN_A_BROWSER, PAGES, PHONE
from tests.support import amqp
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until

pytestmark = IN_A_BROWSER


def test_the_overview_leads_from_a_problem_to_its_link(admin):
    problems = admin.open("overview").get_by_role("region", name="Problems")
    worst = problems.get_by_role("listitem").first
    expect(worst).to_contain_text(re.compile(r"error.*Link alarms .*refused.*1,284 messages waiting"))
    expect(admin.page).to_have_title(re.compile(r"\d+ problems? · Overview · hq"))
    assert problems.bounding_box()["y"] < admin.main.get_by_role("region", name="Map").bounding_box()["y"]
    worst.get_by_role("link").click()
    expect(admin.main.locator("tbody tr")).to_have_text([re.compile("alarms.*refused.*retrying.*1,284")])


def test_the_map_is_live_and_tells_state_in_words_and_colour(admin, plant):
    lanes = admin.open("overview").locator(".lane")
    down, up = lanes.filter(has_text="alarms"), lanes.filter(has_text="payments")
    expect(down).to_contain_text(re.compile(r"retrying.*0/s · 1,284 waiting · \d+[sm]"))
    expect(up).to_contain_text("running")
    colours = {lane.locator(".toned").evaluate("each => getComputedStyle(each).color") for lane in (down, up)}
    assert len(colours) == 2
    moving = admin.main.get_by_role("link", name=re.compile(r"plant-1: connected, [1-9]"))

    def shows_a_rate():
        amqp.publish(plant, "sensors.t", amqp.numbered(50), "amq.topic")
        return moving.is_visible()

    wait_until(shows_a_rate, 60)


def test_charts_have_a_past_on_arrival_and_can_be_read_by_keyboard(admin, hub):
    amqp.publish(hub, "nowhere", [b""], "billing")
    backlog = admin.open("charts").get_by_role("figure").filter(has_text=re.compile("^Link backlog"))
    expect(backlog).to_contain_text(re.compile(r"Waiting 1\.\d+K"))
    expect(backlog.locator(".curve").first).to_have_attribute("d", re.compile("^M0.0 .*L1000.0 "))
    backlog.get_by_role("img").press("ArrowLeft")
    expect(backlog.locator("figcaption")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
    with admin.page.expect_response(re.compile(r"history\?seconds=86400")):
        admin.main.get_by_label("Period").select_option(label="Last 24 hours")
    expect(admin.row("unroutable")).to_be_visible()


def test_connections_and_consumers_are_listed_and_a_connection_can_be_closed(admin, hub):
    with amqp.channel(hub) as channel, MqttClient(hub.port("mqtt"), "boiler", user="app", password=world.PASSWORD):
        channel.queue_declare("watched", auto_delete=True)
        channel.basic_qos(prefetch_count=7)
        channel.basic_consume("watched", lambda *_: None, consumer_tag="worker-1")
        amqp.publish(hub, "watched", amqp.numbered(3))
        admin.open("consumers")
        expect(admin.row("worker-1").get_by_role("cell")).to_contain_text(["watched", "ada", "active", "3", "7"])
        admin.row("worker-1").get_by_role("link", name="ada").click()
        expect(admin.main.locator("tbody tr")).to_have_text([re.compile("ada.*AMQP")])
        admin.open("connections")
        expect(admin.row("plant-1")).to_contain_text("Site link")
        expect(admin.row("boiler")).to_contain_text("MQTT")
        admin.press("Close boiler")
        admin.answer("Close")
        expect(admin.row("boiler")).to_have_count(0)


def test_a_stream_shows_how_far_behind_its_consumer_is(admin, hub):
    with amqp.channel(hub) as channel:
        channel.queue_declare("ledger", durable=True, arguments={"x-queue-type": "stream"})
        amqp.publish(hub, "ledger", amqp.numbered(25))
        channel.basic_qos(prefetch_count=10)
        channel.basic_consume("ledger", lambda *_: None, consumer_tag="export", arguments={"x-stream-offset": "first"})
        admin.open("streams")
        expect(admin.row("ledger")).to_contain_text(re.compile("25.*export.*15 behind"))
    admin.row("ledger").get_by_role("link").click()
    expect(admin.main).to_contain_text("Stream in vhost /")


def test_peek_shows_text_and_bytes_and_changes_nothing(admin, hub):
    bodies = ["größe: 5".encode(), b"\xff\x00PNG", b"", "€".encode() * 30_000, *amqp.numbered(7), b"the last"]
    with amqp.channel(hub) as channel:
        channel.queue_declare("looked-at")
        amqp.publish(hub, "looked-at", bodies, headers={"region": "west"})
        admin.open("queue", name="looked-at")
        admin.press("Peek")
        cards = admin.main.get_by_role("article")
        expect(cards.nth(0)).to_contain_text(re.compile("regionwest.*größe: 5"))
        expect(cards.nth(1).locator("pre")).to_have_text("0000 ff 00 50 4e 47 ..PNG")
        expect(cards.nth(2)).to_contain_text("The body is empty.")
        expect(cards.nth(3)).to_contain_text("€€€Only the start of 87.9 KiB.")
        admin.press("Next")
        expect(cards).to_contain_text(["Message 11", "the last"])
        cards.last.get_by_role("link", name="Trace").click()
        expect(admin.main.locator(".timeline")).to_contain_text("looked-at")
        got = [channel.basic_get("looked-at", auto_ack=True) for _ in bodies]
        assert [(method.redelivered, body) for method, _, body in got] == [(False, body) for body in bodies]


def test_peek_goes_back_through_a_stream_as_far_as_it_reaches(admin, hub):
    with amqp.channel(hub) as channel:
        channel.queue_declare("journal", durable=True, arguments={"x-queue-type": "stream"})
    admin.open("queue", name="journal")
    admin.press("Peek")
    expect(admin.main).to_contain_text("The stream is empty")
    amqp.publish(
        hub, "journal", [b"entry %d." % number for number in range(1, 13)], ids=[f"j{n}" for n in range(1, 13)]
    )
    admin.press("Newest")
    cards = admin.main.get_by_role("article")
    expect(cards).to_have_text([re.compile(rf"^Message {n}\d+ B.*entry {n}\.$") for n in range(12, 2, -1)])
    admin.press("Older")
    expect(cards.locator("pre")).to_have_text(["entry 2.", "entry 1."])
    expect(admin.main.get_by_role("button", name="Older")).to_be_disabled()
    cards.last.get_by_role("link", name="Trace").click()
    expect(admin.main.locator(".timeline")).to_contain_text("journal")


def test_a_trace_crosses_sites(admin, hub, plant):
    amqp.publish(plant, "sensors.t", [b"21.5"], "amq.topic", ["reading/7 #1"])
    wait_until(lambda: plant.links()["telemetry"]["backlog"] == 0)
    admin.open("trace").get_by_label("Message id").fill("reading/7 #1")
    admin.page.keyboard.press("Enter")
    steps = admin.main.locator(".timeline li")
    expect(steps.first).to_contain_text("plant-1accepted")
    expect(steps.filter(has_text="hqrouted")).to_contain_text("readings")
    expect(admin.row("plant-1")).to_contain_text("answered")
    with world.visitor(hub, "plant-gone"):
        pass
    expect(admin.open("trace", id="never-sent")).to_contain_text(re.compile("Not every site.*No record of never-sent"))
    expect(admin.row("plant-gone")).to_contain_text("unreachable")


def test_what_does_not_exist_is_named(admin):
    admin.allow("status of 40[04]")
    expect(admin.open("queue", name="gone").get_by_role("alert")).to_contain_text("gone")
    expect(admin.open("peek", name="gone").get_by_role("alert")).to_contain_text("no queue 'gone'")
    expect(admin.open("peek-stream", name="gone").get_by_role("alert")).to_contain_text("no stream 'gone'")
    expect(admin.open("queue", name="..").get_by_role("alert")).to_contain_text("cannot ask for the name")
    expect(admin.open("queues", page=99, search="invoices").locator("tbody tr")).to_have_count(1)


def test_every_page_fits_a_phone_and_is_reached_by_its_menu(admin):
    admin.page.set_viewport_size(PHONE)
    try:
        admin.open("consumers")
        for title in PAGES.values():
            expect(admin.page.get_by_role("navigation")).to_be_hidden()
            admin.page.get_by_role("button", name="Menu").click()
            admin.page.get_by_role("navigation").get_by_role("link", name=title).click()
            expect(admin.main.get_by_role("heading", level=1)).to_have_text(title)
            expect(admin.main).not_to_contain_text(re.compile("Loading…|undefined|NaN|null|object Object"))
            expect(admin.main.get_by_role("alert")).to_have_count(0)
            assert admin.overflow() == 0, title
    finally:
        admin.page.set_viewport_size(DESKTOP)


def test_the_theme_follows_the_system_until_one_is_chosen(admin):
    body, light, dark = admin.page.locator("body"), "rgb(245, 246, 248)", "rgb(14, 17, 22)"
    expect(body).to_have_css("background-color", light)
    admin.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    admin.page.get_by_label("Theme").select_option("light")
    admin.page.reload()
    expect(admin.main).to_be_visible()
    expect(body).to_have_css("background-color", light)
    admin.page.emulate_media(color_scheme="light")
    admin.page.get_by_label("Theme").select_option("system")
