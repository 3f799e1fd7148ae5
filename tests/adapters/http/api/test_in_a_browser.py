"""The origin policy and the docs page in real Chromium. A probe, under a made-up name, stands in for a foreign page."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.adapters.http.api.clients import bodies, drain, publish
from tests.support.install import UnavailableError, debian_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Every `.test` name leads to loopback, as it would after DNS rebinding, and no other name leads anywhere.
NAMES = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
FETCH = "([url, options]) => fetch(url, options).then(response => response.status, () => 'blocked')"
PATIENCE = 30_000


@pytest.fixture(scope="module")
def browser():
    try:
        program = debian_program("chromium-headless-shell")
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server", NAMES])


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_a_foreign_page_can_neither_publish_nor_pull(web, page, queue):
    publish(web, f"/v1/queues/{queue}", b"ours")
    url = f"http://127.0.0.1:{web.port('http')}/v1/queues/{queue}"
    page.goto(f"http://foreign.test:{web.port('cors')}/healthz")
    # The browser sends these without asking first, so only the site can stop them.
    for target, referrer in ((url, ""), (url, "no-referrer"), (f"{url}/pull", "")):
        page.evaluate(FETCH, [target, {"method": "POST", "mode": "no-cors", "referrerPolicy": referrer}])
    assert page.evaluate(FETCH, [url, {"method": "POST", "headers": {"X-Header-A": "b"}}]) == "blocked"
    page.set_content(f'<form method="post" action="{url}"><button>go</button></form>')
    with page.expect_response(url) as answer:
        page.click("button")
    assert answer.value.status == 403
    assert [(m["body"], m["deliveries"]) for m in drain(web, queue)] == [("ours", 1)]


def test_a_rebound_name_can_neither_publish_nor_manage(web, page, queue):
    page.goto(f"http://rebound.test:{web.port('http')}/healthz")
    assert page.evaluate(FETCH, [f"/v1/queues/{queue}", {"method": "POST", "body": "x"}]) == 403
    assert page.evaluate(FETCH, ["/v1/links", {}]) == 403
    assert drain(web, queue) == []


def test_a_listed_origin_listens_and_publishes(web, page, queue):
    page.goto(f"http://friend.test:{web.port('http')}/healthz")
    script = """url => new Promise((resolve, reject) => {
        const events = new EventSource(url + "/%23");
        const options = {method: "POST", body: "grüße", headers: {"X-Header-From": "é"}};
        events.onopen = () => fetch(url, options).catch(reject);
        events.onmessage = event => resolve(JSON.parse(event.data));
        events.onerror = reject;
    })"""
    message = page.evaluate(script, f"http://127.0.0.1:{web.port('cors')}/v1/topics/{queue}")
    assert (message["body"], message["headers"]) == ("grüße", {"from": "é"})


def test_the_docs_page_works_with_nothing_from_outside(closed, page):
    asked, complaints, base = [], [], f"http://127.0.0.1:{closed.port('http')}/"
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", complaints.append)
    page.goto(base + "docs")
    page.get_by_label("user").fill("ann")
    page.get_by_label("password").fill("pä:ss")

    def send(operation, name, value, body=None):
        section = page.locator(f"#{operation}")
        section.locator("summary").click()
        section.get_by_label(name, exact=True).fill(value)
        if body:
            section.locator("textarea").fill(body)
        section.get_by_role("button").click()
        return section.locator("pre")

    events = send("subscribe_to_topics", "topic", "docs/#")
    expect(events).to_contain_text("200 OK", timeout=PATIENCE)
    expect(send("publish_to_topic", "topic", "docs/a", "<b>hi</b>")).to_contain_text('"routed":true', timeout=PATIENCE)
    expect(events).to_contain_text('"body":"<b>hi</b>"', timeout=PATIENCE)
    expect(send("publish_to_queue", "queue", "bobs")).to_contain_text("202", timeout=PATIENCE)
    assert bodies(drain(closed, "bobs", auth=("bob", "bobs"))) == ["hello"]
    assert (complaints, [url for url in asked if not url.startswith(base)]) == ([], [])


def test_an_event_source_gets_each_message_of_a_stream_once_across_restarts(make_site, page):
    site = make_site("streams: {log: {}}", ("http",))
    publish(site, "/v1/streams/log", "before")
    page.goto(f"http://127.0.0.1:{site.port('http')}/healthz")
    page.evaluate("""() => new Promise(resolve => {
        window.seen = [];
        window.events = new EventSource("/v1/streams/log");
        events.onmessage = event => seen.push(JSON.parse(event.data).body);
        events.onopen = resolve;
    })""")
    # The first restart comes before any message, when only the opening id holds the place. It is no kill, since
    # `onopen` comes before that id, and Chromium discards what it has not yet read of a response that breaks off.
    for count, hard in ((2, False), (4, True)):
        site.restart(hard)
        publish(site, "/v1/streams/log", str(count - 1))
        publish(site, "/v1/streams/log", str(count))
        page.wait_for_function("count => seen.length >= count", arg=count, timeout=PATIENCE)
    assert page.evaluate("seen") == ["1", "2", "3", "4"]
