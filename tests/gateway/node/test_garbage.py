"""Which objects a collection looks at. It runs in a process of its own, as it changes the interpreter's settings."""

import subprocess
import sys

from tests.support.build import PROJECT

SCRIPT = """
import asyncio, gc, weakref
from types import SimpleNamespace
from gateway.node.garbage import Collector

class Connection:
    def __init__(self):
        self.parts = [[self] for _ in range(100)]

async def main():
    broker = SimpleNamespace(sessions=set(), limits=SimpleNamespace(memory=1 << 40))
    collector, most = Collector(broker), 0
    for _ in range(60):
        broker.sessions |= {Connection() for _ in range(100)}
        await asyncio.sleep(0)
        most = max(most, len(gc.get_objects()))
    assert most < 200_000, f"a collection would have looked at {most} of 600,000 objects"
    alive = weakref.WeakSet(broker.sessions)
    collector.look()
    assert len(alive) == 6000
    broker.sessions.clear()
    collector.look()
    assert not alive, f"{len(alive)} closed connections stay in memory"

asyncio.run(main())
"""


def test_a_growing_site_looks_at_few_objects_at_a_time_and_still_frees_closed_connections():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=PROJECT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
