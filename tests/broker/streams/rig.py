"""The core's rig, with a stream named `s`."""

from broker.model.stream_settings import StreamLimits, StreamSettings
from tests.broker.rig import Rig, message, number_of

# Ten messages fill a chunk, so that a few hundred cross many edges. None stays in memory once it is full.
SMALL_CHUNKS = StreamLimits(chunk_messages=10, cache_bytes=0)


class StreamRig(Rig):
    @property
    def stream(self):
        return self.session.streams.open("s")

    def make(self, **settings):
        return self.session.streams.declare("s", StreamSettings(**settings))

    async def fill(self, first, last, size=16, keys=None):
        """Each body has the number that should become its sequence number."""
        for number in range(first, last + 1):
            key = "s" if keys is None else keys[number % len(keys)]
            self.session.streams.append("s", message(number, key, size))
            if not number % 1000:
                await self.stored()
        await self.stored()

    async def entries(self, sequence=1, keys=None, name="s", **options):
        stream, found = self.session.streams.open(name), []
        while sequence <= stream.committed:
            batch = await stream.read(sequence, keys=keys, **options)
            assert batch.next > sequence
            found += batch.entries
            sequence = batch.next
        return found

    async def numbers(self, *arguments, **options):
        entries = await self.entries(*arguments, **options)
        assert [entry.sequence for entry in entries] == [number_of(entry) for entry in entries]
        return [entry.sequence for entry in entries]

    async def swept(self):
        """Until a commit has passed that changed nothing."""
        journal, written = self.broker._context.journal, -1
        while written != journal.rows_written:
            written = journal.rows_written
            await self.stored()
            await self.stored()


def span(first, last):
    return list(range(first, last + 1))
