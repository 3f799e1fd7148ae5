"""What `crossdock import` writes and lists."""

import json
import re
import shutil
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import pytest
import yaml

from gateway.cli.importing.rabbitmq.regexes import to_globs, to_key_patterns
from tests.gateway.cli.commands import crossdock

SAMPLES = Path(__file__).with_name("samples")


class Imported:
    def __init__(self, file):
        ran = crossdock("import", file, "--json")
        assert ran.code == 0, ran.err
        assert "hunter2" not in ran.out + ran.err
        answer = ran.json()
        Path("routes.yaml").write_text(answer["routes"])
        assert crossdock("check", "--no-secrets").code == 0
        self.routes, self.variables = yaml.safe_load(answer["routes"]), list(answer["variables"])
        self.listed = {each["what"]: each["why"] for each in answer["not_carried_over"]}

    def lists(self, *words):
        return any(all(word in f"{what}: {why}" for word in words) for what, why in self.listed.items())


@pytest.fixture
def rabbit(folder):
    return lambda **definitions: Imported(folder.write(json.dumps(definitions), "definitions.json"))


@pytest.fixture
def conf(folder):
    shutil.copy(SAMPLES / "passwords", folder.path)
    return lambda text: Imported(folder.write(text, "mosquitto.conf"))


def test_rabbitmqs_definitions(folder):
    imported = Imported(SAMPLES / "definitions.json")
    shop = imported.routes["vhosts"]["shop"]
    assert imported.variables == ["HQ_A_PASSWORD", "EAST_PASSWORD"]
    assert imported.routes["remotes"]["east"] == "amqp://fed:${EAST_PASSWORD}@east.example.com/shop"
    assert shop["exchanges"] == {"orders": {"type": "topic", "alternate": "strays"}, "strays": "headers"}
    assert shop["queues"] == {
        "billing.due": {
            "type": "quorum",
            "ttl": "1m",
            "max_length": 500,
            "max_deliveries": 5,
            "dead_letter": {"exchange": "", "key": "no"},
            "overflow": "reject",
            "bind": [{"exchange": "orders", "key": "order.*.$${due}"}],
        },
        "no": {"bind": [{"exchange": "strays", "headers": {"region": "007"}, "match": "any"}]},
    }
    assert shop["streams"] == {"history": {"max_age": "7d", "bind": [{"exchange": "orders", "key": "#"}]}}
    assert shop["shovels"]["to-hq"]["to"] == {"remote": "hq-a", "exchange": "all.orders"}
    assert shop["federation"]["orders-from-east"] == {
        "remote": "east",
        "exchange": "orders",
        "remote_exchange": "sales",
        "max_hops": 1,
        "buffer": {"max_age": "1h"},
        "dedup": False,
    }
    lost = (
        "spread, ha-mode, expires, replies, strays to no, policy low, ack-mode, shovel once, idle, policymaker, device"
    )
    assert [each for each in [*lost.split(", "), "order/#", "max_length"] if not imported.lists(each)] == []


def test_mosquittos_configuration(folder):
    imported = Imported(SAMPLES / "mosquitto.conf")
    routes = imported.routes
    tls = {"cert": "/etc/mosquitto/server.crt", "key": "/etc/mosquitto/server.key"}
    assert routes["listen"]["mqtt"] == ["0.0.0.0:1883", {"address": "10.0.0.5:8883", "tls": tls}]
    assert routes["listen"]["http"] == [{"address": 9001, "serve": "clients"}]
    assert routes["users"]["anonymous"] == {"publish": {"topic": "status/{client}"}, "subscribe": {"topic": "news/#"}}
    assert routes["users"]["boiler"]["publish"] == {"topic": ["sensors/#", "status/{client}"]}
    assert routes["remotes"]["hq"]["url"][1] == "mqtts://plant-1:${HQ_PASSWORD}@hq-b.example.com:8883"
    assert {name: (each["from"]["topic"], each["to"]["topic"]) for name, each in routes["shovels"].items()} == {
        "hq-sensors-out": ("sensors/#", "plant-1/{key}"),
        "hq-set-in": ("plant-1/+/set/#", "commands/{1}/set/{2}"),
        "hq-config-out": ("config/#", "{key}"),
        "hq-config-in": ("config/#", "{key}"),
    }
    lost = ("mount_point", "deny", "retired", "QoS 2", "notifications", "persistence", "hq.crt", "/ws")
    assert [each for each in lost if not imported.lists(each)] == []


