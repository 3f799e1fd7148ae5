"""What an admin does, checked at the site."""

import re

from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import IN_A_BROWSER
from tests.gateway.admin.dashboard.world import api
from tests.support import amqp

pytestmark = IN_A_BROWSER


def test_a_link_is_paused_and_resumed_by_keyboard(admin, hub):
    admin.open("links").get_by_role("button", name="Pause reports").press("Enter")
    expect(admin.row("reports")).to_contain_text("paused")
    amqp.publish(hub, "reports.out", [b"held"])
    expect(admin.row("reports").locator("[data-label=Backlog]")).to_have_text("1")
    expect(admin.main.get_by_role("button", name="Resume reports")).to_be_focused()
    admin.page.keyboard.press("Enter")
    assert amqp.bodies_of(amqp.take(hub, "reports.in", 1)) == [b"held"]


def test_a_problem_is_acknowledged_and_counts_again(admin, hub):
    problems = admin.open("overview").get_by_role("region", name="Problems")
    row = problems.get_by_role("listitem").filter(has_text="Link alarms")
    expect(row).to_contain_text("Mend the cause")
    problems.get_by_role("button", name="Acknowledge link-down:alarms").dblclick(delay=200)
    expect(row.locator(".badge")).to_have_text("known")
    assert [known["id"] for known in hub.http("GET", "/v1/status").json()["acknowledged"]] == ["link-down:alarms"]
    problems.get_by_role("button", name="Undo link-down:alarms").click()
    expect(row.locator(".badge")).to_have_text("error")


def test_a_queue_an_exchange_and_a_binding_are_made_used_and_deleted(admin, hub):
    admin.open("exchanges")
    admin.press("New exchange")
    admin.answer("Create", {"Name": "made/x", "Type": {"value": "direct"}})
    expect(admin.main).to_contain_text("Exchange of type direct")
    admin.open("queues")
    admin.press("New queue")
    admin.answer("Create", {"Name": "made/q", "Arguments": '{"x-max-length": 5}'})
    expect(admin.main.get_by_role("region", name="Arguments")).to_contain_text("x-max-length5")
    admin.press("New binding")
    admin.answer("Bind", {"From exchange": "made/x", "Key": "a b/#%"})
    amqp.publish(hub, "a b/#%", amqp.numbered(9), "made/x")
    assert amqp.depth(hub, "made/q") == 5

    expect(admin.main.locator(".figures")).to_contain_text("Waiting5")
    admin.press("Purge")
    expect(admin.dialog).to_contain_text("5 waiting messages will be lost")
    admin.page.keyboard.press("Enter")  # the focus is on Cancel
    expect(admin.dialog).to_have_count(0)
    assert amqp.depth(hub, "made/q") == 5
    admin.press("Purge")
    admin.answer("Purge")
    assert amqp.depth(hub, "made/q") == 0

    admin.open("bindings", search="made/x")
    admin.press("Unbind made/q from made/x")
    admin.answer("Unbind")
    assert api(hub, "GET", "exchanges", "/", "made/x", "bindings", "source") == []
    admin.allow("status of 404")  # a refresh may cross the deletion
    for kind, name in (("queue", "made/q"), ("exchange", "made/x")):
        admin.open(kind, name=name)
        admin.press("Delete")
        admin.answer("Delete")
        assert api(hub, "GET", f"{kind}s", "/", name) is None


def test_a_refused_change_keeps_what_was_typed_and_loses_nothing(admin, hub):
    admin.allow("status of 400")
    admin.open("queues", vhost="lab")
    expect(admin.main.locator("tbody tr")).to_contain_text(["samples"])
    admin.press("New queue")
    for arguments, cause in (("{oops", "Arguments must be JSON"), ('{"x-max-length": "many"}', "x-max-length")):
        admin.fill(admin.dialog, {"Name": "picky", "Arguments": arguments})
        admin.press("Create", admin.dialog)
        expect(admin.dialog.get_by_role("alert")).to_contain_text(cause)
    admin.answer("Create", {"Arguments": ""})
    admin.press("Delete")
    expect(admin.dialog).to_contain_text("It has 0 messages")
    amqp.publish(hub, "picky", [b"came meanwhile"], vhost="lab")
    admin.press("Delete", admin.dialog)
    expect(admin.dialog.get_by_role("alert")).to_contain_text("empty")
    admin.press("Cancel", admin.dialog)
    assert amqp.depth(hub, "picky", "lab") == 1


def test_what_the_route_file_owns_is_marked_and_cannot_be_deleted(admin):
    for kind, name in (("queue", "invoices"), ("exchange", "billing")):
        admin.open(f"{kind}s", search=name)
        expect(admin.row(name)).to_contain_text("route file")
        admin.row(name).get_by_role("link").click()
        expect(admin.main).to_contain_text(f"The route file declares this {kind}")
        expect(admin.row("invoice")).to_contain_text("route file")
        expect(admin.main.get_by_role("button", name=re.compile("Delete|Unbind"))).to_have_count(0)


