"""What takes hours or days: the history's bounds, and the end of a session. The clock is the test's."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
from fastapi import Request

from broker.model.identity import Identity
from gateway.auth import dashboard_sessions
from gateway.observe.history import POINTS, SAMPLE_SECONDS, Timeline

HOUR, DAY = 3600, 86_400


def test_the_history_is_bounded_and_a_day_keeps_its_peaks():
    timeline, end = Timeline(), DAY + 2 * HOUR
    for now in range(0, end + 1, SAMPLE_SECONDS):
        timeline.add(now, defaultdict(int, queued=now * 3, backlog=900 if now == DAY // 2 else 1))
    hour, day, ever = (timeline.past(seconds, end, 1e9) for seconds in (HOUR, DAY, 2 * DAY))
    assert [len(past.times) for past in (hour, day, ever)] == [POINTS] * 3
    assert (hour.times[-1], day.times[-1] - day.times[0]) == (1e9, DAY - day.step_seconds)
    assert set(hour.series["queued"] + day.series["queued"]) == {3}
    assert (max(hour.series["backlog"]), max(day.series["backlog"])) == (1, 900)


def test_a_count_that_falls_gives_no_negative_rate():
    timeline = Timeline()
    for now, queued in enumerate([100, 110, 20, 25]):
        timeline.add(now, defaultdict(int, queued=queued))
    assert timeline.past(DAY, 3, 3).series["queued"] == [10, 0, 5]


class Visit:
    def __init__(self, **limits):
        self.seconds = 0
        broker = SimpleNamespace(site="hq", clock=SimpleNamespace(wall=lambda: self.seconds * 1000))
        self.sessions = dashboard_sessions.DashboardSessions(broker, lambda who: who, **limits)

    def log_in(self, who):
        cookie, proof = self.sessions.open(who)
        name = self.sessions.cookie_name(Request({"type": "http", "headers": []}))
        headers = {"cookie": f"{name}={cookie}", dashboard_sessions.PROOF_HEADER.lower(): proof}
        return Request({"type": "http", "headers": [(key.encode(), value.encode()) for key, value in headers.items()]})


@pytest.mark.parametrize(
    ("pause", "expires_ms", "last_use"),
    [(HOUR, None, 7 * DAY - HOUR), (12 * HOUR, None, 0), (HOUR, 2500 * HOUR, 2 * HOUR)],
    ids=["in use", "idle", "with a token"],
)
def test_a_session_expires(pause, expires_ms, last_use):
    visit, used = Visit(), []
    request = visit.log_in(Identity("ada", expires_ms=expires_ms))
    for visit.seconds in range(0, 8 * DAY, pause):
        used += [visit.seconds] if visit.sessions.find(request) else []
    assert used[-1] == last_use


def test_sessions_are_bounded_in_all():
    visit = Visit(most=3)
    requests = [visit.log_in(Identity(f"user-{number}")) for number in range(4)]
    assert [bool(visit.sessions.find(request)) for request in requests] == [False, True, True, True]