NAMES = ["".join(chars) for length in range(1, 5) for chars in product("ab.*", repeat=length)]
EXACT = [".*", "", "^$", "a", r"^a\.b$", "^a.b$", r"^(a|b\.).*", "^a|b$", "^ab?$", "^a.+", "^[ab]{1}$|.*", r"^[a-b]\."]
NARROWED = ["^(?!a).*", "^[^a]", "^a+$", r"^\w+$", r"^a\*$", "^(a*|bb)$", "a^b", "^a.*+b", "(", "(?i)A", "^a{2}$"]


def test_a_glob_never_matches_more_than_its_regular_expression():
    for regex in EXACT + NARROWED:
        globs, is_exact = to_globs(regex)
        ours = {name for name in NAMES if any(fnmatchcase(name, glob) for glob in globs)}
        theirs = {name for name in NAMES if regex not in ("", "(") and re.search(regex, name)}
        assert is_exact == (regex in EXACT), regex
        assert ours == theirs if is_exact else ours <= theirs, regex
    assert to_key_patterns(r"^a\..*|^b$|^c|d$", False) == (["a.*.#", "b", "c.#"], False)


def grants(rabbit, *permissions, topics=(), tags=()):
    imported = rabbit(
        users=[{"name": "u", "password": "hunter2", "tags": list(tags)}],
        permissions=[
            dict(zip(("vhost", "configure", "write", "read"), each, strict=True), user="u") for each in permissions
        ],
        topic_permissions=[dict(zip(("exchange", "write", "read"), each, strict=True), user="u") for each in topics],
        exchanges=[{"name": "shop", "type": "topic"}, {"name": "shop-inner", "type": "topic", "internal": True}],
        queues=[{"name": "shop-audit"}, {"name": "other"}],
    )
    user = imported.routes["users"]["u"]
    assert user.pop("password") == "${U_PASSWORD}"
    return user, imported.lists("user u")


def test_rabbitmqs_permissions_are_kept_or_narrowed_and_listed(rabbit):
    nothing, everything = {"configure": [], "write": [], "read": []}, {"configure": "*", "write": "*", "read": "*"}
    free = ("/", ".*", ".*", ".*")
    assert grants(rabbit, free) == ({}, False)
    assert grants(rabbit, tags=["administrator"]) == (nothing | {"role": "admin", "vhosts": []}, True)
    assert grants(rabbit, free, tags=["monitoring"]) == (everything | {"role": "monitor"}, False)
    # Without the default exchange it could publish to neither the queue nor the internal exchange.
    assert grants(rabbit, ("/", "", "^shop", "")) == (nothing | {"write": "shop"}, True)
    # Without a queue that it may bind, it could not listen to the exchanges.
    assert grants(rabbit, ("/", "", "", "^shop")) == (nothing | {"read": "shop-audit"}, True)
    assert grants(rabbit, ("/", "", "", "^(?!shop|amq).*")) == (nothing | {"read": "other"}, True)
    assert grants(rabbit, free, ("b", "", "", "^x")) == (nothing | {"vhosts": ["/", "b"], "read": "x*"}, True)
    assert grants(rabbit, ("/", "", "", "^y"), ("b", "", "", "^x")) == (nothing | {"read": "y*"}, True)
    own = everything | {"publish": {"key": "u.*.#"}}
    assert grants(rabbit, free, topics=[("amq.topic", r"^{username}\..*", ".*")]) == (own, True)
    assert grants(rabbit, ("/", "", "^shop$", ""), topics=[("shop", "^a$", ".*")]) == (nothing | {"vhosts": []}, True)


