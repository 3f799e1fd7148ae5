"""The bytes on the wire: first where crossdock and nats-server agree, then where they differ."""

import socket

import pytest

from tests.adapters.nats.server.raw import CONNECT
from tests.support.wait import wait_until

NO_RESPONDERS = b"16 16\r\nNATS/1.0 503\r\n\r\n\r\n"
BLOCK = b"NATS/1.0 200 Fine\r\nA:1\r\nA:  2 \r\nb: \xff\r\n\r\n"
UNKNOWN = b"-ERR 'Unknown Protocol Operation'\r\n"

# `@` stands for a subject of the test's own.
CONVERSATIONS = {
    "any case and spacing": (b"sub\t@  s\r\npub @ \t 1\nx\r\n", b"MSG @ s 1\r\nx\r\n"),
    "two subscriptions": (b"SUB @ 1\r\nSUB @.* 2\r\nPUB @.a r 0\r\n\r\n", b"MSG @.a 2 r 0\r\n\r\n"),
    "an id in use": (b"SUB @ 1\r\nSUB @.b 1\r\nPUB @.b 0\r\n\r\nPUB @ 0\r\n\r\n", b"MSG @ 1 0\r\n\r\n"),
    "unsubscribe": (b"SUB @ 1\r\nUNSUB 1\r\nUNSUB 7\r\nPUB @ 0\r\n\r\n", b""),
    "a count": (b"SUB @ 1\r\nPUB @ 0\r\n\r\nUNSUB 1 2\r\n" + b"PUB @ 0\r\n\r\n" * 3, b"MSG @ 1 0\r\n\r\n" * 2),
    "a count passed": (b"SUB @ 1\r\nPUB @ 0\r\n\r\nUNSUB 1 1\r\nPUB @ 0\r\n\r\n", b"MSG @ 1 0\r\n\r\n"),
    "an id used again": (
        b"SUB @ 1\r\nUNSUB 1 1\r\nPUB @ 0\r\n\r\nSUB @.b 1\r\nPUB @.b 0\r\n\r\n",
        b"MSG @ 1 0\r\n\r\nMSG @.b 1 0\r\n\r\n",
    ),
    "a spent member of a group": (
        b"SUB @ g 1\r\nUNSUB 1 1\r\nPUB @ 0\r\n\r\nSUB @ g 2\r\n" + b"PUB @ 0\r\n\r\n" * 9,
        b"MSG @ 1 0\r\n\r\n" + b"MSG @ 2 0\r\n\r\n" * 9,
    ),
    "a spent subscription is no responder": (
        b"SUB @ 1\r\nUNSUB 1 1\r\nSUB @.* 2\r\nPUB @ 0\r\n\r\nPUB @ @.r 0\r\n\r\n",
        b"MSG @ 1 0\r\n\r\nHMSG @.r 2 " + NO_RESPONDERS,
    ),
    "raw headers": (
        b"SUB @ 1\r\nHPUB @ r %d %d\r\n%bx\r\n" % (len(BLOCK), len(BLOCK) + 1, BLOCK),
        b"HMSG @ 1 r %d %d\r\n%bx\r\n" % (len(BLOCK), len(BLOCK) + 1, BLOCK),
    ),
    "invalid subjects": (b"SUB a..b 1\r\nSUB a.>.b 2\r\nSUB a. 3\r\n", b"-ERR 'Invalid Subject'\r\n" * 3),
    "lines that need no answer": (b"PONG\r\n+OK\r\n", b""),
}


@pytest.mark.parametrize("case", CONVERSATIONS)
def test_conversation(port, raw, name, case):
    said, answered = (text.replace(b"@", name.encode()) for text in CONVERSATIONS[case])
    assert raw(port).ask(said) == answered


def test_info(port, raw):
    first, second = raw(port).info, raw(port).info
    assert (first["headers"], first["max_payload"], first["proto"]) == (True, 1 << 20, 1)
    assert first["server_id"] == second["server_id"] and first["client_id"] != second["client_id"]
    assert first["client_ip"] == "127.0.0.1"


@pytest.mark.parametrize("hello", [b"", b"CONNECT {}\r\n", b'CONNECT {"verbose":null,"user":null,"new":[1]}\r\n'])
def test_verbose_is_the_default(port, raw, name, hello):
    said = b"SUB @ 1\r\nPUB @ 1\r\nx\r\nUNSUB 1\r\n".replace(b"@", name.encode())
    answered = b"+OK\r\n" * (3 if hello else 2) + b"MSG %b 1 1\r\nx\r\n+OK\r\n" % name.encode()
    assert raw(port, hello).ask(said) == answered


