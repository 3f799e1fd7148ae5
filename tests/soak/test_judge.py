"""The soak can fail: its judge is fed each harm, and each thing that only looks like one."""

from collections import Counter

import pytest

from tests.soak import faults, ledger, trends
from tests.soak.ledger import Arrival, Outbox, Tally
from tests.soak.report import report
from tests.soak.run import Outcome
from tests.soak.trends import MIB, Sample


def confirmed(count, promise=ledger.BETWEEN_SITES, has_ids=False):
    outbox = Outbox("path", has_ids)
    bodies = [body for _, body in outbox.batch(count)]
    outbox.confirm()
    return Tally("reader", promise, outbox), bodies


def read(tally, *bodies, settled=True, id_="id"):
    for body in bodies:
        tally.receive(Arrival(body, id_))
    if settled:
        tally.settled()
    tally.disconnected()


@pytest.mark.parametrize(
    ("order", "harm", "breaks"),
    [
        ([0, 2], "lost", ledger.PROMISES[:5]),
        ([0, 1], "lost", ledger.PROMISES[:5]),
        ([0, 1, 1, 2], "repeated", (*ledger.PROMISES[:4], ledger.UNCONFIRMED)),
        ([0, 2, 1], "reordered", [ledger.BETWEEN_SITES, ledger.TO_DEVICES]),
    ],
)
@pytest.mark.parametrize("promise", ledger.PROMISES, ids=lambda promise: promise.path)
def test_a_harm_is_counted_and_fails_the_promises_that_forbid_it(promise, order, harm, breaks):
    tally, bodies = confirmed(3, promise)
    read(tally, *(bodies[number] for number in order))
    assert tally.harms() == {harm: 1}
    assert (f"FAILED reader: 1 {harm}" in report(Outcome([tally]))) == (promise in breaks)
    assert bool(Outcome([tally]).failures()) == (promise in breaks)


def test_a_message_that_was_not_confirmed_may_arrive_or_not():
    tally, bodies = confirmed(1)
    (_, unconfirmed), _ = tally.outbox.batch(2)
    read(tally, *bodies, unconfirmed)
    assert tally.breaches() == []


def test_a_broken_connection_excuses_one_more_delivery_of_what_it_held():
    tally, (first, second) = confirmed(2)
    read(tally, first)
    read(tally, second, settled=False)
    read(tally, second, settled=False)
    assert (tally.harms(), tally.redelivered) == ({}, 1)
    read(tally, first, second, second)
    assert (tally.harms(), tally.redelivered) == ({"repeated": 2}, 2)


def test_in_a_stream_only_the_same_position_excuses_a_message():
    tally, (body,) = confirmed(1)
    for position in (1, 1, 2):
        tally.receive(Arrival(body, position=position))
        tally.disconnected()
    assert (tally.harms(), tally.redelivered) == ({"repeated": 1}, 1)


@pytest.mark.parametrize(("has_ids", "repeats"), [(False, 0), (True, 2)])
def test_a_resend_is_a_repeat_only_with_an_id_and_hides_none(has_ids, repeats):
    tally = Tally("reader", ledger.BETWEEN_SITES, Outbox("path", has_ids))
    tries = [body for _ in range(2) for _, body in tally.outbox.batch(2)]
    tally.outbox.confirm()
    read(tally, *tries)
    assert (tally.outbox.resent, tally.harms()) == (2, +Counter(repeated=repeats))
    read(tally, tries[-1])
    assert tally.harms() == {"repeated": repeats + 1}


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
def test_a_second_try_must_have_the_id_of_the_first(ids):
    tally, bodies = confirmed(1, ledger.TO_ANOTHER)
    for id_ in ids:
        read(tally, *bodies, id_=id_)
    assert tally.breaches() == [f"reader: 1 renamed, such as 0 from {ids[0]} to {ids[1]}"]


def test_a_body_that_was_never_sent_is_damaged():
    tally, (body,) = confirmed(1)
    read(tally, body, body[:-1], b"", b"path 7 0 ", confirmed(2)[1][1])
    assert tally.harms() == {"damaged": 4}


def test_large_messages_come_at_their_numbers_and_one_with_a_wrong_part_is_damaged():
    outbox = Outbox("path", False, large=ledger.Large(first=1, every=3, size=100_000))
    bodies = [body for _, body in outbox.batch(5)]
    assert [number for number, body in enumerate(bodies) if len(body) > 100_000] == [1, 4]
    assert outbox.large_confirmed == 0
    outbox.confirm()
    assert outbox.large_confirmed == 2
    tally = Tally("reader", ledger.BETWEEN_SITES, outbox)
    read(tally, *bodies[:4], bodies[4][:50_000] + bodies[1][50_000:])
    assert tally.harms() == {"damaged": 1, "lost": 1}


def test_a_path_that_carried_nothing_fails_even_where_loss_is_allowed():
    assert confirmed(3, ledger.UNCONFIRMED)[0].breaches() == ["reader: carried nothing"]


@pytest.mark.parametrize(("measure", "unit"), [("memory", MIB), ("descriptors", 1), ("disk", MIB)])
@pytest.mark.parametrize(
    ("shape", "grows"),
    [
        pytest.param(lambda second: second // 10, True, id="leak"),
        pytest.param(lambda second: second // 10 + second % 7 * 50, True, id="leak under backlogs"),
        pytest.param(lambda second: second // 10 * (second < 598), True, id="leak until the site stops"),
        pytest.param(lambda second: second % 7 * second, False, id="backlogs"),
        pytest.param(lambda second: min(second, 150), False, id="warming up"),
        pytest.param(lambda second: 50 * (second > 400), False, id="one step"),
    ],
)
def test_growth_is_a_floor_that_keeps_rising(measure, unit, shape, grows):
    samples = [Sample(second, 1, 0, 0, 0)._replace(**{measure: shape(second) * unit}) for second in range(600)]
    assert Outcome([], samples={"hub": samples}).failures() == [f"hub: {measure} grows"] * grows


def test_a_peak_past_the_limit_fails_even_in_a_short_life():
    samples = [Sample(0, 1, MIB, 0, 0, 129 * MIB), *[Sample(at, 2, MIB, 0, 0, 128 * MIB) for at in range(1, 9)]]
    assert Outcome([], samples={"hub": samples}).failures() == [
        "hub: memory peaked at 129.0 MiB, past its limit of 128"
    ]
    assert Outcome([], samples={"hub": samples[1:]}).failures() == []


def test_restarts_do_not_hide_a_leak():
    lives = [(1, 100), (2, 400), (3, 100), (4, 100)]
    ages = [(pid, age) for pid, seconds in lives for age in range(seconds)]
    samples = [Sample(at, pid, age * MIB, 0, 0) for at, (pid, age) in enumerate(ages)]
    assert [trend.measure for trend in trends.trends(samples) if trend.grows] == ["memory"]


def test_a_seed_fixes_the_plan():
    assert faults.plan(7, 1200) == faults.plan(7, 1200) != faults.plan(8, 1200)
