"""Properties of the type system and of the sections."""

import contextlib
import sys
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from proton import Data

from adapters.amqp10 import frames
from adapters.amqp10_format.convert import from_message, register_format, to_message
from adapters.amqp10_format.decode import Malformed, decode, skip
from adapters.amqp10_format.encode import NULL, composite, descriptor, encode, mapping, string
from adapters.amqp10_format.sections import ANNOTATIONS, APPLICATION, PROPERTIES
from adapters.amqp10_format.values import Described, Symbol, Timestamp
from broker.model.properties import properties_of

register_format()

quickly = settings(max_examples=60, deadline=None)
longs = st.integers(-(1 << 63), (1 << 63) - 1)
scalars = st.one_of(
    st.none(), st.booleans(), longs, st.floats(allow_nan=False), st.text(), st.binary(max_size=300), st.uuids(),
    longs.map(Timestamp), st.text("abc:").map(Symbol),
)  # fmt: skip
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | inner.map(lambda v: Described(Symbol("d"), v)),
    max_leaves=8,
)


@st.composite
def messages(draw):
    properties = composite(PROPERTIES, encode(draw(st.none() | st.text() | st.binary() | st.uuids())))
    application = descriptor(0x74) + encode(draw(st.dictionaries(st.text(), values, max_size=3)))
    return properties + application + descriptor(0x77) + encode(draw(values))


@quickly
@given(values)
def test_values_come_back_and_proton_reads_them(value):
    raw = encode(value)
    assert decode(raw) == value
    assert skip(raw, 0) == Data().decode(raw) == len(raw)
    with pytest.raises(Malformed):
        decode(raw[:-1])


@quickly
@given(messages(), st.data())
def test_sections_come_back_and_damage_is_refused_or_delivered(payload, data):
    message = to_message(payload, "", b"")
    assert from_message(message) == from_message(replace(message, origin="far")) == payload
    assert "x-unreadable-properties" not in properties_of(message).headers
    at = data.draw(st.integers(0, len(payload) - 1))
    try:
        message = to_message(payload[:at] + data.draw(st.binary(max_size=2)) + payload[at + 1 :], "", b"")
    except Malformed:
        return
    amended = replace(message, amended=True, id=b"new", added={"a": 1, "x-b": [2]})
    again = to_message(from_message(amended, {"x-c": 3}, 1, False), "", b"")
    assert (again.id, again.body, properties_of(again).headers["x-b"]) == (b"new", message.body, [2])


@quickly
@given(st.binary())
def test_noise_raises_nothing_else(noise):
    for read in (decode, frames.performative, lambda raw: to_message(b"\0\x53\x74" + raw, "", b"")):
        with contextlib.suppress(Malformed):
            read(noise)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"\xf0\0\0\0\x05\xff\xff\xff\xff\x40", "more than 65536 values"),
        (encode([[None] * 32_768] * 2), "more than 65536 values"),
        (b"\xe0\x1d\x03\xf0" + b"\0\0\0\x05\0\0\0\x80\x40" * 3, "more than 256 elements that take no bytes"),
        (b"\0" * 1000, "nested"),
        (b"\xe0\xff\x01" + b"\0\x40" * 127, "nested"),
        (b"\xb0\xff\xff\xff\xff", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(raw, cause):
    with pytest.raises(Malformed, match=cause):
        decode(raw)


def test_the_keys_of_a_map_cannot_be_made_to_collide():
    keys = [encode(UUID(int=number * sys.hash_info.modulus)) for number in range(100)]
    decoded = decode(mapping([each for key in keys for each in (key, NULL)]))
    assert len({hash(key) for key in decoded}) == len(keys)


@pytest.mark.parametrize("section", [ANNOTATIONS, APPLICATION])
@pytest.mark.parametrize("key", [["x-crossdock-user"], Described(Symbol("d"), "x-crossdock-user")], ids=repr)
def test_a_name_cannot_hide_in_a_compound_key(section, key):
    with pytest.raises(Malformed, match="not of a simple type"):
        to_message(descriptor(section) + mapping([encode(key), string("admin")]), "", b"")
