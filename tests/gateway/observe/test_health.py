"""The one rule for health: what is dropped, parked, stranded or not moving shows at each site that can act on it."""

import re
import resource
import shutil
import socket
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.gateway.observe.support import Scrape, problem_of, status_of
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until


def all_is_well(site):
    return status_of(site, lambda seen: not seen["problems"])


def reload(site, routes):
    site.rewrite(routes)
    assert (response := site.http("POST", "/v1/reload")).status == 200, response.body


def edge_of(make_site, hub, shovel, login="", **options):
    url = f"crossdock://{login}127.0.0.1:{hub.port('http')}"
    return make_site(f"site: edge\nremotes: {{hq: '{url}'}}\nshovels:\n  up: {{{shovel}, {QUICK_RETRY}}}", **options)


def test_a_topic_that_nobody_ever_listens_to_shows_at_both_sites_until_someone_does(crossdock, make_site):
    hub = make_site("site: hub\nqueues: {readings: {bind: {topic: 'sensors/#'}}}")
    edge = edge_of(make_site, hub, "from: {queue: out}, to: {remote: hq, topic: sensrs/a}")
    amqp.publish(edge, "out", numbered(100))
    problem = problem_of(edge, "link-unheard:up", messages=100)
    assert "nothing listens to topics sensrs/a at hq" in problem["text"] and "typo" in problem["advice"]
    assert "sensrs/a, where nothing listens" in problem_of(hub, "site-notice:edge")["text"]
    assert crossdock("status", "--strict", at=edge).exit_code == 1
    edge.restart(hard=True)
    problem_of(edge, "link-unheard:up", messages=100)

    with amqp.channel(hub) as channel:
        channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.topic", "sensrs.#")
        amqp.publish(edge, "out", [b"heard"])
        link_of(edge, "up", moved=1)
    amqp.publish(edge, "out", numbered(50))  # and now it is a topic that is sometimes not listened to
    link_of(edge, "up", dropped=150)
    all_is_well(edge)
    all_is_well(hub)


def test_a_typo_in_a_queues_name_shows_in_check_and_at_both_sites(crossdock, make_site):
    hub = make_site("site: hub\nqueues: {orders: }")
    edge = edge_of(make_site, hub, "from: {queue: outgoing}, to: {remote: hq, queue: ordres}")
    amqp.publish(edge, "outgoing", numbered(3))
    text = problem_of(hub, "queue-unused:ordres", messages=3)["text"]
    assert text.endswith("of link up of site edge has never been read, and holds 3 messages; did you mean orders?")
    assert "the queue ordres of link up has never been read there" in problem_of(edge, "site-notice:hub")["text"]
    amqp.take(hub, "ordres", 3)
    all_is_well(edge)
    hub.restart()
    link_of(edge, "up", state="running")
    all_is_well(hub)

    reload(hub, "site: hub\nqueues: {orders: }\nshovels:\n  on: {from: {queue: order}, to: {queue: done}}")
    assert "has never been filled; did you mean orders?" in problem_of(hub, "queue-unused:order")["text"]
    checked = crossdock("check", "--strict", hub.file)
    assert checked.exit_code == 1
    assert (
        ":4:22: warning: the queue `order` is not declared, so the link makes it; did you mean `orders`?"
        in checked.stderr
    )


@pytest.mark.parametrize(
    ("broken", "mended", "to", "cause"),
    [
        ("queues: {in: {max_length: 1, overflow: reject}}", "queues: {in: }", "queue: in", "queue 'in' is full"),
        ("", "exchanges: {x: fanout}\nqueues: {in: {bind: {exchange: x}}}", "exchange: x", "exchange 'x'"),
    ],
)
def test_a_hub_says_that_it_holds_up_an_edge(crossdock, make_site, broken, mended, to, cause):
    hub = make_site(f"site: hub\n{broken}")
    edge = edge_of(make_site, hub, f"from: {{queue: out}}, to: {{remote: hq, {to}}}")
    amqp.publish(edge, "out", numbered(5))
    problem = problem_of(hub, "site-held-up:edge", messages=lambda count: count >= 4)
    assert problem["severity"] == "error" and cause in problem["text"]
    assert all(problem_of(hub, "site-held-up:edge", timeout=0) for _ in range(30)), "it came and went with each try"
    assert crossdock("status", at=hub).exit_code == 1
    reload(hub, f"site: hub\n{mended}")
    link_of(edge, "up", moved=5)
    all_is_well(hub)


def test_a_hub_says_that_it_refuses_an_edges_password(make_site):
    users = "site: hub\nqueues: {{in: }}\nusers: {{boss: {{password: b, role: admin}}, edge: {{password: {}}}}}".format
    hub = make_site(users("wrong"), auth=("boss", "b"))
    edge = edge_of(make_site, hub, "from: {queue: out}, to: {remote: hq, queue: in}", "edge:right@")
    problem = problem_of(hub, "site-refused")
    assert problem["severity"] == "warning" and "site edge is refused from 127.0.0.1" in problem["text"]
    edge.stop()
    hub.rewrite(users("right"))
    hub.restart()
    link_of(edge.start(), "up", state="running")
    all_is_well(hub)
    reload(hub, users("changed"))
    assert problem_of(hub, "site-refused:edge")["severity"] == "error"


