"""The keys for links between sites: `priority`, `keep_delivered` and `linger`."""

import asyncio

import pytest

from broker.model.settings import KeepDelivered
from gateway.links.plan import LinkPlan
from tests.gateway.cli.commands import crossdock
from tests.gateway.reload.operating import command, edit, reload
from tests.support.wait import wait_until

SITE = """site: here
remotes: {east: "crossdock://e", north: "crossdocks://n", west: "amqp://w", south: "amqp://s"}
"""
PUSH = "shovels: {s: {from: {topic: a}, to: {remote: east, queue: q},\n  %s}}"
LINGER = "site: here\nremotes:\n  r:\n    url: %s://h\n    linger: %s"


def test_the_defaults(folder):
    routes = folder.load(SITE + PUSH % "window: 1" + "\nfederation: {f: {remote: east, queue: q}}")
    found = {(each.priority, each.keep_delivered) for each in LinkPlan(routes).shovels}
    assert found == {(5, KeepDelivered(86_400_000, 256 << 20))}
    assert routes.remotes["east"].options.linger == 0


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("off", None),
        ("on", KeepDelivered()),
        ("{max_age: 1h}", KeepDelivered(max_age_ms=3_600_000)),
        ("{max_bytes: 1MB}", KeepDelivered(max_bytes=1_000_000)),
        ("{max_age: 2s, max_bytes: 7}", KeepDelivered(2000, 7)),
    ],
)
def test_the_forms_of_keep_delivered(folder, text, kept):
    assert folder.load(SITE + PUSH % f"keep_delivered: {text}").shovels["s"].keep_delivered == kept


@pytest.mark.parametrize(
    ("link", "count"),
    [
        ("shovels: {s: {from: {remote: east, queue: q}, to: {queue: q}, %s}}", 1),
        ("shovels: {s: {from: {topic: a}, to: {remote: [west, east], partition_by: key, queue: q}, %s}}", 3),
        ("federation: {f: {remote: east, topic: a, %s}}", 2),
        ("federation: {f: {remote: [east, north], queue: q, direction: both, %s}}", 8),
        ("federation: {f: {remote: [west, east], topic: a, direction: both, %s}}", 4),
    ],
)
def test_every_shovel_of_a_link_has_them(folder, link, count):
    shovels = LinkPlan(folder.load(SITE + link % "priority: 0, keep_delivered: {max_age: 1s}")).shovels
    assert [(each.priority, each.keep_delivered) for each in shovels] == [(0, KeepDelivered(1000))] * count


@pytest.mark.parametrize("setting", ["priority: 5", "keep_delivered: off"])
@pytest.mark.parametrize(
    "link",
    [
        "shovels: {s: {from: {queue: a}, to: {queue: b},\n  %s}}",
        "shovels: {s: {from: {queue: a}, to: {remote: [west, south], partition_by: key, queue: b},\n  %s}}",
        "federation: {f: {remote: [west, south], queue: q,\n  %s}}",
    ],
)
def test_without_another_site_they_are_warned_of(folder, link, setting):
    warning = folder.warning(SITE + link % setting)
    assert warning.startswith(f"routes.yaml:4:3: warning: `{setting.partition(':')[0]}` has no effect")


def test_a_remote_of_unknown_kind_brings_no_warning(folder):
    text = "site: here\nremotes: {east: '${URL}', west: 'amqp://w'}\n" + PUSH % "priority: 9"
    report = folder.check(text + "\nfederation: {f: {remote: [west, east], queue: r, priority: 9}}", False)
    assert (report.errors, report.warnings) == ((), ())


