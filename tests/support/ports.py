"""Loopback ports that stay ours while a server on them is killed and restarted."""

import fcntl
import os
import random
import socket
from pathlib import Path

# Not the temporary folder of one run: every test process of this user has to see the same locks.
_LOCKS = Path(f"/tmp/crossdock-test-ports-{os.getuid()}")
_held: dict[int, int] = {}


def free_port() -> int:
    """A port that no other test process is given, until `release_port` or the end of this process."""
    _LOCKS.mkdir(exist_ok=True)
    candidates = _candidates()
    for _ in range(1000):
        # Tests seed the shared generator, which would send them all to the same ports.
        port = random.SystemRandom().choice(candidates)
        lock = os.open(_LOCKS / str(port), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            os.close(lock)
        else:
            _held[port] = lock
            return port
    raise RuntimeError(f"found no free port from {candidates.start} to {candidates.stop}")


def release_port(port: int) -> None:
    """Give a port back. Each one holds a descriptor, and paho-mqtt cannot use descriptors above 1023."""
    lock = _held.pop(port, None)
    if lock is not None:
        os.close(lock)


def is_listening(port: int) -> bool:
    try:
        socket.create_connection(("127.0.0.1", port), timeout=1).close()
    except OSError:
        return False
    return True


def _candidates() -> range:
    """Ports that the kernel never gives to an outgoing connection, which could take one during a restart."""
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except OSError:
        low, high = 49152, 65535
    return max(range(16000, min(low, 25000)), range(high + 1, 65536), key=len) or range(16000, 25000)
