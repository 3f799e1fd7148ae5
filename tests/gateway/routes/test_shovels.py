"""Shovels: their ends, their settings, and cycles among them."""

import pytest

from broker.model.settings import DedupSettings, Overflow, QueueSettings
from gateway.routes.model import Retry, ShovelDestination, ShovelSource, Unroutable

SITE = """\
site: a
remotes: {hq: "crossdock://hq/shop"}
exchanges: {events: topic}
queues: {inbox: {bind: {exchange: events, key: "in.#"}}}
vhosts: {other: }
"""


def file_with(*shovels):
    return SITE + "shovels:\n" + "".join(f"  s{n}: {{{shovel}}}\n" for n, shovel in enumerate(shovels))


def one(folder, shovel):
    return folder.load(file_with(shovel)).shovels["s0"]


def copying(folder, settings):
    return one(folder, f"from: {{exchange: events}}, to: {{queue: b}}, {settings}")


def test_ends(folder):
    shovel = one(folder, "from: {remote: hq, queue: a}, to: {vhost: other, queue: b}")
    assert (shovel.source.remote.name, shovel.source.vhost, shovel.source.queue) == ("hq", "shop", "a")
    assert shovel.destination == ShovelDestination(vhost="other", queue="b")


def test_an_exchange_without_a_pattern_is_copied_whole(folder):
    assert copying(folder, "").source == ShovelSource(exchange="events")


def test_an_end_is_in_the_vhost_of_its_shovel(folder):
    routes = folder.load("vhosts: {v: {shovels: {s: {from: {queue: a}, to: {vhost: /, queue: a}}}}}")
    shovel = routes.vhosts["v"].shovels["s"]
    assert (shovel.vhost, shovel.source.vhost, shovel.destination.vhost) == ("v", "v", "/")


@pytest.mark.parametrize(
    ("end", "rule"),
    [
        ("exchange: events", Unroutable.PARK),
        ("topic: t", Unroutable.DROP),
        ("remote: hq, exchange: amq.topic", Unroutable.DROP),
        ("topic: t, unroutable: Wait", Unroutable.WAIT),
    ],
)
def test_unroutable(folder, end, rule):
    assert one(folder, f"from: {{queue: a}}, to: {{{end}}}").destination.unroutable is rule


def test_settings(folder):
    shovel = copying(
        folder,
        "buffer: {max_bytes: 10GiB, max_age: 7d, overflow: reject}, window: 16, headers: {line: 07}, paused: true",
    )
    assert shovel.buffer == QueueSettings(
        keep_all=True, max_bytes=10 << 30, ttl_ms=604_800_000, overflow=Overflow.REJECT
    )
    assert (shovel.window, shovel.headers, shovel.paused) == (16, {"line": "07"}, True)


def test_writing_out_the_defaults_changes_nothing(folder):
    retry = "retry: {first: 200ms, max: 30s, attempts: 5}"
    dedup = "dedup: {window: 1h, by: [id, key], conflict: park}"
    assert copying(folder, f"{retry}, {dedup}, buffer: {{overflow: drop-oldest}}") == copying(folder, "")


@pytest.mark.parametrize(
    ("text", "dedup"), [("24h", DedupSettings(86_400_000)), ("off", None), ("false", None), ("on", DedupSettings())]
)
def test_short_forms_of_dedup(folder, text, dedup):
    assert copying(folder, f"dedup: {text}").dedup == dedup


@pytest.mark.parametrize(("text", "retry"), [("first: 1m", Retry(60, 60)), ("max: 50ms", Retry(0.05, 0.05))])
def test_a_default_of_retry_gives_way_to_what_is_written(folder, text, retry):
    assert copying(folder, f"retry: {{{text}}}").retry == retry