@pytest.mark.parametrize(("text", "seconds"), [("0s", 0), ("250ms", 0.25), ("1m30s", 90), ("1h", 3600)])
def test_linger_is_in_seconds(folder, text, seconds):
    assert folder.load(LINGER % ("crossdock", text)).remotes["r"].options.linger == seconds


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (SITE + PUSH % "priority: 10", 4, "`priority`: must be at most 9"),
        (SITE + PUSH % "priority: -1", 4, "`priority`: must be at least 0"),
        (SITE + PUSH % "priority: high", 4, "is not a whole number"),
        (SITE + PUSH % "keep_delivered: 1h", 4, "expected a mapping with"),
        (SITE + PUSH % "keep_delivered: {max_age: 5}", 4, "has no unit"),
        (SITE + PUSH % "keep_delivered: {max_age: 0s}", 4, "must be longer than zero"),
        (SITE + PUSH % "keep_delivered: {max_bytes: lots}", 4, "is not a size"),
        (SITE + PUSH % "keep_delivered: {max_byte: 1}", 4, "did you mean `max_bytes`?"),
        (LINGER % ("crossdock", "1h1ms"), 5, "`linger`: must be at most 1h"),
        (LINGER % ("crossdock", "10"), 5, "has no unit"),
        (LINGER % ("crossdock", "-1s"), 5, "is not a duration"),
        (LINGER % ("amqp", "1s"), 5, "`linger` is only for a remote of the kind `crossdock`"),
    ],
)
def test_a_mistake_is_named_with_its_line(folder, text, line, cause):
    error = folder.error(text)
    assert error.startswith(f"routes.yaml:{line}:") and cause in error


def test_explain_shows_those_that_are_set(folder):
    def explained(text):
        ran = crossdock("explain", str(folder.write(text)), "--topic", "a")
        assert ran.code == 0, ran.err
        return ran.out

    site = "site: here\nremotes: {east: {url: 'crossdock://e', linger: 10s}}\n"
    out = explained(site + PUSH % "priority: 2, keep_delivered: {max_age: 1h}")
    assert "priority: 2" in out and "keep_delivered: 1h, 256MiB" in out and "linger of the remote east: 10s" in out
    assert "keep_delivered: off" in explained(SITE + PUSH % "keep_delivered: off")
    out = explained(SITE + PUSH % "window: 1")
    assert [key for key in ("priority", "keep_delivered", "linger") if key in out] == []


LINKED = """
site: a
remotes:
  b: {url: "crossdock://127.0.0.1:%d", linger: 0s}
shovels:
  s: {from: {queue: out}, to: {remote: b, queue: in}, priority: 5}
federation:
  f: {remote: b, queue: work, keep_delivered: on}
"""
CHANGES = [
    ("priority: 5", "priority: 9", "priority: 5 -> 9", {"s"}),
    ("keep_delivered: on", "keep_delivered: off", "keep_delivered: on -> off", {"f"}),
    ("keep_delivered: on", "keep_delivered: {max_age: 1h}", "keep_delivered.max_age: 1d -> 1h", {"f"}),
    ("linger: 0s", "linger: 10ms", "linger: 0s -> 10ms", {"s", "f"}),
]


@pytest.mark.parametrize(("old", "new", "shown", "restarted"), CHANGES)
def test_a_change_restarts_only_what_it_concerns(folder, old, new, shown, restarted):
    before, after = (LinkPlan(folder.load(text)) for text in (LINKED % 1, (LINKED % 1).replace(old, new)))
    assert {"s", "f"} - asyncio.run(before.lasting_links(after)) == restarted
    assert before.lasting_remotes(after) == (set() if "linger" in new else {"b"})


def test_plan_shows_a_change_and_reload_applies_it(make_site):
    other = make_site("site: b")
    site = make_site(LINKED % other.port("http"))
    wait_until(lambda: other.log().count("linked in") == 1)
    for old, new, shown, restarted in CHANGES:
        site.rewrite(LINKED % other.port("http"))
        reload(site)
        edit(site, old, new)
        assert shown in command(site, "plan").output
        assert {name for _, kind, name in reload(site) if kind == "link"} == restarted
    wait_until(lambda: other.log().count("linked in") == 2)
