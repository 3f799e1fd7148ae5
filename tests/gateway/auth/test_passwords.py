"""Passwords, hashes and the anonymous user."""

import os
import subprocess
import sys

import pytest

from gateway.routes.password_hashes import make_hash, read_hash
from tests.gateway.auth.clients import SEEN, WATCHER_ENTRY, WAYS, Refused, link_in, listen, publish, stamp_on, taken_for
from tests.gateway.auth.conftest import installed
from tests.support.install import debian_program, rabbitmq_prefix

PASSWORD = "pässword: #1"


def hash_password(given):
    command = [sys.executable, "-m", "gateway", "hash-password"]
    return subprocess.run(command, input=given, capture_output=True, encoding="utf-8")


@pytest.fixture(scope="module")
def ours():
    return hash_password(PASSWORD + "\n").stdout.strip()


@pytest.fixture(scope="module")
def hashed(make_module_site, ours):
    return make_module_site(
        f"users:\n  {WATCHER_ENTRY}\n  ann: {{password_hash: [{make_hash(b'former')}, {ours}], stamp: true}}\n"
        f"  guest: {{publish: {{key: hello}}, stamp: true, sites: visitor}}\n"
        f"auth: {{anonymous: guest}}\n{SEEN}\n{listen()}"
    )


@pytest.mark.parametrize("way", WAYS)
def test_our_hash(hashed, way):
    assert taken_for(hashed, way, "ann", PASSWORD) == "ann"
    with pytest.raises(Refused):
        publish(hashed, way, "ann", f"wrong over {way}")


def test_each_hash_of_a_list_works_and_the_hash_is_no_password(hashed, ours):
    assert taken_for(hashed, "http", "ann", "former") == "ann"
    for user, password in (("ann", ours), ("nobody", "former"), ("watcher", "former")):
        with pytest.raises(Refused, match="wrong user name or password"):
            publish(hashed, "http", user, password)
    assert "refused the login of 'nobody' from 127.0.0.1" in hashed.log()
    assert not any(secret in hashed.log() for secret in (ours, "former", PASSWORD, "wrong over"))


def test_a_site_links_in_by_a_hash_or_anonymously(make_site, hashed):
    address = f"127.0.0.1:{hashed.port('http')}"
    link_in(make_site, "ann", f"crossdock://ann:former@{address}")
    assert stamp_on(hashed, "from ann") == "ann"
    link_in(make_site, "visitor", f"crossdock://{address}")
    assert stamp_on(hashed, "from visitor") == "guest"


@pytest.mark.parametrize("way", WAYS)
def test_the_anonymous_user(hashed, way):
    assert taken_for(hashed, way) == "guest"
    assert taken_for(hashed, way, "guest", "anything") == "guest"


def test_the_anonymous_user_has_only_its_rights_and_keeps_the_host_guard(hashed):
    assert hashed.http("POST", "/v1/topics/other", "x").status == 403
    assert hashed.http("GET", "/v1/links").status == 403
    refusal = hashed.http("POST", "/v1/topics/hello", "x", {"Host": "rebound.example.com"})
    assert (refusal.status, "loopback names" in refusal.json()["error"]) == (403, True)


def test_hash_password_refuses_an_empty_one():
    result = hash_password("\n")
    assert (result.returncode, result.stdout, result.stderr) == (1, "", "error: the password is empty\n")


def check_all(make_site, hashes):
    users = "".join(f"  user-{number}: {{password_hash: {each}}}\n" for number, each in enumerate(hashes))
    site = make_site(f"users:\n{users}{listen()}")
    for number, each in enumerate(hashes):
        publish(site, "mqtt", f"user-{number}", PASSWORD)
        assert not read_hash(each).matches(PASSWORD.encode()[:-1])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_hashes_from_mosquitto_passwd(make_site, tmp_path):
    program, file = installed(lambda: debian_program("mosquitto_passwd", "mosquitto")), tmp_path / "passwords"
    file.touch(0o600)
    for kind in ("sha512", "sha512-pbkdf2"):
        subprocess.run([program, "-H", kind, "-b", file, kind, PASSWORD], check=True)
    hashes = [line.partition(":")[2] for line in file.read_text().split()]
    assert [each[:3] for each in hashes] == ["$6$", "$7$"]
    check_all(make_site, hashes)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_hashes_from_rabbitmq(make_site, tmp_path):
    """The function behind `rabbitmqctl hash_password`, which also makes the hashes in exported definitions."""
    prefix = installed(rabbitmq_prefix)
    password = ",".join(map(str, PASSWORD.encode()))
    kinds = ",".join(f"rabbit_password_hashing_{kind}" for kind in ("sha256", "sha512", "md5"))
    script = f'[io:format("~s~n", [base64:encode(rabbit_password:hash(M, <<{password}>>))]) || M <- [{kinds}]], halt().'
    [library] = prefix.glob("lib/rabbitmq/plugins/rabbit_common-*/ebin")
    command = [prefix / "bin/erl", "-noshell", "-pa", library, "-eval", script]
    env = {"HOME": str(tmp_path), "PATH": f"{prefix / 'bin'}:{os.defpath}"}
    hashes = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert len(hashes) == 3
    check_all(make_site, hashes)
