"""A short, seeded pass over every target, and the inputs that once broke one. The name puts it on both builds."""

import ctypes
import logging
from typing import get_args

import pytest
from msgspec import msgpack

from adapters.site import frames
from tests.fuzz import connections, links, sites, talks
from tests.fuzz.engine import Target, fuzz
from tests.fuzz.findings import FINDINGS
from tests.fuzz.shapes import as_json, encode
from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.xdist_group("fuzz")  # one worker imports it all
_QUICK_TARGETS = {"amqp-table", "names", "password-hash", "stream-start", "site-packets", "backup-stream"}


def _told(outcome):
    return "\n".join(f"{each.place}\n{each.details}{each.steps!r:.2000}" for each in outcome.findings.values())


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_breaks(name):
    target, count = TARGETS[name], 100 if name in _QUICK_TARGETS else 3
    seeds = target.seeds[:: len(target.seeds) // 3 + 1][: 1 if name in links.TARGETS else None]
    count = 1 if name in links.TARGETS else count
    outcome = fuzz(target._replace(seeds=seeds), 1, inputs=count, corpus=FINDINGS.get(name, ()), seconds_each=30)
    assert not _told(outcome)
    assert outcome.inputs == len(seeds) + len(FINDINGS.get(name, ())) + count


@pytest.mark.parametrize("name", talks.TALKS)
def test_the_seeds_get_past_the_login(name):
    protocol, seeds = talks.TALKS[name]
    heard = connections.talk(protocol, list(map(encode, seeds[0])))
    listener = "stream" if name == "stream" else "mqtt"
    assert any(body in heard[listener] for body in (b"hi", b"zero")) or b"hi" in heard["client"]


@pytest.mark.parametrize("name", sites.TARGETS)
def test_another_sites_seeds_move_messages_and_break_no_rule(name):
    target = sites.TARGETS[name]
    for number, seed in enumerate(target.seeds):
        heard, _ = target.run(list(map(encode, seed)))
        reasons = {frame.reason for frame in heard if isinstance(frame, frames.Goodbye | frames.Detach)}
        assert all(not reason or "shutting down" in reason or "it stops" in reason for reason in reasons), number
        assert number or any(isinstance(frame, frames.Answer | frames.Batch) for frame in heard)


def test_every_frame_is_among_the_seeds():
    steps = [encode(step) for target in sites.TARGETS.values() for seed in target.seeds for step in seed]
    sent = {type(msgpack.decode(step[2:], type=frames.Frame)) for step in steps if step[0] == sites.FRAME}
    assert sent == set(get_args(frames.Frame))


def _spin():
    while True:
        pass


def _log_and_go_on():
    try:
        raise KeyError("planted")
    except KeyError:
        logging.getLogger("crossdock").exception("an internal error")


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (lambda: [][0], "IndexError"),
        (_log_and_go_on, "KeyError"),
        (_spin, "hang"),
        (lambda: ctypes.string_at(0), "crash"),
        (lambda: bytearray(2 << 30), "MemoryError"),
    ],
)
def test_a_planted_fault_is_found(fault, place):
    def parse(steps):
        if b'"size": -1' in steps[0]:
            fault()

    outcome = fuzz(Target(parse, [[as_json(size=1)]]), 1, inputs=300, seconds_each=0.1 if place == "hang" else 30)
    (finding,) = outcome.findings.values()
    assert finding.place.startswith(place)
    assert b'"size": -1' in finding.steps[0]
