"""What a socket has not sent: how little the system may keep, and whether it moves."""

import asyncio
import fcntl
import socket
import sys
import termios
from contextlib import suppress
from typing import Final

# The system's send buffer grows to megabytes, which count against a container's limit.
_UNSENT_IN_SYSTEM: Final = 128 << 10


def limit_unsent(transport: asyncio.WriteTransport) -> None:
    """The protocol is paused as soon as the system leaves some of a write, so that the site can count what waits."""
    transport.set_write_buffer_limits(0)
    _set_unsent_in_system(transport, _UNSENT_IN_SYSTEM)


def unlimit_unsent(transport: asyncio.WriteTransport) -> None:
    """For a socket that another protocol takes over."""
    transport.set_write_buffer_limits()
    _set_unsent_in_system(transport, 0)


def _set_unsent_in_system(transport: asyncio.WriteTransport, size: int) -> None:
    if (sock := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, AttributeError):  # not every system has it
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size)


def unreceived(transport: asyncio.WriteTransport) -> int:
    """What was written and has not reached the peer. Where the system tells, it falls with each packet."""
    size = transport.get_write_buffer_size()
    if (sock := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, ValueError):
            size += int.from_bytes(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return size
