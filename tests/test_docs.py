"""The manual's links lead somewhere, and the README's route files do what it says."""

import re
from pathlib import Path

import pytest

from tests.support import amqp
from tests.support.mqtt import MqttClient

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readmes_two_sites_carry_a_reading(make_site):
    plant, hq = re.findall(r"(?s)```yaml\n(.*?)```", PAGES[0].read_text())
    passwords = {"PLANT_PASSWORD": "plant", "ANALYTICS_PASSWORD": "reader"}
    hq = hq.replace("25672", '"${HTTP_PORT}"').replace("5672", '"${AMQP_PORT}"')
    hq = make_site(hq, env=passwords, auth=("analytics", "reader"))
    plant = make_site(plant.replace("25672", str(hq.port("http"))).replace("1883", '"${MQTT_PORT}"'), env=passwords)
    with MqttClient(plant.port("mqtt")) as device:
        device.publish("sensors/boiler/temp", b"21.5")
    assert amqp.bodies_of(amqp.take(hq, "readings", 1)) == [b"21.5"]
