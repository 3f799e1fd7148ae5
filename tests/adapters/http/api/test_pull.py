"""Pulling under a lease."""

import json
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters.http.api.clients import (
    MESSAGE_SIZE,
    NDJSON,
    assert_error,
    bodies,
    connect,
    drain,
    head,
    ndjson,
    publish,
    pull,
    read_answer,
)
from tests.support.faults import Faults
from tests.support.wait import wait_until


def fill(site, queue, *lines):
    publish(site, f"/v1/queues/{queue}", ndjson(*lines), NDJSON)


def settle(site, queue, verb, messages, **more):
    return site.http("POST", f"/v1/queues/{queue}/{verb}", {"receipts": [m["receipt"] for m in messages], **more})


def start_waiting(site, channel, queue, query=""):
    sock = connect(site, head(f"/v1/queues/{queue}/pull?wait=30&{query}"))
    wait_until(lambda: consumers(channel, queue))
    return sock


def consumers(channel, queue):
    return channel.queue_declare(queue, passive=True).method.consumer_count


def test_acked_messages_go_and_nacked_ones_return_to_their_place(web, queue):
    fill(web, queue, 1, 2, 3, 4)
    first = pull(web, queue, "max=3")["messages"]
    assert [(m["body"], m["redelivered"], m["deliveries"]) for m in first] == [(n, False, 1) for n in "123"]
    assert settle(web, queue, "ack", first[1:2]).json() == {"settled": 1}
    assert settle(web, queue, "nack", first[::2]).json() == {"settled": 2}
    again = [(m["body"], m["redelivered"], m["deliveries"]) for m in drain(web, queue)]
    assert again == [("1", True, 2), ("3", True, 2), ("4", False, 1)]


def test_an_empty_queue_answers_with_nothing(web, channel, queue):
    assert pull(web, queue) == pull(web, queue, "wait=50ms") == {"lease": None, "messages": []}
    assert consumers(channel, queue) == 0


def test_options_may_be_the_body(web, queue):
    fill(web, queue, 1, 2, 3)
    assert bodies(pull(web, queue, body={"max": 2, "wait": 0.5, "lease": "1m"})["messages"]) == ["1", "2"]


def test_a_long_poll_ends_with_the_first_messages(web, channel, queue):
    with start_waiting(web, channel, queue, "max=2") as sock:
        fill(web, queue, 1, 2, 3)
        assert bodies(read_answer(sock)[1]["messages"]) == ["1", "2"]
    assert bodies(drain(web, queue)) == ["3"]


def test_a_client_that_leaves_while_it_waits_takes_nothing(web, channel, queue):
    start_waiting(web, channel, queue).close()
    wait_until(lambda: not consumers(channel, queue))
    fill(web, queue, 1)
    assert [(m["body"], m["deliveries"]) for m in drain(web, queue)] == [("1", 1)]


def test_a_lease_that_runs_out_gives_the_message_to_another(web, queue):
    fill(web, queue, 1, 2)
    late = pull(web, queue, "max=2&lease=0.1")["messages"]
    again = pull(web, queue, "wait=30")["messages"]
    assert (again[0]["body"], again[0]["redelivered"]) == ("1", True)
    response = settle(web, queue, "ack", late + again)
    assert_error(response, 410, "lease_gone", "ran out")
    assert (response.json()["settled"], response.json()["gone"]) == (1, [m["receipt"] for m in late])
    assert bodies(drain(web, queue)) == ["2"]


def test_extend_sets_the_end_of_a_lease_anew(web, queue):
    fill(web, queue, 1)
    lease = pull(web, queue, "lease=1h")["lease"]
    assert web.http("POST", f"/v1/queues/{queue}/extend", {"lease": lease, "seconds": 0.1}).status == 200
    assert bodies(pull(web, queue, "wait=30")["messages"]) == ["1"]
    assert_error(web.http("POST", f"/v1/queues/{queue}/extend", {"lease": lease}), 410, "lease_gone", lease)


def test_a_receipt_settles_once_and_only_in_its_queue(web, make_queue, queue):
    fill(web, queue, 1, 2)
    first = pull(web, queue, "max=2")["messages"][:1]
    assert settle(web, make_queue(), "ack", first).status == 410
    assert settle(web, queue, "ack", first * 2).json() == {"settled": 1}
    assert settle(web, queue, "ack", first).status == 410


