"""TLS toward each kind of remote. Sites with TLS listeners play the remotes, and one site dials them all."""

import pytest
from cryptography import x509

from tests.adapters.transport.tls.conftest import USERS
from tests.gateway.auth.clients import WATCHER, listen, stamp_on
from tests.support.wait import wait_until
from tests.support.web import request

# Each with the listener that it dials, and where the shovel puts its messages there.
KINDS = {
    "crossdocks": ("http", "topic: up"),
    "amqps": ("amqp", "topic: up"),
    "mqtts": ("mqtt", "topic: up"),
    "stomps": ("stomp", "destination: /topic/up"),
    "tls": ("nats", "subject: up"),
    "https": ("http", "path: /v1/topics/up"),
}
FAULTS = {
    "wrong-name": "not trusted: IP address mismatch",
    "expired": "not trusted: certificate has expired",
    "unknown-authority": "not trusted: unable to get local issuer certificate",
    "system-authorities": "not trusted: unable to get local issuer certificate",
    # In these two the words depend on the protocol, and on which end speaks first.
    "no-client-certificate": "",
    "in-the-clear": "",
}


@pytest.fixture(scope="module")
def remotes(make_module_site, authority, stranger):
    def serving(issued, more=""):
        users = USERS.replace("stamp: true}", "stamp: true, sites: edge}")
        return make_module_site(users + listen(issued and issued.yaml + more))

    good = serving(authority.issue())
    strict = serving(authority.issue(), f", ca: {authority.file}, verify_client: true")
    return {
        "good": good,
        "system-authorities": good,
        "client-certificate": strict,
        "no-client-certificate": strict,
        "wrong-name": serving(authority.issue(alternatives=[x509.DNSName("other.example.com")])),
        "expired": serving(authority.issue(expired=True)),
        "unknown-authority": serving(stranger.issue()),
        "in-the-clear": serving(""),
    }


@pytest.fixture(scope="module")
def edge(make_module_site, remotes, authority):
    written, shovels = [], []
    for case, site in remotes.items():
        for scheme, (protocol, to) in KINDS.items():
            name, login, tls = f"{scheme}-{case}", "ann:anns-password@", f", tls: {{ca: {authority.file}}}"
            if case == "client-certificate":
                login, tls = "", f", tls: {{ca: {authority.file}, {authority.issue('device-1').yaml}}}"
            elif case == "system-authorities":
                tls = ""
            timeout = ", timeout: 3s" if case == "in-the-clear" else ""
            written.append(f"  {name}: {{url: '{scheme}://{login}127.0.0.1:{site.port(protocol)}'{tls}{timeout}}}\n")
            retry = "retry: {first: 30s}" if case in FAULTS else "retry: {first: 200ms}"
            shovels.append(f"  {name}: {{from: {{queue: {name}}}, to: {{remote: {name}, {to}}}, {retry}}}\n")
    return make_module_site(f"site: edge\nremotes:\n{''.join(written)}shovels:\n{''.join(shovels)}", ("http",))


def send(edge, name):
    wait_until(lambda: edge.http("POST", f"/v1/queues/{name}", name).status in (200, 202))


@pytest.mark.parametrize("scheme", KINDS)
@pytest.mark.parametrize(("case", "user"), [("good", "ann"), ("client-certificate", "device-1")])
def test_a_message_crosses(edge, remotes, scheme, case, user):
    name = f"{scheme}-{case}"
    send(edge, name)
    wait_until(lambda: edge.links()[name]["moved"], show=lambda: edge.links()[name])
    assert stamp_on(remotes[case], name) == user


@pytest.mark.parametrize("scheme", KINDS)
@pytest.mark.parametrize("case", FAULTS)
def test_nothing_crosses_and_the_link_says_why(edge, remotes, scheme, case):
    name = f"{scheme}-{case}"
    send(edge, name)
    assert FAULTS[case] in wait_until(lambda: edge.links()[name]["error"], show=lambda: edge.links()[name])
    link = edge.links()[name]
    assert (link["moved"], link["parked"], link["backlog"]) == (0, 0, 1)
    pull = request(remotes[case].port("plain"), "POST", "/v1/queues/seen/pull?max=1000", auth=WATCHER)
    assert name.encode() not in pull.body
    assert "anns-password" not in edge.log() + link["error"]


def test_a_site_warns_of_its_own_expired_certificate(remotes):
    assert "expired at" in remotes["expired"].log()
    assert "expired at" not in remotes["good"].log()
