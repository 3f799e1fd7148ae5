"""STOMP frames to and from bytes, for either side of a connection."""

import re
from collections.abc import Callable, Mapping
from typing import Final

from msgspec import Struct

from adapters.transport.text import id_text

V1_0: Final = "1.0"
V1_1: Final = "1.1"
V1_2: Final = "1.2"
VERSIONS: Final = (V1_0, V1_1, V1_2)
UNAGREED: Final = ""  # the version until CONNECT is answered

HEARTBEAT: Final = b"\n"
MAX_HEAD: Final = 64 << 10  # the command and the headers

_FROM_CLIENTS: Final = "CONNECT STOMP SEND SUBSCRIBE UNSUBSCRIBE ACK NACK BEGIN COMMIT ABORT DISCONNECT"
_FROM_SERVERS: Final = "CONNECTED MESSAGE RECEIPT ERROR"
_COMMANDS: Final = frozenset(f"{_FROM_CLIENTS} {_FROM_SERVERS}".split())
_SERVER_COMMANDS: Final = frozenset(_FROM_SERVERS.split())
_NEVER_ESCAPED: Final = ("CONNECT", "STOMP", "CONNECTED")
_COMMAND_BYTES: Final = 16
_MAX_DIGITS: Final = 18
_SHOWN: Final = 80

_find_end_of_head: Final = re.compile(rb"\n\r?\n").search
_find_frame: Final = re.compile(rb"[^\r\n]").search
_find_binary: Final = re.compile("[\\x00\\udc80-\\udcff]").search
_ESCAPE: Final = re.compile(r"\\.?", re.DOTALL)
_UNESCAPED: Final = {"\\n": "\n", "\\r": "\r", "\\c": ":", "\\\\": "\\"}
has_special: Final = re.compile(r"[\n\r:\\]").search
_VALUE_ESCAPES: Final = {
    # 1.0 has no escapes, but a line break must not start a new header.
    V1_0: str.maketrans({"\n": "\\n", "\r": "\\r"}),
    V1_1: str.maketrans({"\n": "\\n", ":": "\\c", "\\": "\\\\"}),
    V1_2: str.maketrans({"\n": "\\n", ":": "\\c", "\\": "\\\\", "\r": "\\r"}),
}
NAME_ESCAPES: Final = {version: {**table, ord(":"): "\\c"} for version, table in _VALUE_ESCAPES.items()}


class StompError(ValueError):
    """The peer broke the protocol, or asked for what cannot be. The text is for the peer."""


class Frame(Struct, gc=False):
    command: str
    headers: dict[str, str]  # of a repeated header, the first
    body: bytes = b""

    def required(self, name: str) -> str:
        value = self.headers.get(name)
        if value is None:
            raise StompError(f"{self.command} needs the header {name!r}")
        return value


def shown(text: str | bytes) -> str:
    """A peer's text, fit for an error and for the log."""
    return repr(text[:_SHOWN]) + ("..." if len(text) > _SHOWN else "")


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS


def number(name: str, text: str, most: int) -> int:
    if not is_number(text) or int(text) > most:
        raise StompError(f"the header {name!r} must be a whole number from 0 to {most}, not {shown(text)}")
    return int(text)


def signed_number(name: str, text: str) -> int:
    if not is_number(text.removeprefix("-")):
        raise StompError(f"the header {name!r} must be a whole number, not {shown(text)}")
    return int(text)


def header_lines(headers: Mapping[str, str], version: str) -> bytes:
    """No name or value may hold a NUL, which STOMP cannot escape."""
    names, values = NAME_ESCAPES[version], _VALUE_ESCAPES[version]
    lines = [
        f"{name.translate(names)}:{value.translate(values)}\n" if has_special(name + value) else f"{name}:{value}\n"
        for name, value in headers.items()
    ]
    return "".join(lines).encode(errors="replace")


def parse_header_lines(raw: bytes) -> dict[str, str]:
    """The inverse of `header_lines` for 1.2."""
    text = _text(raw)
    return _headers(text.removesuffix("\n").split("\n") if text else [], "\\" in text)


def encode(frame: Frame, version: str) -> bytes:
    """Adds `content-length` for a body."""
    lines = header_lines(frame.headers, V1_0 if frame.command in _NEVER_ESCAPED else version or V1_0)
    length = b"content-length:%d\n" % len(frame.body) if frame.body else b""
    return b"%b\n%b%b\n%b\0" % (frame.command.encode(), lines, length, frame.body)