def test_a_rejected_message_is_dead_lettered(web, make_queue, queue):
    source = make_queue(dead_letter_exchange="", dead_letter_routing_key=queue)
    fill(web, source, 1)
    assert settle(web, source, "nack", pull(web, source)["messages"], requeue=False).status == 200
    assert [m["headers"]["x-first-death-reason"] for m in drain(web, queue)] == ["rejected"]
    assert drain(web, source) == []


def test_an_ack_is_answered_after_its_commit(web, queue):
    fill(web, queue, 1)
    messages = pull(web, queue)["messages"]
    body = json.dumps({"receipts": [message["receipt"] for message in messages]}).encode()
    with Faults(web).commits_held() as faults:
        sock = connect(web, head(f"/v1/queues/{queue}/ack", f"Content-Length: {len(body)}") + body)
        faults.wait_for_held_commit()
        assert web.http("GET", "/healthz").status == 200
        assert not select.select([sock], [], [], 0)[0]
    with sock:
        assert read_answer(sock) == (200, {"settled": 1})


def test_competing_pullers_get_each_message_once(web, queue):
    fill(web, queue, *range(200))

    def work(_):
        got = []
        while messages := pull(web, queue, "max=7&wait=0.05")["messages"]:
            assert settle(web, queue, "ack", messages).status == 200
            got += bodies(messages)
        return got

    with ThreadPoolExecutor(4) as pool:
        assert sorted(int(body) for got in pool.map(work, range(4)) for body in got) == list(range(200))


def test_a_single_consumer_queue_has_one_lease_at_a_time(web, make_queue):
    queue = make_queue(single_active_consumer=True)
    fill(web, queue, 1, 2)
    first = pull(web, queue, "wait=30")["messages"]
    assert pull(web, queue)["messages"] == []
    settle(web, queue, "ack", first)
    assert bodies(first + pull(web, queue, "wait=30")["messages"]) == ["1", "2"]


def test_a_long_poll_does_not_use_up_an_auto_delete_queue(web, make_queue):
    queue = make_queue(auto_delete=True)
    assert pull(web, queue, "wait=0.05")["messages"] == []
    with connect(web, head(f"/v1/queues/{queue}/pull?wait=30")) as sock:
        fill(web, queue, 1, 2)
        assert bodies(read_answer(sock)[1]["messages"]) == ["1"]
    assert bodies(drain(web, queue)) == ["2"]


def test_deleting_the_queue_ends_the_wait(web, channel, queue):
    with start_waiting(web, channel, queue) as sock:
        channel.queue_delete(queue)
        status, answer = read_answer(sock)
    assert (status, "deleted" in answer["error"]) == (404, True)


def test_what_is_leased_and_never_settled_is_bounded(web, queue):
    for _ in range(15):
        publish(web, f"/v1/queues/{queue}", b"x" * MESSAGE_SIZE)
    leases = []
    while (response := web.http("POST", f"/v1/queues/{queue}/pull")).status == 200 and len(leases) < 15:
        leases.append(response.json()["lease"])
    assert_error(response, 429, "leased", queue)
    for lease in leases:
        assert web.http("POST", f"/v1/queues/{queue}/ack", {"lease": lease}).status == 200
    assert len(drain(web, queue)) == 15 - len(leases)


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "words"),
    [
        ("nope/pull", None, 404, "not_found", "no queue 'nope'"),
        ("once/pull?max=0", None, 400, "invalid", "`max`"),
        ("once/pull?wait=nan", None, 400, "invalid", "`wait`"),
        ("once/pull?lease=13h", None, 400, "invalid", "`lease`"),
        ("once/pull", {"count": 1}, 400, "invalid", "'count'"),
        ("once/ack", None, 400, "invalid", "JSON"),
        ("once/ack", {}, 400, "invalid", "`receipts`"),
        ("once/ack", {"receipts": [1]}, 400, "invalid", "receipts[0]"),
        ("once/ack", {"receipts": ["a"], "requeue": False}, 400, "invalid", "requeue"),
        ("once/nack", {"receipts": ["a.²"]}, 410, "lease_gone", "ran out"),
        ("once/extend", {"lease": "a", "seconds": 0}, 400, "invalid", "`seconds`"),
    ],
)
def test_a_wrong_request_names_its_cause(web, path, body, status, code, words):
    assert_error(web.http("POST", f"/v1/queues/{path}", body), status, code, words)


def test_another_connections_own_queue_cannot_be_pulled(web, channel):
    queue = channel.queue_declare("", exclusive=True).method.queue
    assert_error(web.http("POST", f"/v1/queues/{queue}/pull"), 409, "locked", queue)
