"""A link between two sites through cuts, stalls and crashes."""

import os
import shutil

from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.faults import Faults
from tests.support.wait import wait_until


def test_a_stalled_line_is_reported_and_recovers_alone(linked):
    pair = linked(heartbeat="200ms", timeout="3s")
    pair.line.stall()
    pair.send(numbered(5))
    pair.link(state="stalled")
    pair.expect(numbered(5))
    assert pair.line.connections > 1


def test_withheld_answers_stall_the_link_while_heartbeats_pass(linked):
    pair = linked(heartbeat="200ms", timeout="60s")
    with Faults(pair.b).commits_held(containing=b"payload"):
        pair.send([b"payload"])
        age = pair.link(state="stalled", backlog=1)["oldest_seconds"]
        pair.link(state="stalled", oldest_seconds=lambda seconds: seconds > age + 0.5)
    pair.expect([b"payload"])
    pair.link(state="running", backlog=0, error=None)


def test_a_slow_line_is_not_taken_for_a_stalled_one(pushing):
    pair = pushing(heartbeat="300ms", timeout="1500ms")
    pair.line.bandwidth = 400_000
    body = os.urandom(1_500_000)
    pair.send([body])
    pair.expect([body])
    assert pair.line.connections == 1


def test_a_buffer_outlives_a_restart_during_a_cut(linked):
    pair = linked('topic: "t/#"')
    pair.line.cut()
    amqp.publish(pair.a, "t.x", numbered(5), "amq.topic", delivery_mode=1)
    pair.a.restart(hard=True)
    amqp.publish(pair.a, "t.x", [b"5"], "amq.topic")
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 6)) == numbered(6)


def test_a_buffer_collects_before_the_remote_has_ever_been_up(pushing):
    pair = pushing('topic: "t/#"', start=False)
    pair.line.cut()
    pair.a.start()
    amqp.publish(pair.a, "t.x", numbered(3), "amq.topic")
    pair.link(state="retrying", backlog=3, error=saying("connection refused"))
    pair.b.start()
    pair.line.restore()
    assert bodies_of(amqp.take(pair.b, "in", 3)) == numbered(3)


def test_a_new_connection_replaces_one_that_only_the_dialler_saw_die(linked):
    pair = linked(heartbeat="5m", timeout="1h")
    pair.line.drop_near_side()
    pair.send(numbered(3))
    pair.expect(numbered(3))


def test_a_wiped_sender_is_simply_new(linked):
    pair = linked()
    pair.send(numbered(1000))
    assert bodies_of(amqp.take(pair.b, "in", 1000)) == numbered(1000)
    pair.a.kill()
    pair.a.wipe()
    pair.a.start()
    wait_until(lambda: amqp.depth(pair.a, "out") is not None)
    pair.send(numbered(5))
    pair.expect(numbered(5))
    pair.link(error=None)


def test_a_cut_after_the_receiver_stored_a_batch_repeats_nothing(linked):
    pair = linked(settings="dedup: off")
    pair.line.hold(pair.toward_a)
    pair.send(numbered(200))
    wait_until(lambda: amqp.depth(pair.b, "in") == 200)
    pair.line.cut()
    pair.a.restart(hard=True)
    pair.b.restart(hard=True)
    pair.send(numbered(10, 200))
    pair.line.restore()
    pair.expect(numbered(210))
    pair.link(moved=211, backlog=0)


def test_a_message_in_doubt_is_no_other_consumers_and_does_not_expire(linked):
    routes = 'queues: {out: {ttl: 1s, dead_letter: {exchange: "", key: dead}}, dead: {}}'
    pair = linked(a=routes)
    pair.line.hold(pair.toward_a)
    pair.send([b"once"])
    wait_until(lambda: amqp.depth(pair.b, "in") == 1)
    pair.line.cut()
    pair.a.restart(hard=True)
    pair.send([b"unsent"])
    assert bodies_of(amqp.take(pair.a, "dead", 1)) == [b"unsent"]
    assert amqp.depth(pair.a, "out") == 0
    pair.line.restore()
    pair.link(state="running", backlog=0)
    pair.expect([b"once"])


