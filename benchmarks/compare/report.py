"""The results as Markdown, and their place in the manual."""

import operator
import re
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.compare.brokers import OURS
from benchmarks.compare.rows import ROWS, SETTINGS, Row
from benchmarks.compare.scale import FLAT
from benchmarks.compare.slow_rows import PEER, SLOW_ROWS

Results = dict[str, Any]
_BUSY = 0.85  # of a core: from here on, the generator and the line, which share a process, set the pace
_BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
_VERDICT_HEADS = ["Work", "Beside", OURS, "The peer", "Ratio", "Target", "Outcome"]
_BEGIN, _END = "<!-- results -->", "<!-- end of results -->"


def values(rounds: list[dict[str, float]], key: str) -> list[float]:
    return [one[key] for one in rounds]


def finished(results: Results) -> list[tuple[Row, dict[str, list[dict[str, float]]]]]:
    return [(row, results["rows"][row.name]) for row in ROWS if row.name in results["rows"]]


def is_held_back(rounds: list[dict[str, float]]) -> bool:
    """Whether the load filled its core or, which also shows on a busy machine, took more CPU than the brokers."""
    load = median(one["generator_cores"] + one["line_cores"] for one in rounds)
    return load >= min(_BUSY, median(one["cpu_us"] * one["rate"] / 1e6 for one in rounds))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(found: list[float]) -> str:
    ends = f" ({_number(min(found))} to {_number(max(found))})" if len(found) > 1 else ""
    return _number(median(found)) + ends


def _table(heads: list[str], lines: list[list[str]]) -> str:
    rows = [f"| {' | '.join(cells)} |" for cells in (heads, *lines)]
    return "\n".join([rows[0], "|---" * len(heads) + "|", *rows[1:]]) if lines else ""


def _outcome(is_reached: bool) -> str:
    return "reached" if is_reached else "**missed**"


def _verdict(title: str, peer: str, ours: list[float], theirs: list[float], bound: str, target: float) -> list[str]:
    ratio = median(ours) / median(theirs)
    outcome = _outcome(_BOUNDS[bound](ratio, target))
    return [title, peer, _spread(ours), _spread(theirs), f"{ratio:.2f}", f"{bound} {target:.2g}", outcome]


def _targets(results: Results) -> str:
    lines = []
    for row, by in finished(results):
        if row.peer not in by:
            continue
        goals = [("messages/s", "rate", "at least", row.target)] if row.target else []
        if row.name == "shovel":
            goals.append((f"p50 ms at {row.fixed_rate:,}/s", "p50_ms", "at most", 1))
        if row.name == "distant":
            goals.append(("bytes on the line", "line_bytes", "at most", 1 / 3))
        if row.name == "quorum":
            goals.append((f"p99 ms at {row.fixed_rate:,}/s", "p99_ms", "at most", 1))
        for unit, key, *goal in goals:
            mark = " †" if key == "rate" and any(map(is_held_back, by.values())) else ""
            found = values(by[OURS], key), values(by[row.peer], key)
            lines.append(_verdict(f"{row.title}: {unit}{mark}", row.peer, *found, *goal))
    starts = results["starts"]
    if OURS in starts and "RabbitMQ" in starts:
        for title, key, target in (("Idle memory: MiB", "idle_mib", 0.5), ("Until ready: seconds", "ready_s", 0.25)):
            found = values(starts[OURS], key), values(starts["RabbitMQ"], key)
            lines.append(_verdict(title, "RabbitMQ", *found, "at most", target))
    return _table(_VERDICT_HEADS, lines)


def _slow_lines(results: Results) -> str:
    lines = []
    for row in SLOW_ROWS:
        if not (by := results["slow_lines"].get(row.name)):
            continue
        figure, is_unfinished = by[OURS]["figure"], bool(by[OURS].get("missing"))
        if PEER in by:
            lines.append(_verdict(row.title, PEER, [figure], [by[PEER]["figure"]], row.bound, row.target))
        elif row.peer:
            lines.append([row.title, "", _number(figure), "", "", "", ""])
        else:
            outcome = _outcome(not is_unfinished and _BOUNDS[row.bound](figure, row.target))
            shown = "more than " * is_unfinished + _number(figure)
            lines.append([row.title, "", shown, "", "", f"{row.bound} {row.target:g}", outcome])
    return _table(["On a slow line, measured once", *_VERDICT_HEADS[1:]], lines)


