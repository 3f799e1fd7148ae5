import time

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.adapters.amqp.server.support import bodies
from tests.support.wait import wait_until

FIVE = [b"1", b"2", b"3", b"4", b"5"]


def filled(channel, **arguments):
    queue = channel.queue(**arguments)
    channel.publish(queue, *FIVE)
    return queue


def test_get(channel):
    queue = filled(channel)
    first = channel.take(queue, auto_ack=False).method
    assert (first.delivery_tag, first.message_count, first.redelivered, first.routing_key) == (1, 4, False, queue)
    assert channel.drain(queue) == FIVE[1:]
    channel.close()
    again = channel.another().take(queue)
    assert (again.body, again.method.redelivered) == (b"1", True)


def test_prefetch_is_for_each_new_consumer(channel):
    one, two = filled(channel), filled(channel)
    channel.basic_qos(prefetch_count=2)
    first = channel.listen(one)
    channel.basic_qos(prefetch_count=1)
    second = channel.listen(two)
    channel.wait(lambda: (len(first), len(second)) == (2, 1))
    assert (channel.count(one), channel.count(two)) == (3, 4)
    channel.basic_ack(first[1].tag, multiple=True)
    channel.wait(lambda: len(first) == 4)
    assert (channel.count(one), channel.count(two)) == (1, 4)


def test_prefetch_for_the_whole_channel(channel):
    one, two = filled(channel), filled(channel)
    channel.basic_qos(prefetch_count=3, global_qos=True)
    first, second = channel.listen(one), channel.listen(two)
    channel.wait(lambda: len(first + second) == 3)
    assert channel.count(one) + channel.count(two) == 7
    channel.basic_qos(prefetch_count=7, global_qos=True)
    channel.wait(lambda: len(first + second) == 7)
    channel.basic_ack(1)
    channel.wait(lambda: len(first + second) == 8)
    assert channel.count(one) + channel.count(two) == 2


def test_prefetch_does_not_hold_back_a_consumer_without_acks(channel):
    queue = filled(channel)
    channel.basic_qos(prefetch_count=1)
    received = channel.listen(queue, auto_ack=True)
    channel.wait(lambda: len(received) == 5)
    channel.close()
    assert channel.another().count(queue) == 0


def test_consumers_take_turns(channel):
    queue = channel.queue()
    first, second = channel.listen(queue), channel.listen(queue)
    channel.publish(queue, *FIVE, b"6")
    channel.wait(lambda: len(first + second) == 6)
    assert sorted([bodies(first), bodies(second)]) == [[b"1", b"3", b"5"], [b"2", b"4", b"6"]]


def test_a_consumer_of_higher_priority_is_served_until_it_is_full(channel):
    queue = channel.queue()
    low = channel.listen(queue, arguments={"x-priority": -1})
    channel.basic_qos(prefetch_count=2)
    high = channel.listen(queue, arguments={"x-priority": 7})
    channel.publish(queue, *FIVE)
    channel.wait(lambda: len(low + high) == 5)
    assert (bodies(high), bodies(low)) == (FIVE[:2], FIVE[2:])


def test_exclusive_consumers(channel):
    taken, shared, single = channel.queue(), channel.queue(), channel.queue(single_active_consumer=True)
    channel.listen(taken, exclusive=True)
    channel.listen(shared)
    for queue, exclusive in ((taken, False), (shared, True), (single, True)):
        with channel.refused(403, "in exclusive use") as other:
            other.listen(queue, exclusive=exclusive)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_single_active_consumer(channel, kind):
    queue = channel.queue(single_active_consumer=True, queue_type=kind)
    leaving = channel.another()
    first = leaving.listen(queue)
    second = channel.listen(queue)
    channel.publish(queue, *FIVE)
    channel.wait(lambda: len(first) == 5)
    assert second == []
    leaving.basic_ack(first[1].tag, multiple=True)
    leaving.close()
    channel.wait(lambda: len(second) == 3)
    assert bodies(second) == FIVE[2:]


