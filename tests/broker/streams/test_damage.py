"""A damaged row costs at most what it held, and that is counted."""

import pytest

from broker.model.stream_settings import Start, StartAt
from broker.store import rows
from tests.broker.streams.rig import span


async def damage(rig, position, *kinds):
    number = rig.stream.log.chunks[position].number
    await damage_rows(rig, [kind + number for kind in kinds])


async def damage_rows(rig, wanted):
    await rig.stop()
    store = rig.open_store()
    store.commit({row: data[:-1] + bytes([data[-1] ^ 1]) for row, data in store.read(wanted).items()})
    store.close()
    await rig.start()


@pytest.mark.parametrize(
    ("kinds", "lost"),
    [
        ((rows.CHUNK_SUMMARY,), 0),
        ((rows.CHUNK_INDEX,), 0),
        ((rows.BLOCK,), 9),
        ((rows.CHUNK_INDEX, rows.BLOCK), 9),
        ((rows.CHUNK_SUMMARY, rows.CHUNK_INDEX), 9),
    ],
)
async def test_damage_to_the_last_chunk_is_mended_or_counted_and_frees_no_number(rig, small_chunks, kinds, lost):
    async with rig:
        rig.make()
        await rig.fill(1, 30)
        await rig.session.streams.remove("s", 25)
        await damage(rig, -1, *kinds)
        await rig.fill(31, 31)
        expected = [*span(1, 20), *([] if lost else [*span(21, 24), *span(26, 30)]), 31]
        assert await rig.numbers() == expected
        assert await rig.stream.resolve(Start(StartAt.TIME, rig.stream.log.last_us)) == 31
        assert (rig.broker.drops.by_cause["damaged"], rig.stream.count) == (lost, len(expected))
        await rig.restart()
        assert await rig.numbers() == expected
        assert rig.broker.drops.by_cause["damaged"] == 0


async def test_the_messages_of_a_damaged_definition_are_kept_under_another_name(rig):
    async with rig:
        number = rig.make().number
        await rig.fill(1, 5)
        await damage_rows(rig, [row for row, data in (await rig.rows(rows.RECORD)).items() if b"created_us" in data])
        assert await rig.numbers(name=f"crossdock.recovered.{number}") == span(1, 5)
