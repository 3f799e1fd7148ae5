"""Each fault must really happen, or the tests that rely on it prove nothing."""

import contextlib
import os
import socket
import threading
import time

import pytest

from tests.support.line import FROM_TARGET, HEADER_BYTES, LARGE_BUFFER, SEGMENT_BYTES, TO_TARGET
from tests.support.ports import free_port
from tests.support.wait import wait_until


@pytest.fixture
def target():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        yield server


@pytest.fixture
def options():
    return {}


@pytest.fixture
def line(make_line, target, options):
    return make_line(target.getsockname()[1], **options)


@pytest.fixture
def dial(line, target):
    def connect():
        near = sockets.enter_context(socket.create_connection(("127.0.0.1", line.port), timeout=20))
        far = sockets.enter_context(target.accept()[0])
        far.settimeout(20)
        return near, far

    with contextlib.ExitStack() as sockets:
        yield connect


def passes(sender, receiver):
    sender.sendall(b"x")
    return receiver.recv(1) == b"x"


def is_silent(end):
    end.settimeout(0.05)
    try:
        end.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return True
    finally:
        end.settimeout(20)
    return False


def test_carries_and_counts_more_than_it_buffers_and_then_the_close(line, dial):
    near, far = dial()
    data = os.urandom(20 << 20)
    threading.Thread(target=lambda: (near.sendall(data), near.shutdown(socket.SHUT_WR))).start()
    with far.makefile("rb") as reader:
        assert reader.read() == data
    assert passes(far, near)
    far.close()
    assert near.recv(1) == b""
    assert (line.bytes, line.connections) == ({TO_TARGET: len(data), FROM_TARGET: 1}, 1)
    wait_until(lambda: line.open_connections == 0)


def test_cut_resets_both_sides_and_refuses_until_restored(line, dial):
    ends = dial()
    line.cut()
    for end in ends:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    with pytest.raises(ConnectionRefusedError):
        dial()
    line.restore()
    assert passes(*dial())


def test_reset_loses_what_was_held_and_lets_new_connections_in(line, dial):
    near, far = dial()
    line.hold(FROM_TARGET)
    far.sendall(b"answer")
    wait_until(lambda: line.waiting(FROM_TARGET) == 6)
    line.reset()
    with pytest.raises(ConnectionResetError):
        near.recv(1)
    assert passes(*dial())


def test_stall_hides_bytes_and_the_close_until_restored(line, dial):
    near, far = dial()
    line.stall()
    near.sendall(b"late")
    near.close()
    assert passes(*dial())
    assert is_silent(far)
    line.restore()
    assert (far.recv(10), far.recv(10)) == (b"late", b"")


def test_stall_can_take_in_new_connections(line, dial):
    line.stall(new=True)
    near, far = dial()
    near.sendall(b"hello")
    wait_until(lambda: line.waiting(TO_TARGET) == 5)
    assert is_silent(far)


def test_hold_withholds_one_direction(line, dial):
    near, far = dial()
    line.hold(FROM_TARGET)
    far.sendall(b"answer")
    assert passes(near, far)
    assert is_silent(near)
    line.release()
    assert near.recv(10) == b"answer"


def test_only_the_dialler_sees_its_side_dropped(line, dial):
    near, far = dial()
    line.drop_near_side()
    with pytest.raises(ConnectionResetError):
        near.recv(1)
    far.sendall(b"anyone there?")
    assert passes(*dial())
    assert is_silent(far)


def test_a_dead_target_resets_the_dialler(make_line):
    line = make_line(free_port())
    with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", line.port), timeout=20) as near:
        near.recv(1)


@pytest.mark.parametrize(("setting", "value"), [("delay", 0.15), ("bandwidth", 100_000)])
def test_delay_and_bandwidth_slow_it_down(line, dial, setting, value):
    near, far = dial()
    setattr(line, setting, value)
    start = time.monotonic()
    near.sendall(bytes(20_000))
    with far.makefile("rb") as reader:
        assert len(reader.read(20_000)) == 20_000
    assert time.monotonic() - start > 0.14


def test_the_bill_has_the_headers_of_each_segment_and_outlasts_the_connection(line, dial):
    near, far = dial()
    for _ in range(50):
        assert passes(near, far)
        assert passes(far, near)
    bill = line.billed
    segments, rest = divmod(bill - 100, HEADER_BYTES)
    assert rest == 0
    assert 100 < segments <= 203  # at most the handshake, and an acknowledgement for each
    line.close()
    assert bill <= line.billed <= bill + 2 * HEADER_BYTES


@pytest.mark.parametrize("options", [{"bandwidth": 1_000_000}])
@pytest.mark.parametrize("step", [1, -1], ids=[TO_TARGET, FROM_TARGET])
def test_a_modem_bills_small_segments(line, dial, step):
    sender, receiver = dial()[::step]
    size = 100 * SEGMENT_BYTES
    threading.Thread(target=sender.sendall, args=[bytes(size)]).start()
    with receiver.makefile("rb") as reader:
        assert len(reader.read(size)) == size
    assert 100 <= (line.billed - size) / HEADER_BYTES < 300


@pytest.mark.parametrize(
    ("options", "is_taken"), [({"bandwidth": 8000}, False), ({"bandwidth": 8000, "buffer": LARGE_BUFFER}, True)]
)
@pytest.mark.parametrize("direction", [TO_TARGET, FROM_TARGET])
def test_a_modem_takes_in_little_unless_it_is_given_a_buffer(line, dial, direction, is_taken):
    sender = dial()[direction == FROM_TARGET]
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    line.hold(direction)
    sender.settimeout(20 if is_taken else 0.3)
    with contextlib.nullcontext() if is_taken else pytest.raises(TimeoutError):
        sender.sendall(bytes(40_000))
    wait_until(lambda: line.waiting(direction) == 40_000 if is_taken else 0 < line.waiting(direction) < 6000)


@pytest.mark.parametrize("options", [{"bandwidth": 8000, "buffer": LARGE_BUFFER}])
def test_connections_take_turns_on_a_slow_line(line, dial):
    near, _ = dial()
    near.sendall(bytes(1 << 20))
    assert passes(*dial())
    assert line.waiting(TO_TARGET) > 1 << 19


@pytest.mark.parametrize("options", [{"cut_every": 0.1}])
def test_cut_every_resets_again_and_again(line):
    for _ in range(3):
        with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", line.port), 20) as near:
            near.recv(1)
    assert line.cuts >= 3
