"""A link that stands still uses up none of the deliveries that a quorum queue allows."""

import asyncio
import contextlib

import pytest

from adapters.amqp.remote.connection import ReconnectState
from adapters.amqp.remote.federated_queue import FederatedQueueSource
from adapters.amqp.remote.source import QueueSource
from adapters.link.checkpoints import Checkpoints, LocalSite
from adapters.link.control import Credit
from adapters.link.holding import RENEWAL_SECONDS, HeldQueue, HoldingSource
from adapters.link.specs import Remote, RemoteUrl, SourceSpec
from tests.adapters.amqp.remote.rig import control, new_vhost, routes, running, there
from tests.adapters.link.listeners import Ear
from tests.adapters.link.rig import new_name
from tests.broker.rig import Rig
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp, faults
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until
from tests.system.federation.workers import worker

IN = {"queue": "in"}
FULL = {"in": {"max_length": 1, "overflow": "reject"}}
HELD = "move.held.buffer"


@pytest.fixture
def name(kit):
    """Of a quorum queue that discards a message at its first return."""
    name = new_name()
    kit.declare(name, "quorum", delivery_limit=0)
    return name


def wait_until_let_go(site, rabbitmq, name, vhost="/"):
    """Until the link has stored what it holds, and the broker has had its acknowledgements."""

    def is_idle():
        with amqp.channel(rabbitmq, vhost) as channel:
            return not channel.queue_declare(name, passive=True).method.consumer_count

    def is_counted_once():
        return site.links()["move"]["backlog"] == amqp.depth(rabbitmq, name, vhost) + stored(site)

    wait_until(lambda: stored(site) and is_idle() and is_counted_once(), 40, "the link to let go", show=site.links)


def stored(site):
    answer = site.http("GET", f"/api/queues/%2F/{HELD}")
    return answer.json()["messages"] if answer.status == 200 else 0


def cut_often(line, times=25):
    for _ in range(times):
        before = line.connections
        line.reset()
        wait_until(lambda before=before: line.connections > before)


def drain(site, text, count):
    """Lifts the bound on the destination."""
    site.rewrite(text)
    site.restart()
    return bodies_of(amqp.take(site, "in", count))


@contextlib.asynccontextmanager
async def taking(rig, rabbitmq, name, window, kind=QueueSource, **options):
    """The link's source alone, on the broker of `rig`. That restarts afterwards."""
    url = RemoteUrl("amqp", "127.0.0.1", rabbitmq.port(), "/", "admin", "admin")
    local_site = LocalSite("here", rig.broker.drops, Checkpoints(rig.broker), {})
    state = ReconnectState(Remote("rabbit", (url,), heartbeat=3600), local_site)
    remote = kind(state, SourceSpec("move", name))
    source, listener = HoldingSource(remote, rig.broker, rig.session, "move", **options), Ear()
    with contextlib.closing(source):
        await source.open(listener)
        source.set_credit(window)
        yield source, listener
    assert listener.error is None
    await state.goodbyes.wait()
    await rig.restart()


def held_by(rig):
    return HeldQueue(rig.broker, rig.session, "move", None, None).count


async def move(source, listener, count):
    """Settles so many, one by one, and returns their bodies."""
    for number in range(count):
        await listener.expect(number + 1)
        source.settle([listener.serials[number]])
    return listener.bodies[:count]


def test_a_full_destination_through_cuts_and_a_crash(kit, name, line, rabbitmq, make_site):
    shovels = {"move": (there(queue=name), IN, {"window": 30})}
    amqp.publish(rabbitmq, name, numbered(100))
    site = make_site(routes(kit.url(line.port), shovels, queues=FULL))
    wait_until_let_go(site, rabbitmq, name)
    assert stored(site) <= 31
    cut_often(line)
    site.restart(hard=True)
    link_of(site, backlog=99, moved=1)
    assert drain(site, routes(kit.url(line.port), shovels, queues={"in": {}}), 100) == numbered(100)
    link_of(site, backlog=0, moved=100)