def test_an_old_client_gets_no_headers_and_no_status(port, raw, name):
    subject = name.encode()
    old = raw(port, b'CONNECT {"verbose":false}\r\n')
    assert old.ask(b"SUB %b 1\r\nPUB %b.nobody %b 0\r\n\r\n" % (subject, subject, subject)) == b""
    raw(port).ask(b"HPUB %b %d %d\r\n%bx\r\n" % (subject, len(BLOCK), len(BLOCK) + 1, BLOCK))
    assert old.ask() == b"MSG %b 1 1\r\nx\r\n" % subject


def test_a_subscription_ends_with_its_connection(port, raw, name):
    subject = name.encode()
    service, client = raw(port), raw(port)
    service.ask(b"SUB %b 1\r\n" % subject)
    request = b"SUB %b.r 1\r\nPUB %b %b.r 0\r\n\r\n" % (subject, subject, subject)
    assert client.ask(request) == b""
    service.close()
    assert wait_until(lambda: client.ask(request)).endswith(NO_RESPONDERS)


def test_a_client_may_publish_and_leave_at_once(port, raw, name):
    subscriber = raw(port)
    subscriber.ask(b"SUB %b 1\r\n" % name.encode())
    publisher = raw(port, CONNECT + b"PUB %b 1\r\nx\r\n" % name.encode())
    publisher.socket.shutdown(socket.SHUT_WR)
    assert publisher.file.read() == b""
    assert subscriber.file.readline() == b"MSG %b 1 1\r\n" % name.encode()


FATAL = {
    "unknown": (b"GET / HTTP/1.1\r\n", UNKNOWN),
    "empty line": (b"\r\n", UNKNOWN),
    "wrong size": (b"PUB a 1\r\nxy\r\n", UNKNOWN),
    "too large": (b"PUB a 1048577\r\n", b"-ERR 'Maximum Payload Violation'\r\n"),
    "too large with headers": (b"HPUB a 12 1048577\r\n", b"-ERR 'Maximum Payload Violation'\r\n"),
    "long line": (b"PUB " + b"a" * 4200 + b" 0\r\n\r\n", b"-ERR 'maximum control line exceeded'\r\n"),
    "later protocol": (b'CONNECT {"protocol":5}\r\n', b"-ERR 'invalid client protocol'\r\n"),
}


@pytest.mark.parametrize("case", FATAL)
def test_broken_input_ends_only_that_connection(port, raw, case):
    said, error = FATAL[case]
    bystander = raw(port)
    assert raw(port).last_words(said) == error
    assert bystander.ask() == b""


# Differences from nats-server


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (b"PUB a\r\n", b"PUB takes a subject"),
        (b"PUB a -1\r\n", b"must be a number"),
        (b"SUB a\r\n", b"SUB takes a subject"),
        (b"CONNECT {\r\n", b"options of CONNECT"),
        (b'CONNECT {"echo":"no"}\r\n', b"$.echo"),
        (b"HPUB a 5 4\r\n", b"larger than the whole"),
        (b"HPUB a 200000 200000\r\n", b"larger than 131072"),
        (b"HPUB a 3 3\r\nabc\r\n", b"must start with NATS/1.0"),
    ],
)
def test_a_parser_error_names_its_cause(nats_site, raw, said, cause):
    error = raw(nats_site.port("nats")).last_words(said)
    assert error.startswith(b"-ERR 'Parser Error: ") and cause in error


def test_an_invalid_subject_is_refused_if_pedantic_and_else_escaped(nats_site, raw, name):
    said = b"SUB @.> 1\r\nPUB @.* 0\r\n\r\nPUB @..b 0\r\n\r\n".replace(b"@", name.encode())
    pedantic = raw(nats_site.port("nats"), b'CONNECT {"verbose":false}\r\n')
    assert pedantic.ask(said) == b"-ERR 'Invalid Publish Subject'\r\n" * 2
    escaped = b"MSG @.%2A 1 0\r\n\r\nMSG @.%.b 1 0\r\n\r\n".replace(b"@", name.encode())
    assert raw(nats_site.port("nats")).ask(said) == escaped


def test_the_error_reaches_a_client_that_is_still_sending(nats_site, raw):
    said = b"PUB a 20000000\r\n" + bytes(20_000_000)
    assert raw(nats_site.port("nats")).last_words(said) == b"-ERR 'Maximum Payload Violation'\r\n"


def test_a_client_that_has_finished_sending_is_still_answered(nats_site, raw):
    client = raw(nats_site.port("nats"), CONNECT + b"PUB a 0\r\n\r\nPING\r\n")
    client.socket.shutdown(socket.SHUT_WR)
    assert client.file.read() == b"PONG\r\n"
