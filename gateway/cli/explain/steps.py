"""The tree of a message's path, how it is shown as text or JSON, and whether it is the expected one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Final

from broker.model.settings import DEFAULT_VHOST

MAX_DEPTH: Final = 250
# For a branch and the lines under it, and likewise for the last branch.
BOX_LINES: Final = ("├─ ", "│  ", "└─ ", "   ")
ASCII_LINES: Final = ("|- ", "|  ", "`- ", "   ")


class CannotExplain(Exception):
    """The text is for the user."""


class StepKind(Enum):
    """What a message passes at one step."""

    EXCHANGE = "exchange"
    QUEUE = "queue"
    STREAM = "stream"
    SHOVEL = "shovel"
    FEDERATION = "federation"
    REMOTE = "remote"  # an address at a remote, beyond which no message can be followed


class StepResult(Enum):
    """What becomes of a message at one step."""

    PASSES = "passes"
    ARRIVES = "arrives"
    UNROUTED = "unrouted"
    REPEAT = "repeat"
    STOPS = "stops"  # by a rule of the link, such as that against echoes
    PARKED = "parked"
    WAITS = "waits"
    REFUSED = "refused"


# The words of those that the text does not call by their value.
_VERDICTS: Final = {StepResult.UNROUTED: "not routed", StepResult.REPEAT: "dropped as a repeat"}


@dataclass(slots=True, eq=False)
class PathStep:
    """An exchange, queue, stream or link on a message's path, with the steps that follow it."""

    kind: StepKind
    name: str
    site: str  # of a link, the site whose file names it; at another broker, the remote's name
    vhost: str
    key: bytes
    via: str = ""  # the binding or pattern that leads here
    result: StepResult = StepResult.PASSES
    reason: str = ""
    condition: str = ""  # on which this step depends, and so all that follow it
    is_elsewhere: bool = False  # at a broker, or a site, that no file describes
    noun: str = ""  # what the remote calls such an address
    notes: list[str] = field(default_factory=list)
    children: "list[PathStep]" = field(default_factory=list)
    parent: "PathStep | None" = None

    @property
    def is_link(self) -> bool:
        return self.kind in (StepKind.SHOVEL, StepKind.FEDERATION)

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(step.condition for step in self.path() if step.condition))

    def add(self, child: "PathStep") -> "PathStep":
        child.parent = self
        if len(child.path()) > MAX_DEPTH:
            raise CannotExplain(f"the message's way is longer than the limit of {MAX_DEPTH} steps")
        self.children.append(child)
        return child

    def end(self, result: StepResult, reason: str) -> None:
        self.result, self.reason, self.children = result, reason, []

    def path(self) -> "list[PathStep]":
        """From the root to this step."""
        steps = [self]
        while (parent := steps[-1].parent) is not None:
            steps.append(parent)
        return steps[::-1]

    def walk(self) -> "Iterator[PathStep]":
        waiting = [self]
        while waiting:
            yield (step := waiting.pop())
            waiting += reversed(step.children)


def text_of(key: bytes) -> str:
    return key.replace(b"\0", b"").decode(errors="backslashreplace")


def _arrivals(root: PathStep) -> list[PathStep]:
    return [
        step for step in root.walk() if step.result is StepResult.ARRIVES and not (step is root and step.is_elsewhere)
    ]


def _label(step: PathStep) -> str:
    vhost = "" if step.vhost == DEFAULT_VHOST else step.vhost
    return ":".join(filter(None, (step.site, vhost, step.name)))