@pytest.mark.parametrize(
    ("shovel", "cause"),
    [
        ("from: {queue: a}", "needs `to`"),
        ("form: {queue: a}, to: {queue: b}", "did you mean `from`?"),
        ("from: a, to: {queue: b}", "expected a mapping"),
        ("from: {remote: hq}, to: {queue: b}", "`from` needs a `queue`"),
        ("from: {queue: a, key: k}, to: {queue: b}", "`key` cannot stand beside `queue`"),
        ("from: {queue: a}, to: {queue: b, exchange: events}", "`exchange` cannot stand beside `queue`"),
        ("from: {queue: a}, to: {key: b, topic: c}", "only one of"),
        ("from: {queue: a}, to: {remote: HQ, queue: b}", "the remote `HQ` is not declared; did you mean `hq`?"),
        ("from: {queue: a}, to: {vhost: others, queue: b}", "did you mean `other`?"),
        ("from: {queue: a}, to: {remote: hq, vhost: other, queue: b}", "the path of its URL"),
        ("from: {queue: a}, to: {exchange: amq.topics}", "did you mean `amq.topic`?"),
        ("from: {exchange: ''}, to: {queue: b}", "default exchange"),
        ("from: {queue: s0.buffer}, to: {queue: b}", "kept for the buffer"),
        ("from: {queue: a}, to: {queue: b}, retry: {first: 2s, max: 1s}", "longer than `max`"),
        ("from: {queue: a}, to: {queue: b}, dedup: 3600", "has no unit"),
        ("from: {queue: a}, to: {queue: b}, window: 65537", "at most 65536"),
        ("from: {key: a}, to: {queue: b}, buffer: {overflow: reject-and-dead-letter}", "not one of"),
    ],
)
def test_a_mistake(folder, shovel, cause):
    assert cause in folder.error(file_with(shovel))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("shovels: {s: ENDS}\nvhosts: {v: {shovels: {s: ENDS}}}", "declared twice"),
        ("shovels: {s: ENDS}\nqueues: {s.buffer: }", "kept for the buffer"),
        ("shovels: {amq: ENDS}", "reserved"),
        (f"shovels: {{{'s' * 249}: ENDS}}", "may have 248 bytes"),
    ],
    ids=["twice", "buffer", "reserved", "long"],
)
def test_a_name_that_cannot_be_used(folder, text, cause):
    assert cause in folder.error(text.replace("ENDS", "{from: {queue: a}, to: {queue: b}}"))


@pytest.mark.parametrize(
    ("shovel", "cause"),
    [
        ("from: {queue: a}, to: {exchange: event}", "waits until a client declares it; did you mean `events`?"),
        ("from: {queue: a}, to: {queue: b}, buffer: {max_age: 1d}", "`buffer` has no effect"),
    ],
)
def test_a_warning(folder, shovel, cause):
    assert cause in folder.warning(file_with(shovel))


@pytest.mark.parametrize(
    "shovels",
    [
        ["from: {queue: a}, to: {queue: a}"],
        ["from: {queue: a}, to: {exchange: '', key: a}"],
        ["from: {queue: inbox}, to: {exchange: events, key: 'in.{key}'}"],
        ["from: {queue: a}, to: {remote: hq, queue: b}", "from: {remote: hq, queue: b}, to: {queue: a}"],
        ["from: {topic: t/+}, to: {remote: hq, key: '{key}'}", "from: {remote: hq, key: t.x}, to: {key: '{key}'}"],
    ],
)
def test_a_cycle_is_warned_of(folder, shovels):
    warning = folder.warning(file_with(*shovels))
    assert "a cycle of shovels" in warning
    assert all(f"`s{n}`" in warning for n in range(len(shovels)))


@pytest.mark.parametrize(
    "shovels",
    [
        ["from: {queue: a}, to: {remote: hq, queue: a}"],
        ["from: {topic: 'a/#'}, to: {topic: 'b/{1}'}"],
        ["from: {queue: inbox}, to: {exchange: events, key: 'out.{key}'}"],
        ["from: {key: up.*}, to: {remote: hq, key: '{key}'}", "from: {remote: hq, key: down.*}, to: {key: '{key}'}"],
    ],
)
def test_keys_that_never_meet_are_no_cycle(folder, shovels):
    assert folder.check(file_with(*shovels)).routes.warnings == ()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("b", "c", "`b` is still a link of this file"),
        ("a", "c", "`a` is still a link of this file"),
        ("c", "c", "the link `a` takes the place of `c` already"),
    ],
)
def test_a_former_name_must_be_free(folder, first, second, cause):
    shovel = "{{was: {0}, from: {{queue: {1}1}}, to: {{queue: {1}2}}}}".format
    assert cause in folder.error(f"shovels: {{a: {shovel(first, 'a')}, b: {shovel(second, 'b')}}}")


def test_each_part_of_a_partitioned_shovel_has_a_former_name(folder):
    routes = folder.load("""
        site: s
        remotes: {x: "crossdock://x", y: "crossdock://y"}
        shovels: {new: {was: old, from: {topic: a}, to: {remote: [x, y], partition_by: key, queue: q}}}
    """)
    assert {name: link.was for name, link in routes.shovels.items()} == {
        "new": "old",
        "new.x": "old.x",
        "new.y": "old.y",
    }


def test_no_link_takes_the_name_of_the_queue_for_what_another_holds(folder):
    shovel = "{from: {topic: a}, to: {queue: b}}"
    assert "a name that `x` needs" in folder.error(f"shovels: {{x: {shovel}, x.held: {shovel}}}")
