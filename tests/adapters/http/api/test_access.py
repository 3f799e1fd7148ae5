"""Logins, vhosts, and what each listener serves."""

import pytest

from tests.adapters.http.api.clients import assert_error, bodies, drain, publish, pull
from tests.support.web import request

ANN, BOB = ("ann", "pä:ss"), ("bob", "bobs")


@pytest.mark.parametrize(
    "route",
    [
        *(f"POST /v1/queues/jobs{verb}" for verb in ("", "/pull", "/ack", "/nack", "/extend")),
        *(f"{method} /v1/{place}" for method in ("GET", "POST") for place in ("topics/a", "exchanges/amq.topic")),
        "GET /v1/links",
        "GET /v1/drops",
    ],
)
def test_a_closed_site_needs_a_login(closed, route):
    response = closed.http(*route.split())
    assert_error(response, 401, "login", "needs a user name")
    assert response.headers["WWW-Authenticate"].startswith("Basic ")
    assert_error(closed.http(*route.split(), auth=("root", "wrong")), 401, "login", "wrong user name or password")


@pytest.mark.parametrize("header", ["Digest abc", "Basic !!!", "Basic é"])
def test_a_broken_login_is_explained_where_one_is_needed(closed, web, header):
    assert_error(closed.http("POST", "/v1/topics/a", headers={"Authorization": header}), 401, "login", "base64")
    publish(web, "/v1/topics/a", headers={"Authorization": header})


def test_admin_routes_need_a_role_and_probes_need_nothing(closed, web):
    assert_error(closed.http("GET", "/v1/links", auth=BOB), 403, "denied", "role")
    assert closed.links(("root", "roots")) == closed.links(("eye", "eyes")) == {}
    assert "over" in web.links()
    assert [closed.http("GET", path).status for path in ("/healthz", "/readyz")] == [200, 200]
    assert_error(closed.http("POST", "/v1/topics/a", auth=("eye", "eyes")), 403, "denied", "'eye'")


def test_the_vhost_comes_from_the_query_the_login_or_the_listener(closed):
    assert closed.http("POST", "/v1/queues/samples", auth=ANN).status == 404
    publish(closed, "/v1/queues/samples?vhost=lab", b"query", auth=ANN)
    publish(closed, "/v1/queues/samples", b"login", auth=("lab:ann", ANN[1]))
    assert request(closed.port("lab"), "POST", "/v1/queues/samples", b"listener", auth=ANN).status == 202
    assert bodies(drain(closed, "samples", auth=("lab:ann", ANN[1]))) == ["query", "login", "listener"]
    assert_error(closed.http("POST", "/v1/queues/samples?vhost=lab", auth=BOB), 403, "denied", "'lab'")


def test_a_lease_is_its_users_own(closed):
    publish(closed, "/v1/queues/bobs", b"x", auth=BOB)
    named = {"lease": pull(closed, "bobs", auth=BOB)["lease"]}
    assert [closed.http("POST", "/v1/queues/bobs/ack", named, auth=who).status for who in (ANN, BOB)] == [410, 200]


def test_a_listener_serves_only_what_it_lists(closed):
    def statuses(listener):
        routes = ("POST /v1/topics/a?vhost=/", "GET /v1/links", "GET /docs", "GET /healthz")
        return [request(closed.port(listener), *route.split(), auth=("root", "roots")).status for route in routes]

    assert statuses("http") == [202, 200, 200, 200]
    assert statuses("lab") == [202, 404, 200, 200]
    assert statuses("links") == [404, 404, 404, 200]
