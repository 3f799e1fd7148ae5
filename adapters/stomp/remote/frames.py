"""Frames from another broker. No I/O.

stomp.py's reader loses a frame that follows two heartbeats, and our server's refuses what a broker may well pass on,
such as a binary header value. One such message would block its queue for ever, so this reader takes anything.
"""

import re
from typing import Final

from stomp.utils import parse_headers  # type: ignore[import-untyped]

from adapters.stomp.codec import Frame, StompError, is_number, shown
from adapters.transport.text import id_text

MAX_HEAD: Final = 4 << 20
MAX_BODY: Final = 512 << 20

_COMMANDS: Final = (b"MESSAGE", b"RECEIPT", b"CONNECTED", b"ERROR")
_LONGEST_COMMAND: Final = len(b"CONNECTED\r\n")
_find_frame: Final = re.compile(rb"[^\r\n]").search
_find_end_of_head: Final = re.compile(rb"\n\r?\n").search
_find_binary: Final = re.compile("[\0\udc80-\udcff]").search


class FrameReader:
    def __init__(self) -> None:
        self.terminator = b"\0"  # of a body that has no `content-length`
        self._buffer = bytearray()
        self._frame: Frame | None = None  # its head is read, and its body is not
        self._length = -1
        self._searched = 0

    def read(self, data: bytes) -> list[Frame]:
        """Raises StompError."""
        buffer, frames = self._buffer, []
        buffer += data
        while (frame := self._frame or self._read_head()) is not None:
            end = self._length if self._length >= 0 else buffer.find(self.terminator, self._searched)
            if max(end, len(buffer) if end < 0 else 0) > MAX_BODY:
                raise StompError(f"a body is larger than {MAX_BODY} bytes")
            if not 0 <= end < len(buffer):
                self._searched = max(len(buffer) - 1, 0)
                break
            if buffer[end]:
                raise StompError("a body is longer than its 'content-length'")
            frame.body = bytes(buffer[:end])
            del buffer[: end + 1]
            self._frame, self._searched = None, 0
            frames.append(frame)
        return frames

    def _read_head(self) -> Frame | None:
        buffer = self._buffer
        first = _find_frame(buffer)
        del buffer[: first.start() if first else len(buffer)]
        start = bytes(buffer[:_LONGEST_COMMAND])
        command, newline, _ = start.partition(b"\n")
        if (newline or len(start) == _LONGEST_COMMAND) and command.removesuffix(b"\r") not in _COMMANDS:
            raise StompError(f"{shown(start)} does not begin a STOMP frame")
        blank = _find_end_of_head(buffer, self._searched, MAX_HEAD)
        if blank is None:
            if len(buffer) >= MAX_HEAD:
                raise StompError(f"a frame's headers are larger than {MAX_HEAD} bytes")
            self._searched = max(len(buffer) - 2, 0)
            return None
        text = buffer[: blank.start()].decode(errors="surrogateescape")
        del buffer[: blank.end()]
        lines = text.removesuffix("\r").split("\r\n") if command.endswith(b"\r") else text.split("\n")
        headers: dict[str, str] = parse_headers(lines, 1)
        if _find_binary(text):
            headers = {_as_text(name): _as_text(value) for name, value in headers.items()}
        length = headers.get("content-length", "").strip()
        self._length, self._searched = int(length) if is_number(length) else -1, 0
        self._frame = Frame(lines[0], headers)
        return self._frame


def _as_text(text: str) -> str:
    return id_text(text.encode(errors="surrogateescape")) if _find_binary(text) else text
