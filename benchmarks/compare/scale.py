"""The rows of a small box and of a large fleet. Each runs a benchmark once, and gives its figures and their goals."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import dedup, fanout, many_queues, memory, retained, shovels
from tests.support.build import PROJECT, search_path

_MOST_MIB = 300
_MOST_READY_SECONDS = 3
_MOST_WAIT_MS = 50
FLAT = 1.25  # the most that a cost may grow with ten times as much


class Figure(NamedTuple):
    title: str
    value: float
    most: float


def _of_a_large_site(what: str, peak_mib: float, ready_seconds: float, wait_ms: float) -> Iterator[Figure]:
    yield Figure(f"{what}: peak MiB", peak_mib, _MOST_MIB)
    yield Figure(f"{what}: seconds until ready after `kill -9`", ready_seconds, _MOST_READY_SECONDS)
    yield Figure(f"{what}: longest wait, ms", wait_ms, _MOST_WAIT_MS)


def _memory(folder: Path) -> Iterator[Figure]:
    for case in memory.measure():
        if case.failure:
            raise RuntimeError(f"{case.case}: {case.failure}")
        yield Figure(f"Under a hard cap, `{case.case}`: peak MiB", case.peak_mib, case.limit_mib)


def _fan_out(folder: Path) -> Iterator[Figure]:
    for name, work in fanout.WORK.items():
        ours = fanout.measure(folder / name, work)
        yield Figure(f"{work}: peak MiB", ours.peak_mib, int(work.memory.removesuffix("MiB")))
        yield Figure(f"{work}: longest wait, ms", ours.longest_wait_ms, _MOST_WAIT_MS)
        if work.are_present:
            theirs = fanout.measure(folder / name, work, is_peer=True)
            yield Figure(f"{work}: time, over Mosquitto's", ours.seconds / theirs.seconds, 1)


def _retained(folder: Path) -> Iterator[Figure]:
    yield from _of_a_large_site("A million retained topics", *retained.measure(folder))


def _dedup(folder: Path) -> Iterator[Figure]:
    found = dedup.measure(folder, 30_000_000)
    wait_ms = max(found["longest_wait_ms"], found["repeat_wait_ms"])
    yield from _of_a_large_site("30 million dedup ids", found["peak_mib"], found["ready_seconds"], wait_ms)


def _many(what: str, trial: Callable[[Path], many_queues.Figures], folder: Path) -> Iterator[Figure]:
    steps = trial(folder).values()
    worst = [
        max(step.get(unit, 0) for step in steps) for unit in ("MiB at the peak", "s until ready", "ms longest wait")
    ]
    yield from _of_a_large_site(what, *worst)


def _shovels(folder: Path) -> Iterator[Figure]:
    for way, how in (("push", "pushed"), ("pull", "pulled")):
        found, what = shovels.measure(folder / way, way, 2000), f"2,000 shovels, {how}"
        yield Figure(f"{what}: % of a core when idle", max(found["edge_idle_percent"], found["hub_idle_percent"]), 1)
        yield Figure(f"{what}: CPU seconds for a reload that adds one", found["reload_cpu_seconds"], 0.5)
        waits = [value for name, value in found.items() if name.endswith("wait_ms")]
        yield Figure(f"{what}: longest wait, ms", max(waits), _MOST_WAIT_MS)


def _routing(folder: Path) -> Iterator[Figure]:
    """It runs the core in its own process, which must therefore be started with the build."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([search_path(), str(PROJECT)])}
    table = subprocess.check_output([sys.executable, "-P", "-m", "benchmarks.routing"], env=env, text=True)
    for line in table.splitlines()[1:]:
        what, small, large = line.rsplit(maxsplit=2)
        growth = float(large.replace(",", "")) / float(small.replace(",", ""))
        yield Figure(f"{what.capitalize()}: CPU among 10,000, over that among 1,000", growth, FLAT)


SCALE_ROWS: dict[str, Callable[[Path], Iterator[Figure]]] = {
    "memory": _memory,
    "fan-out": _fan_out,
    "retained": _retained,
    "dedup": _dedup,
    "many-queues": partial(_many, "100,000 queues", many_queues.queues),
    "many-sessions": partial(_many, "100,000 absent sessions", many_queues.sessions),
    "many-shovels": _shovels,
    "routing": _routing,
}
