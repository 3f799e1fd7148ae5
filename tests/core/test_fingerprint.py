import pytest

from adapters.stomp.convert import decode_properties, to_message
from broker import properties
from broker.fingerprint import header_fingerprint

properties.register(properties.STOMP, decode_properties)


def fingerprint(message_id, **headers):
    return header_fingerprint(to_message("", b"", {**headers, "amqp-message-id": message_id}, b""))


@pytest.mark.parametrize("message_id", ["0", "1", "2", "a-long-id"])
def test_a_count_in_a_header_matters_whatever_the_id(message_id):
    assert len({fingerprint(message_id, tries=str(count)) for count in range(4)}) == 4


def test_order_tracing_and_what_brokers_add_do_not_matter():
    incidental = {"Traceparent": "00-1", "x-b3-spanid": "7", "x-delivery-count": "2", "x-last-death-queue": "q"}
    assert fingerprint("id", a="1", b="2") == fingerprint("id", b="2", **incidental, a="1") != b""
    assert fingerprint("id", **incidental) == b""


def test_long_headers_count_too():
    assert fingerprint("id", a="x" * 5000) != fingerprint("id", a="x" * 4999 + "y")