def test_nothing_is_sent_before_its_commit(linked):
    pair = linked()
    faults = Faults(pair.a)
    faults.hold_commits(containing=b"unconfirmed")
    with amqp.channel(pair.a) as channel:
        channel.basic_publish("", "out", b"unconfirmed", amqp.pika.BasicProperties(delivery_mode=2))
        faults.wait_for_held_commit()
        pair.round_trip()
        assert amqp.depth(pair.b, "in") == 0
        faults.release_commits()
    pair.expect([b"unconfirmed"])


def test_the_source_is_not_settled_before_the_receiver_has_committed(linked):
    pair = linked()
    faults = Faults(pair.b)
    faults.hold_commits(containing=b"payload")
    pair.send([b"payload"])
    faults.wait_for_held_commit()
    pair.round_trip()
    amqp.publish(pair.a, "out", [b"later"])  # its commit would hold the settlement too
    pair.b.kill()
    faults.release_commits()
    pair.b.start()
    pair.expect([b"payload", b"later"])


def test_a_receipt_stays_until_the_senders_settlement_is_committed(linked):
    pair = linked(settings="dedup: off")
    pair.line.hold(pair.toward_a)
    pair.send([b"payload"])
    wait_until(lambda: amqp.depth(pair.b, "in") == 1)
    faults = Faults(pair.a)
    faults.hold_commits()
    pair.line.release()
    faults.wait_for_held_commit()
    pair.round_trip()
    pair.a.kill()
    faults.release_commits()
    pair.a.start()
    pair.expect([b"payload"])


def test_a_batch_that_was_stalled_on_an_old_connection_is_discarded(pushing):
    pair = pushing(settings="dedup: off", heartbeat="5m", timeout="1h")
    pair.line.stall()
    pair.send(numbered(3))
    wait_until(lambda: pair.line.waiting(pair.toward_b))
    pair.a.restart(hard=True)
    pair.expect(numbered(3))
    pair.link(backlog=0)
    pair.line.restore()
    wait_until(lambda: pair.line.open_connections == 1)
    pair.expect([])


def test_a_second_store_cannot_take_a_live_sites_name(pushing, make_site):
    pair = pushing()
    twin = make_site(
        pair.a.file.read_text()
        .replace(str(pair.a.port("amqp")), "${AMQP_PORT}")
        .replace(str(pair.a.port("mqtt")), "${MQTT_PORT}")
        .replace(str(pair.a.port("http")), "${HTTP_PORT}")
    )
    link_of(twin, state="retrying", error=saying("another site named a is connected"))
    pair.send([b"first"])
    pair.expect([b"first"])
    pair.a.stop()
    link_of(twin, state="running")


def test_a_store_that_went_backwards_is_reported_and_its_new_messages_arrive(linked):
    pair = linked()
    pair.a.stop()
    shutil.copytree(pair.a.folder / "data", pair.a.folder / "backup")
    pair.a.start()
    pair.send(numbered(5))
    pair.expect(numbered(5))
    pair.a.kill()
    pair.a.wipe()
    (pair.a.folder / "backup").rename(pair.a.folder / "data")
    pair.a.start()
    pair.link(state="running", error=saying("the store of site a went backwards"))
    pair.send(numbered(5, 5))
    pair.expect(numbered(5, 5))


def test_a_list_of_urls_fails_over(make_site, make_line):
    b = make_site("site: b")
    first, second = make_line(b.port("http")), make_line(b.port("http"))
    a = make_site(f"""
        site: a
        remotes: {{b: ["crossdock://127.0.0.1:{first.port}", "crossdock://127.0.0.1:{second.port}"]}}
        shovels: {{move: {{from: {{queue: out}}, to: {{remote: b, queue: in}}}}}}
    """)
    link_of(a, state="running")
    first.cut()
    amqp.publish(a, "out", numbered(3))
    assert bodies_of(amqp.take(b, "in", 3)) == numbered(3)
    assert second.connections == 1
