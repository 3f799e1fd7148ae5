"""A connection's publishers: what they send, and their confirms after the commit."""

import asyncio
from functools import partial
from typing import Final

from msgspec import Struct

from adapters.rabbit_stream.codec import MAX_ENTRIES, PublishEntry, SubBatch, confirms, publish_errors, unpack_batch
from adapters.rabbit_stream.codes import Code, StreamError, code_of
from adapters.rabbit_stream.convert import to_message
from adapters.transport.connection import Connection
from broker.api import Broker, PublishResult, Session, Stream, first_obstacle
from broker.model.errors import Reason, Refused
from broker.model.settings import usual_message_size

_MOST_OWED: Final = 100_000  # answers that wait for a commit; beyond this, parsing waits too
_UNPACKED_BYTES: Final = 16 << 20  # of one frame's batches, or less with little memory
_MESSAGE_COST: Final = 100
_COST_PER_TURN: Final = 1 << 20


class _Publisher(Struct, frozen=True):
    stream: Stream
    name: str  # with one, repeats are dropped


class Publishers:
    def __init__(self, broker: Broker, connection: Connection, session: Session) -> None:
        self._broker = broker
        self._connection = connection
        self._session = session
        self._streams = session.streams
        self._by_id: dict[int, _Publisher] = {}
        self._user = session.identity.user
        self._owed = 0
        self._cost = 0  # of the batches unpacked since other connections last had a turn

    def declare(self, number: int, name: str, stream_name: str) -> Stream:
        publisher = _Publisher(self._streams.open_to_write(stream_name, name), name)
        if number in self._by_id or (name and publisher in self._by_id.values()):
            raise Refused(Reason.PRECONDITION, "this connection already has a publisher of that id or name")
        self._by_id[number] = publisher
        return publisher.stream

    def delete(self, number: int) -> bool:
        return self._by_id.pop(number, None) is not None

    def streams(self) -> set[Stream]:
        return {publisher.stream for publisher in self._by_id.values()}

    def leave(self, stream: Stream) -> None:
        self._by_id = {number: each for number, each in self._by_id.items() if each.stream is not stream}

    def publish(self, number: int, entries: list[PublishEntry], has_filters: bool, size: int) -> None:
        publisher = self._by_id.get(number)
        if publisher is None:
            self._refuse_all(number, entries, Code.NO_PUBLISHER)
        elif has_filters:
            for publishing_id, _ in entries:
                self._streams.note_refused(publisher.stream, publisher.name, publishing_id)
            self._refuse_all(number, entries, Code.PRECONDITION_FAILED)
        elif self._connection.must_postpone and self._connection.must_wait(
            partial(self._obstacle, publisher.stream, entries)
        ):
            # All that is postponed is appended in one go, so it counts as what it will unpack to.
            cost = size + len(entries) * _MESSAGE_COST + _unpacked_cost(entries)
            self._connection.postpone(partial(self._append, number, publisher, entries), cost)
        else:
            self._append(number, publisher, entries)

    def _most_unpacked(self) -> int:
        limits = self._broker.limits
        return min(max(limits.message_size, usual_message_size(limits.memory)), _UNPACKED_BYTES)

    def _obstacle(self, stream: Stream, entries: list[PublishEntry]) -> str:
        obstacle = self._broker.backpressure.disk_shares.obstacle([stream], False)
        if obstacle or stream.dedup is None:
            return obstacle
        return first_obstacle(self._dedup_obstacle(stream, content) for _, content in entries)

    def _dedup_obstacle(self, stream: Stream, content: bytes | SubBatch) -> str:
        """A sub-batch is not unpacked for this."""
        try:
            message = None if isinstance(content, SubBatch) else to_message(stream.name.encode(), content, self._user)
        except (Refused, StreamError):  # appending it says why
            return ""
        return "" if message is None else self._session.dedup_obstacle(message, stream.name)

    def _append(self, number: int, publisher: _Publisher, entries: list[PublishEntry]) -> None:
        stream, name = publisher.stream, publisher.name
        if stream.is_deleted or self._by_id.get(number) is not publisher:
            self._refuse_all(number, entries, Code.NO_STREAM)
            return
        key, taken, errors = stream.name.encode(), list[int](), list[tuple[int, Code]]()
        spare_bytes, spare_messages, refused = self._most_unpacked(), MAX_ENTRIES, 0
        for publishing_id, content in entries:
            try:
                if isinstance(content, SubBatch):
                    room = spare_bytes, spare_messages
                    spare_bytes, spare_messages = spare_bytes - content.size, spare_messages - content.count
                    messages = [to_message(key, each, self._user) for each in unpack_batch(content, *room)]
                else:
                    messages = [to_message(key, content, self._user)]
                outcome = self._streams.produce(stream, messages, name, publishing_id)
                code = Code.PRECONDITION_FAILED if outcome is PublishResult.REFUSED else Code.OK
            except Refused as refusal:
                code = code_of(refusal)
            except StreamError as error:
                code = error.code
            if code is Code.OK:
                taken.append(publishing_id)
            else:
                errors.append((publishing_id, code))
                refused += _count(content)
                self._streams.note_refused(stream, name, publishing_id)
        self._answer(number, taken, errors, refused)
        # Repeats and refusals wait for no commit, and a few bytes of gzip can hold very many.
        self._cost += _unpacked_cost(entries)
        if self._cost > _COST_PER_TURN:
            self._cost = 0
            self._connection.hold(asyncio.sleep(0))

    def _refuse_all(self, number: int, entries: list[PublishEntry], code: Code) -> None:
        errors = [(publishing_id, code) for publishing_id, _ in entries]
        self._answer(number, [], errors, sum([_count(content) for _, content in entries]))

    def _answer(self, number: int, taken: list[int], errors: list[tuple[int, Code]], refused: int) -> None:
        """A repeat waits for the commit too, since its original may be in it."""
        broker, count = self._broker, len(taken) + len(errors)
        if not count:
            return
        frames = (confirms(number, taken) if taken else b"") + (publish_errors(number, errors) if errors else b"")
        if refused:
            broker.drops.count(PublishResult.REFUSED.value, number=refused)
        self._owed += count
        broker.after_commit(partial(self._send, frames, count))
        # Batches can unpack to far more than one read holds.
        if not self._connection.is_held and (
            self._owed > _MOST_OWED or broker.uncommitted > broker.backpressure.commit_bytes
        ):
            self._connection.hold(broker.stored())

    def _send(self, frames: bytes, count: int) -> None:
        self._owed -= count
        self._connection.send(frames)


def _count(content: bytes | SubBatch) -> int:
    return content.count if isinstance(content, SubBatch) else 1


def _unpacked_cost(entries: list[PublishEntry]) -> int:
    cost = sum([each.size + each.count * _MESSAGE_COST for _, each in entries if isinstance(each, SubBatch)])
    # A frame that claims more is refused, and must not use up the room of other connections meanwhile.
    return min(cost, _UNPACKED_BYTES)
