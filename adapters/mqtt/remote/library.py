"""Everything that rests on the inside of paho-mqtt. Its tests fail when a new version changes that.

paho never sees a real socket, so nothing blocks, no thread runs, and a read or a write serves many packets.
"""

from paho.mqtt.client import Client


class Pipe:
    """What paho takes for its socket."""

    def __init__(self) -> None:
        self.unread = b""
        self.written: list[bytes | bytearray] = []

    def recv(self, buffer_size: int) -> bytes:
        if not self.unread:
            raise BlockingIOError
        data, self.unread = self.unread[:buffer_size], self.unread[buffer_size:]
        return data

    def send(self, buffer: bytes | bytearray) -> int:
        self.written.append(buffer)
        return len(buffer)

    def close(self) -> None:
        """The transport is not paho's to close."""

    def fileno(self) -> int:
        return -1

    def setblocking(self, flag: bool) -> None:
        """It never blocks."""


class PipedClient(Client):
    """A paho client that reads from and writes to its `pipe`."""

    pipe: Pipe

    def _create_socket(self) -> Pipe:
        return self.pipe


class PackedProperties:
    """Stands in for paho's Properties, which are slow to build and would put the user's in another order."""

    def __init__(self, field: bytes) -> None:
        self._field = field

    def pack(self) -> bytes:
        return self._field
