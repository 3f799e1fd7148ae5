"""Federated queues between real sites."""

import pytest

from tests.support import amqp
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until
from tests.system.federation.workers import worker


@pytest.mark.parametrize(("pairs", "direction"), [("ab", "push"), ("ba", "pull")])
def test_work_moves_only_as_far_as_a_consumer_has_room(make_mesh, pairs, direction):
    mesh = make_mesh(pairs, f"queue: jobs, direction: {direction}")
    amqp.publish(mesh.a, "jobs", numbered(10))
    mesh.wait_until_quiet()
    assert amqp.depth(mesh.a, "jobs") == 10
    with worker(mesh.b, "jobs", 3) as far:
        assert far.wait_for(3) == numbered(3)
        mesh.wait_until_quiet()
        assert (amqp.depth(mesh.a, "jobs"), amqp.depth(mesh.b, "jobs")) == (7, 0)
        far.finish()
        assert far.wait_for(6) == numbered(6)
        mesh.link(pairs, moved=6, state="running")


def test_local_consumers_go_first(make_mesh):
    mesh = make_mesh("ab", "queue: jobs, direction: both")
    with worker(mesh.b, "jobs", 100) as far, worker(mesh.a, "jobs", 4) as near:
        amqp.publish(mesh.a, "jobs", numbered(6))
        assert (near.wait_for(4), far.wait_for(2)) == (numbered(4), numbered(2, 4))


def test_work_rests_where_its_consumer_left_until_another_wants_it(make_mesh):
    mesh = make_mesh("ab", "queue: jobs, direction: both")
    amqp.publish(mesh.a, "jobs", [b"job"], ids=["1"])
    for moves, site in enumerate([mesh.b, mesh.a, mesh.b], 1):
        with worker(site, "jobs", 1) as leaving:
            assert leaving.wait_for(1) == [b"job"]
        wait_until(lambda site=site, moves=moves: amqp.depth(site, "jobs") and mesh.moved() >= moves)
        mesh.wait_until_quiet()
        assert amqp.depth(site, "jobs") == 1
        assert mesh.moved() == moves


def test_a_worker_at_another_site_can_reply(make_mesh):
    mesh = make_mesh("ba", "queue: jobs", a="queues: {answers: {}}")
    amqp.publish(mesh.a, "jobs", [b"question"], reply_to="answers")
    [request] = amqp.take(mesh.b, "jobs", 1)
    amqp.publish(mesh.b, request.properties.reply_to, [b"answer"])
    assert bodies_of(amqp.take(mesh.a, "answers", 1)) == [b"answer"]


def test_a_list_of_remotes_is_a_link_to_each(make_site):
    east, west = (make_site(f"site: {name}\nqueues: {{there: {{}}}}") for name in ("east", "west"))
    farm = make_site(f"""
        site: farm
        remotes:
          east: crossdock://127.0.0.1:{east.port("http")}
          west: crossdock://127.0.0.1:{west.port("http")}
        federation: {{jobs: {{remote: [east, west], queue: jobs, remote_queue: there}}}}
    """)
    amqp.publish(east, "there", [b"east"])
    amqp.publish(west, "there", [b"west"])
    assert sorted(bodies_of(amqp.take(farm, "jobs", 2))) == [b"east", b"west"]
    assert list(farm.links()) == ["jobs.east", "jobs.west"]
