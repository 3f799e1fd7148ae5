"""Notices a half-open connection to another broker, without mistaking a slow line for one."""

import asyncio
import fcntl
import struct
import termios
from collections.abc import Callable
from typing import Final

_TICKS_PER_HEARTBEAT: Final = 2
_SILENT_TICKS: Final = 2 * _TICKS_PER_HEARTBEAT
_DEAD_TICKS: Final = 3 * _TICKS_PER_HEARTBEAT


class Heartbeat:
    """Counts ticks rather than time, so that a stall of our own loop is not held against the peer."""

    def __init__(
        self,
        transport: asyncio.WriteTransport,
        heartbeat: float,
        beat: Callable[[], None],
        progressed: Callable[[], None],
        died: Callable[[str], None],
    ) -> None:
        self.has_heard = False  # the owner sets it at each read
        self.is_listening = True  # False while the owner does not read
        self.peer_heartbeat = heartbeat  # the owner raises it for a peer that will not beat as often as we do
        self._transport = transport
        self._heartbeat = heartbeat
        self._beat = beat
        self._progressed = progressed
        self._died = died
        self._quiet_ticks = 0.0
        self._unsent = 0
        self._schedule()

    @property
    def is_silent(self) -> bool:
        return self._quiet_ticks >= _SILENT_TICKS and not self.has_heard

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._heartbeat / _TICKS_PER_HEARTBEAT, self._tick)

    def _tick(self) -> None:
        self._schedule()
        # A probe waits behind a large message, so a backlog that shrinks must count as a sign of life.
        before, self._unsent = self._unsent, _unsent(self._transport)
        is_draining = self._unsent < before
        if self.has_heard or is_draining or not self.is_listening:
            self.has_heard, self._quiet_ticks = False, 0
        else:
            self._quiet_ticks += self._heartbeat / self.peer_heartbeat
        if self._quiet_ticks >= _DEAD_TICKS:
            self._died(f"no heartbeat for {_DEAD_TICKS / _TICKS_PER_HEARTBEAT * self.peer_heartbeat:g} s")
            return
        if is_draining:
            self._progressed()
        self._beat()


def _unsent(transport: asyncio.WriteTransport) -> int:
    """With what the kernel holds, where it tells: that can be megabytes."""
    if transport.is_closing():
        return 0
    try:
        answer = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError):
        answer = bytes(4)
    return transport.get_write_buffer_size() + int(struct.unpack("i", answer)[0])
