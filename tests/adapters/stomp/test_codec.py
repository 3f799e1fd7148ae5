"""Seeded properties of the codec and of the conversions."""

import contextlib
import random

import pytest

from adapters.stomp.codec import MAX_HEAD, VERSIONS, Decoder, Frame, StompError, encode
from adapters.stomp.convert import decode_properties, message_lines, to_message
from adapters.stomp.destinations import format_destination, parse_destination
from broker.model.message import Message
from broker.model.properties import STOMP, Properties, encode_neutral

SEEDS = range(5)
COMMANDS = ["SEND", "SUBSCRIBE", "ACK", "COMMIT", "MESSAGE", "ERROR"]
AWKWARD = "abnc \\:\n\r%é二😀"
# 1.0 has no escapes, and 1.1 none for a carriage return.
LETTERS = {"1.0": "abnc\\%é二😀", "1.1": AWKWARD.replace("\r", ""), "1.2": AWKWARD}


def text(rng, letters, least=0):
    return "".join(rng.choices(letters, k=rng.randint(least, 8)))


def blob(rng):
    return bytes(rng.choices(b"\0\n\r:a/%2F5. \xff\xc3\xa9", k=rng.choice([0, 1, 5, 40])))


def frames(rng, version, count):
    letters = LETTERS[version]
    return [
        Frame(
            rng.choice(COMMANDS),
            {text(rng, letters, 1): text(rng, letters) for _ in range(rng.randint(0, 4))},
            blob(rng),
        )
        for _ in range(count)
    ]


def stream(rng, some, version):
    """With heartbeats between the frames, and without a length wherever the body allows it."""
    parts = []
    for frame in some:
        data = encode(frame, version)
        if 0 not in frame.body and rng.random() < 0.5:
            data = data.replace(b"content-length:%d\n" % len(frame.body), b"")
        parts += [data, rng.choice([b"", b"", b"\n", b"\r\n\n"])]
    return b"".join(parts)


def decode(chunks, version="1.2", max_body=1000):
    decoder, unread, found = Decoder(max_body, version), b"", []
    for chunk in chunks:
        unread, position = unread + chunk, 0
        while (frame := decoder.read(unread, position)) is not None:
            found.append(frame)
            position = decoder.position
        unread = unread[decoder.position :]
    return found


def split(rng, data):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(1, 30)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randint(0, 3)] = rng.choice([b"", b"\0", b"\n", b"\\", b"9", b"-", rng.randbytes(2)])
    return bytes(data)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seed", SEEDS)
def test_frames_survive_a_round_trip_however_they_are_split(seed, version):
    rng = random.Random(seed)
    sent = frames(rng, version, 60)
    data = stream(rng, sent, version)
    assert decode([data], version) == sent
    assert decode([data[at : at + 1] for at in range(len(data))], version) == sent
    for _ in range(10):
        assert decode(split(rng, data), version) == sent


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_input_raises_only_a_protocol_error_and_splits_change_nothing(seed, version):
    def outcome(chunks):
        try:
            return decode(chunks, version)
        except StompError:
            return "refused"

    rng, refused = random.Random(seed), 0
    for _ in range(300):
        data = mutate(rng, stream(rng, frames(rng, version, 3), version))
        whole = outcome([data])
        assert outcome(split(rng, data)) == whole
        refused += whole == "refused"
    assert 0 < refused < 300


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_headers_raise_only_a_protocol_error(seed):
    rng, accepted = random.Random(seed), 0
    good = b"SEND\ndestination:/exchange/a/b%2Fc\npriority:3\nexpiration:10\ntimestamp:5\nreply-to:/topic/r\n"
    good += b"message-id:base64:AAE=\ncorrelation-id:base64:/w==\n\nbody\0"
    for _ in range(500):
        with contextlib.suppress(StompError):
            for frame in decode([mutate(rng, good)]):
                destination = parse_destination(frame.required("destination"))
                message = to_message(destination.exchange, destination.key, frame.headers, frame.body)
                accepted += isinstance(decode_properties(message.properties), Properties)
    assert 0 < accepted < 500


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"SEND\ncontent-length:1001\n\n", "body of 1001 bytes"),
        (b"SEND\n\n" + b"x" * 1001, "larger than the limit"),
        (b"SEND\nk:" + b"x" * MAX_HEAD, "headers are larger"),
        (b"GET / HTTP/1.1\r\n", "not a STOMP command"),
    ],
    ids=["declared", "undeclared", "headers", "command"],
)
def test_limits_apply_before_the_frame_ends(data, cause):
    with pytest.raises(StompError, match=cause):
        decode([data])


