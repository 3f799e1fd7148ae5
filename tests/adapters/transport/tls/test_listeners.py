"""TLS on each listener, and the name in a client's certificate."""

import asyncio
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
from functools import partial

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from typer.testing import CliRunner

from adapters.transport.certificates import ListenerTls, NameField
from adapters.transport.tls import TlsAcceptor
from gateway.cli.commands import make_app
from tests.gateway.auth import clients
from tests.gateway.auth.clients import (
    PROTOCOLS,
    SEEN,
    WATCHER,
    WATCHER_ENTRY,
    WAYS,
    Refused,
    link_in,
    listen,
    publish,
    stomp_socket,
    taken_for,
)
from tests.support.wait import wait_until
from tests.support.web import request

ANN = ("ann", "anns-password")


def greeted(site, protocol):
    connection = socket.create_connection(("127.0.0.1", site.port(protocol)), clients.SECONDS)
    if protocol == "nats":
        assert json.loads(connection.recv(4096).removeprefix(b"INFO"))["tls_required"]
    return connection


def shake_hands(site, protocol, context):
    with greeted(site, protocol) as plain:
        return context.wrap_socket(plain, server_hostname="127.0.0.1")


@pytest.mark.parametrize("way", WAYS)
def test_a_password_under_tls(lenient, authority, way):
    assert taken_for(lenient, way, *ANN, authority.trusting()) == "ann"


@pytest.mark.parametrize("way", WAYS)
def test_the_name_in_a_certificate_logs_in(strict, authority, way):
    assert taken_for(strict, way, tls=authority.trusting(authority.issue("device-1"))) == "device-1"


@pytest.mark.parametrize("way", WAYS)
def test_a_certificate_gives_no_other_name(lenient, authority, way):
    device = authority.trusting(authority.issue("device-1"))
    for user, context in (("ann", device), (None, authority.trusting(authority.issue("nobody")))):
        with pytest.raises(Refused):
            publish(lenient, way, user, tls=context)
    with pytest.raises(Refused):
        publish(lenient, way, "device-1", tls=authority.trusting())


def test_a_password_goes_before_the_certificate(strict, authority):
    device = authority.trusting(authority.issue("device-1"))
    assert taken_for(strict, "mqtt", *ANN, device) == "ann"
    with pytest.raises(Refused):
        publish(strict, "mqtt", "ann", "wrong", device)


def test_another_field_names_a_fleet_that_shares_its_rights(make_site, authority):
    site = make_site(
        f"users:\n  {WATCHER_ENTRY}\n  fleet: {{publish: {{key: 'from.{{user}}'}}, stamp: true}}\n{SEEN}\n"
        "auth: {certificate: {name: dns, otherwise: fleet}}\n"
        + listen(f"{authority.issue().yaml}, ca: {authority.file}, verify_client: true")
    )
    device = authority.trusting(authority.issue("watcher", [x509.DNSName("pump-7")]))
    publish(site, "http", tls=device, key="from.pump-7", body=b"mine")
    assert clients.stamp_on(site, "mine") == "pump-7"
    with pytest.raises(Refused, match="403"):
        publish(site, "http", tls=device, key="from.pump-8")
    with pytest.raises(Refused, match="401"):
        publish(site, "http", tls=authority.trusting(authority.issue("watcher", ())))


OWN_RIGHTS = f"""
users:
  {WATCHER_ENTRY}
  ann: {{password: anns-password}}
  both: {{password: p, role: monitor, certificate: true}}
  operators: {{role: admin}}
  staff: {{}}
  devices: {{DEVICES}}
auth:
  certificate: {{otherwise: devices}}
  ldap: {{url: "ldap://127.0.0.1:${{LDAP_PORT}}", user_base: "dc=a", groups: {{"cn=a": operators}}, otherwise: staff}}
"""


def status_for(site, authority, name):
    context = authority.trusting(authority.issue(name))
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", site.port("http"), context=context)) as connection:
        connection.request("GET", "/api/whoami")
        return connection.getresponse().status


