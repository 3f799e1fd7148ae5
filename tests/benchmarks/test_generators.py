"""The benchmarks' clients: each works against a site, and none overlooks a fault."""

import socket
from contextlib import ExitStack
from dataclasses import replace

import pytest

from benchmarks.compare.brokers import PROTOCOLS, Brokers
from benchmarks.compare.rows import LEAF_NODE, ROWS, connect
from benchmarks.load import LoadError, drive, jetstream
from benchmarks.load.clients import Receiver, repeated
from benchmarks.load.driving import comparing_bodies, flood, one_by_one, pace
from tests.support.line import TO_TARGET

WORK = [replace(row, pairs=1) for row in ROWS if row.is_timed_alone and row.size == 256 and not row.link]
LEAF = next(row for row in ROWS if row.peer == LEAF_NODE)
FAULTS = {
    "lost": lambda numbers: numbers[:-3] + numbers[-2:],
    "repeated": lambda numbers: numbers[:-2] + numbers[-3:],
    "reordered": lambda numbers: [*numbers[:-3], numbers[-2], numbers[-3], numbers[-1]],
}


@pytest.fixture(scope="module")
def broker(make_module_site):
    return make_module_site("", PROTOCOLS)


@pytest.mark.parametrize("row", WORK, ids=lambda row: row.name)
def test_each_generator_moves_messages_and_notices_a_gap(broker, row):
    with ExitStack() as cleanup:
        (pair,) = connect(row, broker, broker, cleanup)
        drive(pair.publisher, pair.consumer, 50)
        with comparing_bodies([pair]):
            assert len(pace([pair], rate=1000, seconds=0.02)) == 20
        assert flood([pair], seconds=0) == pair.consumer.received - 70 > 0
        assert one_by_one(pair, seconds=0) == 1
        encode = pair.publisher._encode
        pair.publisher._encode = lambda numbers: encode(range(numbers.start + 1, numbers.stop + 1))
        with pytest.raises(LoadError, match="lost"):
            drive(pair.publisher, pair.consumer, pair.publisher.sent + 5)


@pytest.mark.parametrize("row", WORK, ids=lambda row: row.name)
def test_each_generator_notices_a_changed_byte(broker, row):
    with pytest.raises(LoadError, match="damaged"), ExitStack() as cleanup:
        (pair,) = connect(replace(row, name=f"{row.name}-changed"), broker, broker, cleanup)
        pair.consumer.fillers = [b"?" + pair.publisher.fillers[0][1:]]
        drive(pair.publisher, pair.consumer, 1)


@pytest.fixture(scope="module")
def leaf(tmp_path_factory, newest_nats_server):
    """Asking for a server skips the tests where it cannot be installed."""
    with ExitStack() as cleanup:
        yield Brokers(tmp_path_factory.mktemp("leaf"), cleanup).stage(LEAF_NODE, LEAF)


def test_jetstreams_clients_cross_the_line_acknowledge_and_notice_a_gap(leaf):
    with ExitStack() as cleanup:
        (pair,) = connect(LEAF, leaf.near, leaf.far, cleanup)
        with comparing_bodies([pair]):
            drive(pair.publisher, pair.consumer, 1500)  # more than the consumer may leave unacknowledged
        assert (pair.publisher.confirmed, pair.consumer.received) == (1500, 1500)
        assert leaf.line.bytes[TO_TARGET] > 1500 * 100
        pair.publisher.sent += 1
        with pytest.raises(LoadError, match="lost"):
            drive(pair.publisher, pair.consumer, pair.publisher.sent + 5)


def test_jetstreams_publisher_sends_ids_and_notices_a_refusal(leaf):
    with jetstream.Publisher(leaf.near.port(), "repeats") as publisher:
        drive(publisher, None, 3)
        publisher.sent = publisher.confirmed = 2
        with pytest.raises(LoadError, match="duplicate"):
            drive(publisher, None, 3)


class Listener(Receiver):
    def read(self):
        self._receive()
        self._take()


def hear(numbers, is_even):
    """How many a receiver counts when they come in frames of one length, or of several."""
    frames = [repeated(b"x" * (9 if is_even else number % 7), b"\n", range(number, number + 1)) for number in numbers]
    with socket.create_server(("127.0.0.1", 0)) as server, Listener(server.getsockname()[1]) as listener:
        listener.received = numbers[0]
        with server.accept()[0] as sender:
            sender.sendall(b"".join(frames))
            drive(None, listener, numbers[-1] + 1)
        return listener.received - numbers[0]


@pytest.mark.parametrize("is_even", [True, False])
@pytest.mark.parametrize("count", [5, 200])
def test_a_lost_a_repeated_and_a_reordered_message_are_caught(count, is_even):
    numbers = list(range(9900, 9900 + count))
    assert hear(numbers, is_even) == count
    for fault, spoil in FAULTS.items():
        with pytest.raises(LoadError, match="repeated" if fault == "repeated" else "lost or out of order"):
            hear(spoil(numbers), is_even)
