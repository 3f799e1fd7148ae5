"""What a change of users, by a reload or through the API, does to those who are connected; and what a restart keeps."""

import pytest

from broker.model.errors import Refused
from broker.model.identity import Credentials
from gateway.auth.authenticator import Authenticator
from gateway.auth.errors import BadSetting
from gateway.auth.identity import LoginMethod, unjudged
from gateway.routes import loader
from gateway.routes.password_hashes import PasswordHash, make_hash
from tests.gateway.admin.rabbitmq_api.support import ADMIN, Api, rabbit_hash
from tests.gateway.auth.test_tokens import ISSUER, public_pem, token
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, TOPICS, Denied, unique
from tests.system.access.conftest import PROTOCOLS, users

LISTENERS = ("amqp", "mqtt", "mqtt-qos0", "stomp", "nats", "http", "link")
OPERATOR = {"admin": "role: admin"}


@pytest.fixture(scope="module")
def changing(make_module_site):
    return make_module_site(users(OPERATOR), PROTOCOLS, auth=ADMIN)


def reload(site, routes):
    site.rewrite(routes)
    response = site.http("POST", "/v1/reload")
    assert response.status == 200, response.body


def listening(at, site, user, pattern, protocols=LISTENERS):
    clients = {protocol: at(site, protocol, user) for protocol in protocols}
    for client in clients.values():
        client.listen(TOPICS, pattern)
    return clients


def assert_thrown_out(clients, why):
    for protocol, client in clients.items():
        if protocol.startswith("mqtt"):
            assert client.client.wait_for_end() == 0x87
        else:
            with pytest.raises(Denied, match="Authentication Revoked" if protocol == "nats" else why):
                client.hear()


def test_a_reload_disconnects_only_those_whose_login_is_gone(changing, at):
    reload(changing, users(OPERATOR | {"gone": "", "changed": "", "same": ""}))
    gone, changed, same = (listening(at, changing, user, "news") for user in ("gone", "changed", "same"))
    reload(changing, users(OPERATOR | {"same": "", "new": ""}) + "  changed: {password: other}\n")
    Api(changing).publish("/", TOPICS, "news", "after")
    assert_thrown_out(gone, "the user has been removed")
    assert_thrown_out(changed, "password has changed")
    assert [client.hear().body for client in same.values()] == [b"after"] * len(LISTENERS)
    at(changing, "amqp", "changed", password="other")
    at(changing, "amqp", "new")


def test_the_api_disconnects_them_too(api, at):
    removed, changed, locked_out, key = api.user(), api.user(), api.user(), unique()
    clients = [listening(at, api.site, user, key, ("amqp", "mqtt", "http")) for user in (removed, changed, locked_out)]
    api.ok("PUT", f"users/{changed}", {"password": PASSWORD, "tags": "monitoring"})  # the same one
    api.publish("/", TOPICS, key, "still here")
    assert {client.hear().body for group in clients for client in group.values()} == {b"still here"}
    api.ok("DELETE", f"users/{removed}")
    api.ok("PUT", f"users/{changed}", {"password_hash": rabbit_hash("other")})
    api.ok("DELETE", f"permissions/%2F/{locked_out}")
    for group, why in zip(clients, ("removed", "password has changed", "access to vhost"), strict=True):
        assert_thrown_out(group, why)


def test_a_removed_user_gives_back_its_lease_and_loses_its_stored_session(changing, at):
    api, routes = Api(changing), "queues: {jobs: {}}\n"
    reload(changing, routes + users(OPERATOR | {"dev": "", "other": ""}))
    api.publish("/", "amq.default", "jobs")
    assert at(changing, "http", "dev").post("/v1/queues/jobs/pull", "&lease=3600")["lease"]
    for user, client_id in (("dev", "away"), ("dev", "here"), ("other", "away")):
        device = at(changing, "mqtt", user, client_id=client_id, clean=False)
        device.listen(TOPICS, "a")
        if client_id == "away":
            device.close()
    reload(changing, routes + users(OPERATOR | {"other": ""}))
    assert api.get("queues/%2F/jobs")["messages_ready"] == 1
    assert api.get("queues?name=amq.mqtt.&columns=name") == [{"name": "amq.mqtt.other/away"}]