class Decoder:
    """Reads frames, and refuses whatever breaks the protocol.

    It keeps an unfinished body itself: one without a length would else be copied and searched again at each read.
    """

    def __init__(self, max_body: int, version: str = UNAGREED) -> None:
        self.max_body = max_body
        self.version = version
        self.terminator = b"\0"  # of a body that has no `content-length`
        self.position = 0  # where the last call stopped; the bytes from there on must be offered again
        self.unfinished: Frame | None = None  # its head is read, and its body is not
        self._max_head = MAX_HEAD
        self._searched = 0
        self._length = -1
        self._body = bytearray()

    def progress(self) -> tuple[int, int]:
        """The bytes that it keeps of an unfinished body, and those that are known to follow."""
        return (0, 0) if self.unfinished is None else (len(self._body), max(self._length - len(self._body), 0))

    def read(self, data: bytes, start: int) -> Frame | None:
        """The next frame, or None if `data` ends first. Heartbeats are skipped, and `content-length` is taken off."""
        frame = self.unfinished
        if frame is None:
            frame = self._read_head(data, start)
            if frame is None:
                return None
            start = self.position
        body = self._body
        end = data.find(self.terminator, start) if self._length < 0 else start + self._length - len(body)
        is_whole = 0 <= end < len(data)
        if self._length < 0 and len(body) + (end if is_whole else len(data)) - start > self.max_body:
            raise StompError(f"the body is larger than the limit of {self.max_body} bytes")
        if not is_whole:
            # A NUL at the very end may begin a terminator of two bytes.
            self.position = len(data) - 1 if self._length < 0 and data.endswith(b"\0", start) else len(data)
            body += data[start : self.position]
            return None
        if data[end]:
            raise StompError(f"no NUL follows the {self._length} bytes of 'content-length'; count bytes, not letters")
        if body:
            body += data[start:end]
            frame.body, self._body = bytes(body), bytearray()
        else:
            frame.body = data[start:end]
        self.unfinished, self.position = None, end + 1
        return frame

    def _read_head(self, data: bytes, start: int) -> Frame | None:
        if start >= len(data) or data[start] <= 13:
            first = _find_frame(data, start)
            if first is None:
                self.position = len(data)
                return None
            start = first.start()
        blank = _find_end_of_head(data, start + self._searched, start + self._max_head)
        if blank is None:
            self._check_unfinished_head(data, start)
            if len(data) - start >= self._max_head:
                raise StompError(f"the headers are larger than the limit of {self._max_head} bytes")
            self.position, self._searched = start, max(len(data) - start - 2, 0)
            return None
        self.position, self._searched = blank.end(), 0
        frame = self.unfinished = self._parse_head(data[start : blank.start()])
        if self._length > self.max_body:
            raise StompError(f"the body of {self._length} bytes is larger than the limit of {self.max_body} bytes")
        return frame

    def _check_unfinished_head(self, data: bytes, start: int) -> None:
        _check_start(data, start, _COMMANDS)
        if data.find(0, start + self._searched, start + MAX_HEAD) >= 0:
            raise StompError("the frame ends before the empty line that must follow its headers")

    def _parse_head(self, head: bytes) -> Frame:
        """Also sets `_length`, to -1 for a body that ends at the terminator."""
        text, version = _text(head), self.version
        lines = text.split("\n")
        # Before 1.2 a carriage return is data, unless the peer plainly ends its lines with one.
        if "\r" in text and (version == V1_2 or lines[0].endswith("\r")):
            lines = [line.removesuffix("\r") for line in lines]
        command = lines[0]
        _check_command(command, _COMMANDS)
        is_escaped = "\\" in text and version != V1_0 and command not in _NEVER_ESCAPED
        headers = _headers(lines[1:], is_escaped)
        if version == V1_0:
            headers = {name: value.lstrip(" ") for name, value in headers.items()}
        length = headers.pop("content-length", None)
        if length is not None and not is_number(length):
            raise StompError(f"the header 'content-length' must be a whole number, not {shown(length)}")
        self._length = -1 if length is None else int(length)
        return Frame(command, headers)


class LenientDecoder(Decoder):
    """Reads another broker's frames, whatever their headers hold, and leaves `content-length` among them.

    A broker may pass on what a server should refuse, such as a binary value. Refused, it would block its queue.
    `parse_headers` is stomp.py's, which a site without STOMP links must not import.
    """

    def __init__(self, parse_headers: Callable[[list[str]], dict[str, str]]) -> None:
        super().__init__(512 << 20)
        self._parse_headers = parse_headers
        self._max_head = 4 << 20
        self._rest = b""

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that these bytes complete. Raises StompError."""
        data, frames, self.position = self._rest + data, [], 0
        while (frame := self.read(data, self.position)) is not None:
            frames.append(frame)
        self._rest = data[self.position :]
        return frames

    def _check_unfinished_head(self, data: bytes, start: int) -> None:
        _check_start(data, start, _SERVER_COMMANDS)

    def _parse_head(self, head: bytes) -> Frame:
        text = head.decode(errors="surrogateescape")
        lines = text.split("\n")
        if lines[0].endswith("\r"):
            lines = text.removesuffix("\r").split("\r\n")
        _check_command(lines[0], _SERVER_COMMANDS)
        headers = self._parse_headers(lines[1:])
        if _find_binary(text):
            headers = {_as_text(name): _as_text(value) for name, value in headers.items()}
        length = headers.get("content-length", "").strip()
        self._length = int(length) if is_number(length) else -1
        return Frame(lines[0], headers)


def _check_start(data: bytes, start: int, commands: frozenset[str]) -> None:
    """Checks the command of an unfinished head, once enough of it is there."""
    command, newline, _ = data[start : start + _COMMAND_BYTES].partition(b"\n")
    if newline or len(command) == _COMMAND_BYTES:
        _check_command(command.removesuffix(b"\r").decode(errors="replace"), commands)


def _check_command(command: str, commands: frozenset[str]) -> None:
    if command not in commands:
        # Only its start: the rest may be a URL with a secret in it, sent to the wrong port.
        raise StompError(f"{shown(command[:12])} is not a STOMP command")


def _text(head: bytes) -> str:
    if 0 in head:
        raise StompError("the frame ends before the empty line that must follow its headers")
    try:
        return head.decode()
    except UnicodeDecodeError:
        raise StompError("the command and the headers must be UTF-8") from None


def _headers(lines: list[str], is_escaped: bool) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon or not name:
            raise StompError("a header line needs a name, a colon and a value")
        if is_escaped:
            name, value = _ESCAPE.sub(_unescape, name), _ESCAPE.sub(_unescape, value)
        if name not in headers:
            headers[name] = value
    return headers


def _unescape(escape: re.Match[str]) -> str:
    if escape[0] not in _UNESCAPED:
        raise StompError(f"a header holds the undefined escape {shown(escape[0])}; write a backslash twice")
    return _UNESCAPED[escape[0]]


def _as_text(text: str) -> str:
    return id_text(text.encode(errors="surrogateescape")) if _find_binary(text) else text
