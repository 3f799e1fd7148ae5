"""The file as YAML and as bytes: its traps, its limits, and how mistakes are reported."""

import codecs
import random

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.routes import loader
from gateway.routes.problems import Findings, RouteFileError
from gateway.routes.yaml import syntax


@pytest.mark.parametrize("text", ["", "\n\n", "# later\n", "---\n", "{}"])
def test_an_empty_file_is_an_error(folder, text):
    assert folder.error(text) == "routes.yaml:1:1: the file is empty"


@pytest.mark.skipif(not yaml.__with_libyaml__, reason="this PyYAML has no libyaml")
def test_libyaml_reads_a_file_as_pyyaml_does_or_leaves_it_alone(monkeypatch):
    pieces = [
        *":-{}[],'\"#?!|>%@\\ \n\taé😀\xa0",
        ": ",
        "- ",
        ", ",
        "\n  ",
        " #",
        "&x ",
        "*x",
        "<<",
        "k: v\n",
        "{a: b}",
    ]
    frames = ["k: %s", "k: %s\n", "k: {%s}\n", "k: [%s]\n", "k:\n  %s\nz: 1\n", "k: &x 1\nm: %s\n", "k: |%s\n  a\n"]
    chance = random.Random(1)
    texts = [chance.choice(frames) % "".join(chance.choices(pieces, k=chance.randint(1, 6))) for _ in range(10_000)]
    quick = {text: repr(node) for text in texts if (node := syntax.compose_quickly(text, "f"))}
    assert len(quick) > 1000
    monkeypatch.setattr(yaml, "__with_libyaml__", False)
    assert {text: repr(syntax.compose(text, "f", Findings())) for text in quick} == quick


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(RouteFileError, match=r"absent\.yaml:1:1: the file does not exist"):
        loader.load(tmp_path / "absent.yaml")
    with pytest.raises(RouteFileError, match="is a folder"):
        loader.load(tmp_path)


def test_a_newer_version_is_refused_without_judging_its_keys(folder):
    assert "`version: 2` needs a newer crossdock" in folder.error("version: 2\nportals: {a: b}")


def test_all_mistakes_are_reported_at_once_in_order(folder):
    assert folder.errors("""
        site: hq
        site: other
        exchanges:
          orders: topic
        queues:
          a: {max_lenght: 5}
          b: {bind: {exchange: order}}
          c:
            ttl:
        shovel: {}
        """) == [
        "routes.yaml:2:1: duplicate key `site`; the first is on line 1",
        "routes.yaml:6:7: unknown key `max_lenght`; did you mean `max_length`?",
        "routes.yaml:7:24: the exchange `order` is not declared; did you mean `orders`?",
        "routes.yaml:9:9: `ttl`: the value is empty",
        "routes.yaml:10:1: unknown key `shovel`; did you mean `shovels`?",
    ]


@pytest.mark.parametrize("key", ["site", "listen", "store", "users", "limits", "remotes", "queues", "include"])
def test_an_empty_section_is_an_error(folder, key):
    assert "the value is empty" in folder.error(f"{key}:\n")


@pytest.mark.parametrize(
    "line",
    [
        "key: {site}.{key}",
        "key: {key}",
        "key: *",
        "key: *.temp",
        "key: *temp",
        "subject: >",
        "subject: >.a",
        "topic: #",
        "key: #.temp",
        "key: &x",
        "key: !x",
        "key: @x",
        "key: [a, *.b]",
        "headers: {a: ${B}}",
        "headers: {a: #}",
        "headers: {a: >}",
        "headers: {a: x.{key}}",
    ],
)
def test_a_yaml_trap_says_to_use_quotes(folder, line):
    error = folder.error(f"queues:\n  q:\n    bind:\n      {line}\n  other:\n")
    assert error.startswith("routes.yaml:4:")
    assert "put it in quotes" in error


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("queues:\n\tq:\n", 2, "tab"),
        ("site: a\n---\nsite: b\n", 2, "one YAML document"),
        ('site: "a\nqueues:\n', 1, "quote is never closed"),
        ("queues: {q: {ttl: 5s}\n", 1, "never closed"),
        ("site: \u201ca\u201d\n", 1, "curly quotes"),
        ("site: a\nstore:\u00a0memory\n", 2, "U+00A0"),
        ("site:\u00a0a\n\nstore: memory\n", 1, "U+00A0"),
        ("```yaml\nsite: a\n```\n", 1, "code fence"),
        ('store: "C:\\data"\n', 1, "backslash"),
        ("site: a\n<<<<<<< HEAD\nstore: b\n", 2, "merge conflict"),
        ("queues:\n    a:\n  b:\n", 3, "indentation"),
        ("listen:\n  amqp:5672\n", 2, "a colon needs a space"),
        ("site: a\n\0\0", 2, "U+0000"),
        ("- site: a\n", 1, "expected sections"),
        ("site: !!python/name:os.getcwd a\n", 1, "tags are not read"),
        ('site: "\\ud800"\n', 1, "half of a character"),
        (b"site: a\n# S\xfcd\n", 2, "save it as UTF-8"),
        (codecs.BOM_UTF8 + b"site: a\r\n\r\n# S\xfcd\n", 3, "not valid UTF-8 text"),
        ("site: a\n# S\u00fc".encode()[:-1], 2, "may be cut off"),
        ("site: a\nstore: b".encode("utf-16")[:-1], 2, "not valid UTF-16-LE text"),
    ],
)
def test_broken_yaml_names_its_line_and_cause(folder, text, line, cause):
    error = folder.error(text)
    assert error.startswith(f"routes.yaml:{line}:")
    assert cause in error


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "utf-16-be")],
)
def test_a_file_is_read_however_an_editor_saved_it(folder, mark, encoding, ending):
    content = mark + f"queues:{ending}  süd:{ending}".encode(encoding)
    assert list(folder.load(content).vhosts["/"].queues) == ["süd"]


