"""The rows on slow lines: their clients overlook no fault, and their arithmetic is right."""

import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest

from benchmarks.compare import report, slow_rows
from benchmarks.compare.slow_links import bridge, sites, wait_until_up
from benchmarks.compare.slow_rows import PEER, SLOW_ROWS, Trial
from benchmarks.compare.slow_trials import alarm, bytes_a_reading, use_between_cuts, watch, whole_periods
from benchmarks.load import LoadError
from benchmarks.load.trickle import readings, trickle
from tests.support import amqp
from tests.support.line import HEADER_BYTES
from tests.support.mqtt import MqttClient

ROWS = {row.name: row for row in SLOW_ROWS}


@pytest.fixture(scope="module")
def broker(make_module_site):
    return make_module_site("")


@pytest.fixture
def clients(broker):
    with MqttClient(broker.port("mqtt")) as publisher, MqttClient(broker.port("mqtt")) as subscriber:
        yield publisher, subscriber


def test_readings_have_the_stated_size():
    assert round(fmean(len(topic) + len(body) for topic, body in readings(480))) == 132


def test_a_trickle_times_each_message(clients):
    clients[1].subscribe("plant/#")
    delays = trickle(*clients, readings(5), 0.01, patience=20)
    assert (len(delays.seconds), delays.missing) == (5, 0)
    assert min(delays.seconds) > 0


def test_a_trickle_notices_a_lost_message(clients):
    clients[1].subscribe("plant/hall/sensor-1")
    with pytest.raises(LoadError, match="lost, repeated or damaged"):
        trickle(*clients, readings(2), 0, patience=20)


def test_what_never_arrives_counts_with_its_wait_so_far(clients):
    delays = trickle(*clients, readings(3), 0, patience=0.2)
    assert delays.missing == 3
    assert min(delays.seconds) >= 0.2


@pytest.mark.usefixtures("newest_mosquitto")
def test_a_bridged_reading_is_billed_with_its_answer_and_their_headers(tmp_path):
    with ExitStack() as cleanup:
        link = bridge(tmp_path, cleanup, {"bandwidth": 125_000})
        wait_until_up(link)
        outcome = bytes_a_reading(link, 1, tail=0.3)
    assert outcome["readings"] == 4
    assert 132 + HEADER_BYTES < outcome["figure"] < 160 + 5 * HEADER_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("shovel", ["push", "pull"])
def test_a_cut_line_stays_within_its_capacity_and_a_stray_message_is_noticed(tmp_path, shovel):
    with ExitStack() as cleanup:
        link = sites(tmp_path, cleanup, {"bandwidth": 200_000, "cut_every": 2}, (shovel,))
        wait_until_up(link)
        outcome = use_between_cuts(link, 2, period=2, is_pulled=shovel == "pull")
        assert outcome["figure"] == pytest.approx(100 * outcome["messages"] * 256 / 400_000)
        assert 0 <= outcome["figure"] <= 100
        amqp.publish(link.edge if shovel == "pull" else link.hub, "bulk.in", [b"stray"])
        with pytest.raises(LoadError, match="lost, repeated or damaged"):
            use_between_cuts(link, 0.1, period=0.1, is_pulled=shovel == "pull")


@pytest.mark.slow
def test_alarms_with_nothing_to_overtake_give_no_figure(tmp_path):
    with ExitStack() as cleanup:
        link = sites(tmp_path, cleanup, {"bandwidth": 8000}, ("plant",))
        wait_until_up(link)
        with pytest.raises(LoadError, match="little to overtake"):
            alarm(link, 12, size=1 << 20)


def test_watching_sees_a_burst_with_the_bill_before_it(make_line):
    with socket.create_server(("127.0.0.1", 0)) as server:
        line = make_line(server.getsockname()[1])
        with socket.create_connection(("127.0.0.1", line.port)) as near, server.accept()[0]:
            before = line.billed
            threading.Timer(0.7, near.sendall, [b"ping"]).start()
            bursts = watch(line, 1.5, quiet=0.1)
            assert bursts[0][1] == before < line.billed


@pytest.mark.parametrize(
    ("bursts", "expected"),
    [
        ([(4, 0), (54, 900), (104, 1060), (154, 1220)], (320, 100)),  # The first is left from the start.
        ([(second, 100 * place) for place, second in enumerate([0, 7, 50, 57, 100, 107])], (400, 100)),  # Both ping.
        ([(second, second * 40) for second in range(0, 188, 5)], (4000, 100)),
        ([(0, 0), (51, 160), (102, 320)], (320, 102)),
    ],
)
def test_an_idle_line_is_counted_by_whole_periods(bursts, expected):
    assert whole_periods(bursts, 50) == expected


@pytest.mark.parametrize("seconds", [[], [50], [50, 100], [60, 120, 180]])
def test_an_idle_line_with_another_period_gives_no_figure(seconds):
    with pytest.raises(LoadError, match="every 50 s"):
        whole_periods([(second, second) for second in seconds], 50)


def test_a_trial_that_fails_costs_only_its_row(tmp_path):
    start = partial(sites, line={}, shovels=("plant",))
    good = replace(ROWS["readings"], ours=Trial(start, partial(bytes_a_reading, tail=0)))
    bad = replace(ROWS["idle"], ours=Trial(partial(start, remote="no_such_key: 1"), bytes_a_reading))
    results = slow_rows.measure([bad, good], tmp_path, 0.5, alone=True, versions={})
    assert "no_such_key" in str(results["idle"])
    assert list(results["readings"]) == ["crossdock"]
    assert results["readings"]["crossdock"]["figure"] > HEADER_BYTES / 2


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "cells"),
    [
        ("readings", {"figure": 150}, 300, "| 150 | 300 | 0.50 | at most 0.6 | reached |"),
        ("readings-linger", {"figure": 150}, 300, "| 0.50 | at most 0.1 | **missed** |"),
        ("readings", {"figure": 150}, None, "| 150 |  |  |  |  |"),
        ("alarm-large", {"figure": 2, "missing": 0}, None, "| 2 |  |  | under 3 | reached |"),
        ("alarm-large", {"figure": 2, "missing": 1}, None, "| more than 2 |  |  | under 3 | **missed** |"),
        ("cuts", {"figure": 79}, None, "| 79 |  |  | at least 80 | **missed** |"),
    ],
)
def test_the_report_judges_each_row(name, ours, theirs, cells):
    by = {"crossdock": ours} | ({PEER: {"figure": theirs}} if theirs else {})
    results = dict.fromkeys(["command", "hardware", "build", "rounds"], "")
    results |= {key: {} for key in ("versions", "starts", "rows", "alone", "scaling", "at_scale", "failures")}
    assert cells in report.markdown(results | {"slow_lines": {name: by}})
