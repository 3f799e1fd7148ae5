"""Notices the messages that Mosquitto did not send us, by the packet ids that it skips.

Mosquitto numbers a client's messages one by one, before it looks for room. A message that finds the client's queue
full is dropped. One that finds 1,000 packets waiting for the socket counts as in flight, and is sent only on the next
connection. Either leaves a gap, which shows with the next message.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from adapters.mqtt.codec import Publish, TopicFilter
from adapters.mqtt.codes import MAX_PACKET_ID
from adapters.mqtt.remote.connection import MqttClient

# Counts the drops for all clients. Our gaps are believed only as far as it goes, since expiry leaves gaps too.
_COUNTER: Final = b"$SYS/broker/publish/messages/dropped"
# Retained, so subscribing to it brings a next message where no other comes.
_PROBE: Final = b"$SYS/broker/version"
OWN_TOPICS: Final = (_COUNTER, _PROBE)

_PROBE_AFTER: Final = 100  # messages; no queue of Mosquitto's is shorter by default
_FULL_WRITE_QUEUE: Final = 900  # packets, less some that were not messages
_QUIET_SECONDS: Final = 1.0
_COUNTER_SECONDS: Final = 25.0  # it is published within 10 s of a change
_ANSWER_SECONDS: Final = 2.0


class GapWatch:
    """Follows the packet ids across connections. `on_dropped` is told how many more messages are known to be lost."""

    _connection: MqttClient
    _is_busy: Callable[[], bool]
    _refetch: Callable[[], None]

    def __init__(self, on_dropped: Callable[[int], None]) -> None:
        self._on_dropped = on_dropped
        self._loop = asyncio.get_running_loop()
        self._is_on = False
        self._next_id = 0  # 0 while unknown
        self._doubted = 0  # the size of the gap for which the last connection was given up
        self._missing = 0  # skipped ids that the counter has not confirmed
        self._missing_at = 0.0
        self._counted = 0  # how much of the counter is accounted for
        # Skipped ids for which no counter has come. The login may not read it, or Mosquitto 2.0 has let it expire.
        self._unchecked = 0
        self._in_sequence = 0  # ids since the last gap
        self._is_watching_counter = self._has_heard_counter = False
        self._unprobed = 0
        # How many messages may have waited for the socket together: on this connection, and since the last silence.
        self._queued = self._burst = 0
        self._arrived_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._probe: asyncio.Future[int] | None = None  # until a message follows it

    @property
    def notice(self) -> str:
        if not self._unchecked or self._loop.time() - self._missing_at < _ANSWER_SECONDS:
            return ""
        return (
            f"the remote has skipped {self._unchecked} of this site's messages, which it dropped or let expire; in"
            " Mosquitto, raise `max_queued_messages`"
        )

    def begin(
        self, connection: MqttClient, is_on: bool, is_busy: Callable[[], bool], refetch: Callable[[], None]
    ) -> None:
        """`is_busy` says that acknowledgements are owed. `refetch` asks for a new connection."""
        self._connection, self._is_on, self._is_busy, self._refetch = connection, is_on, is_busy, refetch
        if not (self._doubted and connection.has_session):
            self._next_id = self._doubted = 0
        self._queued = self._burst = 0
        self._is_watching_counter, self._has_heard_counter, self._probe = False, False, None

    def inspect(self, publishes: list[Publish]) -> int:
        """How many of these to take. The others come after a gap that a new connection may fill."""
        if not self._is_on:
            return len(publishes)
        now, is_v5 = self._loop.time(), self._connection.is_v5
        if now - self._arrived_at > _QUIET_SECONDS:
            self._burst = 0
        self._arrived_at, self._probe = now, None
        for position, publish in enumerate(publishes):
            if publish.qos:
                if publish.packet_id != self._next_id and self._next_id and not self._accept_gap(publish.packet_id):
                    return position
                self._next_id, self._doubted = publish.packet_id % MAX_PACKET_ID + 1, 0
                self._in_sequence += 1
            elif publish.topic == _COUNTER and publish.body.isdigit() and len(publish.body) < 20:
                self._confirm(int(publish.body))
            if is_v5 or not publish.qos:  # in 3.1.1 few of QoS 1 are in flight
                self._queued += 1
                self._burst += 1
        self._unprobed += len(publishes)
        if self._unprobed >= _PROBE_AFTER and self._next_id and self._timer is None:
            self._timer = self._loop.call_later(_QUIET_SECONDS, self._look)
        return len(publishes)

    def _accept_gap(self, packet_id: int) -> bool:
        gap = (packet_id - self._next_id) % MAX_PACKET_ID
        if self._queued >= _FULL_WRITE_QUEUE:
            self._doubted = gap
            return False
        if 0 < self._doubted < gap:  # our last acknowledgements were lost, and it has gone back
            return True
        now = self._loop.time()
        if now - self._missing_at > _COUNTER_SECONDS and not self._unchecked:
            self._missing = 0
        if not self._unchecked:
            self._missing_at = now
        self._missing += gap
        # A broker that numbers in some other way has no such runs.
        if not self._has_heard_counter and (self._unchecked or self._in_sequence >= _PROBE_AFTER):
            self._unchecked += gap
        self._in_sequence = 0
        if not self._is_watching_counter:
            self._is_watching_counter = True
            self._connection.subscribe(TopicFilter(_COUNTER, 0))
        return True

    def _confirm(self, total: int) -> None:
        if total < self._counted:  # the remote has restarted
            self._counted = 0
        number = min(self._missing, total - self._counted)
        self._missing -= number
        self._counted += number
        self._unchecked, self._has_heard_counter = 0, True
        if number:
            self._on_dropped(number)
        if not self._missing or self._loop.time() - self._missing_at > _COUNTER_SECONDS:
            self._missing, self._is_watching_counter, self._has_heard_counter = 0, False, False
            self._connection.unsubscribe(_COUNTER)

    def _look(self) -> None:
        """A gap at the end of a burst shows only if something follows it."""
        connection, self._timer = self._connection, None
        if connection.error is not None:
            return
        is_quiet = self._loop.time() - self._arrived_at > _QUIET_SECONDS / 2 and not self._is_busy()
        if is_quiet and self._unprobed >= _PROBE_AFTER:
            self._unprobed, self._probe = 0, connection.subscribe(TopicFilter(_PROBE, 1))
            connection.unsubscribe(_PROBE)
        elif self._probe is not None and self._probe.done():
            # Either this login may not read it, or the window is full of messages that were never sent.
            if self._burst >= _FULL_WRITE_QUEUE:
                self._refetch()
            return
        elif self._probe is None and self._unprobed < _PROBE_AFTER:
            return
        self._timer = self._loop.call_later(_QUIET_SECONDS, self._look)