def test_what_a_queues_dedup_or_a_removed_link_has_parked_shows(make_site):
    queues = "queues: {jobs: {dedup: on}}\n"
    site = make_site(queues + "shovels: {gone: {from: {queue: out}, to: {exchange: amq.direct}}}")
    amqp.publish(site, "jobs", [b"a", b"b"], ids=["1", "1"])
    amqp.publish(site, "out", numbered(2))
    link_of(site, "gone", in_parking=2)
    reload(site, queues)
    problem_of(site, "parked:jobs.parked", messages=1)
    problem_of(site, "parked:gone.parked", messages=2)


def test_dead_letters_that_cannot_go_on_show_with_the_cause(make_site):
    site = make_site("queues: {jobs: {ttl: 0s, dead_letter: {exchange: amq.direct}}}")
    amqp.publish(site, "jobs", numbered(3))
    text = problem_of(site, "dead-letters:amq.dead-letters.jobs.waiting", messages=3)["text"]
    assert text.startswith("queue jobs has 3 dead letters that cannot go on: no binding of exchange 'amq.direct'")


def test_a_queues_dedup_window_that_is_cut_short_shows(make_site):
    site = make_site("queues: {jobs: {dedup: {max_ids: 10}}}")
    amqp.publish(site, "jobs", numbered(20), ids=list(map(str, range(20))))
    assert "queue jobs remembers ids for" in problem_of(site, "dedup-cut-short:jobs")["text"]


def test_a_backlog_at_another_broker_that_does_not_move_stalls_the_link(make_site):
    other = make_site("queues: {work: {single_consumer: true}}")
    with amqp.channel(other) as channel:
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume("work", lambda *_: None)
        amqp.publish(other, "work", numbered(10))
        url = f"amqp://127.0.0.1:{other.port('amqp')}"
        site = make_site(f"""
            remotes: {{other: {{url: "{url}", heartbeat: 1s}}}}
            shovels: {{fetch: {{from: {{remote: other, queue: work}}, to: {{queue: in}}}}}}
        """)
        problem = problem_of(site, "link-down:fetch", severity="error", messages=9)
        assert "is stalled" in problem["text"]
    link_of(site, "fetch", moved=10, state="running")


def test_running_out_of_descriptors_shows_and_leaves_the_operator_a_way_in(make_site):
    site = make_site()
    all_is_well(site)
    resource.prlimit(site.pid, resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as clients:
        for _ in range(150):
            clients.enter_context(socket.create_connection(("127.0.0.1", site.port("mqtt"))))
        wait_until(lambda: "descriptors are in use" in site.log())
        problem = problem_of(site, "descriptors", severity="error")
    assert "ran out of its 128 file descriptors" in problem["text"]


def test_a_restored_hub_and_its_edge_both_say_so_until_it_is_acknowledged(crossdock, make_site, make_line):
    hub = make_site("site: hub\nqueues: {in: }")
    line = make_line(hub.port("http"))
    shovel = f"up: {{from: {{queue: out}}, to: {{remote: hq, queue: in}}, {QUICK_RETRY}}}"
    edge = make_site(f"site: edge\n{remote('hq', line.port)}shovels: {{{shovel}}}")
    link_of(edge, "up", state="running")
    hub.stop()
    shutil.copytree(hub.folder / "data", hub.folder / "backup")
    hub.start()
    amqp.publish(edge, "out", numbered(5))
    link_of(edge, "up", moved=5)
    line.cut()
    hub.kill()
    hub.wipe()
    (hub.folder / "backup").rename(hub.folder / "data")
    hub.start()
    for _ in range(40):  # so that its count of commits passes the one that the edge knows
        amqp.publish(hub, "in", [b"new"])
    hub.restart()
    line.restore()
    for site, id in ((hub, "store-restored:edge"), (edge, "store-restored:hub")):
        assert "the store of site hub went backwards" in problem_of(site, id, severity="error")["text"]
    hub.restart()
    problem_of(hub, "store-restored:edge")
    for site in (hub, edge):
        assert crossdock("acknowledge", "store-restored:*", at=site).exit_code == 0
        site.restart()
        link_of(edge, "up", state="running")
        all_is_well(site)


def test_clocks_that_are_days_apart_show_at_both_sites(make_site, tmp_path):
    launcher = tmp_path / "late.py"
    launcher.write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() - 3 * 86400 - 60\nimport gateway.__main__"
    )
    hub = make_site("site: hub\nqueues: {in: }")
    edge = edge_of(make_site, hub, "from: {queue: out}, to: {remote: hq, queue: in}", launcher=[launcher])
    assert "has a clock 3d00h behind" in problem_of(hub, "clock-skew:edge")["text"]
    assert "ahead of" in problem_of(edge, "clock-skew:hub")["text"]