def test_a_message_cannot_move_the_cursor_or_start_a_line(folder):
    assert "`\\x1b[2J\\n`" in folder.error('"\\e[2J\\n": 1')


def test_anchors_and_merges(folder):
    routes = folder.load("""
        queues:
          a: &short {ttl: 1s, max_length: 1}
          b: &long {ttl: 9s, max_priority: 9}
          same: *short
          own: {max_length: 2, <<: *short}
          both: {<<: [*short, *long]}
        """)
    queues = routes.vhosts["/"].queues
    assert queues["same"] == queues["a"]
    assert (queues["own"].ttl_ms, queues["own"].max_length) == (1000, 2)
    assert (queues["both"].ttl_ms, queues["both"].max_priority) == (1000, 9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("queues: {a: &a {ttl: 5}, b: *a, c: *a}", "has no unit"),
        ("queues: {a: &a {ttl: 1s}, b: {<<: *a, <<: *a}}", "duplicate key `<<`"),
        ("queues: {a: {<<: text}}", "`<<` needs a mapping"),
        ("queues: &a {q: *a}", "inside its own anchor"),
    ],
)
def test_a_mistake_with_an_anchor_is_reported_once(folder, text, cause):
    assert cause in folder.error(text)


@pytest.mark.parametrize("level", ["[*ALIAS, *ALIAS, *ALIAS]", "{<<: [*ALIAS, *ALIAS, *ALIAS]}"])
def test_aliases_may_expand_only_so_far(folder, level):
    lines = ["a0: &a0 {x: y}", *(f"a{n + 1}: &a{n + 1} {level.replace('ALIAS', f'a{n}')}" for n in range(60))]
    assert "more than the limit of 100,000 values" in folder.error("\n".join(lines))


@pytest.mark.parametrize(
    "text",
    [
        "site: " + "[" * 5000,
        "site: " + "{a: " * 5000,
        "site:\n" + "- " * 5000,
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
    ],
    ids=["lists", "mappings", "block lists", "aliases"],
)
def test_nesting_is_limited(folder, text):
    assert "deeper than the limit of 32" in folder.error(text)


def test_the_size_is_limited(folder):
    assert "larger than the limit of 2MiB" in folder.error(b"#" * ((2 << 20) + 1))


WHOLE = """\
site: a
listen: {amqp: "[::1]:1", http: [{address: 2, serve: admin, origins: "http://h"}]}
users: {u: {password: "${P}", vhosts: v}}
remotes:
  r: crossdock://u:${P}@h:3/v
exchanges: {e: {type: headers, alternate: amq.topic, dedup: 1h}}
queues:
  q: &q {bind: [{exchange: e, headers: {a: b}}], dead_letter: {exchange: "", key: q}}
  p: {<<: *q, max_bytes: 1MB}
vhosts:
  v:
    shovels:
      s: {from: {topic: "a/+/#"}, to: {remote: r, key: "{2}.{site}"}, retry: {first: 1s}}
      t: {from: {remote: r, subject: "x.>"}, to: {vhost: /, queue: q}}
"""
SCRAPS = [*"{}[]:,\"'#*&!>|-?%@/. \n\t\\", "", "${", "${X}", "<<: ", "*q", "{}", "[]", "null", "\n  ", "é"]
EDITS = st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 12), st.sampled_from(SCRAPS))


@settings(max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(edits=st.lists(EDITS, max_size=3))
def test_a_damaged_file_gives_routes_or_errors_and_keeps_its_secret(folder, edits):
    text = WHOLE
    for start, length, scrap in edits:
        text = text[:start] + scrap + text[start + length :]
    report = folder.check(text.encode(), P="hunter2")
    assert (report.routes is None) == bool(report.errors)
    assert edits or report.routes
    assert "hunter2" not in str(report.errors + report.warnings)
