from datetime import UTC, datetime, timedelta

import pytest
from pika.exceptions import NackError

from tests.adapters.amqp.server.support import unique, x_arguments


def dying_into(channel, target, **arguments):
    return channel.queue(dead_letter_exchange="", dead_letter_routing_key=target, **arguments)


def history(delivery):
    return [(death["queue"], death["reason"], death["count"]) for death in delivery.headers["x-death"]]


def test_a_rejected_message_tells_its_story(channel):
    dead = channel.queue()
    queue = dying_into(channel, dead)
    headers = {"n": 1, "CC": ["shown"], "BCC": ["hidden"]}
    channel.publish(queue, b"x", expiration="600000", message_id="m", headers=headers, delivery_mode=2)
    channel.basic_reject(channel.take(queue, auto_ack=False).tag, requeue=False)
    letter = channel.take(dead)
    assert (letter.body, letter.method.routing_key, letter.method.redelivered) == (b"x", dead, False)
    assert (letter.properties.expiration, letter.properties.message_id) == (None, "m")
    assert abs(letter.headers["x-death"][0].pop("time") - datetime.now(UTC)) < timedelta(minutes=5)
    death = {"reason": "rejected", "queue": queue, "exchange": ""}
    assert letter.headers == {
        "n": 1,
        "CC": ["shown"],
        "x-death": [death | {"count": 1, "routing-keys": [queue, "shown"], "original-expiration": "600000"}],
        **{f"x-{which}-death-{name}": value for which in ("first", "last") for name, value in death.items()},
    }


def test_without_a_key_of_its_own_a_dead_letter_keeps_all_its_keys(channel):
    exchange = channel.exchange("direct")
    queue = channel.queue(dead_letter_exchange=exchange, message_ttl=0)
    targets = [channel.bound_queue(exchange, key) for key in (queue, "cc", "bcc")]
    channel.publish(queue, headers={"CC": ["cc"], "BCC": ["bcc"]})
    assert [history(channel.take(target)) for target in targets] == [[(queue, "expired", 1)]] * 3


def test_overflow_is_dead_lettered(channel):
    dead = channel.queue()
    dropping = dying_into(channel, dead, max_length=1)
    channel.publish(dropping, b"old", b"new")
    letter = channel.take(dead)
    assert (letter.body, history(letter)) == (b"old", [(dropping, "maxlen", 1)])
    refusing = dying_into(channel, dead, max_length=1, overflow="reject-publish-dlx")
    with pytest.raises(NackError):
        channel.publish(refusing, b"old", b"new")
    letter = channel.take(dead)
    assert (letter.body, history(letter)) == (b"new", [(refusing, "maxlen", 1)])


def test_a_retry_loop_counts_its_rounds(channel):
    work = unique()
    wait = dying_into(channel, work, message_ttl=10)
    arguments = x_arguments(dead_letter_exchange="", dead_letter_routing_key=wait)
    channel.queue_declare(work, durable=True, arguments=arguments)
    channel.publish(work)
    for _ in range(3):
        channel.basic_nack(channel.take(work, auto_ack=False).tag, requeue=False)
    last = channel.take(work)
    assert history(last) == [(wait, "expired", 3), (work, "rejected", 3)]
    assert (last.headers["x-first-death-queue"], last.headers["x-last-death-queue"]) == (work, wait)


def test_a_message_that_is_published_again_starts_a_new_history(channel):
    dead = channel.queue()
    queue = dying_into(channel, dead, message_ttl=0)
    channel.publish(queue)
    channel.publish(queue, headers=channel.take(dead).headers | {"x-first-death-queue": "elsewhere"})
    again = channel.take(dead)
    assert (history(again), again.headers["x-first-death-queue"]) == ([(queue, "expired", 1)], queue)


def test_a_cycle_without_a_consumer_ends(channel):
    exchange = channel.exchange("fanout")
    queue = channel.queue(dead_letter_exchange=exchange, message_ttl=1)
    channel.queue_bind(queue, exchange)
    witness = channel.bound_queue(exchange)
    channel.publish(queue)
    assert history(channel.take(witness)) == [(queue, "expired", 1)]
    channel.publish(queue, b"marker")  # it expires after the first would have, had that gone round
    assert channel.take(witness).body == b"marker"
    assert (channel.count(queue), channel.count(witness)) == (0, 0)


def test_a_missing_dead_letter_exchange_is_no_error(channel):
    queue = channel.queue(dead_letter_exchange=unique())
    channel.publish(queue, b"1", b"2")
    channel.basic_reject(channel.take(queue, auto_ack=False).tag, requeue=False)
    assert channel.drain(queue) == [b"2"]


@pytest.mark.parametrize(("limit", "deliveries"), [({"delivery_limit": 2}, 3), ({}, 21)])
def test_delivery_limit(channel, limit, deliveries):
    dead = channel.queue()
    queue = dying_into(channel, dead, queue_type="quorum", **limit)
    channel.publish(queue)
    received = channel.listen(queue)
    for count in range(deliveries):
        channel.wait(lambda: received)
        delivery = received.pop()
        assert delivery.headers == ({"x-delivery-count": count} if count else None)
        channel.basic_nack(delivery.tag)
    assert history(channel.take(dead)) == [(queue, "delivery_limit", 1)]


def test_a_negative_delivery_limit_is_none(channel):
    queue = channel.queue(queue_type="quorum", delivery_limit=-1)
    channel.publish(queue)
    for _ in range(25):
        channel.basic_nack(channel.take(queue, auto_ack=False).tag)
    assert channel.take(queue).headers == {"x-delivery-count": 25}


def test_a_dead_letter_key_is_at_most_255_bytes(own):
    own.queue(dead_letter_exchange="", dead_letter_routing_key="k" * 255)
    with own.refused(406, "longer than 255 bytes") as channel:
        channel.queue(dead_letter_exchange="", dead_letter_routing_key="é" * 128)
