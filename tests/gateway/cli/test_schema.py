"""`crossdock schema`, judged by a validator and by the loader."""

import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from gateway.routes.schema import kind_keys
from gateway.routes.schema.fields import Section
from gateway.routes.schema.sections import RouteFile
from tests.gateway.cli.commands import crossdock
from tests.gateway.routes.test_examples import EDGE, HQ
from tests.support.build import PROJECT

LINK = "remotes: {r: 'mqtt://h'}\nshovels:\n  s: {from: {topic: a}, to: {remote: r, topic: b}, %s}"

ACCEPTED = [
    EDGE,
    HQ,
    "listen: {amqp: 5672, mqtt: [1883, '[::1]:1883'], http: [{address: 80, serve: Clients}, 81]}",
    "store: memory",
    "store: {url: data, encrypt: {key: '${KEY}', old_keys: [], cipher: NONE}}",
    "exchanges: {a: Topic, b: {type: headers, alternate: a, bind: {exchange: a, key: [x, 007]}, dedup: 1h30m}}",
    "queues:\n  bare:\n  braces: {}\n  q: {max_bytes: 10 mb, max_length: '5', ttl: 0s, single_consumer: Yes}",
    "queues: {q: {bind: {exchange: amq.match, headers: {a: true, b: 1.10, c: ''}, match: any}}}",
    "streams: {events: {bind: {subject: 'a.>'}, max_age: 7d, max_bytes: 1GiB, dedup: 2m}, bare: }",
    "users: {u: {password: no, rate: 5/s, publish: [], read: []}, v: {password: 12, rate: {deliver: 64KiB/s}}}",
    "users: {u: }\nauth: {anonymous: u, certificate: false}",
    "auth: {certificate: dns}",
    "auth:\n  certificate:",
    "site: 7\nremotes: {a: [amqp://x, amqp://y], b: {url: 'mqtt://z', version: 5, heartbeat: 500ms}}",
    "vhosts:\n  empty:\n  shop: {queues: {q: }}",
    "queues: {a: &shared {ttl: 1m}, b: {<<: *shared, max_length: 3}}",
    *(LINK % each for each in ("dedup: off", "dedup: true", "dedup: 24h", "dedup: {by: 'header:x', conflict: pass}")),
    LINK % "retry: {first: 200ms, max: 30s, attempts: 5}, buffer: {max_bytes: 10GiB, max_age: 7d, overflow: reject}",
    "site: a\nremotes: {e: 'crossdock://e', w: 'amqp://w'}\nfederation: {jobs: {remote: [e, w], queue: render}}",
    "site: a\nremotes: {e: {url: 'crossdock://e', linger: 10s}}",
    *(LINK % each for each in ("priority: 0", "keep_delivered: off", "keep_delivered: {max_age: 1h, max_bytes: 1MB}")),
]
MISTAKES = [
    "{}",
    "shovel: {}",
    "site: my site",
    "queues:",
    "queues: [a, b]",
    "queues: {q: {durable: true}}",
    "queues: {q: {ttl: 30}}",
    "queues: {q: {ttl: 30 seconds}}",
    "queues: {q: {ttl: }}",
    "queues: {q: {max_bytes: 10 gigs}}",
    "queues: {q: {max_length: 0}}",
    "queues: {q: {max_length: many}}",
    "queues: {q: {max_priority: 256}}",
    "queues: {q: {overflow: drop-head}}",
    "queues: {q: {single_consumer: maybe}}",
    "queues: {q: {bind: {routing_key: a}}}",
    "queues: {q: {bind: {key: []}}}",
    "queues: {q: {dead_letter: failed}}",
    "exchanges: {e: topics}",
    "exchanges: {e: }",
    "listen: {amqps: 5671}",
    "listen: {http: {serve: everything}}",
    "users: {u: secret}",
    "users: {u: {password: p, role: root}}",
    "users: {u: {password: p, publish: a/b}}",
    "users: {u: {password: p, rate: 500}}",
    "remotes: {r: {user: u}}",
    "shovels: {s: {from: {queue: a}}}",
    "federation: {f: {exchange: amq.topic}}",
    *(LINK % each for each in ("dedup: 24", "dedup: {by: body}", "retry: 5", "window: 100000", "direction: both")),
    *(LINK % each for each in ("priority: 10", "keep_delivered: 1h", "keep_delivered: {max_length: 1}")),
    "site: a\nremotes: {e: {url: 'crossdock://e', linger: 10}}",
    "remotes: {r: 'mqtt://h'}\nshovels: {s: {from: {remote: r, topic: a, qos: 2}, to: {queue: q}}}",
]