def test_a_slow_link_and_a_paused_one_keep_the_order_and_leave_nothing_behind(name, rabbitmq, make_site):
    amqp.publish(rabbitmq, name, numbered(150), delivery_mode=1)
    shovels = {"move": (there(queue=name), IN, {"window": 60, "rate": "30/s"})}  # each waits for two seconds
    site = make_site(routes(rabbitmq.url, shovels))
    link_of(site, moved=lambda count: count > 10)
    assert site.http("POST", "/v1/links/move/pause").status < 300
    wait_until_let_go(site, rabbitmq, name)
    assert site.http("POST", "/v1/links/move/resume").status < 300
    assert bodies_of(amqp.take(site, "in", 150)) == numbered(150)
    link_of(site, backlog=0, moved=150)
    assert (stored(site), amqp.depth(site, "in")) == (0, 0)


async def test_restarts_keep_the_order_of_what_has_come_back(kit, rabbitmq, tmp_path):
    """The queue would put what comes back a second time behind the rest of what came back the first time."""
    name = new_name()
    kit.declare(name, "quorum")
    amqp.publish(rabbitmq, name, numbered(40))
    async with Rig(tmp_path) as rig:
        async with taking(rig, rabbitmq, name, 100, patience_ms=600_000) as (source, listener):
            moved = await move(source, listener, 1)
            await listener.expect(40)
        async with taking(rig, rabbitmq, name, 100, patience_ms=600_000) as (source, listener):
            moved += await move(source, listener, 2)
            await rig.until(lambda: source.report().backlog == held_by(rig) == 37)
        async with taking(rig, rabbitmq, name, 100) as (source, listener):
            assert moved + await move(source, listener, 37) == numbered(40)


def test_a_webhook_that_is_down_for_many_consumer_timeouts(rabbitmq, make_site, make_webhook):
    """The source is a buffer as an earlier version made it, in a vhost of quorum queues."""
    vhost, buffer, hook = new_name(), "crossdock.here.move", make_webhook(lambda call: 503)
    url = new_vhost(rabbitmq, vhost, default_queue_type="quorum")
    policy = {"pattern": ".*", "apply-to": "queues", "definition": {"consumer-timeout": 100}}
    assert rabbitmq.api("PUT", f"/api/policies/{vhost}/short", policy).status < 300
    with amqp.channel(rabbitmq, vhost) as channel:
        channel.queue_declare(buffer, durable=True, arguments={"x-single-active-consumer": True})
    shovels = {"move": (there(exchange="amq.fanout"), {"remote": "hook"})}

    def timeouts():
        return rabbitmq.log().count(f"'{buffer}' in vhost '{vhost}' has timed out")

    control(rabbitmq, "eval", "application:set_env(rabbit, channel_tick_interval, 50).")
    try:
        site = running(make_site(routes(url, shovels, remotes={"hook": f"http://127.0.0.1:{hook.port()}"})))
        amqp.publish(rabbitmq, "", numbered(100), "amq.fanout", vhost=vhost)
        # Once the link has stored them all, no more timeouts can come.
        wait_until(lambda: timeouts() > 20 or (timeouts() and stored(site) >= 100), 60, show=site.links)
    finally:
        control(rabbitmq, "eval", "application:set_env(rabbit, channel_tick_interval, 60000).")
    taken = []
    hook.answer = lambda call: taken.append(call.body) or 200
    wait_until(lambda: len(set(taken)) == 100, 30, show=lambda: (len(set(taken)), site.links()))
    assert list(dict.fromkeys(taken)) == numbered(100)
    link_of(site, state="running", error=None, backlog=0)


def test_nothing_is_acknowledged_before_it_is_stored(kit, rabbitmq, make_site):
    name = new_name()
    kit.declare(name, "quorum")
    shovels = {"move": (there(queue=name), IN)}
    site = running(make_site(routes(rabbitmq.url, shovels, queues=FULL), launcher=faults.LAUNCHER))
    amqp.publish(site, "in", [b"first"])
    with faults.Faults(site).commits_held(b"at stake") as disk:
        amqp.publish(rabbitmq, name, [b"at stake"])
        disk.wait_for_held_commit()
        site.kill()
    assert bodies_of(amqp.take(rabbitmq, name, 1)) == [b"at stake"]


