"""Measuring one row: the brokers warm up, and then take turns."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from benchmarks.compare.brokers import OURS, Stage
from benchmarks.compare.rows import Row, connect
from benchmarks.load.driving import Pair, comparing_bodies, flood, one_by_one, pace
from benchmarks.usage import cpu_seconds, resident_mib, written_bytes

Round = dict[str, float]


def measure(
    row: Row, stages: dict[str, Stage], rounds: int, seconds: float, profile: tuple[str, Path] | None = None
) -> dict[str, list[Round]]:
    # The row that is judged by its latency spends its time on that. Others without a target get less of both.
    flooding, pacing = (0.5, 1.5) if row.work == "quorum" else (1, 0.5) if row.target else (0.5, 0.3)
    results: dict[str, list[Round]] = {product: [] for product in stages}
    with ExitStack() as cleanup:
        pairs = {product: connect(row, stage.near, stage.far, cleanup) for product, stage in stages.items()}
        for product in stages:
            with comparing_bodies(pairs[product]):
                flood(pairs[product], min(seconds / 2, 1))
        for number in range(rounds):
            for product in reversed(stages) if number % 2 else stages:
                stage = stages[product]
                with _profiled(row, stage, *profile) if profile and product == OURS else nullcontext():
                    result = at_full_speed(stage, pairs[product], seconds * flooding, row.peer == "Mosquitto")
                with comparing_bodies(pairs[product]):
                    delays = sorted(pace(pairs[product], row.fixed_rate, seconds * pacing))
                result["p50_ms"], result["p99_ms"] = (delays[int(len(delays) * part)] * 1000 for part in (0.5, 0.99))
                results[product].append(result)
    return results


def at_full_speed(stage: Stage, pairs: Sequence[Pair], seconds: float, gather: bool = False) -> Round:
    carried = sum(stage.line.bytes.values()) if stage.line else 0
    brokers, own, thread = cpu_seconds(*stage.pids), time.process_time(), time.thread_time()
    began = time.perf_counter()
    count = flood(pairs, seconds, gather=gather)
    elapsed, generator = time.perf_counter() - began, time.thread_time() - thread
    result = {
        "messages": count,
        "rate": count / elapsed,
        "cpu_us": (cpu_seconds(*stage.pids) - brokers) / count * 1e6,
        "generator_cores": generator / elapsed,
        "line_cores": max(0, time.process_time() - own - generator) / elapsed,
        "memory_mib": resident_mib(*stage.pids),
    }
    if stage.line:
        result["line_bytes"] = (sum(stage.line.bytes.values()) - carried) / count
    return result


def measure_alone(row: Row, stages: dict[str, Stage], rounds: int, seconds: float) -> dict[str, list[Round]]:
    """One message at a time."""
    row = replace(row, name=f"{row.name}-alone", pairs=1)
    results: dict[str, list[Round]] = {product: [] for product in stages}
    with ExitStack() as cleanup:
        pairs = {product: connect(row, stage.near, stage.far, cleanup)[0] for product, stage in stages.items()}
        for number in range(rounds + 1):
            for product in reversed(stages) if number % 2 else stages:
                with comparing_bodies([pairs[product]]):
                    results[product].append(_one_by_one(stages[product], pairs[product], seconds / 4))
    return {product: found[1:] for product, found in results.items()}  # the first round warms up


def _one_by_one(stage: Stage, pair: Pair, seconds: float) -> Round:
    used, written, began = cpu_seconds(*stage.pids), written_bytes(*stage.pids), time.perf_counter()
    count = one_by_one(pair, seconds)
    return {
        "ms": (time.perf_counter() - began) / count * 1000,
        "cpu_us": (cpu_seconds(*stage.pids) - used) / count * 1e6,
        "written_kb": (written_bytes(*stage.pids) - written) / count / 1000 / len(stage.pids),
    }


@contextmanager
def _profiled(row: Row, stage: Stage, tool: str, folder: Path) -> Iterator[None]:
    """py-spy sees Python's frames, and so suits the plain build. perf sees the compiled build's."""
    running = []
    for place, pid in zip(("near", "far") if stage.line else ("site",), stage.pids, strict=True):
        file = folder / f"{row.name}-{place}.{'perf' if tool == 'perf' else 'stacks'}"
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "--rate=250", "--format=raw"]
        command = ["perf", "record", "--call-graph=dwarf", "--freq=997"] if tool == "perf" else spy
        running.append((subprocess.Popen([*command, "-p", str(pid), "-o", file], stdout=subprocess.DEVNULL), file))
    try:
        yield
    finally:
        for process, file in running:
            process.send_signal(signal.SIGINT)
            process.wait()
            print(f"profile: {file}" if file.exists() else f"{tool} wrote no profile", file=sys.stderr)
