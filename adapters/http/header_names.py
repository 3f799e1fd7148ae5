"""A message's own headers as the lines of a request, and back.

Proxies drop a name that holds anything but letters, digits and hyphens, may change its case, and refuse a long line. So
each name is simplified, a long value goes in parts, and `Header-Names` lists the names that the lines stand for.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Final
from urllib.parse import quote

from adapters.http.errors import invalid
from adapters.http.urls import unquoted
from adapters.transport.text import id_text

PREFIX: Final = "X-Header-"
NAMES: Final = "Header-Names"

# nginx reads a request's head into four buffers of 8 KiB, and each line must fit in one.
_LONGEST_VALUE: Final = 7_800
_PART: Final = 3_900
_LONGEST_NAME: Final = 255
_UNFIT_IN_NAME: Final = re.compile(r"[^a-z0-9-]")
_AS_THEY_ARE: Final = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_BLANK_AT_AN_END: Final = re.compile(r"\A | \Z")


def to_lines(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    lines: list[tuple[str, str]] = []
    entries: list[str] = []
    taken = set(headers)  # no header gets another's own name
    repeats: dict[str, int] = {}

    def add(wanted: str, value: str) -> str:
        spelt = wanted
        while spelt in taken:
            repeats[wanted] = repeats.get(wanted, 1) + 1
            spelt = f"{wanted}-{repeats[wanted]}"
        taken.add(spelt)
        lines.append((PREFIX + spelt, value))
        return spelt

    for name, text in headers.items():
        simple, value = _UNFIT_IN_NAME.sub("-", name.lower())[:_LONGEST_NAME], id_text(text.encode())
        if len(value.encode()) > _LONGEST_VALUE:
            spelt = "+".join([add(f"{simple}-part-{n}", part) for n, part in enumerate(_parts(text), 1)])
        elif simple != name:
            spelt = add(simple, value)
        else:
            lines.append((PREFIX + name, value))
            continue
        entries.append(f"{spelt}={quote(name, safe='')}")
    return lines + [(NAMES, line) for line in _joined(entries)]


def from_lines(lines: Iterable[tuple[str, str]], listings: Iterable[str]) -> dict[str, str]:
    """`lines` have their names in lower case, without the prefix. `listings` are the values of `Header-Names`."""
    found: dict[str, str] = {}
    for spelt, value in lines:
        _add(found, unquoted(spelt, "a header's name"), value)
    headers: dict[str, str] = {}
    for entry in filter(None, map(str.strip, ",".join(listings).split(","))):
        spelt, _, name = entry.partition("=")
        # A proxy may leave out a line whose value is empty, but a part is never empty.
        parts = [found.pop(part, "") for part in spelt.lower().split("+")]
        if len(parts) > 1 and not all(parts):
            raise invalid(f"a part that {NAMES} lists is missing")
        value = parts[0] if len(parts) == 1 else unquoted("".join(parts), "a header's value in parts")
        _add(headers, unquoted(name, f"a name in {NAMES}"), value)
    for name, value in found.items():
        _add(headers, name, value)
    return headers


def _add(headers: dict[str, str], name: str, value: str) -> None:
    headers[name] = f"{headers[name]}, {value}" if name in headers else value


def _parts(text: str) -> list[str]:
    """At least two, which is how a reader knows to decode them. A line would lose a blank at either end."""
    encoded = quote(text, safe=_AS_THEY_ARE)
    return [_BLANK_AT_AN_END.sub("%20", encoded[start : start + _PART]) for start in range(0, len(encoded), _PART)]


def _joined(entries: list[str]) -> Iterator[str]:
    line = ""
    for entry in entries:
        if line and len(line) + len(entry) > _PART:
            yield line
            line = ""
        line = f"{line}, {entry}" if line else entry
    if line:
        yield line