def test_on_a_quorum_queue_a_higher_priority_takes_over_once_all_is_settled(channel):
    queue = channel.queue(single_active_consumer=True, queue_type="quorum")
    low = channel.listen(queue)
    channel.publish(queue, b"1")
    channel.wait(lambda: low)
    high = channel.listen(queue, arguments={"x-priority": 1})
    channel.publish(queue, b"2")
    channel.wait_for_count(queue, 1)
    channel.basic_ack(low[0].tag)
    channel.wait(lambda: high)
    assert (bodies(low), bodies(high)) == ([b"1"], [b"2"])


def test_what_comes_back_keeps_its_place(channel):
    queue = filled(channel)
    for _ in range(4):
        channel.take(queue, auto_ack=False)
    channel.basic_reject(4)
    channel.basic_ack(2)
    channel.basic_nack(3, multiple=True)
    channel.wait_for_count(queue, 4)
    again = [channel.take(queue) for _ in range(4)]
    assert [(each.body, each.method.redelivered) for each in again] == [
        (b"1", True),
        (b"3", True),
        (b"4", True),
        (b"5", False),
    ]


def test_tag_zero_means_everything(channel):
    queue = filled(channel)
    received = channel.listen(queue)
    channel.wait(lambda: len(received) == 5)
    channel.basic_ack(0, multiple=True)
    channel.close()
    assert channel.another().drain(queue) == []


def test_recover(channel):
    queue = filled(channel)
    received = channel.listen(queue)
    channel.wait(lambda: len(received) == 5)
    channel.basic_ack(1)
    channel.basic_recover(requeue=True)
    channel.wait(lambda: len(received) == 9)
    assert [(each.body, each.method.redelivered) for each in received[5:]] == [(body, True) for body in FIVE[1:]]


def test_an_unknown_tag_closes_the_channel_and_requeues(channel):
    queue = filled(channel)
    with channel.refused(406, "PRECONDITION_FAILED - unknown delivery tag 1") as other:
        other.take(queue, auto_ack=False)
        other.take(queue, auto_ack=False)
        other.basic_ack(1)
        other.basic_ack(1)
    channel.wait_for_count(queue, 4)
    assert channel.drain(queue) == FIVE[1:]


def test_after_a_cancel_what_is_held_can_still_be_settled(channel):
    queue = filled(channel)
    channel.basic_qos(prefetch_count=2)
    received = channel.listen(queue, consumer_tag="mine")
    channel.wait(lambda: len(received) == 2)
    channel.basic_cancel("mine")
    channel.basic_ack(1)
    assert channel.count(queue) == 3
    channel.close()
    other = channel.another()
    other.wait_for_count(queue, 4)
    assert other.drain(queue) == FIVE[1:]


def test_a_consumer_hears_that_its_queue_was_deleted(channel):
    queue, cancelled = filled(channel), []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    received = channel.listen(queue, consumer_tag="mine")
    channel.wait(lambda: len(received) == 5)
    channel.another().queue_delete(queue)
    channel.wait(lambda: cancelled)
    channel.basic_ack(1)
    channel.basic_nack(2)
    channel.sync()
    assert cancelled == ["mine"]


@pytest.mark.parametrize("by_get", [False, True])
def test_a_delivery_that_is_never_acknowledged_times_out(own, by_get):
    queue = own.queue(consumer_timeout=100)
    own.publish(queue, b"x")
    slow = own.another()
    slow.take(queue, auto_ack=False) if by_get else slow.listen(queue)
    with pytest.raises(ChannelClosedByBroker, match=r"406.*acknowledgement on channel 2 timed out"):
        wait_until(lambda: slow.exchange_declare("amq.direct", passive=True) is None)
    assert own.take(queue).method.redelivered


def test_settling_the_oldest_delivery_buys_the_next_no_time(own):
    queue = own.queue(consumer_timeout=1500)
    own.publish(queue, *[b"x"] * 100)
    slow = own.another()
    received = slow.listen(queue)
    slow.wait(lambda: len(received) == 100)
    with pytest.raises(ChannelClosedByBroker, match="timed out"):
        for delivery in received:
            slow.basic_ack(delivery.tag)
            slow.exchange_declare("amq.direct", passive=True)
            time.sleep(0.2)
