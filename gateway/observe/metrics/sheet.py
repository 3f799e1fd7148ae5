"""The series of one scrape, whose number has a bound whatever the site holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

MOST_NAMED: Final = 200  # of each kind: links, linked sites, queues and so on
_PREFIX: Final = "crossdock_"

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    """One metric of a kind of thing, such as a link. A name that ends in `_total` is a counter's."""

    name: str
    help: str
    read: Callable[[T], float]
    combine: Callable[[Iterable[float]], float] = sum  # of several things that share a series


class Sheet:
    """Collects the metrics of one scrape."""

    def __init__(self, site: str) -> None:
        self._site = {"site": site}
        self._families: dict[str, Metric] = {}

    def add(self, name: str, help: str, value: float | None, **labels: str) -> None:
        """Nothing, if the value is None."""
        if value is not None:
            self._add_sample(self._family(name, help), name, labels, value)

    def add_each(self, name: str, help: str, label: str, values: Mapping[str, float]) -> None:
        family = self._family(name, help)
        for text, value in values.items():
            self._add_sample(family, name, {label: text}, value)

    def add_kind(
        self,
        kind: str,
        things: Iterable[T],
        labels: Sequence[str],
        names_of: Callable[[T], tuple[str, ...] | None],
        rank: Callable[[T], Any],
        columns: Sequence[Column[T]],
    ) -> None:
        """The first by `rank` get series of their own, unless `names_of` gives None.

        The rest share gauges with empty labels, so that alerts and sums still cover them. They share no counter, as it
        would jump whenever one of them joined or left.
        """
        groups: dict[tuple[str, ...], list[T]] = {}
        rest: list[T] = []
        for thing in sorted(things, key=rank):
            if (names := names_of(thing)) is not None and (len(groups) < MOST_NAMED or names in groups):
                groups.setdefault(names, []).append(thing)
            else:
                rest.append(thing)
        self.add("unnamed", "How many of a kind share the series with empty labels.", len(rest), kind=kind)
        for column in columns:
            name = f"{kind}_{column.name}"
            family = self._family(name, column.help)
            shared = {("",) * len(labels): rest} if rest and family.type == "gauge" else {}
            for names, group in (groups | shared).items():
                value = column.combine(map(column.read, group))
                self._add_sample(family, name, dict(zip(labels, names, strict=True)), value)

    def collect(self) -> Iterable[Metric]:
        yield from self._families.values()
        for family in ProcessCollector(registry=None).collect():
            family.samples = [sample._replace(labels=self._site) for sample in family.samples]
            yield family

    def text(self) -> bytes:
        return generate_latest(self)

    def _family(self, name: str, help: str) -> Metric:
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(_PREFIX + name.removesuffix("_total"), help, kind)
        return self._families[name]

    def _add_sample(self, family: Metric, name: str, labels: Mapping[str, str], value: float) -> None:
        # A name need not be UTF-8 on the wire, and one that is not would fail the whole scrape.
        texts = {label: text.encode(errors="backslashreplace").decode() for label, text in labels.items()}
        family.add_sample(_PREFIX + name, self._site | texts, value)
