import pytest

from adapters.stomp.convert import decode_properties, to_message
from broker.model import properties
from broker.store.fingerprint import header_fingerprint

properties.register(properties.STOMP, decode_properties)


def fingerprint(message_id, **headers):
    return header_fingerprint(to_message("", b"", {**headers, "amqp-message-id": message_id}, b""))


@pytest.mark.parametrize("message_id", ["0", "1", "2", "a-long-id"])
def test_a_count_in_a_header_matters_whatever_the_id(message_id):
    assert len({fingerprint(message_id, tries=str(count)) for count in range(4)}) == 4


def test_order_tracing_and_what_brokers_add_do_not_matter():
    incidental = {"Traceparent": "00-1", "x-b3-spanid": "7", "x-delivery-count": "2"}
    assert fingerprint("id", a="1", b="2") == fingerprint("id", b="2", **incidental, a="1") != b""
    assert fingerprint("id", **incidental) == b""


def test_long_headers_count_too():
    assert fingerprint("id", a="x" * 5000) != fingerprint("id", a="x" * 4999 + "y")


@pytest.mark.parametrize("name", ["type", "correlation-id", "x-death", "x-opt-retry-count", "Nats-Retry-Count"])
def test_what_a_publisher_may_use_for_a_new_try_matters(name):
    assert fingerprint("id", **{name: "1"}) != fingerprint("id", **{name: "2"})
