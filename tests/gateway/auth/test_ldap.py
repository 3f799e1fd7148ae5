"""Logins against a real OpenLDAP."""

import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.auth.clients import (
    SEEN,
    WATCHER,
    WATCHER_ENTRY,
    WAYS,
    Refused,
    link_in,
    listen,
    publish,
    stamp_on,
    taken_for,
)
from tests.gateway.auth.conftest import installed
from tests.support.certificates import Authority
from tests.support.ldap import BASE, OpenLdap
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ODD = "o(d)d*, +é"
PEOPLE = {"ann": "ann", "bob": "bob", "cy": "cy", "dee": "dee", "watcher": "watcher", ODD: r"o(d)d*\2C \2Bé"}
DN = {name: f"uid={escaped},ou=people,{BASE}" for name, escaped in PEOPLE.items()}
ENTRIES = "\n".join(
    [
        f"dn: ou=people,{BASE}\nobjectClass: organizationalUnit\nou: people\n",
        f"dn: cn=service,{BASE}\nobjectClass: person\ncn: service\nsn: s\nuserPassword: service-secret\n",
        *(f"dn: {DN[n]}\nobjectClass: inetOrgPerson\nuid: {n}\ncn: c\nsn: s\nuserPassword: secret-{n}\n" for n in DN),
        f"dn: cn=senders,{BASE}\nobjectClass: groupOfNames\ncn: senders\n"
        + "".join(f"member: {DN[name]}\n" for name in ("ann", "bob", "watcher", ODD)),
        f"dn: cn=loggers,{BASE}\nobjectClass: posixGroup\ncn: loggers\ngidNumber: 1\nmemberUid: bob\n",
        f"dn: ou=branch,{BASE}\nobjectClass: referral\nobjectClass: extensibleObject\nou: branch\n"
        f"ref: ldap://branch.invalid/ou=branch,{BASE}\n",
    ]
)
BY_TEMPLATE = f'user_dn: "uid={{user}},ou=people,{BASE}"'
BY_SEARCH = f'user_base: "{BASE}", bind_dn: "cn=service,{BASE}", bind_password: service-secret'


def routes(settings):
    return f"""
users:
  {WATCHER_ENTRY}
  senders: {{publish: {{key: hello}}, stamp: true}}
  loggers: {{publish: {{key: "logs.{{user}}"}}}}
auth:
  ldap: {{{settings}, groups: {{"cn=senders,{BASE}": senders, "cn=loggers,{BASE}": loggers}}}}
{SEEN}
{listen()}"""


def secure(directory, scheme="ldaps"):
    url = f"{scheme}://127.0.0.1:{directory.port(scheme)}"
    return f"url: '{url}', starttls: {scheme == 'ldap'}, tls: {{ca: {directory.authority.file}}}, timeout: 30s"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with installed(lambda: OpenLdap(tmp_path_factory.mktemp("ldap"), ENTRIES)) as running:
        yield running


@pytest.fixture(scope="module")
def by_template(make_module_site, directory):
    return make_module_site(routes(f"{secure(directory)}, {BY_TEMPLATE}"))


@pytest.fixture(scope="module")
def by_search(make_module_site, directory):
    settings = f"{secure(directory, 'ldap')}, {BY_SEARCH}, user_filter: '(!(uid=dee))', otherwise: loggers, cache: 0s"
    return make_module_site(routes(settings))


