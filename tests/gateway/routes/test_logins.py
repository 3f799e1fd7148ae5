"""Rights, logins, TLS and encryption in the route file."""

import re

import pytest

from broker.model.identity import Grants
from broker.model.settings import Rate
from broker.store.encryption.settings import Encryption
from gateway.auth.identity import identity_of
from tests.support.build import PROJECT

DOCS = PROJECT / "docs"
KEY = "hunter2-" * 4
LDAP = "users: {u: }\nauth: {ldap: {otherwise: u, %s}}"
DIRECTORY = "url: 'ldaps://h', user_base: 'dc=a'"


def identity(folder, *entries):
    users = ", ".join(f"u{number}: {{password: p, {entry}}}" for number, entry in enumerate(entries))
    return identity_of("ann", list(folder.load(f"vhosts: {{v: }}\nusers: {{{users}}}").users.values()))


def test_rights_and_rates(folder):
    who = identity(folder, "write: [a, 'b.*'], subscribe: {topic: 'to/{user}/#'}, rate: {deliver: 1KiB/s}, stamp: on")
    assert who.grants == (Grants(write=("a", "b.*"), subscribe=(b"to.{user}.#",), vhosts=("/",)),)
    assert (who.publish_rate, who.delivery_rate, who.stamp) == (None, Rate(1024, True), True)
    who = identity(folder, "rate: 5/s")
    assert (who.grants, who.publish_rate, who.delivery_rate) == (None, Rate(5), Rate(5))


def test_an_empty_right_denies_the_rest(folder):
    assert identity(folder, "read: []").grants == (Grants(vhosts=("/",)),)
    assert identity(folder, "publish: []").grants == (Grants(publish=(), vhosts=("/",)),)


def test_a_monitor_has_only_what_it_is_granted(folder):
    assert identity(folder, "role: monitor").vhosts == ()
    assert identity(folder, "role: monitor, read: q").grants == (Grants(read=("q",), vhosts=("/",)),)


def test_rights_that_add_up_stay_in_their_vhosts_and_make_no_operator(folder):
    who = identity(folder, "vhosts: v", "read: q")
    assert [(grants.vhosts, grants.read) for grants in who.grants] == [(("v",), ("*",)), (("/",), ("q",))]
    assert identity(folder, "role: monitor", "stamp: off").grants is not None
    assert identity(folder, "role: admin", "read: q").grants is None


def test_encryption_and_limits(folder):
    routes = folder.load(f"store: {{encrypt: {{key: {KEY}, old_keys: {KEY}0}}}}\nlimits: {{connections: 7}}")
    assert (routes.encryption, routes.limits.connections) == (Encryption(KEY, (KEY + "0",)), 7)
    assert KEY not in repr(routes)


def test_tls_has_ports_of_its_own(folder):
    folder.write("", "a.pem")
    listeners = folder.load("listen: {amqp: {tls: {cert: a.pem}}, mqtt: {tls: {cert: a.pem}}}").listeners
    assert [(each.port, each.tls.cert) for each in listeners] == [
        (port, folder.path / "a.pem") for port in (5671, 8883)
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("users: {u: }", "needs a `password` or a `password_hash`"),
        ("users: {u: {password_hash: hunter2}}", "not a whole hash"),
        ("users: {u: {password_hash: 'hunter2:$7$101$a$b'}}", "only what follows the user's name"),
        ("users: {u: {password_hash: scrypt$30$8$1$hunter2$hunter2}}", "needs more than 128MiB"),
        ("users: {u: {password_hash: $2b$10$hunter2}}", "bcrypt hashes are not supported"),
        (f"users: {{u: {{password: hunter2, password_hash: {'A' * 48}}}}}", "only one of"),
        ("users: {u: {password: p, write: '{usr}.*'}}", "a placeholder other than"),
        ("users: {u: {password: p, publish: a/b}}", "expected a mapping with `key`, `topic` or `subject`"),
        ("users: {u: {password: p, publish: {topic: a.*}}}", "did you mean `topic: a/+`"),
        ("store: {encrypt: {key: hunter2}}", "32 characters or more"),
        (f"store: {{encrypt: {{old_keys: {KEY}}}}}", "needs a `key`"),
        (f"store: {{url: memory, encrypt: {{key: {KEY}}}}}", "nothing to encrypt"),
        ("listen: {mqtt: {tls: {}}}", "needs a `cert`"),
        ("listen: {mqtt: {tls: {cert: absent.pem}}}", "there is no file `absent.pem`"),
        ("listen: {mqtt: {tls: {cert: routes.yaml, verify_client: true}}}", "needs the `ca`"),
        ("auth: {}", "`auth` needs"),
        ("users: {guest: {password: p}}\nauth: {anonymous: gust}", "did you mean `guest`?"),
        (LDAP % "url: 'ldaps://h'", "exactly one of `user_dn` and `user_base`"),
        (LDAP % "url: 'ldaps://u:hunter2@h', user_base: 'dc=a'", "without a login"),
        (LDAP % "url: 'ldaps://h', user_dn: 'uid=a,dc=a'", "must look like"),
        (LDAP % f"{DIRECTORY}, bind_password: hunter2", "needs `bind_dn`"),
        (LDAP % f"{DIRECTORY}, group_filter: '(member=*)'", "or all are members"),
        (LDAP % f"{DIRECTORY}, groups: {{staff: u}}", "not a distinguished name"),
        ("auth: {oauth2: {issuer: i, keys: routes.yaml}}", "needs `audience`"),
        ("auth: {oauth2: {issuer: i, audience: a, jwks_url: 'http://h/hunter2'}}", "only for loopback"),
        ("auth: {oauth2: {issuer: i, audience: a, keys: routes.yaml, algorithms: HS256}}", "is not one of"),
    ],
)
def test_a_mistake(folder, text, cause):
    error = folder.error(text)
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("users: {u: {password: p, write: .*}}", "looks like a regular expression"),
        ("users: {u: {password: p, publish: {topic: 'a/%u/#'}}}", "write `{user}` for `%u`"),
        ("listen: {mqtt: {tls: {cert: routes.yaml, ca: routes.yaml}}}", "no client is checked"),
        ("users: {u: }\nauth: {certificate: true}", "no listener has `verify_client`"),
        (LDAP % "url: 'ldap://h', user_base: 'dc=a'", "in the clear"),
    ],
)
def test_a_warning(folder, text, cause):
    assert cause in folder.warning(text)


@pytest.mark.parametrize("page", ["logins.md", "security.md"])
def test_the_examples_in_the_manual_load_without_a_warning(folder, page):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (DOCS / page).read_text())
    assert examples
    for example in examples:
        for name in re.findall(r"[\w-]+\.pem", example):
            folder.write("", name)
        folder.load(example, **dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), KEY))