def _details(results: Results) -> str:
    lines = []
    for row, by in finished(results):
        for product, rounds in by.items():
            load = f"{median(values(rounds, 'generator_cores')):.0%}"
            load += f" + {median(values(rounds, 'line_cores')):.0%}" if row.link else ""
            lines.append(
                [
                    row.title if product == OURS else "",
                    product,
                    _spread(values(rounds, "rate")) + (" †" if is_held_back(rounds) else ""),
                    _spread(values(rounds, "cpu_us")),
                    f"{row.fixed_rate:,}",
                    _number(median(values(rounds, "p50_ms"))),
                    _spread(values(rounds, "p99_ms")),
                    _number(median(values(rounds, "memory_mib"))),
                    _number(median(values(rounds, "line_bytes"))) if row.link else "",
                    load,
                ]
            )
    heads = ["Work", "Broker", "Messages/s", "CPU µs", "Fixed rate", "p50 ms", "p99 ms", "MiB", "Line bytes"]
    return _table([*heads, "Generator + line"], lines)


def _alone(results: Results) -> str:
    lines = []
    for row in ROWS:
        if by := results["alone"].get(row.name):
            cells = [
                _number(median(values(by[product], key))) if product in by else ""
                for key in ("ms", "cpu_us", "written_kb")
                for product in (OURS, row.peer)
            ]
            lines.append([row.title, row.peer, *cells])
    heads = ["ms", "The peer's", "CPU µs", "The peer's", "KB written at each broker", "The peer's"]
    return _table(["One message at a time", "Beside", *heads], lines)


def _scaling(results: Results) -> str:
    lines = []
    for what, costs in results["scaling"].items():
        (size, small), (_, large) = costs.items()
        ratio = median(large) / median(small)
        outcome = "flat" if ratio <= FLAT else "**grows**"
        lines.append(
            [what.replace("-", " "), f"{int(size):,}", _spread(small), _spread(large), f"{ratio:.2f}", outcome]
        )
    return _table(["Ten times the", "N", "CPU µs at N", "At 10 N", "Ratio", f"Flat up to {FLAT}"], lines)


def _at_scale(results: Results) -> str:
    figures = [figure for row in results["at_scale"].values() for figure in row]
    lines = [[title, _number(value), f"at most {most:g}", _outcome(value <= most)] for title, value, most in figures]
    return _table(["At scale, measured once", OURS, "Target", "Outcome"], lines)


def markdown(results: Results) -> str:
    rows = finished(results)
    versions = ", ".join(f"{product} {version}" for product, version in results["versions"].items())
    is_marked = any(is_held_back(rounds) for _, by in rows for rounds in by.values())
    medians = f"Figures are medians of {results['rounds']} rounds, with the least and the most in brackets."
    parts = [
        f"`{results['command']}` on {results['hardware']}. It ran {results['build']}"
        + (f" beside {versions}. " if versions else ". ")
        + (medians if rows or results["scaling"] else ""),
        _targets(results),
        _slow_lines(results),
        _details(results),
        "† The load generator set the pace, so the broker may be faster than shown." if is_marked else "",
        _alone(results),
        _scaling(results),
        _at_scale(results),
        "\n".join(f"- {SETTINGS[work]}" for work in dict.fromkeys(row.work for row, _ in rows)),
        "\n".join(f"- **{name} failed:** {cause}" for name, cause in results["failures"].items()),
    ]
    return "\n\n".join(part.rstrip() for part in parts if part) + "\n"


def write_into(page: Path, text: str) -> None:
    new, count = re.subn(f"(?s){_BEGIN}.*{_END}", lambda _: f"{_BEGIN}\n{text}{_END}", page.read_text())
    if not count:
        raise SystemExit(f"{page} lacks the lines {_BEGIN} and {_END}")
    page.write_text(new)
