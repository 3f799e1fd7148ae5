"""Pictures of every page, busy and empty, on a desktop and a phone.

python -m tests.gateway.admin.dashboard.shots FOLDER
"""

import argparse
import contextlib
import itertools
import math
import tempfile
import threading
import time
from pathlib import Path

from tests.gateway.admin.dashboard import world
from tests.gateway.admin.dashboard.tab import DESKTOP, PAGES, PHONE, Tab
from tests.support import amqp
from tests.support.browser import chromium
from tests.support.mqtt import MqttClient
from tests.support.site import Site

DETAILS = {
    "queue": {"name": "invoices"},
    "peek": {"name": "invoices"},
    "peek-stream": {"name": "audit"},
    "exchange": {"name": "telemetry"},
    "parking": {"queue": "payments.parked"},
    "trace": {"id": "reading-1"},
}
LOOKS = {
    "desktop": {"viewport": DESKTOP},
    "dark": {"viewport": DESKTOP, "color_scheme": "dark"},
    "phone": {"viewport": PHONE},
}


def keep_busy(hub, plants, stop):
    with amqp.channel(hub) as reader, amqp.channel(hub) as laggard:
        for queue in ("readings", "orders.in"):
            reader.basic_consume(queue, lambda *_: None, auto_ack=True)
        laggard.basic_qos(prefetch_count=50)
        laggard.basic_consume(
            "audit", lambda *_: None, consumer_tag="nightly-export", arguments={"x-stream-offset": "first"}
        )
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            for number, plant in enumerate(plants):
                amqp.publish(plant, "sensors.t", amqp.numbered(int(60 + 30 * math.sin(step / 9 + number))), "amq.topic")
            amqp.publish(hub, "orders.out", amqp.numbered(20))
            amqp.publish(hub, "alarms.boiler", amqp.numbered(4), "amq.topic")
            reader.connection.sleep(0.5)


def fill(hub, plants):
    order = b'{"order": 1042, "customer": "Acme", "total": 129.5}'
    world.park(hub, "invoce", [order] * 3, ["pay-1042", "pay-1043", "pay-1044"], content_type="application/json")
    amqp.publish(hub, "invoices", [order, bytes(range(200, 256)) + b"binary", b""], headers={"region": "west"})
    amqp.publish(plants[0], "sensors.t", [b"21.5"], "amq.topic", ["reading-1"])
    amqp.publish(hub, "reports.out", amqp.numbered(3))


def take(tab, folder, prefix, pages):
    def shoot(name):
        tab.page.screenshot(path=folder / f"{prefix}-{name}.png", full_page=True)

    for name in pages:
        tab.open(name)
        shoot(name)
    return shoot


def take_busy(browser, hub, folder, look):
    tab = Tab(browser, hub, **LOOKS[look])
    tab.page.get_by_label("User").wait_for()
    tab.page.screenshot(path=folder / f"{look}-login.png")
    shoot = take(tab.log_in("ada"), folder, f"{look}-busy", PAGES)
    for name, query in DETAILS.items():
        tab.open(name, **query)
        shoot(f"{name}-detail")
    tab.open("parking", **DETAILS["parking"]).get_by_role("link", name="pay-1042").click()
    tab.main.locator("pre").wait_for()
    shoot("parked-message")
    tab.press("Correct")
    shoot("correct")
    tab.page.keyboard.press("Escape")
    return tab


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=60, help="of traffic for the charts")
    options = parser.parse_args()
    folder = options.folder
    with contextlib.ExitStack() as cleanup:
        scratch, numbers = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), itertools.count()

        def make(routes="", **more):
            return cleanup.enter_context(Site(scratch / str(next(numbers)), routes, **more))

        hub = make(world.HUB, auth=world.ADMIN)
        plants = [world.start_plant(make, hub, f"plant-{name}") for name in ("lyon", "porto", "turku")]
        fill(hub, plants)
        plants.pop().stop()
        amqp.publish(hub, "commands.plant-turku.valve", amqp.numbered(12), "amq.topic")
        cleanup.enter_context(MqttClient(hub.port("mqtt"), "boiler-7", user="app", password=world.PASSWORD))
        stop = threading.Event()
        traffic = threading.Thread(target=keep_busy, args=(hub, plants, stop))
        traffic.start()
        cleanup.callback(traffic.join)
        cleanup.callback(stop.set)
        browser, bare = cleanup.enter_context(chromium()), make()
        for look in ("desktop", "phone"):
            tab = Tab(browser, bare, **LOOKS[look])
            take(tab, folder, f"{look}-empty", PAGES)
            tab.context.close()
        time.sleep(options.seconds)
        tabs = {look: take_busy(browser, hub, folder, look) for look in LOOKS}
        for number in range(200):
            with contextlib.ExitStack() as visit:
                (visit if number % 29 == 0 else cleanup).enter_context(world.visitor(hub, f"plant-{number:03}"))
        hub.rewrite(world.HUB.replace("queues:\n  readings", "qeues:\n  readings"))
        hub.http("POST", "/v1/reload")
        for look, tab in tabs.items():
            take(tab, folder, f"{look}-crowd", ["sites", "routes", "overview"])
        stop.set()
        traffic.join()
        hub.kill()
        for look, tab in tabs.items():
            tab.page.locator(".lost").wait_for()
            tab.page.screenshot(path=folder / f"{look}-lost.png")


if __name__ == "__main__":
    main()
