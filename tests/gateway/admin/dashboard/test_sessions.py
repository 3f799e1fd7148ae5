"""The dashboard's own routes, without a browser."""

import pytest

from gateway.auth import dashboard_sessions
from gateway.auth.dashboard_sessions import PROOF_HEADER
from tests.gateway.auth.test_tokens import ISSUER, key_set, token
from tests.support import amqp
from tests.support.web import request

USERS = """
store: memory
queues: {jobs: , payroll: }
streams: {audit: {max_length: 3}}
users:
  ada: {password: a, role: admin}
  ned: {password: n, role: admin, read: jobs}
  mo: {password: m, role: monitor}
"""
NOBODY = {PROOF_HEADER: "none"}
CHANGES = [
    ("GET", "/dashboard/peek?queue=jobs"),
    ("GET", "/dashboard/peek-stream?stream=audit"),
    ("GET", "/v1/parked/messages/1?queue=jobs"),
    ("POST", "/v1/parked/replay"),
    ("POST", "/v1/parked/drop"),
    ("POST", "/v1/links/x/pause"),
    ("POST", "/v1/reload"),
    ("PUT", "/api/queues/%2F/new"),
    ("PUT", "/api/exchanges/%2F/new"),
    ("DELETE", "/api/queues/%2F/jobs/contents"),
    ("DELETE", "/api/connections/x"),
    ("POST", "/api/bindings/%2F/e/amq.topic/q/jobs"),
    ("POST", "/api/exchanges/%2F/amq.topic/publish"),
]


@pytest.fixture(scope="module")
def closed(make_module_site):
    return make_module_site(USERS, auth=("ada", "a"))


def ask(site, method, path, headers, body=None):
    return request(site.port("http"), method, path, body, headers)


def log_in(site, user, password=None):
    """The headers that the dashboard would send from then on."""
    response = ask(site, "POST", "/dashboard/session", NOBODY, {"user": user, "password": password or user[0]})
    assert response.status == 200, response.body
    return {"Cookie": response.headers["Set-Cookie"].partition(";")[0], PROOF_HEADER: response.json()["proof"]}


def status_for(site, headers):
    return ask(site, "GET", "/v1/status", headers).status


def apply(site, routes):
    site.rewrite(routes)
    assert site.http("POST", "/v1/reload").status == 200


def test_a_session_needs_its_cookie_and_its_proof_and_this_origin(closed):
    mine, other = log_in(closed, "ada"), log_in(closed, "mo")
    assert status_for(closed, mine) == 200
    assert status_for(closed, {"Cookie": mine["Cookie"]}) == 401
    assert status_for(closed, {PROOF_HEADER: mine[PROOF_HEADER]}) == 401
    assert status_for(closed, {**mine, PROOF_HEADER: other[PROOF_HEADER]}) == 401
    assert status_for(closed, {**mine, "Origin": "http://127.0.0.1:1"}) == 403
    assert ask(closed, "POST", "/v1/queues/jobs", mine, b"x").status == 401  # it is for the admin routes only
    assert ask(closed, "POST", "/dashboard/session", {}, {"user": "ada", "password": "a"}).status == 403
    assert ask(closed, "DELETE", "/dashboard/session", mine).status == 200
    assert (status_for(closed, mine), status_for(closed, other)) == (401, 200)


@pytest.mark.parametrize(("scheme", "is_secure"), [("http", False), ("https", True)])
def test_the_cookie_is_hidden_from_scripts_and_other_sites(closed, scheme, is_secure):
    headers = {**NOBODY, "Origin": f"{scheme}://127.0.0.1:{closed.port('http')}"}
    response = ask(closed, "POST", "/dashboard/session", headers, {"user": "mo", "password": "m"})
    flags = response.headers["Set-Cookie"].split("; ")
    assert ("HttpOnly" in flags, "SameSite=strict" in flags, "Secure" in flags) == (True, True, is_secure)


def test_no_refusal_makes_the_browser_ask_for_a_password(closed):
    refusals = [ask(closed, "GET", path, NOBODY) for path in ("/v1/status", "/api/queues", "/dashboard/history")]
    refusals.append(ask(closed, "POST", "/dashboard/session", NOBODY, {"user": "nobody", "password": "x"}))
    assert {(each.status, each.headers["WWW-Authenticate"].split()[0]) for each in refusals} == {(401, "Bearer")}


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b'{"user": 1}', 400), (b'{"user": "\xff", "password": ""}', 400), (b" " * 70_000, 413)],
    ids=["empty", "mistyped", "not UTF-8", "long"],
)
def test_a_malformed_login_is_refused(closed, body, status):
    assert ask(closed, "POST", "/dashboard/session", NOBODY, body).status == status


