import os
import re
import signal

import pytest

from tests.adapters.mqtt.server import raw
from tests.support.wait import wait_until
from tests.system.store.launcher import trick


@pytest.mark.slow
def test_closed_connections_are_let_go(make_site):
    site = make_site("store: memory", **trick("counted connections"))

    def in_memory():
        before = len(site.log())
        os.kill(site.pid, signal.SIGUSR1)
        return int(wait_until(lambda: re.search(r"in memory: (\d+)\n", site.log()[before:]))[1])

    staying = raw.Raw(site.port("mqtt")).open("staying")
    assert in_memory() == 1
    for number in range(4000):
        raw.Raw(site.port("mqtt")).open(f"device-{number}").close()
    wait_until(lambda: in_memory() < 3000, what="a collection", show=in_memory)
    staying.close()
