"""The rows on slow or metered lines. They wait more than they work, so all run at once, each on a link of its own."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.compare.brokers import OURS, version_of
from benchmarks.compare.slow_links import Link, bridge, sites, wait_until_up
from benchmarks.compare.slow_trials import Outcome, alarm, bytes_a_reading, idle_month, use_between_cuts
from tests.support.line import LARGE_BUFFER

PEER = "Mosquitto"
_CUT_EVERY = 15
_SLOW = {"bandwidth": 8000, "delay": 0.3}
_METERED = {"bandwidth": 125_000}
_CUT = {**_SLOW, "cut_every": _CUT_EVERY}


@dataclass(frozen=True)
class Trial:
    start: Callable[[Path, ExitStack], Link]
    measure: Callable[[Link, float], Outcome]


@dataclass(frozen=True)
class SlowRow:
    name: str
    title: str
    ours: Trial
    bound: str
    target: float  # for our figure over the peer's, or for our figure where there is no peer
    peer: Trial | None = None

    def trials(self, alone: bool) -> dict[str, Trial]:
        return {OURS: self.ours} if alone or not self.peer else {OURS: self.ours, PEER: self.peer}


def _alarm(name: str, behind: str, size: int, **line: int) -> SlowRow:
    trial = Trial(partial(sites, line=_SLOW | line, shovels=("plant", "push")), partial(alarm, size=size))
    return SlowRow(name, f"An alarm behind {behind}: seconds", trial, "under", 3)


def _cuts(name: str, title: str, shovel: str) -> SlowRow:
    measure = partial(use_between_cuts, period=_CUT_EVERY, is_pulled=shovel == "pull")
    trial = Trial(partial(sites, line=_CUT, shovels=(shovel,)), measure)
    return SlowRow(name, f"Cut every {_CUT_EVERY} s, {title}: % of the line's capacity", trial, "at least", 80)


_metered_sites, _metered_bridge = partial(sites, line=_METERED, shovels=("plant",)), partial(bridge, line=_METERED)
_BRIDGED_READINGS = Trial(_metered_bridge, bytes_a_reading)
SLOW_ROWS = [
    SlowRow(  # The longest comes first, since they start in this order.
        "idle",
        "An idle month: billed MB",
        Trial(_metered_sites, partial(idle_month, period=50)),
        "at most",
        1.5,
        Trial(_metered_bridge, partial(idle_month, period=60)),
    ),
    SlowRow(
        "readings",
        "Four readings a second: billed bytes each",
        Trial(_metered_sites, bytes_a_reading),
        "at most",
        0.6,
        _BRIDGED_READINGS,
    ),
    SlowRow(
        "readings-linger",
        "Four readings a second, `linger: 10s`: billed bytes each",
        Trial(partial(_metered_sites, remote="linger: 10s"), bytes_a_reading),
        "at most",
        0.1,
        _BRIDGED_READINGS,
    ),
    _alarm("alarm-backlog", "a backlog", 256),
    _alarm("alarm-large", "a large message", 2 << 20),
    _alarm("alarm-buffered", "a backlog, with 4 MiB of buffer in the line", 256, buffer=LARGE_BUFFER),
    _cuts("cuts", "pushed", "push"),
    _cuts("cuts-pulled", "pulled", "pull"),
]


def measure(
    rows: Sequence[SlowRow], folder: Path, seconds: float, alone: bool, versions: dict[str, str]
) -> dict[str, dict[str, Outcome] | Exception]:
    """Each row's outcomes by product, or what ended it. A trial that two rows share runs once."""
    products = {trial: product for row in rows for product, trial in row.trials(alone).items()}
    starting = threading.Lock()  # One at a time, so that starts leave a core to the trials that already run.

    def run(number: int, trial: Trial) -> Outcome | Exception:
        try:
            with ExitStack() as cleanup:
                with starting:
                    link = trial.start(folder / f"slow-{number}", cleanup)
                wait_until_up(link)
                if products[trial] == PEER:
                    versions[PEER] = version_of(link.hub)
                return trial.measure(link, seconds)
        except Exception as error:  # Whatever ends one trial must not cost the others.
            return error

    with ThreadPool(len(products)) as pool:  # Unlike an executor's threads, these do not hold up Ctrl-C.
        outcomes = dict(zip(products, pool.starmap(run, enumerate(products), chunksize=1), strict=True))
    results: dict[str, dict[str, Outcome] | Exception] = {}
    for row in rows:
        by = {product: outcomes[trial] for product, trial in row.trials(alone).items()}
        results[row.name] = next((one for one in by.values() if isinstance(one, Exception)), by)
    return results