class AsEditorsRead(yaml.SafeLoader):
    """They know no timestamps."""


AsEditorsRead.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_scalar)


def read(text):
    return yaml.load(text, AsEditorsRead)


def in_the_manual():
    pages = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
    blocks = [block for page in pages for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())]
    files = [PROJECT / "routes.yaml", *PROJECT.glob("examples/*.yaml"), *PROJECT.glob("examples/*/*.yaml")]
    # The manual also shows other programs' YAML, which starts with none of our sections.
    ours = re.compile(rf"(?m)^(?:{'|'.join(RouteFile.model_fields)}):")
    return [text for text in (*blocks, *(file.read_text() for file in files)) if ours.search(text)]


def with_variables(value):
    if isinstance(value, dict):
        return {key: with_variables(each) for key, each in value.items()}
    return list(map(with_variables, value)) if isinstance(value, list) else None if value is None else "${ANY:-x}"


@pytest.fixture(scope="module")
def schema():
    ran = crossdock("schema")
    assert (ran.code, ran.err) == (0, "")
    return ran.json()


@pytest.fixture(scope="module")
def faults(schema):
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    return lambda document: [f"{error.json_path}: {error.message}" for error in validator.iter_errors(document)]


def test_every_file_in_the_manual_is_valid_also_with_a_variable_for_each_value(faults):
    documents = [read(text) for text in in_the_manual()]
    assert len(documents) > 15
    assert [fault for each in documents for fault in faults(each) + faults(with_variables(each))] == []


def test_the_short_and_long_forms_that_the_loader_takes_are_valid(folder, faults):
    for text in ACCEPTED:
        assert folder.check(text, needs_secrets=False).errors == (), text
        assert faults(read(text)) + faults(with_variables(read(text))) == [], text


def test_typical_mistakes_fail_both_the_schema_and_the_loader(folder, faults):
    assert [text for text in MISTAKES if not faults(read(text))] == []
    assert [text for text in MISTAKES if not folder.check(text).errors] == []


def test_every_key_of_the_loader_is_there_with_a_description(schema):
    def mappings(value):
        """Each `properties` in the schema."""
        if isinstance(value, dict):
            yield from [value["properties"]] if "properties" in value else ()
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from mappings(each)

    def descendants(section):
        return [each for child in section.__subclasses__() for each in (child, *descendants(child))]

    described = {"RouteFile": schema} | schema["$defs"]
    for section in descendants(Section):
        if section.__name__ in described:
            assert tuple(next(mappings(described[section.__name__]))) == section.known_keys()
        else:  # a base, or what reads the keys of one kind of remote
            assert section.__subclasses__() or section.__module__ == kind_keys.__name__, section
    assert [key for keys in mappings(schema) for key, value in keys.items() if not value.get("description")] == []


def test_a_description_has_the_default_as_it_is_written_and_no_link(schema):
    limits = schema["$defs"]["LimitsSection"]["properties"]
    assert (
        limits["memory"]["description"] == "The most memory that the process takes, at least 128MiB. Default: 512MiB."
    )


def test_choices_are_offered_for_completion(schema):
    assert '"enum": ["direct", "topic", "fanout", "headers"]' in json.dumps(schema["$defs"]["ExchangeSection"])
