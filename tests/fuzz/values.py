"""Targets that call a parser directly, and suppress only what it says that it raises."""

from contextlib import suppress
from functools import partial

from msgspec import json

from adapters.amqp import convert as amqp
from adapters.amqp import tables
from adapters.amqp.errors import AmqpError
from adapters.amqp.remote import convert as to_rabbit
from adapters.amqp10_format import convert as inbound
from adapters.amqp10_format import convert as outbound
from adapters.amqp10_format.decode import Malformed
from adapters.http import convert as http
from adapters.mqtt import convert as mqtt
from adapters.mqtt import topics as mqtt_topics
from adapters.mqtt.codes import ProtocolError
from adapters.mqtt.remote import convert as to_mosquitto
from adapters.nats import convert as nats
from adapters.nats import subjects
from adapters.site import codec as site_codec
from adapters.site.codec import checksum
from adapters.stomp import codec as stomp_codec
from adapters.stomp import convert as stomp
from adapters.stomp import destinations
from broker.model import properties, stream_settings, topics
from broker.model.message import Message
from broker.model.sender_headers import unverified
from gateway.auth.identity import vhosts_in
from gateway.auth.tokens import grants_in
from gateway.cli.importing.rabbitmq import regexes
from gateway.routes import password_hashes
from tests.fuzz import files, talks, talks10
from tests.fuzz.engine import Target
from tests.fuzz.shapes import as_json, document, number


def _text(step):
    return step.decode(errors="replace")


def amqp_table(steps):
    """The quick check and the decoder agree, and what was decoded can be sent on."""
    table = steps[0][4:]
    try:
        tables.check_table(table)
    except AmqpError:
        with suppress(AmqpError):
            tables.decode_table(table)
        return None
    assert tables.join_table(tables.split_table(table)) == table
    return tables.encode_table(tables.decode_table(table))


def stored_properties(format, decoder, steps):
    """Another site may send any bytes as properties, and they must not keep the body from any consumer."""
    if decoder is not None:
        properties.register(format, decoder)
    for added in (None, {"x-added": [1]}):
        message = Message("amq.topic", b"a.b", b"hi", format, steps[0], b"id", amended=bool(added), added=added)
        message.origin = "far"  # as every link sets it
        properties.may_want_reply(message)
        read = _convert_for_all(message)
    _convert_for_all(unverified(message))
    return read


def sections(steps):
    with suppress(Malformed):
        message = inbound.to_message(steps[0], "amq.topic", b"a.b")
        return _convert_for_all(message)


def _convert_for_all(message):
    amqp.from_message(message, 4000, 1)
    exchange = to_rabbit.Target(b"u", "e", None, False, True)
    to_rabbit.with_federation_header(message, to_rabbit.outgoing(message, exchange)[2])
    for is_stream in (False, True):
        to_rabbit.outgoing(message, to_rabbit.Target(b"u", "", b"q", is_stream, False))
    mqtt.properties_for(message)
    to_mosquitto.properties_field(message)
    nats.from_message(message)
    outbound.from_message(message)
    json.encode(http.to_delivery(message))
    for version in stomp_codec.VERSIONS:
        stomp.message_lines(message, version)
    return properties.properties_of(message)


def rabbit_properties(steps):
    message = to_rabbit.incoming(b"e", b"k", to_rabbit.take_offset(steps[0])[1], b"hi")
    to_rabbit.read_federation_header(message, to_rabbit.received_entry("amqp://a", "c", "/", "e"))
    to_rabbit.read_crossings(message)
    return _convert_for_all(message)


def names(steps):
    name, other = steps[0][:1024], steps[-1][:1024]
    with suppress(ProtocolError):
        mqtt_topics.key_of(name)
    with suppress(stomp_codec.StompError):
        destinations.parse_destination(_text(name))
    mqtt_topics.topic_field(name)
    destinations.format_destination("e", name)
    subjects.to_pattern(name)
    subjects.to_key(name)
    assert not set(subjects.to_subject(name)) & set(b" \r\n\t"), "a key breaks out of a NATS line"
    subjects.subjects_for([name, other])
    left, right = topics.steps_of(name[:255]), topics.steps_of(other[:255])
    assert topics.overlap(left, right) == topics.overlap(right, left)
    topics.covers(left, right)
    topics.common_part(left, right)
    trie = topics.TopicTrie()
    trie.add(name, 1)
    return trie.match(other)


def site_packets(steps):
    """Each step is a greeting, and with a checksum a packet."""
    assembler, found = site_codec.Assembler(), []
    for step in steps:
        with suppress(site_codec.FrameError):
            found.append(site_codec.decode_greeting(step))
        with suppress(site_codec.FrameError):
            packet = site_codec.decode_packet(step + checksum(step))
            found += [assembler.feed(header, piece, 1 << 20) for header, piece in packet.pieces]
    return found


def password_hash(steps):
    try:
        found = password_hashes.read_hash(_text(steps[0]))
    except ValueError:
        return None
    return found.is_slow or found.matches(b"guess")


def scope(steps):
    return vhosts_in(grants_in(map(_text, steps), "sub"), ["/", "a"])


def stream_start(steps):
    stream_settings.parse_span(_text(steps[0]))
    with suppress(ValueError):
        return stream_settings.parse_start(_text(steps[0]))


def permission_regex(steps):
    text = _text(steps[0])
    return regexes.to_globs(text), regexes.to_key_patterns(text, True), regexes.matcher(text)


def _each(*shapes):
    return [[shape] for shape in shapes]