def test_a_body_may_reach_the_limit():
    body = b"x" * 1000
    found = decode([b"SEND\n\n%b\0SEND\ncontent-length:1000\n\n%b\0" % (body, body)])
    assert [frame.body for frame in found] == [body, body]


@pytest.mark.parametrize(
    ("version", "data", "value"),
    [
        ("1.0", b"SEND\nk: a\\nb:c\n\n\0", "a\\nb:c"),
        ("1.1", b"SEND\nk: a\\nb\\c\r\n\n\0", " a\nb:\r"),
        ("1.1", b"SEND\r\nk:a\r\n\r\n\0", "a"),
        ("1.2", b"SEND\nk:a\\r\\\\n\r\n\n\0", "a\r\\n"),
        ("", b"CONNECT\nk:a\\n:\n\n\0", "a\\n:"),
        ("", b"STOMP\nk:a\\c\\x\n\n\0", "a\\c\\x"),
    ],
)
def test_escapes_depend_on_the_version(version, data, value):
    assert decode([data], version)[0].headers == {"k": value}


@pytest.mark.parametrize("seed", SEEDS)
def test_any_exchange_and_key_has_a_destination_that_leads_back(seed):
    rng = random.Random(seed)
    for _ in range(300):
        exchange, key = rng.choice(["amq.topic", text(rng, AWKWARD + "/\0", 1)]), blob(rng)
        written = format_destination(exchange, key)
        assert not {"\0", "\n"} & set(written)
        destination = parse_destination(written)
        assert (destination.exchange, destination.key) == (exchange, key)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_foreign_header_is_lost_or_starts_another(seed, version):
    rng = random.Random(seed)
    for _ in range(200):
        names = [text(rng, AWKWARD + "\0"), "destination", "content-length", "ack", "x-original-ack"]
        headers = {name: rng.choice([text(rng, AWKWARD + "\0"), blob(rng), [{"a": -1}]]) for name in names}
        message = Message("", b"", b"", properties=encode_neutral(Properties(headers=headers)))
        lines = message_lines(message, version)
        assert lines.count(b"\n") == len(headers)
        [frame] = decode([b"MESSAGE\n%bcontent-length:1\n\n\0\0" % lines], version)
        assert not {"destination", "ack"} & set(frame.headers)


@pytest.mark.parametrize("seed", SEEDS)
def test_binary_ids_come_back_as_they_went_out(seed):
    rng = random.Random(seed)
    for _ in range(200):
        value = rng.choice([blob(rng), b"base64:YQ==", b"base64:!"])
        sent = Message("", b"", b"", properties=encode_neutral(Properties(correlation_id=value)), id=value)
        [frame] = decode([b"MESSAGE\n%b\n\0" % message_lines(sent, "1.2")])
        echoed = to_message("", b"", frame.headers, b"")
        assert (echoed.id, decode_properties(echoed.properties).correlation_id) == (value, value)


def test_an_amended_message_shows_its_new_id_expiry_and_headers():
    message = to_message("", b"", {"message-id": "old", "expiration": "5", "a": "1", "b": "2"}, b"")
    message.id, message.ttl_ms, message.added, message.amended = b"new", 9, {"b": [3]}, True
    assert set(message_lines(message, "1.2").split()) == {b"amqp-message-id:new", b"expiration:9", b"a:1", b"b:[3]"}


@pytest.mark.parametrize("raw", [b"a:1\n\n\0ERROR\n", b"no colon\n", b"content-length:0\n"])
def test_headers_from_another_site_cannot_end_a_frame(raw):
    lines = message_lines(Message("", b"", b"", STOMP, raw, origin="far"), "1.2")
    [frame] = decode([b"MESSAGE\n%bcontent-length:2\n\nok\0" % lines])
    assert (len(frame.headers), frame.body) == (1, b"ok")