def test_a_certificate_stands_for_a_user_with_other_logins_only_if_it_says_so(make_site, authority):
    tls = listen(f"{authority.issue().yaml}, ca: {authority.file}, verify_client: true")
    site = make_site(OWN_RIGHTS.replace("DEVICES", "") + tls)
    for name, tags in {"s-none": "", "s-admin": "administrator", "s-both": "administrator,certificate"}.items():
        assert request(site.port("plain"), "PUT", f"/api/users/{name}", {"tags": tags}, auth=WATCHER).status == 201
    assert request(site.port("plain"), "PUT", "/api/users/s-password", {"password": "p"}, auth=WATCHER).status == 201
    expected = dict.fromkeys(("watcher", "ann", "operators", "staff", "s-admin", "s-password"), 401)
    expected |= dict.fromkeys(("both", "devices", "pump-7", "s-none", "s-both"), 200)
    assert {name: status_for(site, authority, name) for name in expected} == expected
    assert "the user 'watcher', which has a role; to allow it, set `certificate: true` on that user" in site.log()
    assert "'s-password', which has a password; to allow it, give that user the tag `certificate`" in site.log()

    for devices, status in (("role: admin", 401), ("role: admin, certificate: true", 200)):
        site.rewrite(OWN_RIGHTS.replace("DEVICES", devices) + tls)
        plan = request(site.port("plain"), "POST", "/v1/reload", auth=WATCHER).json()
        assert ("no certificate stands for it" in str(plan["warnings"])) == (status == 401)
        assert status_for(site, authority, "pump-7") == status


def test_a_linked_site_gets_no_admins_rights_by_the_name_in_its_certificate(make_site, strict, authority):
    tls = f"{{ca: {authority.file}, {authority.issue('watcher').yaml}}}"
    edge = link_in(make_site, "watcher", f"{{url: 'crossdocks://127.0.0.1:{strict.port('http')}', tls: {tls}}}")
    wait_until(lambda: "who logs in by certificate" in (edge.links()["up"]["error"] or ""), show=edge.links)


def test_without_auth_a_certificate_only_opens_the_door(make_site, authority):
    tls = f"{authority.issue().yaml}, ca: {authority.file}, verify_client: true"
    site = make_site("users: {ann: {password: anns-password}}\n" + listen(tls))
    context = authority.trusting(authority.issue("ann"))
    publish(site, "http", *ANN, context)
    with pytest.raises(Refused, match="401"):
        publish(site, "http", tls=context)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", ["none", "expired", "unknown authority"])
def test_a_bad_client_certificate_gets_an_alert(strict, authority, stranger, protocol, fault):
    own, alert = {
        "none": (None, "CERTIFICATE_REQUIRED"),
        "expired": (authority.issue("device-1", expired=True), "CERTIFICATE_EXPIRED"),
        "unknown authority": (stranger.issue("device-1"), "UNKNOWN_CA"),
    }[fault]
    with pytest.raises(ssl.SSLError, match=alert), shake_hands(strict, protocol, authority.trusting(own)) as secure:
        secure.recv(1)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_what_is_not_tls_1_2_or_later_is_refused_and_logged_within_bounds(make_site, authority):
    site = make_site(listen(authority.issue().yaml))
    old = authority.trusting()
    old.set_ciphers("ALL:@SECLEVEL=0")
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_1
    with pytest.raises(ssl.SSLError, match="ALERT_PROTOCOL_VERSION"):
        shake_hands(site, "mqtt", old)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    publish(site, "mqtt", tls=old)
    for _ in range(100):
        with greeted(site, "mqtt") as plain:
            plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
            while plain.recv(4096):
                pass
    assert "offers nothing as new as TLS 1.2" in site.log()
    assert 0 < site.log().count("the client does not use TLS") < 50


@pytest.mark.slow
def test_a_handshake_that_stalls_is_ended_and_holds_up_nobody(lenient, authority):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(greeted(lenient, protocol)) for protocol in PROTOCOLS * 20]
        for connection in stalled[::2]:
            connection.sendall(b"\x16\x03\x01\x02\x00")
        assert taken_for(lenient, "mqtt", *ANN, authority.trusting()) == "ann"
        assert [connection.recv(1) for connection in stalled] == [b""] * len(stalled)


async def test_past_the_limit_of_handshakes_the_oldest_ends(authority):
    settings = ListenerTls(*authority.issue())
    acceptor = TlsAcceptor(settings, NameField.COMMON_NAME, most_handshakes=3, handshake_seconds=600)
    admit = partial(acceptor.admit, asyncio.Protocol, lambda address: b"hi")
    async with await asyncio.get_running_loop().create_server(admit, "127.0.0.1", 0) as server:
        streams = []
        for _ in range(4):
            streams.append(await asyncio.open_connection(*server.sockets[0].getsockname()))
            assert await streams[-1][0].readexactly(2) == b"hi"
        assert await streams[0][0].read() == b""
        for _, writer in streams[1:]:
            await writer.start_tls(authority.trusting(), server_hostname="127.0.0.1")
        for _, writer in streams:
            writer.close()
            await writer.wait_closed()


