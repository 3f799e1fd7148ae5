"""Seeded properties of the codec, and of a live connection under any split or mutation of its input."""

import contextlib
import random
import socket
from datetime import UTC, datetime
from decimal import Decimal

import pika.data
import pytest

from adapters.amqp import content, frames
from adapters.amqp.content import join_properties, split_properties
from adapters.amqp.convert import decode_properties, from_message, to_message
from adapters.amqp.errors import AmqpError
from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.tables import decode_table, encode_table, join_table, split_table
from tests.adapters.amqp.server.support import Bare, publish_frames, unique

pytestmark = pytest.mark.parametrize("seed", range(3))


def some_text(rng):
    return "".join(rng.choices("ab.#é☃\0\n", k=rng.randrange(12)))


def some_value(rng, depth):
    makers = [
        lambda: some_text(rng),
        lambda: b"\xff" + rng.randbytes(rng.randrange(9)),
        lambda: rng.randrange(-(1 << 63), 1 << 63) >> rng.randrange(64),
        lambda: rng.randrange(-999, 999) * 1.0,
        lambda: rng.choice([True, False, None]),
        lambda: Decimal(rng.randrange(-(1 << 31), 1 << 31)).scaleb(-rng.randrange(9)),
        lambda: datetime.fromtimestamp(rng.randrange(1 << 33), UTC),
        lambda: some_table(rng, depth - 1),
        lambda: [some_value(rng, depth - 1) for _ in range(rng.randrange(4))],
    ]
    return rng.choice(makers if depth else makers[:-2])()


def some_table(rng, depth=3):
    return {some_text(rng): some_value(rng, depth) for _ in range(rng.randrange(5))}


def some_arguments(rng, method):
    makers = {
        letter: lambda bits=bits: rng.getrandbits(bits) for letter, bits in zip("BHIQ", (8, 16, 32, 64), strict=True)
    }
    makers |= {
        "?": lambda: rng.random() < 0.5,
        "s": lambda: rng.randbytes(rng.choice([0, 3, 255])),
        "S": lambda: rng.randbytes(rng.randrange(300)),
        "n": lambda: some_text(rng),
        "F": lambda: some_table(rng),
    }
    return [makers[letter]() for letter in method.layout if letter != "_"]


def some_fields(rng):
    fields = {1 << bit: b"%d" % rng.randrange(10**6) for bit in range(2, 16)}
    fields |= {content.DELIVERY_MODE: b"\2", content.PRIORITY: rng.randbytes(1), content.TIMESTAMP: rng.randbytes(8)}
    fields |= {content.HEADERS: encode_table(some_table(rng) | {"BCC": ["k"]}), content.USER_ID: b"admin"}
    return {flag: value for flag, value in fields.items() if rng.random() < 0.6}


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choice([b"", b"\0", b"\xff", b"A", b"F", rng.randbytes(1)])
    return bytes(data)


def test_tables_round_trip_and_another_library_reads_them(seed):
    rng = random.Random(seed)
    for _ in range(500):
        table = some_table(rng)
        encoded = encode_table(table)
        assert repr(decode_table(encoded)) == repr(table)
        assert join_table(split_table(encoded)) == encoded
        assert pika.data.decode_table(len(encoded).to_bytes(4) + encoded, 0)[0] == table


def test_methods_and_properties_round_trip(seed):
    rng = random.Random(seed)
    for method in list(Method) * 10:
        arguments = some_arguments(rng, method)
        encoded = encode_method(7, method, *arguments)
        assert frames.frame_end(encoded, 0, frames.MAX_FRAME) == len(encoded)
        assert (method_of(encoded[7:-1]), decode_arguments(method, encoded[7:-1])) == (method, arguments)
        fields = some_fields(rng)
        assert split_properties(join_properties(fields)) == fields


def test_mutated_input_raises_only_protocol_errors(seed):
    rng = random.Random(seed)
    refused = 0
    for method in list(Method) * 50:
        payload = mutated(rng, encode_method(1, method, *some_arguments(rng, method))[7:-1])
        with contextlib.suppress(AmqpError):
            decode_arguments(method_of(payload), payload)
        properties = mutated(rng, join_properties(some_fields(rng)))
        try:
            message = to_message("", b"k", properties, split_properties(properties), b"")
        except AmqpError:
            refused += 1
        else:  # What was let in can be read and sent again.
            decode_properties(message.properties)
            assert from_message(message, frames.MAX_FRAME) == (b"k", message.properties)
    assert 0 < refused < len(Method) * 50


def test_any_split_of_the_bytes_gives_the_same_messages(seed, site, own):
    rng, queue = random.Random(seed), own.queue()
    sent = [rng.randbytes(rng.choice([0, 1, 50, 4088, 9000])) for _ in range(30)]
    stream = b"".join(publish_frames(queue, body, frame_max=frames.MIN_FRAME) for body in sent)
    with Bare(site) as bare:
        bare.open(frame_max=frames.MIN_FRAME)
        while stream:
            cut = rng.choice([1, 2, 6, 7, 8, 19, 40, 4000])
            bare.write(stream[:cut])
            stream = stream[cut:]
            own.sync()  # so that the site reads each piece alone
        own.wait_for_count(queue, len(sent))
    assert own.drain(queue) == sent


def test_a_site_outlasts_mutated_and_senseless_conversations(seed, fuzzed_site, open_channel):
    """The fixture fails the test if the site logs a traceback."""
    rng, queue = random.Random(seed), unique()
    arguments = {"x-max-length": 5, "x-dead-letter-exchange": "amq.fanout", "x-max-priority": 2}
    sensible = [
        lambda: publish_frames(queue, b"body", join_properties(some_fields(rng))),
        lambda: encode_method(1, Method.QUEUE_DECLARE, queue, False, True, False, False, False, arguments),
        lambda: encode_method(1, Method.QUEUE_BIND, queue, "amq.headers", b"", False, some_table(rng)),
        lambda: encode_method(1, Method.BASIC_CONSUME, queue, b"", False, False, False, False, {}),
        lambda: encode_method(1, Method.BASIC_GET, queue, False),
        lambda: encode_method(1, Method.BASIC_NACK, rng.randrange(3), True, rng.random() < 0.5),
        lambda: encode_method(1, rng.choice([Method.TX_SELECT, Method.TX_COMMIT, Method.TX_ROLLBACK])),
    ]
    for _ in range(150):
        method = rng.choice(list(Method))
        parts = [sensible[1](), *(rng.choice(sensible)() for _ in range(6))]
        odd = encode_method(rng.choice([0, 1, 1, 1]), method, *some_arguments(rng, method))
        parts.insert(rng.randrange(1, 7), rng.choice([odd, mutated(rng, rng.choice(parts))]))
        with Bare(fuzzed_site) as bare:
            bare.open().write(b"".join(parts))
            bare.socket.shutdown(socket.SHUT_WR)
            bare.file.read()
    channel = open_channel(fuzzed_site)
    assert channel.count(channel.queue()) == 0


@pytest.fixture(scope="module")
def fuzzed_site(make_module_site):
    return make_module_site("store: memory", ["amqp"])
