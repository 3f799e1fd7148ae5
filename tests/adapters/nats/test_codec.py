"""Seeded properties of the codec and the conversions."""

import contextlib
import json
import random
import re

import msgspec
import pytest

from adapters.nats import codec, headers
from adapters.nats.codec import Ping, Pong, ProtocolError, Publish, Subscribe, Unsubscribe
from adapters.nats.convert import decode_properties, from_message, to_message
from adapters.nats.options import Connect
from adapters.nats.subjects import is_literal, to_key, to_pattern, to_subject
from broker.model.message import Message
from broker.model.properties import NEUTRAL, Properties, encode_neutral
from broker.model.topics import TopicTrie

MAX_PAYLOAD = 1000
PIECES = [*b'a . % ~ * > # %20 %2A %25 %FF %2E \xff \xc3\xa9 \0 " \\ : base64: /w=='.split(), b" ", b"\r\n", b"\t"]

pytestmark = pytest.mark.parametrize("seed", range(3))


def awkward(rng, most=6):
    return b"".join(rng.choices(PIECES, k=rng.randint(0, most)))


def any_publish(rng):
    pairs = [(b"h%d" % n, awkward(rng).replace(b"\r\n", b"")) for n in range(rng.randint(0, 3))]
    reply = rng.choice([b"", to_subject(awkward(rng))])
    return Publish(to_subject(awkward(rng)), reply, headers.extend(b"", pairs), awkward(rng, 40))


def any_command(rng):
    """A command and its bytes."""
    publish, sid, count = any_publish(rng), b"%d" % rng.randrange(999), rng.randrange(3)
    payload = publish.headers + publish.body
    sizes = [b"%d" % len(publish.headers)] * bool(publish.headers) + [b"%d" % len(payload)]
    connect = Connect(rng.random() < 0.5, user="ü ser", password=sid.decode())
    command, words, rest = rng.choice(
        [
            (publish, [b"HPUB" if publish.headers else b"PUB", publish.subject, publish.reply, *sizes], payload),
            (Subscribe(publish.subject, publish.reply, sid), [b"SUB", publish.subject, publish.reply, sid], None),
            (Unsubscribe(sid, count), [b"UNSUB", sid, b"%d" % count if count else b""], None),
            (connect, [b"CONNECT", msgspec.json.encode(connect)], None),
            (Ping(), [b"PING"], None),
            (Pong(), [b"PONG"], None),
        ]
    )
    words[0] = rng.choice([words[0], words[0].lower()])
    return command, rng.choice([b" ", b"\t", b"  "]).join(words) + b"\r\n" + (b"" if rest is None else rest + b"\r\n")


def decode_all(chunks):
    """As a connection does it: no new try until there is as much as the codec asked for."""
    commands, data, wanted = [], b"", 0
    for chunk in chunks:
        data += chunk
        used = 0
        while len(data) >= wanted:
            command, end = codec.decode(data, used, MAX_PAYLOAD)
            if command is None:
                assert len(data) < end <= used + codec.MAX_LINE + MAX_PAYLOAD + 2
                data, wanted = data[used:], end - used
            else:
                commands.append(command)
                used = end
    return commands


def test_commands_survive_any_split(seed):
    rng = random.Random(seed)
    for _ in range(60):
        commands, parts = zip(*(any_command(rng) for _ in range(8)), strict=True)
        data = b"".join(parts)
        cuts = sorted(rng.sample(range(len(data)), 6))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        for chunks in ([data], pieces, [bytes([byte]) for byte in data]):
            assert decode_all(chunks) == list(commands)


def test_mutated_input_raises_only_a_protocol_error(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(2000):
        data = bytearray(any_command(rng)[1])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randint(0, 3)] = rng.choice([rng.randbytes(2), awkward(rng), b"9" * 30, b"[" * 3000])
        commands = []
        try:
            commands = decode_all([bytes(data)])
        except ProtocolError as error:
            assert re.fullmatch(rb"-ERR '[^'\r\n]+'\r\n", codec.encode_error(error.text))
            refused += 1
        for command in commands:
            if isinstance(command, Publish):
                decode_properties(to_message(command).properties)
    assert 200 < refused < 2000


