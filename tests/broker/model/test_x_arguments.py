"""Arguments become settings, and those the same arguments again."""

import pytest
from msgspec.structs import replace

from broker.model.effective import check_equivalent
from broker.model.errors import Inequivalent, Refused
from broker.model.x_arguments import (
    QUEUE_ARGUMENTS,
    STREAM_ARGUMENTS,
    declaration_of,
    exchange_settings,
    inequivalent,
    queue_settings,
    stream_settings,
)

QUEUE = {
    "x-queue-type": "quorum",
    "x-max-length": 0,
    "x-max-length-bytes": 2,
    "x-message-ttl": 0,
    "x-expires": 4,
    "x-overflow": "reject-publish-dlx",
    "x-max-priority": 5,
    "x-single-active-consumer": True,
    "x-delivery-limit": 0,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "é",
    "x-dead-letter-strategy": "at-least-once",
    "x-consumer-timeout": 6,
}
STREAM = {"x-queue-type": "stream", "x-max-length": 1, "x-max-length-bytes": 2, "x-max-age": "7D"}


def queue(table):
    return queue_settings("q", True, False, False, table)


def test_every_argument_comes_back_from_the_settings_alone():
    assert (QUEUE.keys(), STREAM.keys() - {"x-queue-type"}) == (QUEUE_ARGUMENTS.keys(), STREAM_ARGUMENTS.keys())
    unlimited, alternate = {"x-queue-type": "quorum", "x-delivery-limit": -1}, {"alternate-exchange": "other"}
    for table, settings in (
        (QUEUE, queue(QUEUE)),
        (unlimited, queue(unlimited)),
        (STREAM, stream_settings("s", True, False, False, STREAM)),
        (alternate, exchange_settings("e", "topic", True, False, False, alternate)),
    ):
        assert declaration_of(replace(settings, declared=None)).arguments == table


@pytest.mark.parametrize("name", QUEUE)
def test_a_value_of_another_type_is_refused_by_its_name(name):
    with pytest.raises(Refused, match=f"invalid arg '{name}' for q: expected"):
        queue(QUEUE | {name: 1 if isinstance(QUEUE[name], str) else "1"})


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("x-overflow", "drop-head", "received 'drop-head' but current is 'reject-publish-dlx'"),
        ("x-delivery-limit", -5, "received '-1' but current is '0'"),
        ("x-single-active-consumer", False, "received 'false' but current is 'true'"),
        ("x-dead-letter-routing-key", "k", "received 'k' but current is 'é'"),
        ("x-dead-letter-strategy", "at-most-once", "received 'at-most-once' but current is 'at-least-once'"),
    ],
)
def test_a_difference_is_told_in_rabbitmqs_words(name, value, shown):
    with pytest.raises(Inequivalent) as refused:
        check_equivalent("q", queue(QUEUE | {name: value}), queue(QUEUE), False)
    assert inequivalent(refused.value).text == f"inequivalent arg '{name}' for q: {shown}"
