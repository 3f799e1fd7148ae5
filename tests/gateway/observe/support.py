"""Commands as processes, and a site's status and metrics as data."""

import asyncio
import contextlib
import os
import subprocess
import sys

import nats
from prometheus_client.parser import text_string_to_metric_families

from tests.support.build import PROJECT
from tests.support.wait import wait_until


@contextlib.contextmanager
def started(*arguments, **streams):
    env = {**os.environ, "PYTHONPATH": str(PROJECT), "NO_COLOR": ""}
    with subprocess.Popen([sys.executable, "-m", "gateway", *map(str, arguments)], env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def status_of(site, until=lambda seen: True):
    def ask():
        return site.http("GET", "/v1/status").json()

    return wait_until(lambda: until(seen := ask()) and seen, 40, "the status to be as expected", show=ask)


def problem_of(site, id, timeout=40, **wanted):
    """Waits until the site has this problem with these values, and returns it. A function is a test of its value."""

    def problems():
        return site.http("GET", "/v1/status").json()["problems"]

    def fits(problem):
        values = {"id": id, **wanted}.items()
        return all(value(problem[key]) if callable(value) else problem.get(key) == value for key, value in values)

    return wait_until(lambda: next(filter(fits, problems()), None), timeout, f"the problem {id}", show=problems)


def leave_a_reader_behind(site):
    """The stream `log` gets ten messages. Its durable reader `slow` is given three, and acknowledges none."""

    async def read_some():
        client = await nats.connect(f"nats://127.0.0.1:{site.port('nats')}")
        jetstream = client.jetstream(timeout=30)
        await jetstream.add_stream(name="log", subjects=["log"])
        for _ in range(10):
            await jetstream.publish("log", b"line")
        config = nats.js.api.ConsumerConfig(ack_wait=3600)
        await (await jetstream.pull_subscribe("log", "slow", config=config)).fetch(3, 30)
        await client.close()

    asyncio.run(read_some())


def named(things):
    return {thing["name"]: thing for thing in things}


def problems_of(seen):
    return [(problem["severity"], problem["kind"], problem["name"]) for problem in seen["problems"]]


class Scrape:
    def __init__(self, site):
        response = site.http("GET", "/metrics")
        assert response.status == 200, response.body
        self.text = response.body.decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def all(self, metric, /, **labels):
        found = (sample for sample in self.samples if sample.name == f"crossdock_{metric}")
        return [sample for sample in found if labels.items() <= sample.labels.items()]

    def __call__(self, metric, /, **labels):
        (sample,) = self.all(metric, **labels)
        return sample.value
