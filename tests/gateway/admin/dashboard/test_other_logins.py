"""Admins whom a directory or a certificate vouches for."""

from playwright.sync_api import expect

from tests.gateway.admin.dashboard.tab import IN_A_BROWSER
from tests.gateway.auth.conftest import installed
from tests.gateway.auth.test_ldap import BY_TEMPLATE, ENTRIES, secure
from tests.support import amqp
from tests.support.certificates import Authority
from tests.support.ldap import BASE, OpenLdap

pytestmark = IN_A_BROWSER

USERS = "queues: {jobs: }\nusers: {ada: {password: a, role: admin}, operators: {role: admin, certificate: true}}\n"


def purge(tab, site):
    amqp.publish(site, "jobs", [b"stale"])
    tab.open("queue", name="jobs")
    tab.press("Purge")
    tab.answer("Purge")
    assert amqp.depth(site, "jobs") == 0


def test_a_directory_group_gives_its_members_a_role(make_site, make_tab, tmp_path):
    with installed(lambda: OpenLdap(tmp_path / "ldap", ENTRIES)) as directory:
        ldap = f'{secure(directory)}, {BY_TEMPLATE}, groups: {{"cn=senders,{BASE}": operators}}'
        site = make_site(f"{USERS}auth: {{ldap: {{{ldap}}}}}", auth=("ada", "a"))
        tab = make_tab(site)
        tab.allow("status of 401")
        tab.submit_login("cy", "secret-cy")  # who is in no group
        expect(tab.page.get_by_role("alert")).not_to_be_empty()
        expect(tab.main).to_be_hidden()
        tab.submit_login("ann", "secret-ann")
        expect(tab.main).to_be_visible()
        purge(tab, site)


def test_a_client_certificate_needs_no_login_page(make_site, make_tab, tmp_path):
    authority = Authority(tmp_path)
    tls = f"{authority.issue().yaml}, ca: {authority.file}, verify_client: true"
    listen = f'listen: {{amqp: "${{AMQP_PORT}}", http: {{address: "${{HTTP_PORT}}", tls: {{{tls}}}}}}}'
    site = make_site(f"{USERS}auth: {{certificate: true}}\n{listen}", auth=("ada", "a"))
    origin, own = f"https://127.0.0.1:{site.port('http')}", authority.issue("operators")
    certificate = {"origin": origin, "certPath": own.cert, "keyPath": own.key}
    tab = make_tab(site, scheme="https", client_certificates=[certificate], ignore_https_errors=True)
    expect(tab.main).to_be_visible()
    purge(tab, site)
    # The browser shows its certificate whichever page asks.
    amqp.publish(site, "jobs", [b"kept"])
    url = f"{origin}/api/queues/%2F/jobs/contents"
    assert tab.context.request.delete(url, headers={"Origin": "https://elsewhere.example"}).status == 403
    assert amqp.depth(site, "jobs") == 1