def test_the_site_refuses_a_monitor_all_that_the_pages_hide(closed):
    monitor = log_in(closed, "mo")
    for method, path in CHANGES:
        response = ask(closed, method, path, monitor, None if method == "GET" else {})
        assert (response.status in (401, 403), b"mo" in response.body) == (True, True), (path, response.body)
    assert status_for(closed, monitor) == 200


def test_peek_keeps_to_an_admins_grants(closed):
    amqp.publish(closed, "jobs", [b"one"])
    narrow = log_in(closed, "ned")
    assert ask(closed, "GET", "/dashboard/peek?queue=jobs", narrow).json()["messages"][0]["message"]["body"] == "one"
    assert ask(closed, "GET", "/dashboard/peek?queue=payroll", narrow).status == 403
    assert ask(closed, "GET", "/dashboard/peek?queue=jobs&count=101", narrow).status == 400
    assert ask(closed, "GET", "/dashboard/peek-stream?stream=audit", narrow).status == 403


def test_peek_at_a_stream_ends_at_what_retention_left(closed):
    amqp.publish(closed, "audit", [b"1", b"2", b"3", b"4", b"5"])
    admin = log_in(closed, "ada")

    def page(query):
        found = ask(closed, "GET", f"/dashboard/peek-stream?stream=audit&{query}", admin).json()
        return [each["message"]["body"] for each in found["messages"]], found["has_older"]

    assert page("count=2") == page("count=2&before=99") == (["5", "4"], True)
    assert page("before=4") == (["3"], False)
    assert page("before=3") == page("before=1") == ([], False)


@pytest.mark.parametrize("change", [("  mo:", "  max:"), ("password: m", "password: new"), ("monitor", "admin")])
def test_a_session_ends_for_good_when_its_user_changes(closed, change):
    changed, untouched = log_in(closed, "mo"), log_in(closed, "ned")
    apply(closed, USERS.replace(*change))
    apply(closed, USERS)
    assert (status_for(closed, changed), status_for(closed, untouched)) == (401, 200)


def test_one_users_sessions_are_bounded_and_push_out_nobody_elses(closed):
    other = log_in(closed, "ada")
    oldest, *rest = (log_in(closed, "mo") for _ in range(dashboard_sessions.MOST_FOR_A_USER + 1))
    assert [status_for(closed, each) for each in (oldest, rest[0], other)] == [401, 200, 200]


def test_an_anonymous_monitor_needs_no_login_but_may_log_in(closed):
    apply(closed, USERS + "  wall: {role: monitor}\nauth: {anonymous: wall}\n")
    try:
        roles = [
            ask(closed, "GET", "/dashboard/session", who).json()["role"] for who in (NOBODY, log_in(closed, "ada"))
        ]
    finally:
        apply(closed, USERS)
    assert roles == ["monitor", "admin"]


def test_a_token_and_a_stored_user_log_in_too(closed):
    (closed.folder / "keys.json").write_text(key_set("ES256"))
    apply(closed, USERS + f"auth: {{oauth2: {{issuer: '{ISSUER}', audience: dock, keys: keys.json}}}}")
    assert closed.http("PUT", "/api/users/sam", {"password": "s", "tags": "monitoring"}).status == 201
    visitors = [log_in(closed, "", token(scope="dock.tag:monitoring")), log_in(closed, "sam")]
    assert [status_for(closed, each) for each in visitors] == [200, 200]
    apply(closed, USERS)
    assert closed.http("DELETE", "/api/users/sam").status == 204
    assert [status_for(closed, each) for each in visitors] == [401, 401]


def test_files_come_with_a_strict_policy_and_only_from_their_folder(closed):
    page = ask(closed, "GET", "/", {})
    policy = page.headers["Content-Security-Policy"]
    assert ("default-src 'none'" in policy, "frame-ancestors 'none'" in policy, "unsafe" in policy) == (
        True,
        True,
        False,
    )
    assert ask(closed, "GET", "/", {"If-None-Match": page.headers["ETag"]}).status == 304
    assert ask(closed, "GET", "/dashboard/static/../api.py", {}).status == 404