def _packet(*pieces):
    return document("msgpack", [1, list(map(list, pieces)), 2, 5])


_NEUTRAL = {"content_type": "a/b", "headers": talks.HEADERS, "correlation_id": b"c", "reply_queue": "q", "timestamp": 5}
_LINES = {"content-type": "a/b", "reply-to": "/queue/a", "timestamp": 5, "priority": 1, "expiration": 5, "a": "\\c"}
_AMQP = _each(*map(talks.amqp_properties, (talks.table(talks.HEADERS), talks.RARE_FIELDS)))
_REPLY_TO_Q = b"\0Ss\xc0\x0a\x05\x40\xa0\1u\x40\x40\xa1\1q"
_STORED = {
    "neutral": (properties.NEUTRAL, None, _each(document("msgpack", _NEUTRAL | {"reply_key": b"a.b", "user_id": "u"}))),
    "amqp": (properties.AMQP, amqp.decode_properties, _AMQP),
    "amqp10": (
        properties.AMQP10,
        inbound.decode_properties,
        _each(document("msgpack", [b"", b"", _REPLY_TO_Q, b"\0St\xc1\x06\x02\xa1\1a\x54\1", b"\0Su\xa0\2", b"", 2])),
    ),
    "mqtt": (
        properties.MQTT,
        mqtt.decode_neutral,
        _each([number(1, 0), *talks.MQTT_PROPERTIES], talks.MQTT_PROPERTIES),
    ),
    "stomp": (
        properties.STOMP,
        stomp.decode_properties,
        _each(["a:b\n", "reply-to:/queue/a\n", "timestamp:5\n"], document("stomp", _LINES)),
    ),
    "nats": (
        properties.NATS,
        nats.decode_properties,
        _each([" in.1\n", "NATS/1.0\r\n", document("lines", _LINES), "\r\n"]),
    ),
}
_HISTORY = {"x-received-from": [{"uri": "amqp://a", "cluster-name": "c", "vhost": "/", "exchange": "e"}]}
_HISTORY |= {"x-stream-offset": 5, "x-death": [{"count": 1}], "x-delivery-count": 1}
_STREAM = site_codec.StreamCompressor().compress
_HELLO = [1, 4, ["a", "s", "r", 1, 9000], "u", "p", "/", "far", ["l"] * 200, 1000, 3000]
_ASKS = [8, 1, b"t", b"id", ["a"], True, 5], [9, 1, [{"site": "a"}]]
_HASHES = "scrypt$4$1$1$YWJj$" + "A" * 43, "$7$101$YWJj$" + "A" * 86, "$6$YWJj$" + "A" * 86, "A" * 48
_SHOVEL = {"from": {"topic": "a/+/#"}, "to": {"remote": "r", "path": "/a/{1}/{key}?b={site}"}, "rate": "64KiB/s"}
_VALUES = [
    {"remotes": {"r": {"url": "https://u:p%41@[::1]:8/a?b", "timeout": "1h30m"}}, "shovels": {"s": _SHOVEL}},
    {"site": "a", "remotes": {"r": ["crossdock://u:${A}@h.example:1/v", "crossdocks://h/v"]}},
    {"queues": {"q": {"ttl": "500ms", "max_bytes": "10MB", "dedup": "1h", "bind": {"subject": "a.*.>"}}}},
    {
        "streams": {"s": {}},
        "shovels": {"s": {"from": {"stream": "s", "start": "2026-01-01T00:00:00Z"}, "to": {"key": "{key}.a"}}},
    },
    {
        "listen": {"http": {"address": "[::1]:80", "origins": "https://a.example:1"}},
        "store": "postgresql://u:p@h:1/d?sslmode=disable",
    },
]

TARGETS = {
    "amqp-table": Target(amqp_table, _each(talks.table(talks.HEADERS), talks.RARE_FIELDS)),
    **{f"stored-{name}": Target(partial(stored_properties, *how), seeds) for name, (*how, seeds) in _STORED.items()},
    "sections": Target(sections, _each(*talks10.MESSAGES)),
    "rabbit-headers": Target(rabbit_properties, _AMQP + _each(talks.amqp_properties(talks.table(_HISTORY)))),
    "site-packets": Target(
        site_packets,
        [
            [[b"\0", document("msgpack", _HELLO)], [b"\2", site_codec.compress_alone(site_codec.encode(_HELLO))[1]]],
            [_packet((0, site_codec.encode(frame))) for frame in _ASKS],
            [_packet(site_codec.compress_alone(site_codec.encode([7, 1, 1, 1, ["l"] * 200])))],
            [_packet((5, packed[:9]), (1, packed[9:])) for packed in map(_STREAM, map(site_codec.encode, _ASKS * 2))],
        ],
    ),
    "names": Target(names, [["a.*.#.b", "a.b.c.b"], ["/exchange/e/a%2Eb", "a/+/#"], ["a.*.>", "#"]]),
    "route-values": Target(files.route_file, _each(*map(as_json, _VALUES))),
    "password-hash": Target(password_hash, _each(*_HASHES)),
    "scope": Target(scope, [["read:%2F/a*/b.*", "write:*/{sub}-*", "configure:{vhost}/*", "tag:administrator"]]),
    "stream-start": Target(stream_start, _each("first", "12", "1h30m", "2026-01-01T00:00:00.5+01:00", "7D")),
    "regex": Target(permission_regex, _each(r"^(a|b\.c)-.*$", r"^{username}\.[^.]+\..*", "amq.gen.*|x?")),
}