def test_publishing_text_and_bytes(admin, hub):
    api(hub, "PUT", "queues", "/", "by-hand", body={})
    admin.open("queue", name="by-hand")
    admin.press("Publish")
    values = {"Body": "grüß\ndich", "Message id": "h-1", "Content type": "text/plain", "Headers": '{"try": 2}'}
    admin.fill(admin.main, values)
    admin.press("Publish")
    expect(admin.main).to_contain_text("Published and routed. Trace h-1")
    admin.fill(admin.main, {"Body": "/w\nA=", "Message id": "h-2"})
    admin.main.get_by_label("base64").check()
    admin.press("Publish")
    expect(admin.main).to_contain_text("Trace h-2")
    text, binary = amqp.take(hub, "by-hand", 2)
    assert (text.body.decode(), text.headers, binary.body) == ("grüß\ndich", {"try": 2}, b"\xff\0")
    assert (text.properties.content_type, text.properties.delivery_mode) == ("text/plain", 2)
    admin.fill(admin.main, {"To": {"value": "exchange"}, "Name": "billing", "Key": "nobody"})
    admin.press("Publish")
    expect(admin.main).to_contain_text("Nothing wanted this message")


def test_a_parked_message_is_corrected_and_replayed(admin, hub):
    world.park(hub, "invoce", [b'{"total": -1}', b"two\r\nlines"], ["p-1", "p-2"], headers={"try": 1, "old": "x"})
    admin.open("parked")
    admin.row("payments.parked").get_by_role("link").click()
    expect(admin.row("p-1")).to_contain_text("unroutable")
    changes = {"p-1": {"Body": '{"total": 1}', "Headers to change": '{"old": null}'}, "p-2": {}}
    for name, change in changes.items():
        admin.main.get_by_role("link", name=name).click()
        admin.press("Correct")
        admin.answer("Replay", {"Key": "pay.invoice", **change})
        expect(admin.main.get_by_role("heading", level=1)).to_have_text("payments.parked")
    first, second = amqp.take(hub, "invoices", 2)
    assert (first.body, first.headers["try"], "old" in first.headers) == (b'{"total": 1}', 1, False)
    assert second.body == b"two\r\nlines"


def test_dead_letters_are_replayed_and_dropped(admin, hub):
    amqp.publish(hub, "jobs", amqp.numbered(5), ids=[f"job-{number}" for number in range(5)])
    assert amqp.bodies_of(amqp.take(hub, "jobs", 1)) == [b"4"]
    admin.open("parking", queue="jobs.failed")
    admin.press("Replay job-0")
    assert amqp.bodies_of(amqp.take(hub, "jobs", 1)) == [b"0"]
    admin.press("Drop job-1")
    admin.answer("Drop")
    expect(admin.main.locator("tbody tr")).to_contain_text(["job-2", "job-3"])
    admin.press("Drop all")
    expect(admin.dialog).to_contain_text("Drop 2 messages?")
    amqp.publish(hub, "jobs", [b"came meanwhile", b"newest"], ids=["job-5", "job-6"])
    admin.answer("Drop")
    expect(admin.main.locator("tbody tr")).to_have_text([re.compile("job-5")])
    assert amqp.bodies_of(amqp.take(hub, "jobs", 1)) == [b"newest"]
    admin.main.get_by_label("Search reasons").fill("maxlen")
    admin.press("Replay matching")
    admin.answer("Replay")
    assert amqp.bodies_of(amqp.take(hub, "jobs", 1)) == [b"came meanwhile"]


def test_a_reload_shows_its_errors_and_then_its_changes(admin, hub):
    admin.allow("status of 422")
    try:
        hub.rewrite(world.HUB + '"<b>qeues</b>": {}')
        admin.open("routes")
        admin.press("Reload")
        errors = admin.main.get_by_role("region", name="Errors")
        expect(errors).to_contain_text(re.compile(r"routes.yaml:\d+:1.*<b>qeues</b>"))
        expect(admin.open("overview").get_by_role("region", name="Problems")).to_contain_text("route file was refused")
        hub.rewrite(world.HUB.replace("\nqueues:\n", "\nqueues:\n  for-a-while:\n"))
        admin.open("routes")
        admin.press("Reload")
        expect(admin.row("for-a-while")).to_contain_text("add")
        expect(errors).to_have_count(0)
        amqp.publish(hub, "for-a-while", [b"stays"])
    finally:
        hub.rewrite(world.HUB)
    admin.press("Reload")
    expect(admin.main.get_by_role("region", name="Left over")).to_contain_text("for-a-while")
