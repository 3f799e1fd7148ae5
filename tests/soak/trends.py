"""Each site's memory, descriptors and disk over a run, and whether they grow."""

import contextlib
import itertools
import time
from typing import NamedTuple

import psutil

from benchmarks.usage import peak_mib

MIB = 1 << 20
# By how much a floor may rise.
ALLOWANCES = {"memory": 8 * MIB, "descriptors": 4, "disk": 8 * MIB}
SHORTEST_JUDGED = 240


class Sample(NamedTuple):
    at: float
    pid: int
    memory: int
    descriptors: int
    disk: int
    most_memory: int = 0  # that the process has ever had, also between samples


class Trend(NamedTuple):
    measure: str
    seconds: float
    floors: list  # the 10th percentile of each quarter: backlogs come and go, but a leak lifts the floor
    peak: int

    @property
    def is_judged(self):
        return self.seconds >= SHORTEST_JUDGED

    @property
    def grows(self):
        """The first quarter is left out, as caches and streams fill. One step up and no further is no leak either."""
        if not self.is_judged:
            return False
        _, second, third, fourth = self.floors
        return (
            min(third - second, fourth - third) > ALLOWANCES[self.measure] / 4
            and fourth - second > ALLOWANCES[self.measure]
        )


def sample(site):
    """None while the site is down."""
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(site.pid)
        disk = sum(file.stat().st_size for file in (site.folder / "disk/store").glob("store.db*"))
        if memory := process.memory_info().rss:
            most = int(peak_mib(site.pid) * MIB)
            return Sample(time.monotonic(), process.pid, memory, process.num_fds(), disk, most)
    return None


def most_memory(samples):
    """Of all the site's processes."""
    return max(each.most_memory for each in samples)


def trends(samples):
    """Memory and descriptors over the site's longest-lived process, and its disk over the whole run."""
    life = max((list(group) for _, group in itertools.groupby(samples, lambda each: each.pid)), key=len)
    return [_trend("memory", life), _trend("descriptors", life), _trend("disk", samples)]


def _trend(measure, samples):
    values, count = [getattr(each, measure) for each in samples], len(samples)
    quarters = [sorted(values[count * i // 4 : count * (i + 1) // 4] or values) for i in range(4)]
    floors = [quarter[len(quarter) // 10] for quarter in quarters]  # not the least: a site that stops holds little
    return Trend(measure, samples[-1].at - samples[0].at, floors, max(values))
