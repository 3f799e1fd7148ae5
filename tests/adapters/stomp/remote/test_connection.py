"""The STOMP ends against a scripted broker, for what a real one cannot be made to do."""

import asyncio
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.link.contract import LinkError, PoisonSuspected
from adapters.link.specs import DestinationSpec, SourceSpec
from adapters.stomp.codec import V1_2, Frame, StompError, encode
from adapters.stomp.remote.descriptor import StompEndOptions
from adapters.stomp.remote.dialects import Dialect
from adapters.stomp.remote.library import frame_decoder
from tests.adapters.link.listeners import BareStomp, Bench, delivery, serving, watched_for

IN = SourceSpec("in", options=StompEndOptions("/queue/q"), window=1000)
OUT = DestinationSpec("out", options=StompEndOptions("/queue/q"))


def message(number, body=b"x"):
    return encode(Frame("MESSAGE", {"destination": "/queue/q", "ack": str(number)}, body), V1_2)


def scripted(script, greeting=b"version:1.2\nheart-beat:100,100"):
    async def handle(reader, writer):
        await reader.readuntil(b"\0")
        writer.write(b"CONNECTED\n%b\n\n\0" % greeting)
        await script(reader, writer)

    return serving(handle)


def bench_at(port, **settings):
    return Bench(BareStomp, f"stomp://127.0.0.1:{port}", **settings)


def to_queue(serial, body=b"x"):
    return delivery(serial, "q", body, address="/queue/q")


@given(
    st.lists(st.tuples(st.binary(max_size=20), st.sampled_from([b"", b"\n", b"\n\n", b"\r\n\n"]))), st.integers(1, 99)
)
def test_frames_are_read_whatever_heartbeats_and_reads_part_them(items, step):
    data, reader = b"".join(beats + message(n, body) for n, (body, beats) in enumerate(items)), frame_decoder()
    frames = [frame for start in range(0, len(data), step) for frame in reader.feed(data[start : start + step])]
    assert [(frame.headers["ack"], frame.body) for frame in frames] == [(str(n), b) for n, (b, _) in enumerate(items)]


def test_no_header_keeps_a_message_from_being_read():
    head = b"MESSAGE\r\ndestination:/queue/a/b\r\nraw:\xff\0\r\npath:c\\d\r\npriority:high\r\nno colon\r\n\r\n"
    [frame] = frame_decoder().feed(head + b"body\0")
    read = Dialect("").to_message(frame)
    assert (read.key, read.body) == (b"a/b", b"body")
    assert read.properties == b"raw:base64\\c/wA=\npath:c\\\\d\nx-original-priority:high\n"


@pytest.mark.parametrize(
    "data", [b"HTTP/1.1 400 Bad", b"MESSAGE\ncontent-length:999999999999\n\n", b"MESSAGE\ncontent-length:1\n\nab\0"]
)
def test_what_is_no_frame_is_refused_at_once(data):
    with pytest.raises(StompError):
        frame_decoder().feed(data)


def test_a_terminator_of_two_bytes_is_found_however_reads_part_it():
    data = b"MESSAGE\n\na\0b\0\0\nMESSAGE\n\n\0\n"
    for step in range(1, len(data) + 1):
        reader = frame_decoder()
        reader.terminator = b"\0\n"
        frames = [frame for start in range(0, len(data), step) for frame in reader.feed(data[start : start + step])]
        assert [frame.body for frame in frames] == [b"a\0b\0", b""], step


async def test_a_frame_behind_two_heartbeats_arrives_and_each_is_acknowledged_alone():
    heard = []

    async def script(reader, writer):
        heard.append(await reader.readuntil(b"\0"))
        writer.write(b"\n\n" + message(1) + message(2))
        heard.append(await reader.readuntil(b"\0"))
        await reader.read()

    async with scripted(script) as port, bench_at(port) as bench:
        end, ear = await bench.source(IN)
        await ear.expect(2)
        end.settle(ear.serials[1:])
        await ear.until(lambda: len(heard) == 2)
    assert b"\nack:client-individual\n" in heard[0] and heard[1].lstrip() == b"ACK\nid:2\n\n\0"


async def test_a_broker_that_never_greets_or_speaks_only_the_first_version():
    async with serving(lambda reader, _: reader.read()) as silent, scripted(lambda r, _: r.read(), b"a:b") as old:
        for port, cause in ((silent, "no answer within 1 s"), (old, "only STOMP 1.0")):
            async with bench_at(port, timeout=1) as bench:
                with pytest.raises(LinkError, match=cause):
                    await bench.destination(OUT)


