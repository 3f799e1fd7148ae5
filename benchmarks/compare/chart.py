"""The results as a picture: a dot at each median, on a line from the least to the most."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from benchmarks.compare.brokers import OURS
from benchmarks.compare.report import Results, finished, values

_PANELS = {
    "rate": "Messages/s\n(more is better)",
    "cpu_us": "CPU µs a message",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "memory_mib": "Memory, MiB",
    "line_bytes": "Bytes a message\non the line",
}


def draw(results: Results, file: Path) -> None:
    rows = finished(results)
    figure = Figure(figsize=(15, 1.8 + 0.36 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True, width_ratios=[2, 1.5, 1, 1, 1, 1])
    legend = {}
    for panel, (key, title) in zip(panels, _PANELS.items(), strict=True):
        for place, (_, by) in enumerate(rows):
            if place % 2 == 0:
                panel.axhspan(place - 0.5, place + 0.5, color="#f1f3f5", zorder=0)
            for product, rounds in by.items():
                if key in rounds[0]:
                    found = values(rounds, key)
                    label, shift, color, marker = (
                        (OURS, -0.16, "#1864ab", "o") if product == OURS else ("the peer", 0.16, "#d9480f", "s")
                    )
                    panel.plot([min(found), max(found)], [place + shift] * 2, color=color)
                    (legend[label],) = panel.plot(median(found), place + shift, marker, color=color, markersize=5)
        panel.set_xscale("log")
        panel.set_title(title, fontsize=10)
        low, high = panel.get_xlim()
        panel.set_xlim(low / 2, high * 2)
        panel.xaxis.set_major_formatter("{x:g}" if key.endswith("_ms") else EngFormatter(sep=""))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.grid(axis="x", color="#ced4da", linewidth=0.5)
        panel.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(rows)), [f"{row.title} ({row.peer})" if row.peer else row.title for row, _ in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{results['build']} on {results['hardware']}. Medians and ranges, on log scales.", fontsize=10)
    figure.savefig(file, dpi=100)