def test_new_rights_reach_live_sessions(changing, at):
    def give(rights):
        reload(changing, users(OPERATOR | {"ann": rights}))

    api, clients_only = Api(changing), [protocol for protocol in LISTENERS if protocol != "link"]
    give("")
    losers, keepers = listening(at, changing, "ann", "b.#"), listening(at, changing, "ann", "a.#", clients_only)
    give('subscribe: {key: "a.#"}')
    api.publish("/", TOPICS, "b.1", "closed")
    api.publish("/", TOPICS, "a.1", "open")
    assert_thrown_out(losers, "rights have changed")
    assert [client.hear().body for client in keepers.values()] == [b"open"] * len(keepers)
    with pytest.raises(Denied):
        keepers["amqp"].publish(TOPICS, "c")

    narrowed = listening(at, changing, "ann", "#", ("mqtt", "mqtt-qos0"))
    give('subscribe: {key: ["a.#", "c"]}, publish: {key: c}, stamp: true')
    keepers["amqp"].publish(TOPICS, "c", b"granted")
    for client in narrowed.values():
        heard = client.hear()
        assert (heard.body, "ann" in heard.headers.values()) == (b"granted", True)


def test_new_rates_reach_live_sessions(changing, at):
    api, key = Api(changing), unique()
    reload(changing, users(OPERATOR | {"bob": ""}))
    clients = listening(at, changing, "bob", key, ("nats",))
    sender = at(changing, "amqp", "bob")
    reload(changing, users(OPERATOR | {"bob": "rate: {deliver: 1/h}"}))
    for payload in "123":
        api.publish("/", TOPICS, key, payload)
    nats = clients["nats"]
    assert nats.hear().body == b"1"
    nats.publish(TOPICS, "elsewhere")  # a round trip, which would bring the others
    assert nats._heard == []
    api.ok("PUT", f"queues/%2F/{key}")
    for payload in "45":
        sender.publish("", key, payload.encode())
    sender.consume(key)
    assert api.get(f"queues/%2F/{key}")["messages_ready"] == 2
    reload(changing, users(OPERATOR | {"bob": ""}))
    assert [nats.hear().body for _ in "23"] == [b"2", b"3"]
    assert [sender.hear().body for _ in "45"] == [b"4", b"5"]


def test_a_lifted_rate_ends_a_publishers_wait(changing, at):
    api, queue = Api(changing), unique()
    api.ok("PUT", f"queues/%2F/{queue}")
    reload(changing, users(OPERATOR | {"cy": ""}))
    sender = at(changing, "stomp", "cy")
    reload(changing, users(OPERATOR | {"cy": "rate: {publish: 1/h}"}))
    sender.raw.write(f"SEND\ndestination:/amq/queue/{queue}\n\n\0" * 3)
    assert wait_until(lambda: api.get(f"queues/%2F/{queue}")["messages"]) == 1
    reload(changing, users(OPERATOR | {"cy": ""}))
    wait_until(lambda: api.get(f"queues/%2F/{queue}")["messages"] == 3)


def test_a_directorys_people_follow_their_groups_and_a_certificate_its_setting(tmp_path):
    def routes(groups, certificate):
        ldap = f"ldap: {{url: 'ldaps://127.0.0.1', user_base: 'dc=a', groups: {{{groups}}}}}"
        lenders = users({"admin": "role: admin, certificate: true", "staff": "certificate: true"})
        return loaded(tmp_path, f"{lenders}auth: {{{ldap}, certificate: {certificate}}}")

    authenticator = Authenticator(routes("'cn=ops': admin", "{otherwise: admin}"))
    logins = [unjudged("ann", LoginMethod.DIRECTORY, ("cn=ops",)), unjudged("device", LoginMethod.CERTIFICATE, False)]
    assert [authenticator.review(who).may_administer for who in logins] == [True, True]
    authenticator.prepare(routes("'cn=ops': staff", "{otherwise: staff}"))()
    assert [authenticator.review(who).may_administer for who in logins] == [False, False]
    authenticator.prepare(routes("'cn=others': staff", "true"))()
    for who in logins:
        with pytest.raises(Refused):
            authenticator.review(who)


def test_an_open_site_with_stored_users_and_its_closing(make_site, at):
    site = make_site("", PROTOCOLS)
    api = Api(site)
    user = api.user(read=r"^amq\.topic$", write="")
    assert "the site stays open" in site.log()
    with pytest.raises(Denied):
        at(site, "amqp", user, password="wrong")
    with pytest.raises(Denied):
        at(site, "amqp", user).publish(TOPICS, "a")
    strangers, known = listening(at, site, "anyone", "a"), listening(at, site, user, "a", ("amqp",))
    reload(site, users(OPERATOR))
    Api(site, ADMIN).publish("/", TOPICS, "a", "closed")
    assert_thrown_out(strangers, "now needs a user name")
    assert known["amqp"].hear().body == b"closed"
    api.refusal(401, "GET", "overview")


