"""Bytes from a NATS client to commands, and the server's lines to bytes. No I/O."""

from typing import Final

import msgspec
from msgspec import Struct

from adapters.nats.options import Connect
from adapters.nats.subjects import is_plain

MAX_LINE: Final = 4096
MAX_HEADER_BLOCK: Final = 128 << 10
HEADER_VERSION: Final = b"NATS/1.0"

OK: Final = b"+OK\r\n"
PING: Final = b"PING\r\n"
PONG: Final = b"PONG\r\n"

_DOLLAR: Final = ord("$")
_MAX_DIGITS: Final = 18
_UNKNOWN: Final = "Unknown Protocol Operation"
_KNOWN_SUBJECTS: Final = 20_000
_KNOWN_SUBJECT_BYTES: Final = 200

_DIGITS: Final = [b"%d" % number for number in range(1000)]
_PADDED: Final = [b"%03d" % number for number in range(1000)]

_known_subjects: Final[dict[bytes, bytes]] = {}


class ProtocolError(Exception):
    """`text` is for the client. Where nats-server has a wording it is that one, as clients compare it."""

    def __init__(self, cause: str, text: str = "") -> None:
        super().__init__(cause)
        self.text = text or f"Parser Error: {cause}"


class Publish(Struct, gc=False):
    subject: bytes
    reply: bytes
    headers: bytes  # the raw block
    body: bytes


class Subscribe(Struct, frozen=True):
    subject: bytes
    group: bytes
    sid: bytes


class Unsubscribe(Struct, frozen=True):
    sid: bytes
    after: int  # this many messages, counted from the start of the subscription


class Ping(Struct, frozen=True):
    pass


class Pong(Struct, frozen=True):
    """Or any other line that needs no answer."""


Command = Connect | Publish | Subscribe | Unsubscribe | Ping | Pong


def decode(data: bytes, start: int, max_payload: int) -> tuple[Command | None, int]:
    """The command at `start` and where it ends; or None, and how long `data` must be for another try."""
    line_end = data.find(b"\n", start, start + MAX_LINE)
    if line_end < 0:
        if len(data) - start >= MAX_LINE:
            raise ProtocolError(f"a line is longer than {MAX_LINE} bytes", "maximum control line exceeded")
        return None, len(data) + 1
    line = data[start:line_end]
    words = line.split()
    verb = words[0] if words else b""
    if verb != b"PUB" and verb != b"HPUB":
        verb = verb.upper()
    if verb == b"PUB":
        count = len(words)
        if count != 3 and count != 4:
            raise ProtocolError("PUB takes a subject, perhaps a reply subject, and a size")
        header_size, reply = 0, words[2] if count == 4 else b""
    elif verb == b"HPUB":
        count = len(words)
        if count != 4 and count != 5:
            raise ProtocolError("HPUB takes a subject, perhaps a reply subject, and two sizes")
        header_size, reply = _number(words[-2]), words[2] if count == 5 else b""
    else:
        return _decode_line(verb, words, line), line_end + 1
    size = _number(words[-1])
    if size > max_payload or header_size > size or header_size > MAX_HEADER_BLOCK:
        raise _size_error(header_size, size, max_payload)
    body_start = line_end + 1 + header_size
    end = line_end + 1 + size
    if len(data) < end + 2:
        return None, end + 2
    if data[end] != 13 or data[end + 1] != 10:
        raise ProtocolError(f"a payload of {size} bytes is not followed by CRLF", _UNKNOWN)
    headers = _checked_block(data[line_end + 1 : body_start]) if header_size else b""
    if len(words[1]) <= _KNOWN_SUBJECT_BYTES and not reply and not header_size and _is_usual(words[1]):
        if len(_known_subjects) >= _KNOWN_SUBJECTS:
            _known_subjects.clear()
        _known_subjects[words[1]] = words[1]
    return Publish(words[1], reply, headers, data[body_start:end]), end + 2


class UsualPublish:
    """Reads a whole `PUB SUBJECT SIZE` as clients write it, with a plain subject that `decode` has met before."""

    def __init__(self) -> None:
        self.subject = b""  # it is valid, and spelt as its key is
        self.body = b""
        self._line = b""  # the last one, which the next tends to repeat
        self._size = 0

    def read(self, data: bytes, start: int, max_payload: int) -> int:
        """Where it ends, or 0 if what is there is left to `decode`."""
        if len(data) - start < 10 or data[start] != 80 or data[start + 1] != 85 or data[start + 4] == _DOLLAR:
            return 0
        is_repeat = len(self._line) > 0 and data[start : start + len(self._line)] == self._line
        if not is_repeat and not self._read_line(data, start):
            return 0
        body_start = start + len(self._line)
        end = body_start + self._size
        if self._size > max_payload or len(data) < end + 2 or data[end] != 13 or data[end + 1] != 10:
            return 0
        self.body = data[body_start:end]
        return end + 2

    def _read_line(self, data: bytes, start: int) -> bool:
        if data[start + 2] != 66 or data[start + 3] != 32:
            return False
        at, last = start + 4, min(len(data), start + _KNOWN_SUBJECT_BYTES + 20) - 2
        while at < last and data[at] != 32:
            at += 1
        subject_end = at
        at += 2 if data[at + 1] == 32 else 1  # where a reply would be
        digits, size = at, 0
        while at < last and at - digits < 10 and 48 <= data[at] <= 57:
            size = size * 10 + data[at] - 48
            at += 1
        if at == digits or data[at] != 13 or data[at + 1] != 10:
            return False
        subject = _known_subjects.get(data[start + 4 : subject_end])
        if subject is None:
            return False
        self.subject, self._size, self._line = subject, size, data[start : at + 2]
        return True


