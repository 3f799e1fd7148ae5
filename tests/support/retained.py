"""The retained values of a broker in the test's own process."""

from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE


async def read_all(search):
    found = search.take()
    while not search.is_done:
        await search.load()
        found += search.take()
    return found


async def retained_in(session, pattern=b"#"):
    return await read_all(session.search_retained([pattern]))


async def values(rig, pattern=b"#"):
    return {each.key: each.body for each in await retained_in(rig.session, pattern)}


def retain(rig, key, body, **fields):
    return rig.session.publish(Message(TOPIC_EXCHANGE, key, body, retain=True, **fields))


async def retain_many(rig, count, body=b"old", **fields):
    """Returns their keys, in order."""
    keys = [b"plant.%03d.%05d" % (number // 100, number) for number in range(count)]
    for number, key in enumerate(keys, 1):
        retain(rig, key, body, **fields)
        if not number % 500 or number == count:
            await rig.session.stored()
    return keys
