import pytest
from pika.exceptions import ChannelClosedByBroker, NackError

from tests.adapters.amqp.server.support import bodies, unique, x_arguments
from tests.support.wait import wait_until


def is_gone(channel, queue):
    other = channel.another(confirms=False)
    try:
        other.count(queue)
    except ChannelClosedByBroker as error:
        return error.reply_code == 404
    other.close()
    return False


def test_an_empty_name_means_a_new_queue_and_then_that_queue(channel):
    name = channel.queue_declare("", exclusive=True).method.queue
    assert name.startswith("amq.gen-")
    channel.queue_bind("", "amq.direct", "")
    channel.publish(name, b"x", exchange="amq.direct")
    assert channel.drain("") == [b"x"]
    with channel.refused(404, "no previously declared queue") as other:
        other.queue_purge("")
    with channel.refused(403, "reserved prefix") as other:
        other.queue_declare("amq.mine", durable=True)


def test_declare_reports_messages_and_consumers(channel):
    queue = channel.queue()
    channel.publish(queue, b"1", b"2", b"3")
    channel.basic_qos(prefetch_count=1)
    received = channel.listen(queue)
    channel.wait(lambda: received)
    found = channel.queue_declare(queue, durable=True).method
    assert (found.message_count, found.consumer_count) == (2, 1)
    with channel.refused(404, "NOT_FOUND - no queue 'nowhere' in vhost '/'") as other:
        other.count("nowhere")


def test_an_exclusive_queue_belongs_to_its_connection(broker, channel, open_channel):
    owner = open_channel(broker)
    queue = owner.queue_declare(unique(), exclusive=True).method.queue
    for use in ("count", "listen", "take", "queue_purge", "queue_delete"):
        with channel.refused(405, "RESOURCE_LOCKED - cannot obtain exclusive access") as other:
            getattr(other, use)(queue)
    channel.publish(queue, b"anyone may publish")
    assert owner.another().drain(queue) == [b"anyone may publish"]
    owner.connection.close()
    wait_until(lambda: is_gone(channel, queue))


def test_an_auto_delete_queue_goes_with_its_last_consumer(channel):
    queue = channel.queue_declare(unique(), durable=True, auto_delete=True).method.queue
    channel.drain(queue)
    first, second = channel.another(), channel.another()
    first.listen(queue)
    second.listen(queue)
    first.close()
    assert not is_gone(channel, queue)
    second.close()
    wait_until(lambda: is_gone(channel, queue))


def test_purge_spares_what_is_unacknowledged(channel):
    queue = channel.queue()
    channel.publish(queue, b"1", b"2", b"3")
    held = channel.take(queue, auto_ack=False)
    assert channel.queue_purge(queue).method.message_count == 2
    channel.basic_nack(held.tag)
    assert channel.take(queue).body == b"1"


def test_delete_and_its_conditions(channel):
    queue, used = channel.queue(), channel.queue()
    channel.publish(queue, b"1", b"2")
    channel.listen(used)
    with channel.refused(406, "not empty") as other:
        other.queue_delete(queue, if_empty=True)
    with channel.refused(406, "in use") as other:
        other.queue_delete(used, if_unused=True)
    assert channel.queue_delete(queue, if_unused=True).method.message_count == 2
    assert channel.queue_delete(queue).method.message_count == 0
    assert channel.queue_declare(queue, durable=True).method.message_count == 0


def test_a_queue_must_be_declared_the_same_way_again(channel):
    queue = channel.queue(message_ttl=1000)
    same = {"durable": True, "arguments": {"x-message-ttl": 1000, "x-queue-type": "classic", "anything": 1}}
    channel.queue_declare(queue, **same)
    where = f"for queue '{queue}' in vhost '/': received"
    for change, text in (
        ({"durable": False}, f"'durable' {where} 'false' but current is 'true'"),
        ({"auto_delete": True}, f"'auto_delete' {where} 'true' but current is 'false'"),
        ({"arguments": {"x-message-ttl": 5}}, f"'x-message-ttl' {where} '5' but current is '1000'"),
        ({"arguments": {}}, f"'x-message-ttl' {where} none but current is"),
        ({"arguments": x_arguments(message_ttl=1000, max_length=1)}, "'x-max-length'"),
        ({"arguments": x_arguments(message_ttl=1000, queue_type="quorum")}, "'x-queue-type'"),
    ):
        with channel.refused(406, f"PRECONDITION_FAILED - inequivalent arg {text}") as other:
            other.queue_declare(queue, **same | change)


