"""A poison message is parked, and a destination that fails on every message parks none. No sockets."""

import pytest

from adapters.link.contract import PoisonSuspected
from gateway.links.retry import PoisonDetector

ATTEMPTS = 5


class Link:
    """Sends one message at a time, as the runner does after a failure. A second passes with each backoff."""

    def __init__(self, count, window=100):
        self.detector, self.source, self.window = PoisonDetector(ATTEMPTS), list(range(count)), window
        self.arrived, self.parked, self.tries, self.now = [], [], [], 0

    def run(self, takes, seconds, is_refusal=False):
        end = self.now + seconds * 1000
        while self.source and self.now < end:
            held, detector = self.source[: self.window], self.detector
            serial = held[0] if detector.probe is None else detector.probe
            self.tries.append(serial)
            if takes(serial):
                detector.answered(1)
                self._finish(serial, self.arrived)
            elif detector.failed(
                PoisonSuspected("no", serial, is_refusal), [serial], held, len(held) < len(self.source), False, self.now
            ):
                self._finish(serial, self.parked)
            elif detector.probe is None:
                self.now += 1000
        return self

    def _finish(self, serial, fate):
        self.detector.finished([serial])
        self.source.remove(serial)
        fate.append(serial)


def test_a_destination_that_fails_on_everything_parks_nothing_and_gets_all_in_order():
    for seconds in range(1, 400, 7):
        link = Link(50).run(lambda serial: serial < 3, seconds)
        link.run(lambda serial: True, 1)
        assert (link.arrived, link.parked) == (list(range(50)), [])


def test_probes_grow_rare():
    link = Link(50).run(lambda serial: False, 3600)
    assert sum(serial != 0 for serial in link.tries) < len(link.tries) / 10


def test_a_poison_message_is_parked_once_another_has_passed():
    link = Link(5).run(lambda serial: serial != 1, 10)
    assert (link.arrived, link.parked, link.tries.count(1)) == ([0, 2, 3, 4], [1], ATTEMPTS + 1)


def test_a_short_run_of_poison_messages_keeps_the_order_of_the_rest():
    link = Link(40).run(lambda serial: serial >= 15, 120)
    assert (link.arrived, link.parked) == (list(range(15, 40)), list(range(15)))


def test_a_long_run_holds_up_the_rest_only_for_a_while():
    link = Link(300, window=1000).run(lambda serial: serial >= 200, 15, is_refusal=True)
    assert (sorted(link.arrived), link.parked) == (list(range(200, 300)), list(range(200)))


def test_one_success_in_an_outage_parks_at_most_one():
    for lucky in range(60):
        link = Link(50)
        link.run(lambda serial: len(link.tries) == lucky, 600, is_refusal=True)  # noqa: B023
        assert len(link.parked) <= 1


def test_of_messages_that_come_one_by_one_only_the_first_is_parked_without_a_sign_of_life():
    link = Link(1).run(lambda serial: False, 600)
    link.source.append(1)
    assert link.run(lambda serial: False, 600).parked == [0]
    link.source.append(2)
    link.run(lambda serial: serial == 2, 3)
    assert (link.arrived, link.parked) == ([2], [0, 1])


@pytest.mark.parametrize("window", [1, 2, 3])
def test_bad_messages_that_fill_the_window_wedge_nothing_and_an_outage_parks_few(window):
    link = Link(10, window).run(lambda serial: serial >= 4, 120)
    assert (link.arrived, link.parked) == (list(range(4, 10)), [0, 1, 2, 3])
    assert len(Link(1000, window).run(lambda serial: False, 86_400).parked) <= 14


def test_refusals_cost_no_backoff():
    link = Link(101).run(lambda serial: serial % 20 != 10, 1, is_refusal=True)
    assert (link.parked, len(link.arrived), link.now) == ([10, 30, 50, 70, 90], 96, 0)
    assert Link(100).run(lambda serial: False, 600, is_refusal=True).parked == []