def as_lines(root: PathStep, notes: list[str], lines: Sequence[str]) -> Iterator[str]:
    waiting = [(root, "", "")]
    while waiting:
        step, lead, indent = waiting.pop()
        yield lead + _headline(step)
        for remark in _remarks(step):
            yield indent + lines[1 if step.children else 3] + remark
        for child in reversed(step.children):
            branch, under = lines[2:] if child is step.children[-1] else lines[:2]
            waiting.append((child, indent + branch, indent + under))
    yield ""
    found = _arrivals(root)
    sure = [_label(step) for step in found if not step.conditions]
    counted = [name + f" ({sure.count(name)} times)" * (sure.count(name) > 1) for name in dict.fromkeys(sure)]
    yield f"It arrives in {', '.join(counted)}." if sure else "By the files alone, it arrives nowhere."
    if possible := dict.fromkeys(_label(step) for step in found if step.conditions):
        yield f"It may arrive in {', '.join(possible)}."
    yield from notes


def _headline(step: PathStep) -> str:
    parent = step.parent
    what = f"{step.kind.value} {step.name}" if step.name else "default exchange"
    if step.kind is StepKind.REMOTE:
        what = f"{step.noun} {step.name}".rstrip()
    if step.is_link and parent and parent.site != step.site:
        what += f" of {step.site}"
    elif parent is None or parent.is_link:
        what = f"{step.site}{'' if step.vhost == DEFAULT_VHOST else f' (vhost {step.vhost})'}: {what}"
    if parent is None or parent.key != step.key:
        what += f", key {text_of(step.key) or '(empty)'}"
    return f"{what} [{step.via}]" if step.via else what


def _remarks(step: PathStep) -> Iterator[str]:
    if step.condition:
        yield f"only if {step.condition}"
    if step.reason:
        goes_well = step.result in (StepResult.PASSES, StepResult.ARRIVES)
        yield step.reason if goes_well else f"{_VERDICTS.get(step.result, step.result.value)}: {step.reason}"
    yield from step.notes


def to_json(root: PathStep, notes: list[str]) -> dict[str, Any]:
    found = [_place(step) | {"only_if": step.conditions} for step in _arrivals(root)]
    return {"arrivals": found, "tree": _tree(root), "notes": notes}


def _place(step: PathStep) -> dict[str, Any]:
    return {
        "kind": step.kind.value,
        "site": step.site,
        "vhost": step.vhost,
        "name": step.name,
        "key": text_of(step.key),
    }


def _tree(step: PathStep) -> dict[str, Any]:
    said = {"via": step.via, "result": step.result.value, "reason": step.reason, "only_if": step.condition}
    return _place(step) | said | {"notes": step.notes, "children": [_tree(child) for child in step.children]}


def unmet(root: PathStep, places: Sequence[str], exchanges: Sequence[str], is_exact: bool) -> Iterator[str]:
    """What the answer lacks or has too much of."""
    found = _arrivals(root)
    for place in places:
        fitting = [step for step in found if _is_named(step, place)]
        if not fitting:
            keys = [text_of(step.key) for step in found if _is_named(step, place.partition("=")[0])]
            yield f"expected {place}, but it " + (f"has the key {keys[0]} there" if keys else "does not arrive there")
        elif all(step.conditions for step in fitting):
            yield f"expected {place}, but it arrives there only if {' and '.join(fitting[0].conditions)}"
    reached = [step for step in root.walk() if step.kind is StepKind.EXCHANGE and step.result is not StepResult.REFUSED]
    for exchange in exchanges:
        if not any(_is_named(step, exchange) for step in reached):
            yield f"expected the exchange {exchange}, but a subscriber there would not get it"
    seen = set()
    for step in found if is_exact else ():
        if not any(
            _is_named(step, place) for place in (*places, *(exchanges if step.kind is StepKind.EXCHANGE else ()))
        ):
            yield f"it {'may arrive' if step.conditions else 'arrives'} in {_label(step)}, which was not expected"
        elif _label(step) in seen and not step.conditions:
            yield f"it arrives in {_label(step)} more than once"
        if not step.conditions:
            seen.add(_label(step))


def _is_named(step: PathStep, text: str) -> bool:
    site, name = step.site, step.name
    names = [name, f"{site}:{name}", f"{site}/{name}", f"{site}:{step.vhost}:{name}"] + [site] * step.is_elsewhere
    return any(text in (each, f"{each}={text_of(step.key)}") for each in names if each)
