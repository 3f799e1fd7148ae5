"""What a broker's process has used."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


def peak_mib(pid: int) -> float:
    """The most that the process ever held, where the system tells; else what it holds now."""
    status = Path(f"/proc/{pid}/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else psutil.Process(pid).memory_info().rss / (1 << 20)


def cpu_seconds(*pids: int) -> float:
    """Linux has a clock for each process, which is finer than the ticks in /proc."""
    if sys.platform == "linux":
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def written_bytes(*pids: int) -> int:
    """To the disk, as Linux counts them: a page that is changed again before it is written counts once."""
    return sum(psutil.Process(pid).io_counters().write_bytes for pid in pids) if sys.platform == "linux" else 0


def resident_mib(*pids: int) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / (1 << 20)


@contextmanager
def longest_wait(ask: Callable[[], object]) -> Iterator[list[float]]:
    """Asks again and again in the background, and collects the seconds that each answer took."""
    waits, stop = [0.0], threading.Event()

    def keep_asking() -> None:
        while not stop.wait(0.01):
            began = time.perf_counter()
            ask()
            waits.append(time.perf_counter() - began)

    thread = threading.Thread(target=keep_asking, daemon=True)
    thread.start()
    try:
        yield waits
    finally:
        stop.set()
        thread.join()
