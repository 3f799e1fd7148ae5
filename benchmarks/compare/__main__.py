"""Measure crossdock beside RabbitMQ, Mosquitto and nats-server. Exits with 1 if a row fails, but not if it is slow."""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks.compare import report, rounds, scaling, slow_rows
from benchmarks.compare.brokers import OURS, Brokers, Stage
from benchmarks.compare.rows import ROWS, Row
from benchmarks.compare.scale import SCALE_ROWS
from tests.support.build import PROJECT, search_path

_ROWS = {row.name: row for row in ROWS}
_SLOW = [row.name for row in slow_rows.SLOW_ROWS]
_NAMES = [*_ROWS, *scaling.SIZES, *SCALE_ROWS, *_SLOW]
_GROUPS = {
    "targets": [*(row.name for row in ROWS if row.target or row.name == "quorum"), *_SLOW],
    "scaling": list(scaling.SIZES),
    "beside-peers": [name for name in _NAMES if name not in SCALE_ROWS],
    "at-scale": list(SCALE_ROWS),
    "slow-lines": _SLOW,
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add, names = parser.add_argument, [*_NAMES, *_GROUPS]
    add("--only", nargs="+", action="extend", choices=names, metavar="ROW", help=f"any of: {', '.join(names)}")
    add("--alone", action="store_true", help="leave the peers out")
    add("--seconds", type=float, default=2, help="at full speed in each round of a row with a target (2)")
    add("--slow-seconds", type=float, default=120, help="of each row on a slow line, except `idle` (120)")
    add("--rounds", type=int, default=3, help="for each broker (3)")
    add("--profile", choices=["py-spy", "perf"], help="profile the sites at full speed, in a single round")
    add("--out", type=Path, default=PROJECT / "benchmarks/results", help="the folder for results and stores")
    add("--write-docs", action="store_true", help="put the tables and the chart into docs/performance.md")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0 or not options.slow_seconds > 0:
        parser.error("--rounds, --seconds and --slow-seconds must be more than 0")
    if options.profile:
        options.rounds = 1
    options.only = [name for given in options.only or _NAMES for name in _GROUPS.get(given, [given])]
    return options


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = psutil.virtual_memory().total / (1 << 30)
    cores = f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})"
    return f"{cores} with {memory:.0f} GiB, {platform.system()} and Python {platform.python_version()}"


def _build(folder: Path) -> str:
    """Asked away from the checkout, as the sites are started."""
    command, env = [sys.executable, "-m", "gateway", "--version"], {**os.environ, "PYTHONPATH": search_path()}
    return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()


def _stages(row: Row, options: argparse.Namespace, brokers: Brokers) -> dict[str, Stage]:
    products = [OURS, row.peer] if row.peer and not options.alone else [OURS]
    return {product: brokers.stage(product, row) for product in products}


def _run_alone(options: argparse.Namespace, brokers: Brokers, results: report.Results) -> None:
    """Before all work at full speed, whose clearing up would count among the bytes written."""
    for row in ROWS:
        if row.name in options.only and row.is_timed_alone and not options.profile:
            try:
                stages = _stages(row, options, brokers)
                results["alone"][row.name] = rounds.measure_alone(row, stages, options.rounds, options.seconds)
            except Exception as error:  # Whatever ends one row must not cost the others.
                results["failures"][f"{row.name}, one at a time"] = _cause(error)


def _run(name: str, options: argparse.Namespace, brokers: Brokers, folder: Path, results: report.Results) -> None:
    if name in scaling.SIZES:
        results["scaling"][name] = scaling.measure(name, folder, options.rounds, options.seconds)
        return
    if name in SCALE_ROWS:
        with tempfile.TemporaryDirectory(dir=folder) as own, redirect_stdout(sys.stderr):
            results["at_scale"][name] = list(SCALE_ROWS[name](Path(own)))
        return
    row = _ROWS[name]
    profile = (options.profile, options.out) if options.profile else None
    results["rows"][name] = rounds.measure(
        row, _stages(row, options, brokers), options.rounds, options.seconds, profile
    )


def _run_slow(options: argparse.Namespace, folder: Path, results: report.Results) -> None:
    if not (rows := [row for row in slow_rows.SLOW_ROWS if row.name in options.only]):
        return
    began = time.monotonic()
    outcomes = slow_rows.measure(rows, folder, options.slow_seconds, options.alone, results["versions"])
    for name, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            results["failures"][name] = _cause(outcome)
        else:
            results["slow_lines"][name] = outcome
        _record(name, began, results, options.out)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _record(name: str, began: float, results: report.Results, out: Path) -> None:
    print(f"{name}: {results['failures'].get(name, 'done')} ({time.monotonic() - began:.0f} s)", file=sys.stderr)
    (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text(report.markdown(results))


def _finish(results: report.Results, options: argparse.Namespace) -> None:
    print(report.markdown(results))
    picture = ""
    if not find_spec("matplotlib"):
        print("No chart: it needs matplotlib, which the `bench` extra installs.", file=sys.stderr)
    elif results["rows"]:
        from benchmarks.compare.chart import draw

        draw(results, options.out / "performance.png")
        picture = "\n![The medians and ranges of the tables above](performance.png)\n"
    if options.write_docs:
        text = report.markdown(results | {"at_scale": {}})  # those figures stand in docs/benchmarks.md
        report.write_into(PROJECT / "docs/performance.md", text + picture)
        if picture:
            shutil.copy(options.out / "performance.png", PROJECT / "docs")
    print(f"The results are in {options.out}.", file=sys.stderr)


def main() -> int:
    options = _options()
    options.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        # Not the system's temporary folder, which may be in memory, where a sync costs nothing.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.out))).resolve()
        brokers = Brokers(folder, cleanup)
        results: report.Results = {
            "command": shlex.join(["python", "-m", "benchmarks.compare", *sys.argv[1:]]),
            "hardware": _hardware(),
            "build": _build(folder),
            "rounds": options.rounds,
            "versions": brokers.versions,
            "starts": brokers.starts,
            "rows": {},
            "alone": {},
            "scaling": {},
            "at_scale": {},
            "slow_lines": {},
            "failures": {},
        }
        _run_alone(options, brokers, results)
        for name in (name for name in options.only if name not in _SLOW):
            began = time.monotonic()
            try:
                _run(name, options, brokers, folder, results)
            except Exception as error:  # Whatever ends one row must not cost the others.
                results["failures"][name] = _cause(error)
            _record(name, began, results, options.out)
        _run_slow(options, folder, results)
    _finish(results, options)
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
