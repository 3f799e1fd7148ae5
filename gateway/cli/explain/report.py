"""An answer as text or JSON, and whether it is the expected one."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from broker.model.settings import DEFAULT_VHOST
from gateway.cli.explain.steps import PathStep, StepKind, StepResult, text_of
from gateway.cli.explain.walk import Explanation

# For a branch and the lines under it, and likewise for the last branch.
BOX_LINES: Final = ("├─ ", "│  ", "└─ ", "   ")
ASCII_LINES: Final = ("|- ", "|  ", "`- ", "   ")

_VERDICTS: Final = {
    StepResult.UNROUTED: "not routed",
    StepResult.REPEAT: "dropped as a repeat",
    StepResult.STOPS: "stops",
    StepResult.PARKED: "parked",
    StepResult.WAITS: "waits",
    StepResult.REFUSED: "refused",
}


def arrivals(root: PathStep) -> list[PathStep]:
    return [
        step for step in root.walk() if step.result is StepResult.ARRIVES and not (step is root and step.is_elsewhere)
    ]


def label(step: PathStep) -> str:
    vhost = "" if step.vhost == DEFAULT_VHOST else step.vhost
    return ":".join(filter(None, (step.site, vhost, step.name)))


def as_lines(answer: Explanation, lines: Sequence[str]) -> Iterator[str]:
    waiting = [(answer.root, "", "")]
    while waiting:
        step, lead, indent = waiting.pop()
        yield lead + _headline(step)
        for remark in _remarks(step):
            yield indent + lines[1 if step.children else 3] + remark
        for child in reversed(step.children):
            branch, under = lines[2:] if child is step.children[-1] else lines[:2]
            waiting.append((child, indent + branch, indent + under))
    yield ""
    found = arrivals(answer.root)
    sure = [label(step) for step in found if not step.conditions]
    counted = [name + f" ({sure.count(name)} times)" * (sure.count(name) > 1) for name in dict.fromkeys(sure)]
    yield f"It arrives in {', '.join(counted)}." if sure else "By the files alone, it arrives nowhere."
    if possible := dict.fromkeys(label(step) for step in found if step.conditions):
        yield f"It may arrive in {', '.join(possible)}."
    yield from answer.notes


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
        yield f"{_VERDICTS[step.result]}: {step.reason}" if step.result in _VERDICTS else step.reason
    yield from step.notes


def as_json(answer: Explanation) -> dict[str, Any]:
    found = [_place(step) | {"only_if": step.conditions} for step in arrivals(answer.root)]
    return {"arrivals": found, "tree": _tree(answer.root), "notes": answer.notes}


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
    found = arrivals(root)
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
            yield f"it {'may arrive' if step.conditions else 'arrives'} in {label(step)}, which was not expected"
        elif label(step) in seen and not step.conditions:
            yield f"it arrives in {label(step)} more than once"
        if not step.conditions:
            seen.add(label(step))


def _is_named(step: PathStep, text: str) -> bool:
    site, name = step.site, step.name
    names = [name, f"{site}:{name}", f"{site}/{name}", f"{site}:{step.vhost}:{name}"] + [site] * step.is_elsewhere
    return any(text in (each, f"{each}={text_of(step.key)}") for each in names if each)