def test_intended_drops_leave_a_site_healthy(crossdock, make_site):
    site = make_site("""
        queues: {short: {max_length: 1}, brief: {ttl: 0s}, in: {dedup: on}}
        shovels: {copy: {from: {topic: a}, to: {queue: in}, buffer: {max_length: 2}, paused: true}}
    """)
    for queue in ("short", "brief", "no-such-queue"):
        amqp.publish(site, queue, numbered(3))
    amqp.publish(site, "in", [b"x", b"x"], ids=["1", "1"])
    amqp.publish(site, "a", numbered(5), "amq.topic")
    problem_of(site, "link-overflow:copy", messages=3)
    crossdock("resume", "copy", at=site)
    assert all_is_well(site)["drops"] == {"maxlen": 5, "expired": 3, "unroutable": 3, "duplicate": 1}
    assert crossdock("status", "--strict", at=site).exit_code == 0


def test_a_loss_is_an_error_across_restarts_until_it_is_acknowledged(crossdock, make_site):
    site = make_site()
    with amqp.channel(site) as channel:
        channel.queue_declare("jobs", durable=True, arguments={"x-message-ttl": 0, "x-dead-letter-exchange": "typo"})
    amqp.publish(site, "jobs", numbered(3))
    id = "dropped:no queue took the dead letter"
    assert "queue 'jobs'" in problem_of(site, id, severity="error", messages=3)["text"]
    site.restart()
    assert Scrape(site)("problem_messages", severity="error", code="dropped") == 3
    assert f"then acknowledge this [{id}]" in crossdock("status", at=site).stdout
    assert crossdock("acknowledge", id, at=site).stdout.startswith("acknowledged: 3 messages were dropped")
    site.restart(hard=True)
    assert crossdock("status", "--strict", at=site).exit_code == 0
    amqp.publish(site, "jobs", numbered(1))
    problem_of(site, id, messages=1)


def test_an_acknowledged_problem_counts_nowhere_until_it_gets_worse(crossdock, make_site):
    users = "users: {boss: {password: b, role: admin}, eye: {password: e, role: monitor}}\n"
    site = make_site(users + "shovels: {move: {from: {queue: out}, to: {exchange: amq.direct}}}", auth=("boss", "b"))
    amqp.publish(site, "out", numbered(2))
    id = problem_of(site, "parked:move.parked", messages=2)["id"]
    assert "needs the role `admin`" in crossdock("acknowledge", id, "--user", "eye", at=site).stderr
    assert "did you mean `parked:move.parked`?" in crossdock("acknowledge", "parked:move", at=site).stderr
    assert crossdock("acknowledge", id, at=site).exit_code == 0
    site.restart(hard=True)
    link_of(site, state="running")
    result, scrape = crossdock("status", "--strict", at=site), Scrape(site)
    assert result.exit_code == 0 and "  known    link move has parked 2 messages" in result.stdout
    assert (scrape.all("problem_active"), scrape("problems_acknowledged")) == ([], 1)
    assert [known["by"] for known in status_of(site)["acknowledged"]] == ["boss"]

    assert crossdock("acknowledge", "--undo", id, at=site).exit_code == 0
    assert Scrape(site)("problem_active", severity="warning", code="parked", name="move.parked") == 1
    crossdock("acknowledge", id, at=site)
    amqp.publish(site, "out", numbered(1))
    problem_of(site, id, messages=3)


def test_an_acknowledged_outage_does_not_hide_another_cause(crossdock, make_site, make_line):
    hub = make_site("site: hub")
    line = make_line(hub.port("http"))
    line.cut()
    shovel = f"up: {{from: {{queue: out}}, to: {{remote: hq, exchange: missing}}, {QUICK_RETRY}}}"
    edge = make_site(f"site: edge\n{remote('hq', line.port)}shovels: {{{shovel}}}")
    problem_of(edge, "link-down:up", severity="error")
    crossdock("acknowledge", "link-down:up", at=edge)
    line.restore()
    problem_of(edge, "link-down:up", text=lambda text: "'missing'" in text)


def test_a_large_backlog_for_an_absent_device_shows_and_can_be_deleted(make_site):
    site = make_site()
    with MqttClient(site.port("mqtt"), "gone", clean=False) as device:
        device.subscribe("#")
    with MqttClient(site.port("mqtt")) as publisher:
        for _ in range(7):
            publisher.publish("firmware", bytes(10 << 20))
    text = problem_of(site, "session-backlog", messages=7)["text"]
    queue = re.search(r"queue '(.*?)' holds 70.0 MiB for an MQTT client that is away", text)[1]
    assert site.http("DELETE", f"/api/queues/%2F/{quote(queue, safe='')}").status == 204
    all_is_well(site)
