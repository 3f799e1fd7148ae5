"""Publishing to a queue, stream or exchange at a remote broker, with confirms."""

import re
from collections import deque
from itertools import takewhile
from typing import Final

from adapters.amqp import frames
from adapters.amqp.content import MESSAGE_ID, split_properties
from adapters.amqp.errors import Code
from adapters.amqp.methods import Method, encode_method
from adapters.amqp.remote import topology
from adapters.amqp.remote.connection import CHANNEL, AmqpClient, AmqpOwner, Closed, Incoming, ReconnectState
from adapters.amqp.remote.convert import Target, outgoing
from adapters.amqp.tables import utf8
from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    DestinationListener,
    LinkError,
    Nack,
    NackReason,
    PoisonSuspected,
    Pushback,
)
from adapters.link.specs import DestinationSpec
from adapters.transport.client_end import ClientEnd
from broker.model.message import FederationKind, Message

_SMALL_BODY: Final = 4096
_KEYS_KEPT: Final = 4096
_TOO_LARGE: Final = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")
_NOT_THE_MESSAGE: Final = frozenset(
    (Code.CONNECTION_FORCED, Code.ACCESS_REFUSED, Code.NOT_FOUND, Code.RESOURCE_ERROR, Code.NOT_ALLOWED)
)

# A return names no delivery, so it is known by its key and id, and no two messages in flight share both.
_Name = tuple[bytes, bytes]
_Flight = tuple[int, _Name, int]  # a serial, a name and the size of the body