def test_definitions_without_users_do_not_make_an_open_site(rabbit):
    imported = rabbit(queues=[{"name": "${q}"}, {"name": "a\nb: c"}, {"name": "kept"}], shovles=[{}])
    assert imported.routes == {
        "users": {"admin": {"password": "${ADMIN_PASSWORD}", "role": "admin"}},
        "queues": {"kept": {}},
    }
    assert imported.lists("queue ${q}", "left out")
    assert imported.lists("section shovles")


def test_a_uri_with_an_unescaped_password_shows_nowhere(rabbit):
    ends = [
        {"src-uri": f"amqp://u:{each}@h", "dest-uri": "amqp://"} for each in ("1/hunter2", "1?hunter2=x", "[hunter2")
    ]
    shovels = [
        {"component": "shovel", "name": f"s{number}", "value": {"src-queue": "a", "dest-queue": "b"} | each}
        for number, each in enumerate(ends)
    ]
    imported = rabbit(parameters=shovels)
    assert "shovels" not in imported.routes
    assert all(imported.lists(f"shovel {each['name']}", "percent-encode") for each in shovels)


def test_mosquittos_listeners_are_never_more_open_than_they_were(conf, folder):
    assert conf("persistence false").routes == {"listen": {"mqtt": [1883]}}
    assert list(conf("listener 1883").routes["users"]) == ["admin"]
    assert list(conf("listener 1883\nallow_anonymous true\nplugin /x.so").routes["users"]) == ["admin"]
    split = (
        "per_listener_settings true\nlistener 1 localhost\nallow_anonymous true\nlistener 2\npassword_file passwords"
    )
    imported = conf(split)
    assert (list(imported.routes["users"]), "auth" in imported.routes) == (["boiler"], False)
    assert imported.lists("mosquitto.conf:2", "narrowed")

    folder.write("pattern write d/%c/#", "acl")
    tls = "certfile s.crt\ncafile ca.crt\nrequire_certificate true\n"
    named = f"acl_file acl\npassword_file passwords\nlistener 1\n{tls}use_identity_as_username true\n"
    imported = conf(f"{named}use_username_as_clientid true\nlistener 2\n{tls}listener 3\n{tls}crlfile crl")
    assert [each["address"] for each in imported.routes["listen"]["mqtt"]] == ["0.0.0.0:1"]
    assert imported.routes["users"]["certified"] == {"publish": {"topic": "d/{user}/#"}, "subscribe": []}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"queues": [{"name": 5}]}', "Expected `str`, got `int` - at `$.queues[0].name`"),
        ("a.json", '{"name": "a package"}', "expected RabbitMQ's definitions"),
        ("a.json", "[" * 100_000, "the nesting is too deep"),
        ("a.conf", "# nothing", "the file has no options"),
        ("a.conf", "acl_file /nowhere/acl", "a.conf:1: /nowhere/acl does not exist; copy it beside a.conf"),
        ("a.conf", "aclfile acl", "did you mean `acl_file`?"),
        ("a.conf", "connection c\ntopic a", "a.conf:1: this bridge has no `address`"),
        ("a.conf", "connection c\naddress h\ntopic a sideways", "a.conf:3: expected a pattern, then in, out or both"),
    ],
    ids=range(8),
)
def test_bad_input_names_its_cause(folder, name, text, cause):
    ran = crossdock("import", folder.write(text, name).name)
    assert (ran.code, ran.out) == (1, "")
    assert cause in ran.err


def test_the_output_is_private_and_replaces_nothing_unasked(folder):
    command = ("import", SAMPLES / "mosquitto.conf", "--site", "plant-1", "-o", "new.yaml")
    first = crossdock(*command)
    assert (first.code, first.out) == (0, "")
    assert "HQ_PASSWORD: the password of plant-1" in first.err
    assert Path("new.yaml").stat().st_mode & 0o077 == 0
    assert "\nsite: plant-1\n" in Path("new.yaml").read_text()
    assert "new.yaml exists" in crossdock(*command).err
    assert crossdock(*command, "--force").code == 0
