"""A file's text, however an editor saved it."""

import codecs
from pathlib import Path
from typing import Final

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS: Final = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)


class Unreadable(Exception):
    """`cause` completes a sentence that starts with the file, and holds none of its content."""

    def __init__(self, cause: str, text_before: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.line = text_before.count("\n") + 1
        self.column = len(text_before) - text_before.rfind("\n")


class Absent(Unreadable):
    """The file could not be opened at all."""


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except FileNotFoundError:
        raise Absent("does not exist") from None
    except IsADirectoryError:
        raise Absent("is a folder") from None
    except OSError as error:
        raise Absent(f"cannot be read: {error.strerror}") from None
    except UnicodeEncodeError:
        raise Absent("has a name that this locale cannot spell; use a UTF-8 locale") from None
    if len(content) > most_bytes:
        limit = f"{most_bytes >> 20}MiB" if most_bytes >= 1 << 20 else f"{most_bytes >> 10}KiB"
        raise Unreadable(f"is larger than the limit of {limit}")
    return _decode(content)


def _decode(content: bytes) -> str:
    mark, encoding = next((pair for pair in _MARKS if content.startswith(pair[0])), (b"", _guess_encoding(content)))
    content = content[len(mark) :]
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding)
        if error.reason in ("unexpected end of data", "truncated data"):
            raise Unreadable("ends in the middle of a character; it may be cut off", before) from None
        raise Unreadable(f"is not valid {encoding} text; save it as UTF-8", before) from None


def _guess_encoding(content: bytes) -> str:
    """Without a mark, UTF-16 shows in the zero bytes of its first two characters."""
    zeros = [byte == 0 for byte in content[:4]]
    if zeros == [False, True, False, True]:
        return "UTF-16-LE"
    return "UTF-16-BE" if zeros == [True, False, True, False] else "UTF-8"
