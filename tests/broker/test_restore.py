"""What a start makes of a store that release 0.1.0 wrote. `tests/system/store/release_samples.py` made it."""

import gzip
from pathlib import Path

import pytest
from proton import Message

from adapters.amqp10_format.convert import from_message
from broker.model.names import MQTT_QUEUES
from broker.model.properties import NEUTRAL
from broker.model.settings import Limits
from broker.store import rows
from tests.broker.rig import DAY, Rig
from tests.support.amqp import numbered
from tests.system.store import release_samples
from tests.system.store.release_samples import BUFFERS, FIELDS


@pytest.fixture
def rig(tmp_path):
    sample = Path(release_samples.__file__).with_name("format_1_release") / "hub.db.gz"
    (tmp_path / "store.db").write_bytes(gzip.decompress(sample.read_bytes()))
    rig = Rig(tmp_path, site="hub")
    rig.wall_offset = 10_000 * DAY  # so long a downtime expires nothing, whenever the test runs
    return rig


def queues(rig):
    return rig.broker._vhosts["/"].queues


@pytest.mark.parametrize("crashes", [False, True])
async def test_what_was_parked_under_a_clients_limits_stays_and_the_clients_own_queue_keeps_them(rig, crashes):
    async with rig:
        if crashes:
            await rig.stored()
            await rig.restart(hard=True)
        await rig.until(lambda: not rig.depth("own.parked"), 30)
        await rig.until(lambda: not rig.session.has_queue("own.parked"), 300)
        parked = queues(rig)["up.parked"]
        assert [entry.message.body for entry in await parked.peek(0, 10)] == numbered(3)
        assert (parked.settings.max_length, parked.settings.ttl_ms) == (None, None)


async def test_no_message_is_rewritten_and_the_next_start_reads_none(rig):
    async with rig:
        await rig.stored()
        assert rig.store.reads[rows.BLOCK] and not rig.store.written[rows.BLOCK]
        await rig.restart()
        assert not rig.store.reads[rows.BLOCK]


@pytest.mark.parametrize(("limit", "bounds"), [(None, [None, 5000, None]), (9000, [9000, 5000, 9000]), (10, [10] * 3)])
async def test_a_buffer_loses_only_the_bound_that_nobody_set(rig, limit, bounds):
    rig.limits = Limits(disk_free=0, buffer=limit)
    async with rig:
        for _ in range(2):
            (session,) = [name for name in queues(rig) if name.startswith(MQTT_QUEUES)]
            assert [queues(rig)[name].settings.max_bytes for name in (*BUFFERS, session)] == bounds
            await rig.restart()


async def test_an_amqp_1_0_message_in_the_double_form_comes_back_byte_for_byte(rig):
    async with rig:
        (entry,) = await queues(rig)["sections"].peek(0, 2)
        assert entry.message.format == NEUTRAL
        assert from_message(entry.message) == Message(durable=True, **FIELDS).encode()
