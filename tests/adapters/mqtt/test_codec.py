"""Seeded properties of the codec, against packets that paho and the tests' own encoder make."""

import random

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from adapters.mqtt import codec, codes, convert, topics
from adapters.mqtt.codes import ProtocolError
from adapters.mqtt.fields import Reader
from adapters.mqtt.properties import OF_MESSAGE, OF_PUBLISH, decode_properties, encode_properties
from adapters.mqtt.server.filters import SessionFilter
from broker.model.message import Message
from broker.model.properties import MQTT, NEUTRAL, encode_neutral
from broker.model.properties import Properties as Neutral
from tests.adapters.mqtt.server import raw
from tests.support.mqtt import properties

SEEDS = range(5)


def text(chance, alphabet="ab/. *$ä温🚚"):
    return "".join(chance.choices(alphabet, k=chance.choice([1, 3, 20, 150])))


def message_properties(chance):
    every = {
        "PayloadFormatIndicator": chance.randrange(2),
        "MessageExpiryInterval": chance.randrange(1 << 32),
        "ContentType": text(chance),
        "ResponseTopic": text(chance),
        "CorrelationData": chance.randbytes(chance.randrange(40)),
        "UserProperty": [(text(chance), text(chance)) for _ in range(chance.randrange(1, 4))],
    }
    return {name: value for name, value in every.items() if chance.random() < 0.4}


def packed(values):
    data = properties(PacketTypes.PUBLISH, values).pack() if values else b"\0"
    return data[raw.read_varint(data, 0)[1] :]


def any_packet(chance, level):
    """Its bytes, and what they should decode to."""
    number, topic = chance.randrange(1, 65_536), text(chance).encode()
    match chance.randrange(6):
        case 0:
            clean, will = chance.random() < 0.5, (topic, chance.randbytes(9), chance.randrange(3))
            data = raw.connect(topic, level, clean, number, will=will, login=(topic, b"\xff"))
            left = codec.Publish(*will, False, 0, b"")
            return data, codec.Connect(level, False, clean, number, codec.PropertySet(), topic, left, topic, b"\xff")
        case 1:
            code = chance.choice([0, 0x10, 0x80]) if level == 5 else 0
            kind = chance.choice([raw.PUBACK, raw.PUBREC, raw.PUBREL, raw.PUBCOMP])
            return raw.ack(kind, number, bytes([code]) if code else b""), (number, code)
        case 2:
            wish, identifier = (
                codec.TopicFilter(topic, chance.randrange(3)),
                chance.randrange(1, 1 << 28) * (level == 5),
            )
            data = raw.subscribe(topic, wish.qos, level, b"\x0b" + raw.varint(identifier))
            return data, codec.Subscribe(1, identifier, [wish])
        case 3:
            return raw.packet(0xA2, number.to_bytes(2), raw.listed(level, b""), raw.string(topic)), (number, [topic])
        case 4 if level == 5:
            return raw.packet(0xE0, b"\4", raw.listed(5, raw.LASTS_AN_HOUR)), (4, 3600)
    qos, retain, body = chance.randrange(3), chance.random() < 0.5, chance.randbytes(chance.choice([0, 5, 200, 17_000]))
    given = packed(message_properties(chance)) if level == 5 else b""
    data = raw.publish(topic, body, qos, number, level, given, retain)
    return data, codec.Publish(topic, body, qos, retain, number if qos else 0, given)


def decode(data, level):
    """The whole packets at the start of the data, put through every check that the server makes, and the rest."""
    found, at = [], 0
    while at < len(data):
        start, end = codec.frame_at(data, at)
        if not start or end > len(data):
            break
        first, reader = data[at], Reader(data, start, end)
        if first >> 4 == codes.PUBLISH:
            found.append(publish := codec.decode_publish(data, first, start, end, level))
            given = decode_properties(publish.properties, OF_PUBLISH)
            convert.to_message(publish, topics.key_of(publish.topic), "", given)
        else:
            codec.check_flags(first, level)
            if first >> 4 == codes.CONNECT:
                found.append(codec.decode_connect(reader, *codec.decode_level(reader)))
            elif first >> 4 == codes.SUBSCRIBE:
                found.append(subscribe := codec.decode_subscribe(reader, level))
                SessionFilter(subscribe.topic_filters[0].text, 0, False, False, 0)
            elif first >> 4 == codes.UNSUBSCRIBE:
                found.append(codec.decode_unsubscribe(reader, level))
            elif first >> 4 == codes.DISCONNECT:
                found.append(codec.decode_disconnect(reader, level))
            else:
                found.append(codec.decode_ack(data, start, end, level))
        at = end
    return found, data[at:]


