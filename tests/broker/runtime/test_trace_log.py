"""The record's bounds."""

import gc
import secrets

from msgspec.structs import replace

from broker.inspect.trace_query import MessageTrace, TraceScope
from broker.model.message import Message
from broker.model.trace import MOST_EVENTS
from broker.runtime import trace_log
from tests.broker.rig import KIB, Rig


async def account_of(rig, name):
    return await MessageTrace("here", [name], TraceScope()).read(rig.broker._context.trace, lambda *_: True)


async def test_the_record_keeps_to_its_limit_and_says_what_aged_out():
    rig = Rig(None)
    rig.limits = replace(rig.limits, trace=128 * KIB)
    async with rig:
        trace, ids = rig.broker._context.trace, [secrets.token_hex(16).encode() for _ in range(10_000)]
        for start in range(0, len(ids), 100):
            for message_id in ids[start : start + 100]:
                rig.session.publish(Message("amq.direct", b"key", b"a body that is not kept", id=message_id))
            await rig.skip(1)
            assert trace.size <= 64 * KIB
            if not start:
                young = await account_of(rig, ids[0])
        first, middle, last = [await account_of(rig, ids[at]) for at in (0, -2500, -1)]
        assert (len(young.events), young.aged_out, first.events, first.aged_out) == (2, False, [], True)
        assert young.events[0].at < first.since < middle.events[0].at < last.events[0].at
        assert [each for each in gc.get_referrers(ids[-1]) if type(each) is list] == [ids]


async def test_a_wide_fan_out_is_told_in_part():
    async with Rig(None) as rig:
        for number in range(300):
            rig.declare(f"q{number}", fanout=True)
        rig.session.publish(Message("amq.fanout", b"", b"0000000.", id=b"wide"))
        for number in range(300):
            rig.broker._context.trace.note(
                trace_log.CONSUMED, "/", [b"wide"], queue=f"q{number}", user="not UTF-8: \udcff"
            )
        account = await account_of(rig, b"wide")
        assert account.events[1].text.endswith("and 295 more queues")
        assert (len(account.events), account.events[-1].queue) == (MOST_EVENTS, "q299")
        assert account.note == "102 events in the middle are left out"
