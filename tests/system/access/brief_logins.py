"""Runs a site at which the password `secret+N` gives a login that lasts N hours by the site's wall clock."""

import runpy

from msgspec.structs import replace

from broker.broker import Broker
from broker.session import login as login

_identify = Broker.identify


async def identify(broker, login):
    password, _, hours = login.password.partition(b"+")
    who = await _identify(broker, replace(login, password=password))
    return replace(who, expires_ms=broker.clock.wall() + int(hours) * 3_600_000) if hours else who


if __name__ == "__main__":
    Broker.identify = identify
    login._LONGEST_SLEEP_MS = 50  # the test moves the clock
    runpy.run_module("tests.support.faults", run_name="__main__")
