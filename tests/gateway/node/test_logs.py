"""The log's two forms, and what a failing link says in it."""

import itertools
import json
import logging
import sys
from datetime import datetime

from adapters.link.error_log import STEADY_SECONDS, ErrorLog
from gateway.node.logs import JsonLines, TextLines
from tests.adapters.http.remote.webhook import Webhook
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.wait import wait_until

FORGERY = "x\n2030-01-01 00:00:00,000 ERROR forged\r\x1b[2J\x85\u2028\udcff"


def test_a_clients_text_cannot_start_a_line_in_either_form():
    try:
        raise ValueError(FORGERY)
    except ValueError:
        record = logging.LogRecord("crossdock", logging.ERROR, "", 0, "queue %s", (FORGERY,), sys.exc_info())
    first, *rest = TextLines().format(record).splitlines()
    assert first.endswith(r"ERROR queue x\n2030-01-01 00:00:00,000 ERROR forged\r\x1b[2J\x85\u2028\udcff")
    assert rest and all(line.startswith("    ") and line.isprintable() for line in rest)
    line = JsonLines("a").format(record)
    assert line.isprintable()
    assert json.loads(line)["message"] == f"queue {FORGERY}" and "ValueError" in json.loads(line)["exception"]


def test_a_failing_link_logs_each_cause_once_as_json(make_site):
    answers = itertools.cycle([503, 429])
    webhook = Webhook(lambda call: next(answers)).start()
    try:
        routes = f"""
            site: edge
            remotes: {{hook: "http://127.0.0.1:{webhook.port()}"}}
            shovels:
              move: {{from: {{queue: out}}, to: {{remote: hook}}, retry: {{first: 10ms, max: 20ms}}}}
            """
        site = make_site(routes, env={"CROSSDOCK_LOG_FORMAT": "json"})
        amqp.publish(site, "out", [b"1"])
        wait_until(lambda: len(webhook.calls) > 8)
        webhook.answer = lambda call: 200
        link_of(site, state="running", moved=1)
        site.stop()
    finally:
        webhook.close()
    lines = [json.loads(line) for line in site.log().splitlines()]
    assert all(line["site"] == "edge" and datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    first, second, third = (line for line in lines if line.get("link") == "move")
    assert (first["level"], first["event"], third["event"]) == ("warning", "link_down", "link_up")
    assert "HTTP 503" in first["cause"] and "HTTP 429" in second["message"]


def test_a_cause_that_varies_or_a_link_that_flaps_does_not_fill_the_log(caplog):
    caplog.set_level(logging.INFO)
    now = 0
    causes = ErrorLog("up", "up", lambda: now)
    for number in range(1, 200):
        causes.failed(f"10.0.0.{number}:{40000 + number} reset the connection after {number * 1.5} s (id 3f{number:x})")
        causes.as_link_error(KeyError(number))
    assert len(caplog.messages) == 2
    caplog.clear()

    for now in range(1, 100):
        causes.works()
        causes.failed(f"10.0.0.1:{now} reset the connection after 2 s (id 77)")
    assert ["running again" in message for message in caplog.messages] == [True, False]
    caplog.clear()

    causes.works()
    now += STEADY_SECONDS
    causes.works()
    causes.failed("10.0.0.1:1 reset the connection after 2 s (id 77)")
    assert caplog.messages == [
        "link up is running again",
        "link up is retrying: 10.0.0.1:1 reset the connection after 2 s (id 77)",
    ]
