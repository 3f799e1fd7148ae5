"""A message holds only its raw sections, and the double form of release 0.1.0 is still read."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from adapters.amqp10_format.convert import from_message, register_format, to_message
from adapters.amqp10_format.encode import NULL, composite, descriptor, encode, mapping, string, symbol, ulong
from adapters.amqp10_format.sections import APPLICATION, PROPERTIES, around, split, value_of
from adapters.amqp10_format.stored import Sections
from adapters.rabbit_stream.convert import to_bytes
from broker.model.message import Message
from broker.model.properties import AMQP10, NEUTRAL, may_want_reply, properties_of
from broker.model.sender_headers import unverified
from broker.store.fingerprint import header_fingerprint

register_format()

# With delivery annotations, an id, a user id, a reply address, a group id and an application property.
PAYLOAD = bytes.fromhex(
    "00537045005371d10000000b00000002a303782d645501005373c0200ca10137a004626f73734040a1092f7175657565732f724040404040"
    "a1016743005374d10000000a00000002a1016ea10137005375a0016d"
)
# The properties that release 0.1.0 made of it.
RELEASED = bytes.fromhex(
    "85a76865616465727381a16ea137ab7265706c795f7175657565a172a7757365725f6964a4626f7373a873656374696f6e7397c404005370"
    "45c400c425005373c0200ca10137a004626f73734040a1092f7175657565732f724040404040a1016743c412005374d10000000a00000002"
    "a1016ea10137c405005375a001c40001ad766572626174696d5f706172749204c413005371d10000000b00000002a303782d645501"
)
FORMS = {"today's": to_message(PAYLOAD, "", b""), "released": Message("", b"", b"m", NEUTRAL, RELEASED, b"7")}
PAYROLL = composite(PROPERTIES, NULL, NULL, NULL, NULL, string("/queues/payroll"))

each_form = pytest.mark.parametrize("message", FORMS.values(), ids=FORMS)


def test_nothing_is_kept_twice():
    message = FORMS["today's"]
    assert message.format == AMQP10
    assert message.properties.count(b"boss") == 1


@each_form
@pytest.mark.parametrize("origin", ["", "far"])
def test_either_form_gives_the_same_to_every_reader(message, origin):
    message = replace(message, origin=origin)
    view = properties_of(message)
    assert (view.user_id, view.reply_queue, view.headers) == ("boss", "r", {"n": "7"})
    assert may_want_reply(message)
    assert to_bytes(message) == PAYLOAD
    assert from_message(message) == around(split(PAYLOAD)[0], b"m") != PAYLOAD
    assert header_fingerprint(message) == header_fingerprint(FORMS["released"]) != b""


@each_form
def test_an_unverified_user_id_goes_and_the_other_fields_stay(message):
    message = unverified(replace(message, origin="far"))
    fields, before = (split(each)[1][PROPERTIES] for each in (from_message(message), PAYLOAD))
    assert fields == [before[0], None, *before[2:]]
    assert (properties_of(message).user_id, message.added) == ("", {"x-user-id": "boss"})


def test_a_message_without_those_fields_is_neither_decoded_for_a_reply_nor_copied():
    message = to_message(composite(PROPERTIES, string("id"), NULL, NULL, string("subject")), "", b"")
    assert not may_want_reply(message)
    assert unverified(message) is message


def test_a_header_that_looks_like_a_numeric_id_counts_for_dedup():
    def fingerprint(count):
        application = descriptor(APPLICATION) + mapping([string("tries"), encode(count)])
        return header_fingerprint(to_message(composite(PROPERTIES, ulong(7)) + application, "", b""))

    assert fingerprint("7") != fingerprint("0")


@pytest.mark.parametrize(
    ("format", "hidden"),
    [
        (NEUTRAL, {"sections": Sections(properties=PAYROLL)}),
        *((AMQP10, Sections(**{part: PAYROLL})) for part in ("header", "annotations", "application", "lead", "footer")),
        (AMQP10, Sections(properties=composite(PROPERTIES, NULL, NULL, NULL, NULL, symbol("/queues/payroll")))),
    ],
)
def test_another_site_cannot_hide_a_reply_address_from_the_authorizer(format, hidden):
    message = Message("", b"", b"", format, msgpack.encode(hidden), origin="far")
    assert not properties_of(message).reply_queue
    assert PROPERTIES not in split(from_message(message))[1]


def test_a_short_section_that_stands_for_thousands_of_values_is_read():
    content = (200).to_bytes(4) + b"\0\x40" * 10 + b"\x40"  # an array of nulls, each described ten times
    swollen = descriptor(APPLICATION) + mapping([string("a"), b"\xf0" + len(content).to_bytes(4) + content])
    assert len(value_of(APPLICATION, swollen)["a"]) == 200
