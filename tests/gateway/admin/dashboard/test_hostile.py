"""Other people's text stays text."""

import pika
from playwright.sync_api import expect

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import DESKTOP, IN_A_BROWSER, PHONE
from tests.gateway.admin.dashboard.world import api
from tests.support import amqp
from tests.support.mqtt import MqttClient

pytestmark = IN_A_BROWSER

MARKUP = "</td>\"'><img src=x onerror=alert(1)>&amp;%2F?a=b" + "W" * 60


def marked(field):
    return field + MARKUP


def test_markup_in_every_field_is_shown_as_typed_and_breaks_no_layout(admin, hub):
    queue, exchange, key, message_id = map(marked, ("queue", "exchange", "key", "id"))
    properties = {"headers": {marked("header"): marked("value")}, "content_type": marked("type")}
    of_message = ["id", "key", "header", "value", "type", "body"]
    client = MqttClient(hub.port("mqtt"), marked("client"), user="app", password=world.PASSWORD)
    with client, amqp.channel(hub) as channel:
        channel.exchange_declare(exchange, "direct", auto_delete=True)
        channel.queue_declare(queue, auto_delete=True, arguments={marked("argument"): 1})
        channel.queue_declare(marked("stream"), durable=True, arguments={"x-queue-type": "stream"})
        channel.queue_bind(queue, exchange, key)
        channel.queue_bind(marked("stream"), exchange, key)
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume(queue, lambda *_: None, consumer_tag=marked("tag"))
        channel.basic_consume(marked("stream"), lambda *_: None, consumer_tag=marked("reader"))
        channel.confirm_delivery()
        for _ in range(2):
            channel.basic_publish(
                exchange, key, marked("body"), pika.BasicProperties(message_id=message_id, **properties)
            )
        world.park(hub, key, [marked("body")], [message_id], **properties)
        (parked,) = hub.http("GET", "/v1/parked/messages?queue=payments.parked").json()["messages"]
        views = [
            ("queues", {"search": queue}, ["queue"]),
            ("queue", {"name": queue}, ["queue", "exchange", "key", "tag"]),
            ("exchanges", {}, ["exchange"]),
            ("exchange", {"name": exchange}, ["exchange", "key", "queue"]),
            ("bindings", {"search": key}, ["exchange", "key", "queue"]),
            ("streams", {}, ["stream", "reader"]),
            ("connections", {}, ["client"]),
            ("consumers", {}, ["queue", "tag"]),
            ("peek", {"name": queue}, ["queue", "exchange", *of_message]),
            ("peek-stream", {"name": marked("stream")}, ["stream", "exchange", *of_message]),
            ("trace", {"id": marked("unknown")}, ["unknown"]),
            ("parking", {"queue": "payments.parked"}, ["id", "key"]),
            ("parked-message", {"queue": "payments.parked", "serial": parked["serial"]}, of_message),
        ]
        admin.page.set_viewport_size(PHONE)
        try:
            for page, query, fields in views:
                text = admin.open(page, **query).text_content()
                assert [field for field in fields if marked(field) not in text] == [], page
                assert (admin.main.locator("img").count(), admin.overflow()) == (0, 0), page
            admin.press("Correct")
            expect(admin.dialog.get_by_label("Body")).to_have_value(marked("body"))
            admin.press("Cancel", admin.dialog)
            admin.press("Drop")
            expect(admin.dialog).to_contain_text(message_id)
            admin.answer("Drop")
            expect(admin.open("trace", id=message_id).locator(".timeline")).to_contain_text("<img src=x")
            admin.allow("status of 404")  # a refresh may cross the deletion
            admin.open("queue", name=marked("stream"))
            admin.press("Delete")
            admin.answer("Delete")
            expect(admin.toasts).to_contain_text(f"Deleted {marked('stream')}")
        finally:
            admin.page.set_viewport_size(DESKTOP)


def test_characters_that_hide_or_reverse_text_are_spelt_out(admin, hub):
    api(hub, "PUT", "queues", "/", "sly", body={})
    amqp.publish(hub, "sly", ["gpj\u202e.exe \x1b[2J"])
    expect(admin.open("peek", name="sly").locator("pre")).to_have_text(r"gpj\u202e.exe \u001b[2J")


def test_the_policy_stops_markup_even_if_a_script_tried(admin):
    admin.allow("TrustedHTML")
    tried = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert admin.page.evaluate(tried) == "TypeError"