@pytest.fixture(params=["by_template", "by_search"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("way", WAYS)
def test_each_protocol(by_search, way):
    assert taken_for(by_search, way, "ann", "secret-ann") == "ann"
    with pytest.raises(Refused):
        publish(by_search, way, "ann", f"wrong over {way}")


def test_a_site_links_in(make_site, by_template):
    link_in(make_site, "bob", f"crossdock://bob:secret-bob@127.0.0.1:{by_template.port('http')}")
    assert stamp_on(by_template, "from bob") == "bob"


def test_the_rights_of_groups_add_up(site):
    publish(site, "http", "bob", "secret-bob", key="logs.bob")
    publish(site, "http", "bob", "secret-bob", key="hello")
    for user, key in (("bob", "logs.ann"), ("ann", "logs.ann")):
        with pytest.raises(Refused, match="403"):
            publish(site, "http", user, f"secret-{user}", key=key)


def test_someone_in_no_group_and_someone_filtered_out(by_template, by_search):
    publish(by_search, "http", "cy", "secret-cy", key="logs.cy")
    for site, user in ((by_template, "cy"), (by_search, "dee")):
        with pytest.raises(Refused, match="401"):
            publish(site, "http", user, f"secret-{user}", key=f"logs.{user}")


def test_a_name_is_text_and_has_the_spelling_of_the_directory(site):
    assert taken_for(site, "http", ODD, f"secret-{ODD}") == ODD
    assert taken_for(site, "http", " BOB", "secret-bob") == "bob"


@pytest.mark.parametrize(
    ("user", "password"),
    [
        ("bob", ""),
        ("bob", "wrong"),
        ("b*", "secret-bob"),
        ("bob)(uid=bob", "secret-bob"),
        (r"\62ob", "secret-bob"),
        ("bob\0", "secret-bob"),
        ("watcher", "secret-watcher"),
        ("Watcher", "secret-watcher"),
    ],
)
def test_what_is_refused(site, user, password):
    with pytest.raises(Refused, match=r"401 .*wrong user name or password"):
        publish(site, "http", user, password)
    assert "secret-" not in site.log()


def test_a_success_is_remembered(by_template, directory):
    before = directory.log().count(" ACCEPT ")
    for _ in range(20):
        publish(by_template, "http", "ann", "secret-ann")
    assert directory.log().count(" ACCEPT ") - before <= 2


@pytest.mark.parametrize("scheme", ["ldaps", "ldap"])
def test_no_password_goes_to_a_directory_that_is_not_trusted(make_site, directory, tmp_path, scheme):
    settings = secure(directory, scheme).replace(str(directory.authority.file), str(Authority(tmp_path, "other").file))
    site, binds = make_site(routes(f"{settings}, {BY_TEMPLATE}")), directory.log().count(" BIND ")
    with pytest.raises(Refused, match="503"):
        publish(site, "http", "ann", "secret-ann")
    assert "its certificate is not trusted" in site.log()
    assert directory.log().count(" BIND ") == binds


def test_a_group_behind_a_referral_is_skipped(make_site, directory):
    elsewhere = f'groups: {{"cn=far,ou=branch,{BASE}": watcher, '
    site = make_site(routes(f"{secure(directory)}, {BY_TEMPLATE}").replace("groups: {", elsewhere))
    for user in ("ann", "bob"):
        assert taken_for(site, "http", user, f"secret-{user}") == user
    assert site.http("GET", "/v1/links", auth=("ann", "secret-ann")).status == 403
    assert site.log().count(f"group 'cn=far,ou=branch,{BASE}' is skipped") == 1


class DemandingTls(OpenLdap):
    SETTINGS = ("security simple_bind=128",)


def test_a_directory_that_demands_tls_is_at_fault_and_not_the_person(make_site, tmp_path):
    with installed(lambda: DemandingTls(tmp_path, ENTRIES)) as directory:
        site = make_site(routes(f"url: '{directory.url}', {BY_TEMPLATE}"))
        with pytest.raises(Refused, match=r"503 .*cannot be checked just now"):
            publish(site, "http", "ann", "secret-ann")
    assert "answers a bind with confidentialityRequired; use `ldaps://` or `starttls: true`" in site.log()


def test_a_silent_directory_holds_up_nobody_else_and_the_next_is_tried(make_site, directory):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as threads:
        urls = [f"ldap://127.0.0.1:{port}" for port in (silent.getsockname()[1], directory.port())]
        site = make_site(routes(f"url: {urls}, timeout: 5m, {BY_TEMPLATE}"))
        login = threads.submit(taken_for, site, "mqtt", "ann", "secret-ann")
        silent.settimeout(30)
        with contextlib.closing(silent.accept()[0]):
            publish(site, "amqp", *WATCHER)
            assert not login.done()
        assert login.result() == "ann"


def test_a_directory_that_never_answers(make_site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site = make_site(routes(f"url: 'ldap://127.0.0.1:{silent.getsockname()[1]}', timeout: 200ms, {BY_TEMPLATE}"))
        with pytest.raises(Refused, match=r"503 .*cannot be checked just now"):
            publish(site, "http", "ann", "secret-ann")
        wait_until(lambda: "no answer in time" in site.log(), show=site.log)


def test_a_group_without_the_role_does_not_widen_an_admin(make_site, directory):
    text = routes(f"{secure(directory)}, {BY_TEMPLATE}")
    text = re.sub(r"senders: \{.*\n.*", "senders: {}\n  loggers: {role: admin, read: seen}", text)
    site, bob = make_site(text), ("bob", "secret-bob")
    assert site.http("DELETE", "/api/queues/%2F/seen/contents", auth=bob).status == 204
    assert site.http("GET", "/v1/backup", auth=bob).status == 403
