"""How long a site's loop keeps a client waiting while something else is asked of it."""

import socket
import threading
import time
from typing import Self

from benchmarks.usage import cpu_seconds

_CONNECT = b"\x10\x0c\0\4MQTT\4\2\0\0\0\0"
_PING = b"\xc0\0"


class Pinger:
    """Pings a site's MQTT port from a thread. A wait counts only as far as the site was running, and not the
    machine's other work.
    """

    def __init__(self, pid: int, port: int) -> None:
        self.longest_ms = 0.0
        self._pid = pid
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._ping)

    def __enter__(self) -> Self:
        self._socket.sendall(_CONNECT)
        self._socket.recv(4)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._socket.close()

    def _ping(self) -> None:
        while not self._stop.wait(0.005):
            began, used = time.perf_counter(), cpu_seconds(self._pid)
            self._socket.sendall(_PING)
            self._socket.recv(2)
            waited = min(time.perf_counter() - began, cpu_seconds(self._pid) - used)
            self.longest_ms = max(self.longest_ms, waited * 1000)


def ask(pid: int, mqtt_port: int, http_port: int, method: str, path: str) -> str:
    """Makes one request, and says what it cost the site. The answer is not decoded, which would hold up the pings."""
    with Pinger(pid, mqtt_port) as pinger, socket.create_connection(("127.0.0.1", http_port), timeout=300) as client:
        began, used = time.perf_counter(), cpu_seconds(pid)
        client.sendall(f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        head = client.recv(1 << 16)
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{method} {path} was answered with {head[:500]!r}")
        while client.recv(1 << 16):
            pass
        took, used = time.perf_counter() - began, cpu_seconds(pid) - used
    return f"{method} {path}: {took:.2f} s, {used:.2f} s of CPU, longest wait {pinger.longest_ms:.0f} ms"
