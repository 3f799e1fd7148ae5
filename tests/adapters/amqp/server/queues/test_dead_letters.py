"""Dead letters that must arrive wait for room or a route, as clients and operators see it."""

import contextlib
import json

import pytest
import yaml
from pika.exceptions import NackError

from tests.adapters.amqp.server.support import unique, x_arguments
from tests.gateway.admin.rabbitmq_api.support import Api
from tests.gateway.cli.commands import crossdock
from tests.gateway.reload.operating import command, edit, reload
from tests.support.amqp import bodies_of, depth, numbered, publish, take
from tests.support.wait import wait_until

ROUTES = """
exchanges: {graveyard: direct}
queues:
  work: {ttl: 1ms, dead_letter: {exchange: graveyard, key: typo}}
  dead: {bind: [{exchange: graveyard, key: dead}], max_length: 4, overflow: reject}
"""


def dying_into(channel, target, **arguments):
    strategy = {"queue_type": "quorum", "dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    return channel.queue(dead_letter_exchange="", dead_letter_routing_key=target, **strategy | arguments)


def wait_for_held(site, queue, count):
    wait_until(lambda: Api(site).get(f"queues/%2F/{queue}").get("messages_dlx") == count, what=f"{count} to wait")


def test_they_wait_for_room_and_go_on_in_order(site, own):
    dead = own.queue(max_length=1, overflow="reject-publish")
    work = dying_into(own, dead, message_ttl=0)
    own.publish(work, *numbered(10))
    own.wait_for_count(work, 0)
    assert [own.take(dead).body for _ in range(10)] == numbered(10)


@pytest.mark.parametrize("cause", ["rejected", "expired", "delivery_limit", "drop-head", "reject-publish-dlx"])
def test_whatever_it_died_of_it_waits_for_its_queue_to_be_made(site, own, cause):
    dead, is_overflow = unique(), "-" in cause
    limits = {"max_length": 0, "overflow": cause} if is_overflow else {"delivery_limit": 0}
    work = dying_into(own, dead, **limits)
    with contextlib.suppress(NackError):
        own.publish(work, b"job", expiration="0" if cause == "expired" else None)
    if cause in ("rejected", "delivery_limit"):
        own.basic_reject(own.take(work, auto_ack=False).tag, requeue=cause == "delivery_limit")
    wait_for_held(site, work, 1)
    own.queue_declare(dead, durable=True)
    letter = own.take(dead)
    (death,) = letter.headers["x-death"]
    assert (letter.body, death["reason"], death["count"]) == (b"job", "maxlen" if is_overflow else cause, 1)


def test_those_of_the_files_queue_outlast_crashes_and_follow_a_corrected_key(make_site):
    site = make_site(ROUTES)
    publish(site, "work", numbered(10))
    wait_until(lambda: depth(site, "work") == 0)
    site.restart(hard=True)
    edit(site, "key: typo", "key: dead")
    reload(site)
    wait_until(lambda: depth(site, "dead") == 4)
    site.restart(hard=True)
    publish(site, "work", numbered(2, 10))
    assert bodies_of(take(site, "dead", 12)) == numbered(12)
    assert not any(site.http("GET", "/v1/drops").json().values())


def test_a_purge_leaves_them_and_deleting_their_queue_drops_them(make_site, open_channel):
    channel = open_channel(site := make_site())
    work = dying_into(channel, "missing", message_ttl=0)
    channel.publish(work, *numbered(3))
    wait_for_held(site, work, 3)
    channel.queue_purge(work)
    with channel.refused(406, "not empty") as other:
        other.queue_delete(work, if_empty=True)
    wait_for_held(site, work, 3)
    channel.queue_delete(work)
    assert Api(site).get("queues") == []
    assert site.http("GET", "/v1/drops").json() == {"queue deleted": 3}


def test_an_operator_replays_or_drops_them(site, own):
    dead = unique()
    work = dying_into(own, dead)
    held = f"amq.dead-letters.{work}.waiting"
    for name in ("dropped", "replayed", "left"):
        own.publish(work, name, message_id=name)
        own.basic_reject(own.take(work, auto_ack=False).tag, requeue=False)
    wait_for_held(site, work, 3)
    assert held in command(site, "parked", "list").stdout
    for action, name in (("drop", "dropped"), ("replay", "replayed")):
        assert site.http("POST", f"/v1/parked/{action}", {"queue": held, "id": name}).json()["done"] == 1
    own.queue_declare(dead, durable=True)
    assert (own.take(work).body, own.take(dead).body) == (b"replayed", b"left")
    wait_until(lambda: depth(site, held) is None)


def test_no_grant_reaches_the_queue_that_holds_them(make_site, open_channel):
    site = make_site(ROUTES + "users: {admin: {password: admin, read: '*', write: '*', configure: '*'}}", ["amqp"])
    channel, held = open_channel(site), "amq.dead-letters.work.waiting"
    channel.publish("work", b"job")
    channel.wait_for_count("work", 0)
    for act in (lambda on: on.publish(held), lambda on: on.queue_purge(held), lambda on: on.basic_get(held)):
        with channel.refused(403) as other:
            act(other)


def test_an_import_keeps_a_stream_as_the_target(tmp_path):
    work = x_arguments(dead_letter_exchange="", dead_letter_routing_key="log", dead_letter_strategy="at-least-once")
    queues = [{"name": "work", "arguments": work}, {"name": "log", "type": "stream"}]
    (file := tmp_path / "definitions.json").write_text(json.dumps({"queues": queues}))
    imported = crossdock("import", file, "--json").json()
    assert yaml.safe_load(imported["routes"])["queues"] == {"work": {"dead_letter": {"exchange": "", "key": "log"}}}
    assert [each for each in imported["not_carried_over"] if "dead-letter" in each["what"]] == []