@pytest.mark.parametrize("level", [3, 4, 5])
@pytest.mark.parametrize("seed", SEEDS)
def test_packets_decode_the_same_however_they_are_split(seed, level):
    chance = random.Random(seed)
    packets, expected = zip(*(any_packet(chance, level) for _ in range(60)), strict=True)
    stream = b"".join(packets)
    for most in (1, 7, 3000, len(stream)):
        found, rest, at = [], b"", 0
        while at < len(stream):
            size = chance.randint(1, most) if len(rest) < 500 else 5000
            more, rest = decode(rest + stream[at : at + size], level)
            found, at = found + more, at + size
        assert (found, rest) == (list(expected), b"")


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_input_raises_only_a_protocol_error(seed):
    chance, refused = random.Random(seed), 0
    for _ in range(200):
        level = chance.choice([3, 4, 5, 5])
        original = any_packet(chance, level)[0]
        for _ in range(20):
            data = bytearray(original)
            for _ in range(chance.randint(1, 3)):
                at = chance.randrange(min(len(data), chance.choice([4, 20, 400])) + 1)
                data[at : at + chance.choice([0, 1, 1, 1, 5])] = chance.choice(
                    [b"", b"\0", b"\xff", chance.randbytes(1)]
                )
            try:
                decode(bytes(data), level)
            except ProtocolError as error:
                refused += 1
                assert error.code >= 0x80 and error.text.isprintable()
    assert refused > 500


@pytest.mark.parametrize("seed", SEEDS)
def test_a_publish_survives_the_round_trip_through_a_message(seed):
    chance = random.Random(seed)
    for _ in range(40):
        values, topic, qos = message_properties(chance), text(chance).encode(), chance.randrange(3)
        assert encode_properties(decode_properties(packed(values), OF_MESSAGE)) == packed(values)
        publish = codec.Publish(topic, chance.randbytes(chance.choice([0, 100, 16_300])), qos, False, 0, packed(values))
        message = convert.to_message(publish, topics.key_of(topic), "", decode_properties(packed(values), OF_MESSAGE))
        values.pop("MessageExpiryInterval", None)
        head = topics.topic_field(message.key) + raw.listed(5, convert.properties_for(message))
        assert codec.encode_publish(0x30, head, message.body) == raw.publish(
            topic, publish.body, 0, 0, 5, packed(values)
        )
        assert convert.qos_of(message) == qos


@pytest.mark.parametrize("seed", SEEDS)
def test_any_key_and_any_header_make_a_valid_packet(seed):
    chance = random.Random(seed)
    keys = [chance.choice([chance.randbytes(30), text(chance, "+#.\0\uffffa").encode()]) for _ in range(20)]
    for key in (b"", b"\xff" * 30_000, *keys):
        topics.key_of(topics.topic_of(key))
        assert len(topics.topic_of(key)) <= 65_535
        odd = text(chance, "a\0\n\x85\ufdd0\U0001fffe")
        neutral = Neutral(odd, odd, {odd: odd, "b": [key[:50], None]}, key, reply_key=key[:99])
        told = convert.properties_for(Message("", key, b"", NEUTRAL, encode_neutral(neutral), key[:20]))
        assert len(decode_properties(told, OF_MESSAGE).user) >= 3
        Properties(PacketTypes.PUBLISH).unpack(raw.listed(5, told))


def test_an_amended_message_shows_its_new_id_and_headers():
    given = packed({"ContentType": "a/b", "UserProperty": [("message-id", "old"), ("a", "1"), ("b", "2")]})
    message = Message("", b"k", b"", MQTT, given, b"new", amended=True, added={"a": 5})
    expected = {"ContentType": "a/b", "UserProperty": [("b", "2"), ("message-id", "new"), ("a", "5")]}
    assert convert.properties_for(message) == packed(expected)
