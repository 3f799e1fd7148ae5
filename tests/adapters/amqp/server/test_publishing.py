import struct
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from adapters.amqp import content, frames
from adapters.amqp.content import join_properties, split_properties
from adapters.amqp.methods import Method
from adapters.amqp.tables import join_table, long, split_table
from tests.adapters.amqp.server.support import Bare, publish_frames

DIRECT = "amq.rabbitmq.reply-to"


def test_every_property_arrives(channel):
    queue = channel.queue()
    headers = {
        "text": "é\n",
        "bytes": b"\xff\0",
        "numbers": [-1, 1 << 40, True, None],
        "decimal": Decimal("3.14"),
        "time": datetime(2030, 1, 2, tzinfo=UTC),
        "table": {"in": {"side": []}},
    }
    properties = {
        "content_type": "a/b",
        "content_encoding": "gzip",
        "headers": headers,
        "delivery_mode": 2,
        "priority": 3,
        "correlation_id": "c",
        "reply_to": "r",
        "expiration": "600000",
        "message_id": "m",
        "timestamp": 1234,
        "type": "t",
        "user_id": "admin",
        "app_id": "a",
        "cluster_id": "z",
    }
    channel.publish(queue, **properties)
    assert vars(channel.take(queue).properties) == properties


def test_every_field_type_keeps_its_letter_through_dead_lettering(broker, channel):
    dead = channel.queue()
    queue = channel.queue(dead_letter_exchange="", dead_letter_routing_key=dead, message_ttl=0)
    numbers = {"t": "?", "b": "b", "B": "B", "s": "h", "u": "H", "I": "i", "i": "I", "l": "q", "f": "f", "d": "d"}
    values = {letter: struct.pack(f">{layout}", 1) for letter, layout in numbers.items()}
    values |= {"D": b"\2\0\0\0\7", "T": bytes(7) + b"\1", "V": b"", "S": long(b"\xff"), "x": long(b"x")}
    values |= {"A": long(b"B\1s\0\2"), "F": long(b"\1ku\0\3")}
    fields = [(letter.encode(), letter.encode() + value) for letter, value in values.items()]
    with Bare(broker) as bare:
        bare.open().write(publish_frames(queue, b"x", join_properties({content.HEADERS: join_table(fields)})))
        channel.wait_for_count(dead, 1)
        bare.send(1, Method.BASIC_GET, dead, True)
        bare.expect(Method.BASIC_GET_OK)
        received = split_table(split_properties(bare.frame()[1][frames.HEADER_FIELDS_BYTES :])[content.HEADERS])
    assert {field for field in received if not field[0].startswith(b"x-")} == set(fields)


def test_bodies_of_every_size_cross_frames(broker, channel, open_channel):
    queue, narrow = channel.queue(), open_channel(broker, frame_max=8192)
    sent = [bytes([size % 251]) * size for size in (0, 1, 8183, 8184, 8185, 131_064, 131_065, 2_000_000)]
    channel.publish(queue, *sent)
    assert narrow.drain(queue) == sent
    narrow.publish(queue, *sent)
    assert channel.drain(queue) == sent


def test_confirms_answer_each_number_once(broker, channel):
    roomy, full = channel.queue(), channel.queue(max_length=0, overflow="reject-publish")
    targets = [roomy, full, full, roomy, "nowhere", roomy, full] * 20
    with Bare(broker) as bare:
        bare.open().write(publish_frames(roomy))  # not numbered
        bare.send(1, Method.CONFIRM_SELECT, True)
        bare.write(b"".join(publish_frames(target, properties=b"\x10\0\2") for target in targets))
        answers = {}
        while len(answers) < len(targets):
            method, (tag, multiple, *_) = bare.method()
            assert tag not in answers
            for number in range(1 if multiple else tag, tag + 1):
                answers.setdefault(number, method)
    assert [answers[n] is Method.BASIC_NACK for n in sorted(answers)] == [target == full for target in targets]


def test_user_id_must_be_the_login(channel):
    queue = channel.queue()
    with channel.refused(406, "user_id property set to 'eve' but authenticated user was 'admin'") as other:
        other.publish(queue, user_id="eve")
    assert channel.count(queue) == 0


def test_a_transaction_publishes_and_settles_at_its_commit(channel):
    source, target = channel.queue(), channel.queue()
    channel.publish(source, b"1", b"2")
    tx = channel.another(confirms=False)
    tx.tx_select()
    first, second = tx.take(source, auto_ack=False), tx.take(source, auto_ack=False)
    tx.publish(target, b"undone")
    tx.basic_ack(second.tag, multiple=True)
    tx.tx_rollback()
    tx.publish(target, b"done")
    tx.basic_ack(first.tag, multiple=True)
    assert tx.count(target) == 0
    tx.tx_commit()
    assert channel.drain(target) == [b"done"]
    tx.publish(target, b"left open")
    tx.basic_ack(second.tag)
    tx.close()
    assert channel.take(source).body == b"2"
    assert (channel.count(source), channel.count(target)) == (0, 0)


def test_wrong_use_of_transactions(channel):
    for steps in (["tx_commit"], ["tx_rollback"], ["tx_select", "confirm_delivery"], ["confirm_delivery", "tx_select"]):
        with channel.refused(406) as other:
            for step in steps:
                getattr(other, step)()
    full = channel.queue(max_length=0, overflow="reject-publish")
    with channel.refused(406, "partial tx completion") as other:
        other.tx_select()
        other.publish(full)
        other.tx_commit()


def test_direct_reply_to(broker, channel, open_channel):
    requests, caller = channel.queue(), open_channel(broker)
    replies = caller.listen(DIRECT, auto_ack=True)
    for number in ("1", "2"):
        caller.publish(requests, reply_to=DIRECT, correlation_id=number)
        address = channel.take(requests).properties.reply_to
        assert address.startswith(f"{DIRECT}.")
        channel.publish(address, b"answer", correlation_id=number)
    caller.wait(lambda: len(replies) == 2)
    assert [(reply.body, reply.properties.correlation_id) for reply in replies] == [(b"answer", "1"), (b"answer", "2")]
    assert channel.queue_declare(address, passive=True).method.consumer_count == 1
    caller.connection.close()
    channel.publish(address, b"too late")


def test_wrong_use_of_direct_reply_to(channel):
    with channel.refused(406, "reply consumer cannot acknowledge") as other:
        other.listen(DIRECT)
    with channel.refused(406, "fast reply consumer does not exist") as other:
        other.publish("anywhere", reply_to=DIRECT)
    with channel.refused(406, "reply consumer already set") as other:
        other.listen(DIRECT, auto_ack=True)
        other.listen(DIRECT, auto_ack=True)


@pytest.mark.parametrize(
    "unsupported",
    [
        lambda channel: channel.basic_qos(prefetch_size=1),
        lambda channel: channel.basic_recover(requeue=False),
        lambda channel: channel.flow(False),
    ],
    ids=["prefetch_size", "recover_in_place", "flow"],
)
def test_what_rabbitmq_leaves_out_is_left_out(channel, unsupported):
    with channel.refused(540, "NOT_IMPLEMENTED") as other:
        unsupported(other)
