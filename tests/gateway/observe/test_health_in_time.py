"""The parts of the health rule that take minutes or hours, on a site whose clock is pushed forward."""

import pytest

from tests.gateway.links.pairs import link_of
from tests.gateway.observe.support import problem_of, status_of
from tests.support import amqp
from tests.support.amqp import numbered

# Site time runs ahead by the seconds in the file `skipped`.
LAUNCHER = """
from pathlib import Path
from broker.model.clock import Clock
from gateway.cli.main import main

now = Clock.now
Clock.now = lambda self: now(self) + 1000 * int(Path("skipped").read_text())
main()
"""


@pytest.fixture
def start(make_site, tmp_path):
    def started(routes):
        (tmp_path / "launcher.py").write_text(LAUNCHER)
        site = make_site(routes, launcher=[tmp_path / "launcher.py"], plain=True, start=False)
        skip_to(site, 0)
        return site.start()

    return started


def skip_to(site, seconds):
    (site.folder / "next").write_text(str(seconds))
    (site.folder / "next").rename(site.folder / "skipped")


def ids(site):
    return [problem["id"] for problem in status_of(site)["problems"]]


def test_queues_that_nothing_reads_or_fills_show_after_their_time(start):
    site = start("""
        queues: {jobs: {max_length: 1000}, bounded: {ttl: 7d}, feed: }
        shovels:
          fill: {from: {queue: feed}, to: {queue: nobodys}}
          empty: {from: {queue: silent}, to: {queue: feed}}
    """)
    for queue in ("jobs", "bounded", "feed"):
        amqp.publish(site, queue, numbered(2))
    link_of(site, "fill", moved=2, backlog=0)
    link_of(site, "empty", state="running")
    assert ids(site) == []
    skip_to(site, 120)
    assert ids(site) == ["queue-unused:nobodys"]
    skip_to(site, 3700)
    with amqp.channel(site) as channel:
        channel.queue_declare("jobs", passive=True)  # as a publisher would
    assert sorted(ids(site)) == ["queue-unread:jobs", "queue-unused:nobodys", "queue-unused:silent"]


def test_a_topic_that_was_listened_to_shows_after_a_day_of_silence(start):
    site = start("queues: {feed: }\nshovels: {move: {from: {queue: feed}, to: {topic: news}}}")
    with amqp.channel(site) as channel:
        channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.topic", "news")
        amqp.publish(site, "feed", [b"heard"])
        link_of(site, moved=1)
    amqp.publish(site, "feed", numbered(3))
    link_of(site, dropped=3, backlog=0)
    assert ids(site) == []
    skip_to(site, 90_000)
    problem_of(site, "link-unheard:move", messages=3)


def test_a_passing_drop_ends_by_itself(start):
    site = start("queues: {jobs: {max_deliveries: 1}}")
    amqp.publish(site, "jobs", [b"job"])
    with amqp.channel(site) as channel:
        channel.basic_nack(channel.basic_get("jobs")[0].delivery_tag)
    problem_of(site, "dropped:delivery_limit", severity="warning", messages=1)
    skip_to(site, 3700)
    assert ids(site) == []


def test_an_acknowledgement_ends_with_its_problem(start):
    site = start("queues: {a: , b: }\nshovels: {move: {from: {queue: a}, to: {queue: b}}}")

    def paused(on):
        site.http("POST", f"/v1/links/move/{'pause' if on else 'resume'}")
        return ids(site)

    link_of(site, state="running")
    assert paused(True) == ["link-paused:move"]
    site.http("POST", "/v1/problems/acknowledge", {"ids": ["link-paused:move"]})
    assert (paused(False), paused(True), paused(False)) == ([], [], [])
    skip_to(site, 120)
    assert (ids(site), paused(True)) == ([], ["link-paused:move"])
