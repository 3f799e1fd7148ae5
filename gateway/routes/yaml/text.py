"""A file's text, in UTF-8 or UTF-16 and with or without a byte order mark."""

import json
from pathlib import Path

from gateway.routes.units import exact_size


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
        raise Unreadable(f"is larger than the limit of {exact_size(most_bytes)}")
    try:
        return content.decode(json.detect_encoding(content))  # JSON and YAML allow the same encodings
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        advice = "it may be cut off" if error.end == len(error.object) else "save it as UTF-8"
        raise Unreadable(f"is not valid {error.encoding.upper()} text; {advice}", before) from None