def test_invalid_arguments(channel):
    for name, value in (
        ("message_ttl", -1),
        ("message_ttl", "1"),
        ("expires", 0),
        ("max_length", True),
        ("max_length_bytes", -1),
        ("max_priority", 256),
        ("overflow", "explode"),
        ("queue_type", "fast"),
        ("queue_mode", "eager"),
        ("single_active_consumer", 1),
        ("dead_letter_exchange", None),
        ("dead_letter_routing_key", "without an exchange"),
    ):
        with channel.refused(406, f"'x-{name.replace('_', '-')}'") as other:
            other.queue(**{name: value})


def test_lazy_and_quorum_queues(channel):
    for queue in (channel.queue(queue_mode="lazy"), channel.queue(queue_type="quorum")):
        channel.publish(queue, b"1", b"2")
        assert channel.drain(queue) == [b"1", b"2"]
    for name, options in (
        (unique(), {}),
        (unique(), {"durable": True, "exclusive": True}),
        (unique(), {"durable": True, "auto_delete": True}),
        ("", {"durable": True}),
    ):
        with channel.refused(406) as other:
            other.queue_declare(name, arguments={"x-queue-type": "quorum"}, **options)


def test_messages_expire_by_the_queue_or_by_their_own_time(channel):
    short, long = channel.queue(message_ttl=50), channel.queue(message_ttl=600_000)
    channel.publish(short, expiration="600000")
    channel.publish(long, b"brief", expiration="50")
    channel.publish(long, b"lasting")
    channel.wait_for_count(short, 0)
    channel.wait_for_count(long, 1)
    assert channel.drain(long) == [b"lasting"]
    for wrong in ("", "-1", "1.5", "soon"):
        with channel.refused(406, "invalid expiration") as other:
            other.publish(long, expiration=wrong)


def test_no_time_to_live_reaches_only_a_waiting_consumer(channel):
    queue = channel.queue(message_ttl=0)
    channel.publish(queue, b"lost")
    channel.wait_for_count(queue, 0)
    received = channel.listen(queue, auto_ack=True)
    channel.publish(queue, b"heard")
    channel.wait(lambda: received)
    assert bodies(received) == [b"heard"]


def test_an_unused_queue_expires(channel):
    exchange = channel.exchange("fanout")
    used = channel.queue(expires=1500)
    channel.listen(used)
    unused = channel.queue(expires=1500)
    channel.queue_bind(unused, exchange)

    def is_unroutable():  # Asking for the queue would count as using it.
        try:
            channel.publish("", exchange=exchange, mandatory=True)
        except Exception as error:
            return "unroutable" in str(error)

    wait_until(is_unroutable)
    assert is_gone(channel, unused)
    assert not is_gone(channel, used)


@pytest.mark.parametrize("limit", [{"max_length": 2}, {"max_length_bytes": 4}])
def test_a_full_queue_drops_its_head_or_refuses(channel, limit):
    dropping, refusing = channel.queue(**limit), channel.queue(overflow="reject-publish", **limit)
    channel.publish(dropping, b"aa", b"bb", b"cc")
    assert channel.drain(dropping) == [b"bb", b"cc"]
    channel.publish(refusing, b"aa", b"bb")
    with pytest.raises(NackError):
        channel.publish(refusing, b"cc")
    assert channel.take(refusing).body == b"aa"
    channel.publish(refusing, b"dd")
    assert channel.drain(refusing) == [b"bb", b"dd"]


def test_one_full_queue_does_not_keep_a_message_from_the_others(channel):
    exchange, full = channel.exchange("fanout"), channel.queue(max_length=0, overflow="reject-publish")
    channel.queue_bind(full, exchange)
    roomy = channel.bound_queue(exchange)
    with pytest.raises(NackError):
        channel.publish("", b"x", exchange=exchange)
    assert channel.take(roomy).body == b"x"


def test_priorities(channel):
    ranked, plain = channel.queue(max_priority=5), channel.queue()
    for queue in (ranked, plain):
        for body, priority in ((b"none", None), (b"3", 3), (b"5", 5), (b"capped", 200), (b"3 later", 3)):
            channel.publish(queue, body, priority=priority)
    assert channel.drain(ranked) == [b"5", b"capped", b"3", b"3 later", b"none"]
    assert channel.drain(plain) == [b"none", b"3", b"5", b"capped", b"3 later"]


def test_a_quorum_queue_has_two_priorities(channel):
    queue = channel.queue(queue_type="quorum")
    channel.publish(queue, b"first", priority=0)
    channel.publish(queue, b"normal", priority=4)
    channel.publish(queue, b"high", priority=5)
    order = channel.drain(queue)
    assert order.index(b"first") < order.index(b"normal") > order.index(b"high")


def test_a_full_priority_queue_drops_what_matters_least(own):
    queue = own.queue(max_priority=5, max_length=2)
    for priority in (5, 1, 3):
        own.publish(queue, str(priority), priority=priority)
    assert own.drain(queue) == [b"5", b"3"]
