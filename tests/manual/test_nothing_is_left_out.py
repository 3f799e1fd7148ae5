"""A block or a command that is added to the manual fails here until something runs it."""

import re

import pytest
import typer

from gateway.cli.commands import make_app
from tests.manual.elsewhere import NOT_RUN, RUN_BY, is_listed
from tests.manual.pages import BLOCKS, COMMANDS, PAGES, PROJECT, blocks_in, commands_in
from tests.manual.test_commands import TESTED_PAGES

RUN = {"yaml", "sh", "console", "python"}
ONLY_SHOWN = {"text", "json", "js", "http", "sql", "conf"}


def test_commands_are_found_however_they_are_written():
    text = "1. Do:\n   ```sh\n   a '#' \\\n   b  # why\n   # c\n\n   d\n   ```\n```console\n$ e\nf\n$ g\n```\n"
    found = [command[1:] for block in blocks_in("", text) for command in commands_in(block)]
    assert found == [("a '#' b", ""), ("d", ""), ("e", "f\n"), ("g", "")]


def test_every_block_says_what_it_is():
    assert [block for block in BLOCKS if block.language not in RUN | ONLY_SHOWN] == []
    hidden = [block for block in BLOCKS if block.language in ONLY_SHOWN and re.match(r"\$ |crossdock ", block.text)]
    assert hidden == []


def test_every_command_is_on_a_page_that_has_a_test_or_is_listed():
    assert [each for each in COMMANDS if each.page not in TESTED_PAGES and not is_listed(each.page, each.line)] == []


def test_what_is_listed_is_still_shown_and_its_test_exists():
    texts = [(block.page, block.text) for block in BLOCKS] + [(each.page, each.line) for each in COMMANDS]
    for page, start in RUN_BY | NOT_RUN:
        assert any(page == where and text.startswith(start) for where, text in texts), (page, start)
    for file, _, name in (test.partition("::") for test in RUN_BY.values()):
        assert f"def {name}" in (PROJECT / "tests" / file).read_text()


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(make_app())


def test_commands_in_running_text_exist_with_their_options(program):
    mentions = [words.split() for text in PAGES.values() for words in re.findall(r"(?<!`)`crossdock ([^`]+)`", text)]
    assert len(mentions) > 30
    for words in mentions:
        command, rest = program, list(words)
        while rest and not rest[0].startswith("-") and hasattr(command, "commands"):
            assert rest[0] in command.commands, words
            command = command.commands[rest.pop(0)]
        options = {"--help", *(option for parameter in command.params for option in parameter.opts)}
        assert {word for word in rest if word.startswith("--")} <= options, words


def test_the_manual_names_every_command(program):
    manual = "".join(PAGES.values())
    assert [name for name in program.commands if f"crossdock {name}" not in manual] == []


def test_the_list_of_commands_cuts_no_sentence_short(program, capsys):
    for words in (["--help"], ["parked", "--help"]):
        program.main(words, "crossdock", standalone_mode=False, terminal_width=80)
        assert not re.search(r"(?m)^  \w.*\.\.\.$", capsys.readouterr().out)
