"""Route files and the inputs of `import`, saved as people save them, give the same result or name the cause."""

import codecs
import json
import re
import shutil
from pathlib import Path

import pytest

from gateway.routes import loader
from tests.gateway.cli.commands import crossdock
from tests.gateway.cli.importing.test_import import SAMPLES

ROUTES = """\
site: plant-1  # für Halle 3

# Where it goes
remotes:
  hq: mqtt://hq.example.com
exchanges:
  events: topic
queues:
  readings:
    bind: {exchange: events, key: "sensors.#"}
    max_bytes: 10MiB
    max_length: 500
    single_consumer: true
shovels:
  up:
    from: {topic: "sensors/#"}
    to: {remote: hq, topic: "plant/{key}"}
    dedup: 24h
"""

# What changes no file's meaning.
SAVED = {
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16 and CRLF, as PowerShell redirects": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 3).encode(),
    "trailing spaces and blank lines": lambda text: (text.replace("\n", "  \n") + " \n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}
SAME_ROUTES = [
    ("site:", "---\nsite:"),
    ("events: topic", "events: TOPIC"),
    ("mqtt://hq.example", "MQTT://HQ.Example"),
    ("10MiB", "10 mib"),
    ("24h", "24H"),
    ("true", "Yes"),
    ("500", '"500"'),
    ("# Where it goes", "#\tWhere\u00a0it goes \u201cnow\u201d"),
]
REFUSED_ROUTES = [
    ("  events:", "\tevents:", 7, "tab"),
    ("dedup: ", "dedup:\t", 18, "tab"),
    ("24h\n", "24h\t\n", 18, "tab"),
    ('"plant/{key}"', "\u201cplant/{key}\u201d", 17, "curly quotes"),
    ('"sensors.#"', "\u2018sensors.#\u2019", 10, "curly quotes"),
    ('"sensors/#"', '"sensors/#\u201d', 16, "curly quotes"),
    ("queues:", "Queues:", 8, "did you mean `queues`?"),
    ("remote: hq", "remote: HQ", 17, "did you mean `hq`?"),
    ("site: ", "site:\u00a0", 1, "no-break"),
    ("site: ", "site:\u00a0 ", 1, "no-break"),
    ("  events:", "\u00a0\u00a0events:", 7, "no-break"),
    ("events: topic", "events\uff1a topic", 7, "full-width"),
    ("max_length: ", "max_length\uff1a", 12, "full-width"),
    ("events: topic", "events: topic.", 7, "did you mean `topic`?"),
    ("500", "1,000", 12, "digits only"),
    ("site:", "```yaml\nsite:", 1, "Markdown code fence"),
]


def test_a_route_file_means_the_same(folder):
    expected = folder.load(ROUTES)
    files = {name: save(ROUTES) for name, save in SAVED.items()}
    files |= {new: ROUTES.replace(old, new).encode() for old, new in SAME_ROUTES}
    assert ROUTES.encode() not in files.values()
    assert [name for name, content in files.items() if folder.check(content).routes != expected] == []


@pytest.mark.parametrize(("old", "new", "line", "cause"), REFUSED_ROUTES, ids=lambda value: ascii(value)[:20])
def test_a_route_file_is_refused_at_the_line_and_by_its_cause(folder, old, new, line, cause):
    errors = loader.check(folder.write(ROUTES.replace(old, new).encode())).errors
    assert any(error.place.line == line and cause in error.cause for error in errors), errors


def test_a_legacy_encoding_is_named(folder):
    assert folder.error(ROUTES.encode("cp1252")).endswith(":1:19: the file is not valid UTF-8 text; save it as UTF-8")


@pytest.fixture
def changed(folder):
    """Imports a copy of the samples, after a change to the text of those named."""

    def run(names, change):
        shutil.copytree(SAMPLES, "copy", dirs_exist_ok=True)
        for file in (Path("copy", name) for name in names.split()):
            content = change(file.read_text(encoding="utf-8"))
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return crossdock("import", "copy/definitions.json" if "json" in names else "copy/mosquitto.conf")

    return run


def test_definitions_mean_the_same(changed):
    changes = {name: SAVED[name] for name in list(SAVED)[:2]} | {
        "12.0": lambda text: json.dumps(json.loads(text, parse_int=float)),
        "numbers as text": lambda text: re.sub(r'(?<!"size)(": )([0-9]+)', r'\1"\2"', text),
    }
    expected = changed("definitions.json", str)
    assert expected.code == 0
    assert [name for name, change in changes.items() if changed("definitions.json", change) != expected] == []


def test_mosquittos_files_mean_the_same(changed):
    names = "mosquitto.conf conf.d/bridge.conf acl"
    expected = changed(names, str)
    assert expected.code == 0
    assert [name for name, save in SAVED.items() if changed(f"{names} passwords", save) != expected] == []
    assert changed(names, lambda text: re.sub(r"(?m)^(\w+) ", lambda word: f"  {word[1].upper()}\t", text)) == expected


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("definitions.json", '"users"', "\u201cusers\u201d", "definitions.json:3:3: JSON needs straight double quotes"),
        ("definitions.json", "{\n", "```json\n{\n", "Markdown code fence"),
        ("definitions.json", "{\n", "// ours\n{\n", "JSON has no comments"),
        ("definitions.json", "]\n}", "],\n}", "no comma before a closing bracket"),
        ("definitions.json", "]\n}", "", "may be cut off"),
        ("definitions.json", '"ops", "vhost"', '"ops", "Vhost"', "did you mean `vhost`?"),
        ("definitions.json", '"policies"', '"users"', "`users` stands twice"),
        ("mosquitto.conf", "listener 1883", "listener\u00a01883", "mosquitto.conf:8: a no-break"),
        ("mosquitto.conf", "listener 1883", "listener = 1883", "mosquitto.conf:8: expected an option"),
        ("mosquitto.conf", "anonymous true", "anonymous true # for now", "with nothing after it"),
        ("conf.d/bridge.conf", '""', "\u201c\u201d", "bridge.conf:9: curly quotes"),
        ("conf.d/bridge.conf", "both", "both 1 # both ways", "bridge.conf:12: expected a pattern"),
        ("acl", "deny config/keys", "deny config/keys # not these", "acl:6: a wildcard must be a whole level"),
    ],
    ids=range(13),
)
def test_an_input_of_import_is_refused_by_its_cause(changed, name, old, new, cause):
    ran = changed(name, lambda text: text.replace(old, new, 1))
    assert (ran.code, ran.out) == (1, "")
    assert cause in ran.err