def test_a_delivery_reads_back_as_it_was_published(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        publish = any_publish(rng)
        out = from_message(to_message(publish))
        sent = codec.encode_message(out.subject, b"SID", out.reply, out.headers, out.body)
        assert decode_all([sent.replace(b"MSG", b"PUB", 1).replace(b" SID", b"", 1)]) == [publish]


def test_keys_and_valid_subjects_map_one_to_one(seed):
    rng = random.Random(seed)
    for _ in range(4000):
        key = awkward(rng)
        subject = to_subject(key)
        assert is_literal(subject) and not re.search(r"[\x00-\x20]", subject.decode())
        assert to_key(subject) == key
        trie = TopicTrie()
        trie.add(to_pattern(subject), "found")
        assert trie.match(key) == ["found"]
        with contextlib.suppress(UnicodeDecodeError):
            if is_literal(key) and not re.search(r"[\x00-\x20]", key.decode()):
                assert to_subject(to_key(key)) == key


def test_foreign_properties_start_no_header_and_ids_come_back(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        given = {awkward(rng).decode(errors="replace"): rng.choice([awkward(rng), [awkward(rng)], -1]), "x": None}
        id, correlation, reply = (rng.choice([b"\0", b"\xfe", b"i", b'"']) + awkward(rng) for _ in range(3))
        properties = Properties(headers=given, correlation_id=correlation, reply_key=reply)
        out = from_message(Message("amq.topic", b"k", b"", NEUTRAL, encode_neutral(properties), id))
        assert out.headers.count(b"\n") == out.headers.count(b"\r") == 2 + len(given) + 2
        assert to_message(out).id == id
        for block in (b"", out.headers):
            answer = to_message(Publish(out.reply, b"", block, b""))
            assert (answer.key, decode_properties(answer.properties).correlation_id) == (reply, correlation)


def test_what_was_added_on_the_way_is_merged(seed):
    text = f"line\n{seed}"
    block = b"NATS/1.0\r\nkept:1\r\nvia: old\r\nkept:2\r\n\r\n"
    message = to_message(Publish(b"a", b"r", block, b""))
    out = from_message(msgspec.structs.replace(message, amended=True, id=b"minted", added={"via": text}))
    merged = b"NATS/1.0\r\nkept:1\r\nkept:2\r\nNats-Msg-Id: minted\r\nvia: %b\r\n\r\n" % json.dumps(text).encode()
    assert (out.reply, out.headers) == (b"r", merged)
    assert decode_properties(message.properties) == Properties(
        headers={"kept": ["1", "2"], "via": "old"}, reply_key=b"r"
    )


def test_the_quick_reader_takes_only_what_the_codec_reads_alike(seed):
    rng, usual, taken = random.Random(seed), codec.UsualPublish(), 0
    for _ in range(3000):
        subject, body = rng.choice([b"a.b", b"a.b", b"a", b"a.*", b"a%20", b"$a"]), b"x" * rng.choice([0, 5, 5, 1001])
        data = bytearray(b"PUB %b%b%d\r\n%b\r\n" % (subject, rng.choice([b" ", b"  ", b" 5 "]), len(body), body))
        if rng.random() < 0.3:
            data[rng.randrange(min(len(data), 20))] = rng.choice(b" \t\r\n05a")
        data = b"before" + bytes(data[: rng.choice([None, None, None, rng.randrange(25)])])
        end = usual.read(data, 6, MAX_PAYLOAD)
        try:
            decoded = codec.decode(data, 6, MAX_PAYLOAD)
        except ProtocolError:
            decoded = None
        if end:
            assert decoded == (Publish(usual.subject, b"", b"", usual.body), end)
            assert to_message(decoded[0]).key == usual.subject
            assert is_literal(usual.subject)
            taken += 1
    assert taken > 200


def test_numbers_are_written_and_read_as_python_does(seed):
    rng = random.Random(seed)
    for number in [10**power + step for power in range(18) for step in (-1, 0, rng.randrange(10**power))]:
        assert codec.digits_of(number) == b"%d" % number
        assert codec.number_in(b"x%dx" % number, 1, 1 + len(str(number))) == number


def test_a_lone_id_is_read_as_one_among_other_headers_is(seed):
    rng = random.Random(seed)
    for _ in range(300):
        start, end = b"NATS/1.0\r\nNats-Msg-Id: " + awkward(rng, 3), b"\r\n\r\n"
        alone, among = (to_message(Publish(b"a", b"", start + more + end, b"")) for more in (b"", b"\r\nb: c"))
        assert alone.id == among.id
