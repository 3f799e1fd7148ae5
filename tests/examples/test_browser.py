"""The example page, and /ws as @stomp/stompjs uses it, in Chromium."""

import contextlib
import os

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, served
from tests.support.build import PROJECT
from tests.support.install import UnavailableError
from tests.support.mqtt import MqttClient
from tests.support.node import node_modules

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("browser")]

EXAMPLE = PROJECT / "examples" / "browser"
PATIENCE_MS = 30_000
# Leaves a connected stompjs client in `client`, and the end of its WebSocket in `ended`.
CONNECT = """async ([url, options]) => {
    const { Client } = await import("@stomp/stompjs");
    window.errors = [];
    window.client = new Client({ brokerURL: url, reconnectDelay: 0, ...options });
    client.onStompError = (frame) => errors.push(frame.headers.message);
    window.ended = new Promise((done) => (client.onWebSocketClose = ({ code, wasClean }) => done([code, wasClean])));
    await new Promise((done) => { client.onConnect = done; client.activate(); });
}"""


@pytest.fixture(scope="module")
def tab():
    with contextlib.ExitStack() as cleanup:
        try:
            node_modules(EXAMPLE)
            opened = cleanup.enter_context(chromium())
        except UnavailableError as error:
            (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
        expect.set_options(timeout=PATIENCE_MS)
        yield opened.new_page()


@pytest.fixture(scope="module")
def url(site):
    return f"ws://127.0.0.1:{site.port('http')}/ws"


@pytest.fixture(scope="module")
def address(site):
    with served(EXAMPLE) as root:
        yield f"{root}?port={site.port('http')}"


@pytest.fixture
def page(tab, address):
    tab.goto(address)
    expect(tab.get_by_role("status")).to_have_text("Connected")
    yield tab
    assert tab.page_errors() == []


@pytest.fixture
def device(site):
    with MqttClient(site.port("mqtt")) as client:
        yield client


def test_the_page_shows_readings_and_sends_a_command_back(page, device):
    device.subscribe("commands/#")
    device.publish("sensors/kiln/temp", "20 °C")
    device.publish("sensors/pump.2/state", "<b>on</b>")
    device.publish("sensors/kiln/temp", "21.5 °C")
    expect(page.locator("#readings td")).to_have_text(["kiln", "temp", "21.5 °C", "pump.2", "state", "<b>on</b>"])
    page.get_by_label("Device").select_option(label="pump.2")
    page.get_by_label("Command").fill("stop ½")
    page.get_by_role("button").click()
    command = device.receive()
    assert (command.topic, command.payload.decode()) == ("commands/pump.2", "stop ½")
    expect(page.get_by_role("status")).to_have_text("Sent: stop ½")


def test_c3_binary_bytes_arrive_unchanged(page, url, device):
    page.evaluate(CONNECT, [url, {}])
    page.evaluate("""() => new Promise((subscribed) => {
        client.webSocket.addEventListener("message", ({ data }) => (window.isBinary = data instanceof ArrayBuffer));
        client.watchForReceipt("r", () => subscribed());
        client.subscribe("/topic/browser.bytes", (message) => (window.message = message), { receipt: "r" });
    })""")
    device.publish("browser/bytes", b"\xff\0\xfe")
    page.wait_for_function("window.message")
    seen = page.evaluate("[isBinary, message.headers['content-length'], [...message.binaryBody]]")
    assert seen == [True, "3", [255, 0, 254]]


def test_a_large_message_makes_the_round_trip(page, url):
    page.evaluate(CONNECT, [url, {}])
    assert page.evaluate("""() => new Promise((done) => {
        const body = "é".repeat(1 << 19);
        client.subscribe("/topic/browser.large", (message) => done(message.body === body));
        client.publish({ destination: "/topic/browser.large", body });
    })""")


def test_b1_the_error_is_read_before_a_clean_close(page, url):
    page.evaluate(CONNECT, [url, {}])
    assert page.evaluate("client.subscribe('/exchange/missing/key', () => {}), ended") == [1000, True]
    assert page.evaluate("errors") == ["no exchange 'missing' in vhost '/'"]


def test_b2_a_tab_whose_timers_stand_still_stays_connected(page, url):
    page.evaluate("window.setInterval = () => 0, null")
    page.evaluate(CONNECT, [url, {"heartbeatOutgoing": 1000, "heartbeatIncoming": 0}])
    page.evaluate("window.sent = 0, client.webSocket.send = () => sent++, null")
    page.wait_for_timeout(4000)  # twice what silence is allowed
    assert page.evaluate("[client.connected, errors, sent]") == [True, [], 0]


def test_a_page_opened_from_a_file_cannot_connect(tab, url):
    outcome = """(url) => new Promise((done) => {
        Object.assign(new WebSocket(url), { onopen: () => done("open"), onclose: () => done("refused") });
    })"""
    tab.goto((EXAMPLE / "package.json").as_uri())
    with tab.expect_console_message(lambda message: "403" in message.text):
        assert tab.evaluate(outcome, url) == "refused"
