"""The origin policy, by the headers that a browser would send."""

import pytest

from tests.adapters.http.api.clients import PAGE, assert_error, connect, drain, head
from tests.support.web import request


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.test"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Origin": PAGE},  # listed, but on the other listener
        {"Host": "rebound.test"},
        {"Host": "rebound.test:80", "Origin": "http://rebound.test:80"},
        {"Host": "localhost.rebound.test"},
        {"Host": "127.0.0.1.rebound.test"},
        {"Host": "[::1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
    ids=str,
)
def test_a_foreign_page_can_only_reach_the_probes(web, headers):
    for route in ("POST /v1/queues/once", "POST /v1/queues/once/pull", "GET /v1/topics/a", "GET /v1/links"):
        response = web.http(*route.split(), headers=headers)
        assert (response.status, response.json()["code"]) == (403, "origin")
        assert "Access-Control-Allow-Origin" not in response.headers
    assert drain(web, "once") == []
    assert [web.http("GET", path, headers=headers).status for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.2:1", "[::1]:80", "app.localhost"])
def test_the_sites_own_pages_may_use_it_under_any_loopback_name(web, host):
    assert web.http("POST", "/v1/topics/a", headers={"Host": host, "Origin": f"http://{host.lower()}"}).status == 202


def test_a_link_from_another_site_opens_the_docs(web):
    assert (
        web.http("GET", "/docs", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status == 200
    )


def test_a_listed_origin_gets_cors_also_on_errors(web):
    def ask(method, path, **headers):
        return request(web.port("cors"), method, path, None, {"Origin": PAGE} | headers)

    wish = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-header-a"}
    preflight = ask("OPTIONS", "/v1/topics/a", **wish)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-header-a"
    answers = [preflight, ask("POST", "/v1/topics/a"), ask("POST", "/v1/queues/nope")]
    assert [answer.status for answer in answers] == [200, 202, 404]
    assert {answer.headers["Access-Control-Allow-Origin"] for answer in answers} == {PAGE}
    assert ask("POST", "/v1/topics/a", Host="app.example.com").status == 202  # as a proxy would pass it on
    assert ask("POST", "/v1/topics/a", Origin=PAGE + ".elsewhere.test").status == 403


def test_a_closed_site_takes_any_host_but_no_foreign_page(closed):
    headers = {"Host": "gateway.example.com", "Origin": "https://gateway.example.com"}
    assert closed.http("POST", "/v1/topics/a", headers=headers, auth=("bob", "bobs")).status == 202
    foreign = closed.http("POST", "/v1/topics/a", headers={"Origin": PAGE}, auth=("bob", "bobs"))
    assert_error(foreign, 403, "origin", "`origins`")


@pytest.mark.parametrize(("path", "status"), [("/link", b"101"), ("/ws", b"403")])
def test_only_links_may_open_a_websocket_under_any_host(web, path, status):
    offer = (
        "Upgrade: websocket",
        "Connection: Upgrade",
        "Sec-WebSocket-Version: 13",
        f"Sec-WebSocket-Key: {'A' * 22}==",
    )
    data = head(path, *offer, method="GET").replace(b"localhost", b"hq.example.com")
    with connect(web, data) as sock:
        assert sock.recv(100).split()[1] == status