def encode_message(subject: bytes, sid: bytes, reply: bytes, headers: bytes, body: bytes) -> bytes:
    gap, size = b" " if reply else b"", digits_of(len(headers) + len(body))
    if not headers:
        return b"MSG %b %b%b%b %b\r\n%b\r\n" % (subject, sid, gap, reply, size, body)
    header_size = digits_of(len(headers))
    return b"HMSG %b %b%b%b %b %b\r\n%b%b\r\n" % (subject, sid, gap, reply, header_size, size, headers, body)


def number_in(text: bytes, start: int, end: int) -> int:
    """-1 unless that part is a number of at most 18 digits."""
    if not 0 < end - start <= _MAX_DIGITS:
        return -1
    number = 0
    for at in range(start, end):
        digit = text[at] - 48
        if not 0 <= digit <= 9:
            return -1
        number = number * 10 + digit
    return number


def digits_of(number: int) -> bytes:
    """It must not be negative. Compiled, this is several times faster than a `%d`."""
    if number < 1000:
        return _DIGITS[number]
    if number < 1_000_000:
        return _DIGITS[number // 1000] + _PADDED[number % 1000]
    return b"%b%b%b" % (digits_of(number // 1_000_000), _PADDED[number // 1000 % 1000], _PADDED[number % 1000])


def encode_info(info: dict[str, object]) -> bytes:
    return b"INFO %b\r\n" % msgspec.json.encode(info)


def encode_error(text: str) -> bytes:
    return b"-ERR '%b'\r\n" % " ".join(text.replace("'", '"').split()).encode(errors="replace")


def _is_usual(subject: bytes) -> bool:
    return subject[0] != _DOLLAR and is_plain(subject)


def _decode_line(verb: bytes, words: list[bytes], line: bytes) -> Command:
    if verb == b"PING":
        return Ping()
    if verb in (b"PONG", b"+OK", b"INFO"):
        return Pong()
    if verb == b"SUB":
        if len(words) not in (3, 4):
            raise ProtocolError("SUB takes a subject, perhaps a queue group, and an id")
        return Subscribe(words[1], words[2] if len(words) == 4 else b"", words[-1])
    if verb == b"UNSUB":
        if len(words) not in (2, 3):
            raise ProtocolError("UNSUB takes an id and perhaps a count")
        has_count = len(words) == 3 and not words[2].startswith(b"-")
        return Unsubscribe(words[1], _number(words[2]) if has_count else 0)
    if verb == b"CONNECT" or verb.startswith(b"CONNECT{"):
        return _decode_connect(line.lstrip()[len(b"CONNECT") :])
    raise ProtocolError(f"{verb[:20]!r} is no NATS operation", _UNKNOWN)


def _decode_connect(text: bytes) -> Connect:
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        # Some clients send null for what they leave out.
        given = {name: value for name, value in fields.items() if bytes(value) != b"null"}
        connect = msgspec.json.decode(msgspec.json.encode(given), type=Connect)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"the options of CONNECT cannot be read: {error}") from None
    if connect.protocol not in (0, 1):
        raise ProtocolError(f"protocol {connect.protocol} is unknown", "invalid client protocol")
    if connect.no_responders and not connect.headers:
        raise ProtocolError("no_responders is set without headers", "no responders requires headers support")
    return connect


def _number(word: bytes) -> int:
    number = number_in(word, 0, len(word))
    if number < 0:
        raise ProtocolError(f"a size or count must be a number of at most {_MAX_DIGITS} digits")
    return number


def _size_error(header_size: int, size: int, max_payload: int) -> ProtocolError:
    if size > max_payload:
        return ProtocolError(f"a message of {size} bytes is larger than {max_payload}", "Maximum Payload Violation")
    if header_size > size:
        return ProtocolError("the headers are larger than the whole message")
    return ProtocolError(f"the headers are larger than {MAX_HEADER_BLOCK} bytes")


def _checked_block(block: bytes) -> bytes:
    """Subscribers get it as it is, and some client libraries fail on anything else."""
    if not block.startswith(HEADER_VERSION) or not block.endswith(b"\r\n\r\n"):
        raise ProtocolError("headers must start with NATS/1.0 and end with an empty line")
    return block
