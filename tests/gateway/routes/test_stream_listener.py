"""`listen.stream`."""

import pytest

from gateway.routes.model import Protocol


def test_it_is_off_by_default_and_has_its_usual_port(folder):
    assert Protocol.STREAM not in {listener.protocol for listener in folder.load("site: a").listeners}
    [listener] = folder.load('listen: {stream: {advertise: "front.example:15552"}}').listeners
    assert (listener.address, listener.advertise) == ("127.0.0.1:5552", ("front.example", 15552))


@pytest.mark.parametrize(
    ("listen", "cause"),
    [
        ('amqp: {advertise: "a:1"}', "only for a `stream` listener"),
        ('stream: {advertise: "0.0.0.0:1"}', "a host that clients can dial"),
    ],
)
def test_a_mistake_in_advertise(folder, listen, cause):
    assert cause in folder.error(f"listen: {{{listen}}}")
