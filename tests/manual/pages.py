"""The fenced blocks of the README and the manual, and the commands in them."""

import re
import textwrap
from typing import NamedTuple

from tests.support.build import PROJECT

PAGES = {
    page.relative_to(PROJECT).as_posix().removeprefix("docs/"): page.read_text()
    for page in (PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md")))
}


class Block(NamedTuple):
    page: str
    language: str
    text: str


class Command(NamedTuple):
    page: str
    line: str
    output: str  # what a `console` block shows under it


def blocks_in(page, text):
    fenced = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", text)
    return [Block(page, language, textwrap.dedent(body)) for language, body in fenced]


def commands_in(block):
    if block.language == "console":
        return [Command(block.page, *each) for each in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", block.text)]
    if block.language != "sh":
        return []
    lines = (re.sub(r"(^| +)# .*", "", line) for line in block.text.replace("\\\n", "").splitlines())
    return [Command(block.page, line, "") for line in lines if line]


BLOCKS = [block for page, text in PAGES.items() for block in blocks_in(page, text)]
COMMANDS = [command for block in BLOCKS for command in commands_in(block)]


def shown(page, language):
    return [block.text for block in BLOCKS if (block.page, block.language) == (page, language)]