async def test_a_half_open_connection_with_a_full_buffer_is_noticed():
    async with scripted(lambda *_: asyncio.sleep(600)) as port, bench_at(port, heartbeat=0.2) as bench:
        end, ear = await bench.destination(OUT)
        end.send([to_queue(n, bytes(1 << 20)) for n in range(20)])
        error = await ear.failure()
        assert "no heartbeat" in str(error) and not isinstance(error, PoisonSuspected) and not ear.taken


async def test_a_broker_without_heartbeats_is_asked_for_receipts():
    answers = []

    async def script(reader, writer):
        while len(answers) < 10:
            if (await reader.readuntil(b"\0")).startswith(b"ABORT"):
                answers.append(writer.write(b"RECEIPT\nreceipt-id:crossdock\n\n\0"))
        await asyncio.sleep(600)

    async with scripted(script, b"version:1.2") as port, bench_at(port, heartbeat=0.2) as bench:
        _, ear = await bench.destination(OUT)
        assert "no heartbeat" in str(await ear.failure()) and len(answers) == 10


async def test_a_slow_line_is_not_taken_for_a_dead_one():
    async def script(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 100_000)
        for _ in range(150):
            await reader.readexactly(40_000)
            await asyncio.sleep(0.02)
        writer.write(b"RECEIPT\nreceipt-id:1\n\n\0")
        await reader.read()

    async with scripted(script) as port, bench_at(port, heartbeat=0.5) as bench:
        end, ear = await bench.destination(OUT)
        end.send([to_queue(1, bytes(6_000_000))])
        await ear.until(lambda: ear.taken or ear.error)
        assert ear.taken == [1]


async def test_an_error_that_names_no_frame_fails_all_that_has_no_receipt():
    async def script(reader, writer):
        await reader.readuntil(b"\0")
        writer.write(b"RECEIPT\nreceipt-id:1\n\n\0ERROR\nmessage:odd key 'full'\n\n\0RECEIPT\nreceipt-id:3\n\n\0")
        await reader.read()

    async with scripted(script) as port, bench_at(port) as bench:
        end, ear = await bench.destination(OUT)
        end.send([to_queue(n) for n in (1, 2, 3)])
        error = await ear.failure()
        assert isinstance(error, PoisonSuspected) and (error.serial, ear.taken) == (None, [1])


async def test_rabbitmqs_bare_error_counts_against_a_message_only_when_it_comes_again():
    async def script(reader, writer):
        await reader.readuntil(b"\0")
        writer.write(b"ERROR\nmessage:Processing error\n\nProcessing error\0")
        await reader.read()

    errors = []
    async with scripted(script) as port, bench_at(port) as bench:
        for _ in range(2):
            end, ear = await bench.destination(OUT)
            end.send([to_queue(1)])
            errors.append(type(await ear.failure()))
    assert errors == [LinkError, PoisonSuspected]


async def test_a_text_of_classic_may_hold_a_nul():
    async def script(reader, writer):
        await reader.readuntil(b"\0")
        writer.write(b"MESSAGE\nack:1\n\na\0b\0\n")
        await reader.read()

    async with scripted(script, b"version:1.2\nserver:ActiveMQ/6") as port, bench_at(port) as bench:
        _, ear = await bench.source(IN)
        await ear.expect(1)
    assert ear.bodies == [b"a\0b"]


async def test_a_source_stays_away_for_what_it_holds_but_not_for_ever(monkeypatch):
    monkeypatch.setattr("adapters.stomp.remote.end._FIRST_PATIENCE_SECONDS", 0.2)

    async def script(reader, writer):
        await reader.readuntil(b"\0")
        writer.write(message(1))

    async with scripted(script) as port, Bench(BareStomp, f"stomp://127.0.0.1:{port}") as bench:
        end, ear = await bench.source(IN)
        assert "connection was lost" in str(await ear.failure())
        assert ear.bodies == [b"x"] and "connection was lost" in end.report().trouble


async def test_a_broker_that_ignores_the_prefetch_is_not_read_without_bound():
    async def script(reader, writer):
        await reader.readuntil(b"\0")
        for number in range(100):
            writer.write(message(number, bytes(1 << 20)))
            await writer.drain()
        await reader.read()

    async with scripted(script) as port, bench_at(port, heartbeat=0.2) as bench:
        end, ear = await bench.source(IN)
        end.set_credit(0)
        await ear.until(lambda: end.report().backlog >= 8)
        await watched_for(end, 1)  # longer than a silence may last
        assert end.report().backlog <= 10 and ear.error is None
        end.set_credit(1000)
        await ear.expect(100)
