"""Sessions whose clients are away, without sockets."""

import asyncio

from adapters.mqtt.codes import NEVER_EXPIRES
from adapters.mqtt.server.filters import SessionFilter
from adapters.mqtt.server.server import MqttServer
from adapters.mqtt.server.sessions import Lifetime
from broker.runtime.alarms import PER_TURN
from tests.broker.rig import Rig


def visit(registry, name, expiry=NEVER_EXPIRES):
    session, _ = registry.admit(name, False, Lifetime(expiry), object())
    session.filters.add(SessionFilter(b"a/#", 0, True, False, 7))
    session.save()
    registry.leave(session, False)
    return session


async def test_an_absent_session_is_only_its_record_unless_a_message_is_under_way():
    async with Rig(None) as rig:
        registry = MqttServer(rig.broker)._find("/")
        visit(registry, "/idle")
        busy = visit(registry, "/busy")
        busy.received.add(5)
        busy.save_in_flight()
        await rig.stored()
        for _ in range(2):
            assert [session.name for session in registry.sessions.awake.values()] == ["/busy"]
            assert (len(registry.sessions), registry.sessions.filter_count()) == (2, 2)
            session, is_present = registry.admit("/idle", False, Lifetime(NEVER_EXPIRES), object())
            [kept] = session.filters.by_text.values()
            assert (is_present, kept.text, kept.no_local, kept.grant.identifiers) == (True, b"a/#", True, (7,))
            await rig.restart(hard=True)
            registry = MqttServer(rig.broker)._find("/")


async def test_sessions_that_expire_together_end_a_few_in_each_turn():
    async with Rig(None) as rig:
        registry = MqttServer(rig.broker)._find("/")
        for number in range(3 * PER_TURN):
            visit(registry, f"/{number}", 3600)
        await rig.stored()
        rig._skipped += 3601
        while before := len(registry.sessions):
            await asyncio.sleep(0)
            assert before - len(registry.sessions) <= PER_TURN
        await rig.restart()
        assert not MqttServer(rig.broker)._find("/").sessions


async def test_the_sessions_of_a_removed_user_end_in_steps_and_a_namesake_gets_none():
    async with Rig(None) as rig:
        registry = MqttServer(rig.broker)._find("/")
        for number in range(500):
            visit(registry, f"old/{number}")
        visit(registry, "other/1")
        await rig.stored()
        registry.end_sessions(lambda user: user == "old")
        left = [name for number in range(500) if (name := f"old/{number}") in registry.sessions]
        assert len(left) >= 300
        assert not registry.admit(left[0], False, Lifetime(NEVER_EXPIRES), object())[1]
        await rig.stored()
        assert (len(registry.sessions), left[0] in registry.sessions, "other/1" in registry.sessions) == (2, True, True)
