"""Queues, streams, exchanges and bindings keep their arguments as they were given."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.adapters.amqp.server.support import unique, x_arguments
from tests.gateway.admin.rabbitmq_api.support import Api

OWN = {"team": "billing", "labels": {"tier": [1, 2.5, True, None]}}
TYPE = {"x-queue-type": "classic"}  # all that RabbitMQ adds
QUEUES = {
    "plain": {},
    "spelt-out": x_arguments(overflow="drop-head", single_active_consumer=False, queue_mode="lazy") | OWN,
    "quorum": x_arguments(queue_type="quorum", quorum_initial_group_size=3, delivery_limit=-7),
    "stream": x_arguments(queue_type="stream", max_age="24h", stream_max_segment_size_bytes=1_000_000),
}


def arguments_at(api):
    """Of all that the test has made, as single items, in lists and in an export."""
    export = api.get("definitions")
    return [
        {name: api.get(f"queues/%2F/{name}")["arguments"] for name in QUEUES},
        {queue["name"]: queue["arguments"] for queue in api.get("queues")},
        {queue["name"]: queue["arguments"] for queue in export["queues"]},
        [api.get("exchanges/%2F/events")["arguments"], api.get("bindings/%2F/e/events/q/plain")[0]["arguments"]],
        [each["arguments"] for each in (*export["exchanges"], *export["bindings"])],
    ]


def test_the_api_returns_them_after_a_crash_and_after_an_export(make_site):
    expected = [{name: TYPE | arguments for name, arguments in QUEUES.items()}] * 3 + [[OWN, OWN]] * 2
    api = Api(site := make_site())
    for name, arguments in QUEUES.items():
        api.ok("PUT", f"queues/%2F/{name}", {"durable": True, "arguments": arguments})
    api.ok("PUT", "exchanges/%2F/events", {"type": "topic", "durable": True, "arguments": OWN})
    api.ok("POST", "bindings/%2F/e/events/q/plain", {"routing_key": "a", "arguments": OWN})
    assert arguments_at(api) == expected
    site.restart(hard=True)
    assert arguments_at(api) == expected
    for name, arguments in QUEUES.items():
        assert api.ok("PUT", f"queues/%2F/{name}", {"durable": True, "arguments": arguments}) == 204
    copy = Api(make_site())
    copy.ok("POST", "definitions", api.get("definitions"))
    assert arguments_at(copy) == expected


def test_values_that_json_lacks_are_shown_alike_after_a_restart(make_site, open_channel):
    site = make_site()
    given = {"price": Decimal("1.25"), "since": datetime(2026, 1, 2, tzinfo=UTC), "raw": b"\xff"}
    shown = {"price": "1.25", "since": "2026-01-02T00:00:00+00:00", "raw": "base64:/w=="}
    for _ in range(2):
        open_channel(site).queue_declare("q", durable=True, arguments=given)
        assert Api(site).get("queues/%2F/q")["arguments"] == TYPE | shown
        site.restart()


@pytest.mark.parametrize(
    ("kind", "name", "first", "second"),
    [
        ("quorum", "x-quorum-initial-group-size", 1, 3),
        ("quorum", "x-dead-letter-strategy", "at-most-once", "at-least-once"),
        ("stream", "x-stream-max-segment-size-bytes", 1000, 2000),
        ("classic", "x-queue-mode", "lazy", "default"),
    ],
)
def test_a_declaration_with_another_value_is_refused(channel, kind, name, first, second):
    queue, arguments = unique(), {"x-queue-type": kind, name: first, "team": "billing"}
    channel.queue_declare(queue, durable=True, arguments=arguments)
    channel.queue_declare(queue, durable=True, arguments=arguments | {"team": "another"})
    with channel.refused(406, f"inequivalent arg '{name}'") as other:
        other.queue_declare(queue, durable=True, arguments=arguments | {name: second})
