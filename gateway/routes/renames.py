"""Resolves `was`."""

from gateway.routes.names import Names
from gateway.routes.problems import quote
from gateway.routes.tree import Scalar


def former_names(names: Names) -> dict[str, str]:
    """By link."""
    links = names.entries_of_links()
    entries = [(name, shovel.was) for name, shovel in names.shovels.values()]
    entries += [(name, federation.was) for name, federation, _ in names.federation]
    present = {*links, *(name.text for name, _ in entries)}
    heirs: dict[str, Scalar] = {}
    for name, was in entries:
        if was is None:
            continue
        if was.text in present:
            names.findings.error(was.place, f"{was.shown} is still a link of this file, so none can take its place")
        elif (other := heirs.setdefault(was.text, name)) is not name:
            names.findings.error(was.place, f"the link {quote(other.text)} takes the place of {was.shown} already")
    former = {name.text: was for was, name in heirs.items()}
    return {link: former[entry] + link.removeprefix(entry) for link, entry in links.items() if entry in former}
