"""What a link sends after each kind of failure that a destination can report. No sockets."""

from contextlib import asynccontextmanager

import pytest

from adapters.link.contract import HungUpOn, LinkError, PoisonSuspected, Pushback, SeveralSuspected
from tests.gateway.links.bench import Bench


@asynccontextmanager
async def busy_link(folder):
    async with Bench(folder) as link:
        link.connect()
        link.arrive(range(500))
        assert link.in_flight == list(range(500))
        yield link


async def test_after_any_failure_few_go_at_first_and_all_in_order(tmp_path):
    async with busy_link(tmp_path) as link:
        link.fail(LinkError("cut"))
        link.connect()
        assert [link.take() for _ in range(6)] == [16, 32, 64, 128, 256, 4]
        await link.broker.stored()
        assert link.settled == list(range(500))


async def test_after_a_full_queue_they_go_one_at_a_time_until_they_have_flowed_for_five_seconds(tmp_path):
    async with busy_link(tmp_path) as link:
        link.fail(LinkError("full"), Pushback.NO_ROOM)
        link.seconds += 60  # waiting proves nothing
        link.connect()
        assert [link.take(after=1) for _ in range(7)] == [1, 1, 1, 1, 1, 1, 22]


async def test_a_cut_or_a_new_source_does_not_end_the_care(tmp_path):
    async with busy_link(tmp_path) as link:
        link.fail(LinkError("full"), Pushback.NO_ROOM)
        link.connect()
        assert [link.take(after=2) for _ in range(2)] == [1, 1]
        link.fail(LinkError("cut"))
        link.transfer.close()
        link.open_source()
        link.connect()
        link.arrive(range(1000, 1100))
        assert [link.take(after=2) for _ in range(5)] == [1, 1, 1, 1, 96]


async def test_a_refusal_counts_also_if_the_source_fails_while_the_last_answers_come_in(tmp_path):
    async with busy_link(tmp_path) as link:
        link.transfer.pushed_back(Pushback.NO_ROOM)
        for serial in range(1, 10):
            link.seconds += 1
            link.transfer.answered([serial])
        link.fail(LinkError("closed"))
        link.transfer.close()
        link.open_source()
        link.connect()
        link.arrive(range(1000, 1100))
        assert link.in_flight == [1000]


async def test_after_a_spent_quota_twice_as_many_go_after_each_ten_seconds(tmp_path):
    async with busy_link(tmp_path) as link:
        link.fail(LinkError("quota"), Pushback.TOO_FAST)
        link.connect()
        assert [link.take(after=5) for _ in range(8)] == [1, 1, 2, 2, 4, 4, 8, 8]
        link.fail(LinkError("quota"), Pushback.TOO_FAST)
        link.connect()
        assert link.in_flight == [30]


async def test_a_destination_with_a_quota_gets_one_and_then_few_on_its_first_connection_too(tmp_path):
    async with Bench(tmp_path) as link:
        link.connect(has_quota=True)
        link.arrive(range(100))
        assert [link.take() for _ in range(4)] == [1, 17, 34, 48]


async def test_a_hang_up_in_mid_flow_suspects_nothing_but_one_before_any_answer_does(tmp_path):
    async with busy_link(tmp_path) as link:
        link.transfer.answered([0])
        link.fail(HungUpOn("closed"))
        link.connect()
        assert link.in_flight == list(range(1, 17))
        link.fail(HungUpOn("closed"))
        link.connect()
        assert [link.take() for _ in range(17)] == [1] * 16 + [32]


async def test_a_message_that_is_hung_up_on_is_parked_once_another_has_passed(tmp_path):
    async with busy_link(tmp_path) as link:
        for _ in range(100):
            if 3 in link.in_flight:
                link.fail(HungUpOn("closed"))
                link.connect()
            else:
                link.take()
        await link.broker.stored()
        assert (link.link_state.counters.moved, link.link_state.in_parking()) == (499, 1)
        assert [serial for serial in link.settled if serial != 3] == [serial for serial in range(500) if serial != 3]


async def test_suspects_on_a_shared_connection_get_it_to_themselves(tmp_path):
    async with busy_link(tmp_path) as link:
        link.fail(SeveralSuspected("closed", 3))
        link.connect(send_alone=link.send_alone)
        assert [link.take() for _ in range(4)] == [1, 1, 1, 19]
        assert link.sent_alone == [0, 1, 2]


@pytest.mark.parametrize(("error", "parked"), [(SeveralSuspected("closed", 1), 0), (PoisonSuspected("closed"), 1)])
async def test_only_a_failure_that_no_other_link_can_have_caused_counts_against_a_message(tmp_path, error, parked):
    async with Bench(tmp_path) as link:
        link.arrive([1])
        for _ in range(5):
            link.connect()
            link.fail(error)
        assert link.link_state.counters.parked == parked