def test_large_messages_pass_both_ways_to_a_reader_that_pauses(lenient, authority):
    tls, bodies = authority.trusting(), [os.urandom(1 << 20).hex().encode() for _ in range(6)]
    with contextlib.closing(stomp_socket(lenient.port("http"), *ANN, tls)) as reader:
        reader.send("SUBSCRIBE\nid:1\ndestination:/exchange/amq.direct/large\nreceipt:1\n\n\0")
        assert reader.recv().startswith("RECEIPT")
        with shake_hands(lenient, "stomp", tls) as writer:
            writer.sendall(b"CONNECT\naccept-version:1.2\nhost:/\nlogin:ann\npasscode:anns-password\n\n\0")
            assert writer.recv(4096).startswith(b"CONNECTED")
            # It leaves at once and with no goodbye, which must lose nothing.
            writer.sendall(b"".join(b"SEND\ndestination:/exchange/amq.direct/large\n\n%b\0" % body for body in bodies))
        assert [reader.recv().partition("\n\n")[2].rstrip("\0\n").encode() for _ in bodies] == bodies


def test_a_damaged_record_ends_only_its_connection(lenient, authority):
    with shake_hands(lenient, "stomp", authority.trusting()) as secure:
        os.write(secure.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        with pytest.raises((ssl.SSLError, ConnectionResetError)):
            secure.recv(1)
    assert taken_for(lenient, "stomp", *ANN, authority.trusting()) == "ann"


def test_sighup_renews_certificates_and_keeps_connections(make_site, authority, stranger):
    current, renewed = authority.issue(), stranger.issue()
    site = make_site(listen(current.yaml))
    with contextlib.closing(stomp_socket(site.port("http"), None, None, authority.trusting())) as early:
        shutil.copy(renewed.cert, current.cert)
        site.signal(signal.SIGHUP)
        wait_until(lambda: site.log().count("keeps its old certificate: the key in") == len(PROTOCOLS), show=site.log)
        publish(site, "amqp", "any", "any", authority.trusting())
        shutil.copy(renewed.key, current.key)
        site.signal(signal.SIGHUP)
        wait_until(lambda: site.log().count("has read its certificate again") == len(PROTOCOLS), show=site.log)
        for protocol in PROTOCOLS:
            publish(site, protocol, "any", "any", stranger.trusting())
        early.send("SEND\ndestination:/topic/a\nreceipt:1\n\n\0")
        assert early.recv().startswith("RECEIPT")


def with_passphrase(file):
    key = serialization.load_pem_private_key(file.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"word")
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)


@pytest.mark.parametrize(
    ("part", "spoil", "cause"),
    [
        ("cert", lambda file: b"hello", "holds no certificate in PEM form"),
        ("cert", lambda file: file.read_bytes()[:200], "is damaged"),
        ("key", lambda file: b"", "holds no private key in PEM form"),
        ("key", with_passphrase, "has a passphrase"),
    ],
)
def test_a_bad_file_is_named_at_the_start(make_site, authority, part, spoil, cause):
    issued = authority.issue()
    file = getattr(issued, part)
    file.write_bytes(spoil(file))
    site = make_site(listen(issued.yaml), start=False)
    site.spawn()
    assert site.wait_for_exit() == 1
    assert all(text in site.log() for text in ("cannot use TLS for amqp on", str(file), cause)), site.log()
    assert not (site.folder / "data").exists()


def crossdock(*words):
    return CliRunner().invoke(make_app(), [str(word) for word in words], catch_exceptions=False)


def test_pub_and_sub_find_a_tls_listener_in_the_route_file(make_site, authority):
    issued = authority.issue(alternatives=[x509.DNSName("broker.example.com")])
    site = make_site(f"queues: {{q: }}\nlisten: {{http: {{address: '${{HTTP_PORT}}', tls: {{{issued.yaml}}}}}}}")
    site.rewrite(site.file.read_text().replace("${HTTP_PORT}", str(site.port("http"))))
    assert crossdock("pub", "--routes", site.file, "-q", "q", "hello").exit_code == 0
    assert crossdock("sub", "--routes", site.file, "-q", "q", "-n", 1, "--raw").stdout == "hello"
    site.rewrite(site.file.read_text().replace(issued.yaml, authority.issue().yaml))
    assert "is not trusted" in crossdock("pub", "--routes", site.file, "-q", "q", "hello").stderr


def test_pub_with_an_authority_and_a_client_certificate(strict, authority):
    words = ("pub", "--url", f"https://127.0.0.1:{strict.port('http')}", "a", "by-command")
    own = authority.issue("device-1")
    assert "see --tls-ca" in crossdock(*words).stderr
    assert "see --tls-cert" in crossdock(*words, "--tls-ca", authority.file).stderr
    assert crossdock(*words, "--tls-ca", authority.file, "--tls-cert", own.cert, "--tls-key", own.key).exit_code == 0
    assert clients.stamp_on(strict, "by-command") == "device-1"