class AmqpDestination(ClientEnd[AmqpClient], AmqpOwner, Destination):
    """Publishes over a connection of its own, and matches each confirm and return to its message."""

    _listener: DestinationListener
    _target: Target

    def __init__(self, state: ReconnectState, spec: DestinationSpec) -> None:
        super().__init__(spec.link)
        self._state = state
        self._spec = spec
        self._link_state = state.links[spec.link]
        queue = spec.queue or spec.stream
        self._queue = None if queue is None else utf8(queue)
        self._exchange = "" if queue else spec.exchange or ""
        self._name = f"{'queue' if spec.queue else 'stream'} {queue!r}" if queue else f"exchange {self._exchange!r}"
        # Nothing need read a federated queue there, and a stream's readers cannot be seen.
        watched = None if spec.federating else spec.queue
        self._new_queue = topology.NewQueue(state, spec.lasting_name, watched) if watched else None
        self._waiting: deque[Delivery] = deque()
        self._published = 0
        self._last_reply = 0
        self._in_flight: dict[int, _Flight] = {}  # by the number that its confirm will have
        self._names: set[_Name] = set()
        self._returned: set[_Name] = set()
        self._methods: dict[bytes, bytes] = {}  # by key, its publish frame
        self._routed: set[bytes] = set()  # keys that were seen to have a route
        self._largest_taken = _SMALL_BODY
        self._is_alone = False  # what is in flight must have its answer before another follows
        self._obstacle: LinkError | None = None  # reported once all that is in flight has its answer
        self._taken_late = self._link_state.taken_late

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        spec, blocked = self._spec, self._link_state.blocked
        if blocked is not None and blocked.error is None:
            raise LinkError(blocked.blocked or self._link_state.obstacle)
        self.own(await self._state.connect(f"{spec.link} to"))
        connection, user = self.connection, utf8(self.connection.url.user or "guest")
        self._target = Target(user, self._exchange, self._queue, spec.stream is not None, connection.is_rabbitmq_3)
        if self._queue is None:
            await topology.require_exchange(connection, self._exchange)
        else:
            arguments = topology.STREAM if spec.stream else {}
            if await topology.ensure_queue(connection, self._queue.decode(), arguments) and self._new_queue is not None:
                self._new_queue.record_made()
        await connection.call(Method.CONFIRM_SELECT, False)
        if connection.blocked:
            raise LinkError(connection.blocked)
        self._link_state.blocked = None
        self._taken_late.intersection_update(unsettled)
        self.opened(listener)
        if self._link_state.has_late_refusal:
            self._link_state.has_late_refusal = False
            listener.pushed_back(Pushback.NO_ROOM)
        if self._new_queue is not None and self._new_queue.is_unused:
            self.in_background(self._new_queue.watch_readers(connection, listener.warned))
        return DestinationInfo(connection.location_of(spec))

    def send(self, deliveries: list[Delivery]) -> None:
        taken: list[int] = []
        if self._taken_late:
            taken = [delivery.serial for delivery in deliveries if delivery.serial in self._taken_late]
            deliveries = [delivery for delivery in deliveries if delivery.serial not in self._taken_late]
            self._taken_late.difference_update(taken)
        self._waiting.extend(deliveries)
        self._answer(taken, self._publish())

    def close(self) -> None:
        self._waiting.clear()
        super().close()

    # From the connection

    def received(self, batch: Incoming) -> None:
        taken: list[int] = []
        nacks: list[Nack] = []
        in_flight = self._in_flight
        for _, _, key, properties, _ in batch.contents:  # each comes before its confirm
            self._returned.add((key, split_properties(properties).get(MESSAGE_ID, b"")))
        for last, multiple, is_taken in batch.confirms:
            numbers = list(takewhile((last or self._published).__ge__, in_flight)) if multiple else [last]
            flights = [in_flight.pop(number) for number in numbers if number in in_flight]
            self._names.difference_update([name for _, name, _ in flights])
            if is_taken:
                self._confirm(flights, taken, nacks)
            else:
                self._refuse(f"{self._name} refused a message, as it does when a queue is full")
        if not self.is_open:
            self._taken_late.update(taken)
            if self._link_state.blocked is self.connection and not in_flight:
                self.connection.close()
            return
        if self.connection.blocked:
            self._obstacle = LinkError(self.connection.blocked)
        self._answer(taken, nacks + self._publish())
        if self._obstacle is not None and (self.connection.blocked or not in_flight):
            if in_flight:  # a blocked broker still takes these once it can. Sent again, they would arrive twice
                self._link_state.blocked, self._link_state.obstacle = self.connection, str(self._obstacle)
                self._is_connected = False  # so `close` leaves the connection open
            self._fail(self._obstacle)

    def progressed(self) -> None:
        if self.is_open:
            self._listener.progressed()

    def lost(self, error: LinkError) -> None:
        if isinstance(error, Closed) and error.code not in _NOT_THE_MESSAGE:
            found = _TOO_LARGE.search(str(error))
            large = [flight for flight in self._in_flight.values() if flight[2] > int(found[1])] if found else []
            if found and large:
                reason = f"too large: %d bytes, where {found[1]} are allowed"
                self._answer([], [Nack(serial, NackReason.REFUSED, reason % size) for serial, _, size in large])
            else:
                error = PoisonSuspected(str(error))
        elif isinstance(error, Closed) and error.code == Code.ACCESS_REFUSED and self._may_be_denied_alone():
            error = PoisonSuspected(str(error))
        self._fail(error)

    def _may_be_denied_alone(self) -> bool:
        """A topic permission can deny one key, and a reply goes to another exchange. Neither may hold up the rest."""
        return self._queue is None or self._last_reply in self._in_flight

    def _publish(self) -> list[Nack]:
        """Sends what may go now, and returns those that never can."""
        waiting, in_flight, names, methods = self._waiting, self._in_flight, self._names, self._methods
        if self._obstacle is not None or self.connection.error is not None or (self._is_alone and in_flight):
            return []
        frame_max = self.connection.frame_max
        room, needs_route = frames.room_for_properties(frame_max), self._spec.waits_for_route
        nacks: list[Nack] = []
        parts: list[bytes] = []
        self._is_alone = False
        while waiting and not self._is_alone:
            message = waiting[0].message
            key, message_id, properties = self._outgoing(message)
            name, size = (key, message_id), len(message.body)
            # A body over the broker's limit closes the channel, and with it goes any confirm that was due.
            if in_flight and (name in names or size > self._largest_taken):
                break
            serial = waiting.popleft().serial
            if len(properties) > room:
                reason = f"too large: {len(properties)} bytes of properties, where {room} are allowed"
                nacks.append(Nack(serial, NackReason.REFUSED, reason))
                continue
            self._published += 1
            in_flight[self._published] = (serial, name, size)
            names.add(name)
            if message.federation_header is not None and message.federation_header.kind is FederationKind.REPLY:
                parts.append(encode_method(CHANNEL, Method.BASIC_PUBLISH, message.exchange, key, True, False))
                self._last_reply = self._published
            else:
                parts.append(methods.get(key) or self._method(key))
            frames.add_content(parts, CHANNEL, properties, message.body, frame_max)
            self._is_alone = needs_route and key not in self._routed
        if parts:
            self.connection.write(b"".join(parts))
        return nacks

    def _outgoing(self, message: Message) -> tuple[bytes, bytes, bytes]:
        return outgoing(message, self._target)

    def _method(self, key: bytes) -> bytes:
        if len(self._methods) >= _KEYS_KEPT:
            self._methods.clear()
        method = self._methods[key] = encode_method(CHANNEL, Method.BASIC_PUBLISH, self._exchange, key, True, False)
        return method

    def _confirm(self, flights: list[_Flight], taken: list[int], nacks: list[Nack]) -> None:
        self._largest_taken = max([self._largest_taken, *[size for _, _, size in flights]])
        if not self._returned and not self._spec.waits_for_route:
            taken += [serial for serial, _, _ in flights]
            return
        if len(self._routed) >= _KEYS_KEPT:
            self._routed.clear()
        for serial, name, _ in flights:
            if name not in self._returned:
                taken.append(serial)
                self._routed.add(name[0])
                continue
            self._returned.remove(name)
            key = name[0].decode(errors="backslashreplace")
            reason = f"unroutable: no binding of {self._name} matches the key {key!r}"
            if self._queue is not None:
                self._refuse(f"{self._name} is gone")
            elif self._spec.waits_for_route:
                self._refuse(reason)
            else:
                nacks.append(Nack(serial, NackReason.UNROUTABLE, reason))

    def _refuse(self, cause: str) -> None:
        if self.is_open:
            self._listener.pushed_back(Pushback.NO_ROOM)
        else:
            self._link_state.has_late_refusal = True
        self._obstacle = self._obstacle or LinkError(cause)

    def _answer(self, taken: list[int], nacks: list[Nack]) -> None:
        if self.is_open and (taken or nacks):
            self._listener.answered(taken, nacks)

    def _fail(self, error: LinkError) -> None:
        if self.is_open:
            self.close()
            self._listener.failed(error)

    def _task_failed(self, error: LinkError) -> None:
        """No message is to blame for that, as one may be for a lost connection."""
        self._fail(error)
