"""Makes the manual's tables of keys and of kinds of remote from the route file's own descriptions: `make docs`.

A page asks for one with `<!-- table: NAME -->` and `<!-- end of table -->`, each on a line of its own. NAME is a class
of gateway/routes/schema, or a key of `OF_KINDS`.
"""

import re
from pathlib import Path

from adapters.kinds import KINDS
from gateway.routes.schema import auth, sections, store
from gateway.routes.schema.fields import Section
from gateway.routes.schema.kind_keys import section_of
from gateway.routes.schema.sections import FromSection, RemoteSection, ToSection

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
MARKED = re.compile(r"(?ms)^(<!-- table: (.*?) -->\n).*?^(<!-- end of table -->)$")
SECTIONS = {
    name: each
    for module in (auth, sections, store)
    for name, each in vars(module).items()
    if isinstance(each, type) and issubclass(each, Section) and each.__module__ == module.__name__
}


def codes(words):
    return ", ".join(f"`{word}`" for word in words)


def keys(section):
    """The keys that are required come first."""
    yield "Key", "Meaning", "Default"
    for key, description in sorted(section.descriptions().items(), key=lambda pair: pair[0] not in section.required):
        yield f"`{key}`", *description


def schemes():
    yield "Remote", "Scheme and default port", "With TLS", "Path", "Federation"
    for kind in KINDS:
        for each in kind.schemes:
            clear, secure = f"`{each.name}` {each.port}", f"`{each.tls_name}` {each.tls_port}"
            yield kind.title, clear, secure, kind.url_path.value, "Yes" if kind.can_federate else "No"


def own_keys(*places):
    """A key that means the same in both ends has one row."""
    yield "Remote", "Key", *["In"] * (len(places) > 1), "Meaning", "Default"
    for kind in KINDS:
        roles = {}
        for place in places:
            for row in section_of(place.options_of(kind)).descriptions().items():
                roles.setdefault(row, []).append(place.role)
        for (key, description), where in sorted(roles.items(), key=lambda pair: pair[0][0]):
            yield kind.title, f"`{key}`", *[codes(where)] * (len(places) > 1), *description


def keys_of_ends():
    yield "Remote", "In `from`", "In `to`"
    for kind in KINDS:
        yield kind.title, codes(FromSection.keys_at(kind)), codes(ToSection.keys_at(kind))


def guarantees():
    yield "Remote", "From it", "To it"
    for kind in KINDS:
        yield from kind.guarantees


OF_KINDS = {
    "schemes": schemes,
    "own keys of remotes": lambda: own_keys(RemoteSection),
    "keys of ends": keys_of_ends,
    "own keys of ends": lambda: own_keys(FromSection, ToSection),
    "guarantees": guarantees,
}


def table(name):
    head, *rows = OF_KINDS[name]() if name in OF_KINDS else keys(SECTIONS[name])
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def refreshed(page):
    """The page's text, with each of its tables made anew."""

    def fill(found):
        text = table(found[2]).replace(f"]({page.name}#", "](#")
        return f"{found[1]}\n{text}\n\n{found[3]}"

    return MARKED.sub(fill, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        if (text := refreshed(page)) != page.read_text():
            page.write_text(text)
            print(f"rewrote {page.name}")
