"""A whole site in the test's process and on virtual time, so that its work can be counted."""

import asyncio
import functools
import sys

from broker.model.message import Message
from tests.fuzz import rig, web


def on_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with rig.fresh_loop() as loop:
            loop.run_until_complete(test(*arguments, **fixtures))

    return run


async def start(routes):
    """Returns the site as the admin routes see it, with its health checks and its sampler running."""
    site = web.for_admin(await rig.start(routes))
    site.health.start()
    site.sampler.start()
    await asyncio.sleep(10)
    return site


def send(site, queue, id=b""):
    session = site.broker.connect_site("/")
    session.send_to_queue(queue, Message("", queue.encode(), b"body", id=id))
    session.close()


async def most_calls_in_a_turn(work):
    """Awaits it, and returns the most calls of functions that any one turn of the loop made meanwhile."""
    turns, next_turn = [0], type(asyncio.get_running_loop())._run_once.__code__

    def count(frame, event, _argument):
        if event == "call" and frame.f_code is next_turn:
            turns.append(0)
        turns[-1] += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        await work
        await asyncio.sleep(0.1)  # for what it has set off
    finally:
        sys.setprofile(None)
    return max(turns)
