"""Sorting the frames of a remote broker, however its bytes are cut."""

import pytest

from adapters.amqp import frames
from adapters.amqp.errors import AmqpError
from adapters.amqp.methods import Method, encode_method
from adapters.amqp.remote.connection import FrameSorter

PROPERTIES = b"\x10\x00\x02"
HEARTBEAT = frames.frame(frames.HEARTBEAT, 0, b"")
ELSEWHERE = encode_method(2, Method.CHANNEL_CLOSE, 404, b"NOT_FOUND", 0)
CANCEL = encode_method(1, Method.BASIC_CANCEL, b"tag", True)


def conversation():
    parts = [encode_method(1, Method.BASIC_DELIVER, b"tag", 7, False, "x", b"\xffkey")]
    frames.add_content(parts, 1, PROPERTIES, b"0123456789" * 3, 16)
    parts += (HEARTBEAT, encode_method(1, Method.BASIC_RETURN, 312, b"NO_ROUTE", "", b"lost"))
    frames.add_content(parts, 1, PROPERTIES, b"", 16)
    parts += (encode_method(1, Method.BASIC_ACK, 3, True), encode_method(1, Method.BASIC_NACK, 4, False, True))
    return b"".join([*parts, ELSEWHERE, CANCEL])


@pytest.mark.parametrize("step", [1, 2, 7, 8, 9, 31, 10_000])
def test_the_outcome_does_not_depend_on_the_reads(step):
    data, sorter = conversation() + HEARTBEAT[:3], FrameSorter()
    batches = [sorter.feed(data[at : at + step]) for at in range(0, len(data), step)]

    def all_of(name):
        return [item for batch in batches for item in getattr(batch, name)]

    assert all_of("contents") == [
        (7, b"x", b"\xffkey", PROPERTIES, b"0123456789" * 3),
        (0, b"", b"lost", PROPERTIES, b""),
    ]
    assert all_of("confirms") == [(3, True, True), (4, False, False)]
    assert all_of("others") == [ELSEWHERE]
    assert all_of("notices") == [CANCEL[7:-1]]


@pytest.mark.parametrize(
    ("written", "read"),
    [("größe".encode("latin-1"), "größe"), ("größe".encode(), "größe"), ("aü€".encode()[:-1], "aü")],
)
def test_a_brokers_words_reach_the_library_as_utf8(written, read):
    batch = FrameSorter().feed(encode_method(2, Method.CHANNEL_CLOSE, 404, written, 7))
    assert batch.others == [encode_method(2, Method.CHANNEL_CLOSE, 404, read.encode(), 7)]


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 400 Bad Request\r\n",
        b"AMQP\x00\x01\x00\x00",
        HEARTBEAT[:-1] + b"!",
        frames.frame(frames.BODY, 1, b"stray"),
        encode_method(1, Method.BASIC_DELIVER, b"tag", 7, False, "", b"") + frames.frame(frames.HEADER, 2, bytes(14)),
        frames.frame(frames.METHOD, 1, Method.BASIC_DELIVER.to_bytes(4)),
    ],
)
def test_what_is_not_amqp_is_refused(data):
    with pytest.raises(AmqpError):
        FrameSorter().feed(data)
