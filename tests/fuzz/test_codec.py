"""A short, seeded pass over every target, and the inputs that once broke one. The name puts it on both builds."""

import ctypes
import logging

import pytest

from tests.fuzz import connections, links, talks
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
