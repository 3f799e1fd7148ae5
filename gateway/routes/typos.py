"""Names that are one slip of the finger apart."""

import re
from collections.abc import Iterable
from typing import Final

_SHORTEST: Final = 4
# Names that differ only in these are a series, as `jobs-1` and `jobs-2` or `shop.de` and `shop.dk` are.
_NUMBERING: Final = re.compile(r"\d+|(?<![a-z])[a-z]{1,2}(?![a-z])")


def one_typo_from(name: str, others: Iterable[str]) -> str | None:
    """The first that differs in its case, or by a letter that is missing, added, wrong or swapped with the next."""
    folded = name.casefold()
    for other in others if len(name) >= _SHORTEST else ():
        if other != name and abs(len(other) - len(name)) <= 1 and _is_near(folded, other.casefold()):
            return other
    return None


def _is_near(one: str, other: str) -> bool:
    if one == other:
        return True
    shortest = min(len(one), len(other))
    same = next((at for at in range(shortest) if one[at] != other[at]), shortest)
    a, b = one[same:], other[same:]
    is_one_edit = a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
    return is_one_edit and _NUMBERING.sub("", one) != _NUMBERING.sub("", other)


def stubs_of(name: str) -> set[str]:
    """Two names that are one typo apart have one of these in common, so they can serve as an index."""
    folded = name.casefold()
    return {folded, *(folded[:at] + folded[at + 1 :] for at in range(len(folded)))}