def test_what_was_answered_survives_a_crash_and_reloads(make_site, at):
    site = make_site(users(OPERATOR), auth=ADMIN)
    api = Api(site)
    vhost, doomed = api.vhost(), api.vhost()
    user, removed = api.user(vhost, write="^x$"), api.user(vhost)
    api.ok("PUT", f"topic-permissions/{vhost}/{user}", {"exchange": "x", "write": "^a", "read": ""})
    api.ok("PUT", f"exchanges/{vhost}/x", {"type": "topic", "durable": True})
    for where in (vhost, doomed):
        api.ok("PUT", f"queues/{where}/q", {"durable": True})
    api.ok("POST", f"bindings/{vhost}/e/x/q/q", {"routing_key": "#"})
    api.ok("DELETE", f"users/{removed}")
    api.ok("DELETE", f"vhosts/{doomed}")
    before = api.get("definitions")
    api.publish(vhost, "x", "a", "kept", delivery_mode=2)
    site.restart(hard=True)
    reload(site, users(OPERATOR | {"new": ""}))
    assert api.get("definitions") == before
    client = at(site, "amqp", user, vhost)
    client.consume("q")
    assert client.hear().body == b"kept"
    with pytest.raises(Denied):
        at(site, "amqp", user, vhost).publish("x", "b")

    reload(site, users(OPERATOR) + f"  {user}: {{password: files}}\n")
    assert_thrown_out({"amqp": client}, "password has changed")
    reload(site, users(OPERATOR))
    api.refusal(404, "GET", f"users/{user}")


def loaded(folder, text):
    (folder / "routes.yaml").write_text(text)
    return loader.load(folder / "routes.yaml")


async def test_only_a_changed_password_is_checked_again(tmp_path, monkeypatch):
    slow, checks, matches = make_hash(b"old"), [], PasswordHash.matches
    monkeypatch.setattr(PasswordHash, "matches", lambda self, given: checks.append(given) or matches(self, given))
    authenticator = Authenticator(loaded(tmp_path, f"users: {{ann: {{password_hash: {slow}}}}}"))
    who = await authenticator.identify(Credentials("ann", b"old"))
    both = f"[{slow}, '{rabbit_hash('new')}']"
    authenticator.prepare(
        loaded(tmp_path, f"users: {{ann: {{password_hash: {slow}, role: admin}}, bob: {{password: b}}}}")
    )()
    assert (await authenticator.identify(Credentials("ann", b"old"))).may_administer
    assert checks == [b"old"]
    authenticator.prepare(loaded(tmp_path, f"users: {{ann: {{password_hash: {both}}}}}"))()
    assert authenticator.review(who) == who
    authenticator.prepare(loaded(tmp_path, f"users: {{ann: {{password_hash: '{rabbit_hash('new')}'}}}}"))()
    with pytest.raises(Refused, match="password has changed"):
        authenticator.review(who)
    with pytest.raises(Refused, match="wrong user name or password"):
        await authenticator.identify(Credentials("ann", b"old"))


async def test_a_token_follows_its_settings_and_a_bad_setting_changes_nothing(tmp_path):
    def routes(more="", audience="dock", keys="key.pem"):
        return loaded(tmp_path, f'{more}\nauth: {{oauth2: {{issuer: "{ISSUER}", audience: {audience}, keys: {keys}}}}}')

    (tmp_path / "key.pem").write_bytes(public_pem("ES256"))
    (tmp_path / "bad.pem").write_text("no key")
    authenticator = Authenticator(routes())
    who = await authenticator.identify(Credentials(None, token(scope="dock.read:*/* dock.tag:administrator").encode()))
    assert (who.vhosts, who.may_administer) == (("/",), True)
    with pytest.raises(BadSetting):
        authenticator.prepare(routes(audience="another", keys="bad.pem"))
    prepared = authenticator.prepare(routes("vhosts: {v: }"))
    assert authenticator.review(who) == who
    prepared()
    assert authenticator.review(who).vhosts == ("/", "v")
    for changed in (routes(audience="another"), routes("users: {app: {password: p}}")):
        authenticator.prepare(changed)()
        with pytest.raises(Refused):
            authenticator.review(who)