def test_a_slow_line_that_is_often_cut_is_sent_little_more_than_it_carries(kit, rabbitmq, make_line, make_site):
    name, line = new_name(), make_line(rabbitmq.port(), bandwidth=400_000)
    kit.declare(name, "quorum", delivery_limit=8)
    bodies = [body.ljust(4000) for body in numbered(150)]
    amqp.publish(rabbitmq, name, bodies, ids=list(map(str, range(150))))
    site = make_site(routes(kit.url(line.port), {"move": (there(queue=name), IN)}))
    moved = 0
    while moved < 140:
        moved = link_of(site, moved=lambda count, before=moved: count >= before + 5)["moved"]
        line.reset()
    assert sorted(bodies_of(amqp.take(site, "in", 150))) == sorted(bodies)


async def test_a_queue_that_could_expire_is_consumed_from_now_and_then(name, rabbitmq, tmp_path):
    amqp.publish(rabbitmq, name, numbered(20))
    async with Rig(tmp_path) as rig:
        async with taking(rig, rabbitmq, name, 4) as (source, listener):
            await rig.until(lambda: source.report().backlog == held_by(rig) == 20, step=RENEWAL_SECONDS / 30)
            assert await move(source, listener, 8) == numbered(8)
        async with taking(rig, rabbitmq, name, 4) as (source, listener):
            assert await move(source, listener, 12) == numbered(12, 8)


def test_a_classic_queue_keeps_its_consumer_and_its_messages(kit, rabbitmq, make_site):
    name = new_name()
    kit.channel.queue_declare(name, durable=True, auto_delete=True)
    amqp.publish(rabbitmq, name, numbered(5), headers={"x-delivery-count": 3})
    offset = len(rabbitmq.log())
    site = make_site(routes(rabbitmq.url, {"move": (there(queue=name), IN)}, queues=FULL))
    wait_until(lambda: f"'{name}' in vhost '/' in exclusive use" in rabbitmq.log()[offset:], 40)
    link_of(site, backlog=4, error=saying("is full"))
    assert [amqp.take(site, "in", 1)[0].body for _ in range(5)] == numbered(5)
    assert amqp.depth(rabbitmq, name) == 0 and amqp.depth(site, HELD) is None


def test_federated_work_that_cannot_enter_its_queue(name, kit, line, rabbitmq, make_site):
    federation = {"move": {"remote": "rabbit", "queue": name, "retry": {"first": "20ms", "max": "200ms"}}}
    small = {name: {"max_bytes": 10, "overflow": "reject"}}
    bodies = [body.ljust(100) for body in numbered(10)]
    site = running(make_site(routes(kit.url(line.port), {}, federation=federation, queues=small)))
    amqp.publish(rabbitmq, name, bodies)  # first, since a publish that meets a consumer's cancel counts as a return
    with worker(site, name, 3):
        wait_until_let_go(site, rabbitmq, name)
        link_of(site, backlog=10, oldest_seconds=bool)
        cut_often(line, 3)
    site.rewrite(routes(kit.url(line.port), {}, federation=federation, queues={name: {}}))
    site.restart()
    with worker(site, name, 3) as ours:
        assert ours.wait_for(10, finishing=True) == bodies


async def test_a_federated_queue_returns_nothing_when_its_credit_ends_just_after_an_acknowledgement(
    name, rabbitmq, tmp_path
):
    amqp.publish(rabbitmq, name, numbered(90))
    async with Rig(tmp_path) as rig, taking(rig, rabbitmq, name, 100, FederatedQueueSource) as (source, listener):
        for done in range(0, 90, 3):
            source.receive_control(Credit(3))
            await listener.expect(done + 3)
            source.settle(listener.serials[done : done + 3])
            await asyncio.sleep(0)  # the acknowledgement goes out
            source.receive_control(Credit(0))
            await asyncio.sleep(0)  # the cancel begins
    assert listener.bodies == numbered(90)


def test_what_a_link_has_stored_is_shown_when_it_goes_and_follows_its_new_name(name, rabbitmq, make_site):
    amqp.publish(rabbitmq, name, numbered(10))
    site = make_site(routes(rabbitmq.url, {"move": (there(queue=name), IN)}, queues=FULL))
    wait_until_let_go(site, rabbitmq, name)
    site.rewrite(routes(rabbitmq.url, {}, queues=FULL))
    site.restart()
    stranded = f"{HELD} holds 9 messages for a link that has gone"
    wait_until(lambda: stranded in str(site.http("GET", "/v1/status").json()))
    renamed = routes(rabbitmq.url, {"carry": (there(queue=name), IN, {"was": "move"})}, queues={"in": {}})
    assert drain(site, renamed, 10) == numbered(10)
