"""Reads `mosquitto.conf`, and what it includes, into its listeners, bridges and general options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Final, NamedTuple

from gateway.cli.importing.draft import Draft, Entry, read_input
from gateway.cli.terminal import CommandError
from gateway.routes.yaml.syntax import CURLY_QUOTES, unseen_space_cause

MAX_INCLUDED_FILES: Final = 1000

_OF_A_BRIDGE: Final = re.compile(
    r"address(es)?|topic|bridge_.*|(local|remote)_.*|clientid|username|password|cleansession|keepalive_interval"
    r"|idle_timeout|notification.*|restart_timeout|round_robin|start_type|threshold|try_private"
)
_OF_A_LISTENER: Final = re.compile(
    r"port|bind_.*|protocol|mount_point|max_(connections|qos|topic_alias)|http_dir|socket_domain|use_.*|psk_hint"
    r"|ca(file|path)|(cert|key|crl|dhparam)file|ciphers.*|require_certificate|tls_.*"
)
# These belong to a listener under `per_listener_settings`.
_OF_LOGINS: Final = re.compile(r"(acl|password|psk)_file|allow_anonymous|(auth_)?plugin.*|auth_opt_.*")
# A slip in one of these would leave the site more open than the broker was meant to be.
_GUARDS: Final = (
    *(
        "acl_file",
        "password_file",
        "allow_anonymous",
        "per_listener_settings",
        "listener",
        "bind_address",
        "include_dir",
    ),
    *("require_certificate", "mount_point", "crlfile", "certfile", "bridge_cafile", "bridge_certfile", "connection"),
)
_SLIP: Final = 0.87  # how alike a word must be


class ConfLine(NamedTuple):
    """One option of a Mosquitto file, and where it stands."""

    file: Path
    number: int
    option: str
    value: str

    def __str__(self) -> str:
        """Without the value, which may be a password."""
        return f"{self.file.name}:{self.number}, {self.option}"

    def error(self, cause: str) -> CommandError:
        return CommandError(f"{self.file}:{self.number}: {cause}")

    def as_number(self) -> int:
        if not re.fullmatch(r"-?[0-9]{1,15}", self.value):
            raise self.error(f"`{self.option}` needs a whole number")
        return int(self.value)


@dataclass(slots=True)
class OptionBlock:
    """The options of a listener, a bridge or the whole broker. Each is taken once; the rest are listed."""

    lines: list[ConfLine] = field(default_factory=list)

    def take_all(self, *options: str) -> list[ConfLine]:
        taken = [line for line in self.lines if line.option in options]
        self.lines = [line for line in self.lines if line.option not in options]
        return taken

    def take(self, *options: str) -> ConfLine | None:
        taken = self.take_all(*options)
        if len({line.value for line in taken}) > 1:
            raise taken[-1].error(f"`{taken[-1].option}` is given twice, with different values; see {taken[0]}")
        return taken[0] if taken else None

    def take_paths(self, **options: str) -> Entry:
        """The files that these options name, each under our key for it."""
        lines = {key: self.take(option) for key, option in options.items()}
        return {key: str((line.file.parent / line.value).absolute()) for key, line in lines.items() if line}

    def switch(self, option: str, default: bool = False) -> bool:
        if (line := self.take(option)) is None:
            return default
        if line.value.lower() not in ("true", "false", "1", "0"):
            raise line.error(f"`{option}` must be true or false, with nothing after it")
        return line.value.lower() in ("true", "1")


@dataclass(slots=True)
class ListenerBlock(OptionBlock):
    logins: OptionBlock = field(default_factory=OptionBlock)


@dataclass(slots=True)
class Configuration:
    general: OptionBlock = field(default_factory=OptionBlock)
    listeners: list[ListenerBlock] = field(default_factory=lambda: [ListenerBlock()])  # the first is that of `port`
    bridges: list[OptionBlock] = field(default_factory=list)


def lines_of(path: Path, text: str) -> Iterator[tuple[int, str]]:
    """Those that are neither blank nor comments, with their numbers."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        line = line.strip(" \t")
        if not line or line.startswith("#"):
            continue
        if unseen := unseen_space_cause(line):
            raise CommandError(f"{path}:{number}: {unseen.replace(' in YAML', '')}")
        if not line.replace("\t", " ").isprintable():
            raise CommandError(f"{path}:{number}: the line holds a control character; the file may be cut off")
        yield number, line


def read_configuration(path: Path, text: str, draft: Draft) -> Configuration:
    configuration = Configuration()
    for line in _with_includes(path, text, draft):
        if line.option == "listener":
            configuration.listeners.append(ListenerBlock())
        elif line.option == "connection":
            configuration.bridges.append(OptionBlock())
        block = configuration.general
        if line.option == "connection" or _OF_A_BRIDGE.fullmatch(line.option):
            if not configuration.bridges:
                raise line.error(f"`{line.option}` belongs to a bridge, and no `connection` comes before it")
            block = configuration.bridges[-1]
        elif line.option == "listener" or _OF_A_LISTENER.fullmatch(line.option):
            block = configuration.listeners[0 if line.option in ("port", "bind_address") else -1]
        elif _OF_LOGINS.fullmatch(line.option):
            block = configuration.listeners[-1].logins
        block.lines.append(line)
    return configuration


def options_in(path: Path, text: str) -> Iterator[ConfLine]:
    for number, line in lines_of(path, text):
        option, _, value = line.replace("\t", " ").partition(" ")
        found = ConfLine(path, number, option.lower(), value.strip())
        if not re.fullmatch(r"[a-z][a-z0-9_.]*", found.option) or found.value.startswith(("= ", ": ")):
            raise found.error("expected an option of Mosquitto's, a space and its value")
        if re.search(f"(?:^| )[{CURLY_QUOTES}]", found.value) and "password" not in found.option:
            raise found.error('curly quotes are not quotes to Mosquitto; remove them, or for an empty prefix write ""')
        if not found.value:
            raise found.error("this option has no value")
        if found.option not in _GUARDS and (meant := get_close_matches(found.option, _GUARDS, 1, _SLIP)):
            raise found.error(f"unknown option `{found.option}`; did you mean `{meant[0]}`?")
        yield found


def _with_includes(path: Path, text: str, draft: Draft) -> Iterator[ConfLine]:
    for line in options_in(path, text):
        if line.option != "include_dir":
            yield line
            continue
        folder = find(line, draft)
        files = sorted(folder.glob("*.conf"), key=lambda file: (file.name.lower(), file.name))
        if not folder.is_dir() or len(files) > MAX_INCLUDED_FILES:
            raise line.error(f"`include_dir` must name a folder of at most {MAX_INCLUDED_FILES} files")
        for file in files:  # Mosquitto follows no `include_dir` in these
            yield from options_in(file, read_input(file))


def find(line: ConfLine, draft: Draft) -> Path:
    """What a line names. In a copy of another machine's folder, it is looked for beside the line's file."""
    path = line.file.parent / line.value
    try:
        if path.exists():
            return path
        for beside in (line.file.parent / path.name, line.file.parent.parent / path.name):
            if beside.exists():
                draft.omit(str(line), f"{path} is not here, so {beside} was read instead")
                return beside
    except OSError as error:
        raise line.error(f"cannot look for {path}: {error.strerror}") from None
    raise line.error(f"{path} does not exist; copy it beside {line.file.name}")
