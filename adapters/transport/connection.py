"""One client's connection, whatever its protocol: buffered input, one write a turn, back-pressure and heartbeats."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final, Protocol

from adapters.transport.connections import CloseReason, Connections
from adapters.transport.heartbeat import Silence
from broker.api import READING_IDS, Login, Peer, Session, first_obstacle

log = logging.getLogger("crossdock.clients")

HANDSHAKE_SECONDS: Final = 10.0
_CLOSE_SECONDS: Final = 5.0
_STALL_SECONDS: Final = 0.5  # more than this between two sweeps is a stall of our own, and no silence of the peer
_UNPARSED_BYTES: Final = 64 << 10  # read on this far while parsing is held, to notice a peer that has left
_GATHERED_BYTES: Final = 256 << 10  # more than this is written without waiting for the end of the turn
_BYTES_PER_TURN: Final = 128 << 10
_MOST_ID_READS: Final = 64  # for what is postponed; then dedup refuses what it still cannot tell
_POSTPONED_BYTES: Final = 1 << 20
_POSTPONED_OVERHEAD: Final = 600
# A peer that asks for this much more while it reads nothing is not read from either.
_UNREAD_ANSWER_BYTES: Final = 16 << 20


class Transport(Protocol):
    """A TCP transport or a WebSocket. It calls the `Connection`'s methods that are marked for it."""

    def write_all(self, parts: list[bytes]) -> None: ...
    def unsent(self) -> int: ...
    def set_reading(self, on: bool) -> None: ...
    def close(self) -> None:
        """After what was written has gone out."""

    def abort(self) -> None: ...


class Handler(Protocol):
    """The protocol's side of a connection."""

    def parse(self, data: bytes) -> int:
        """Act on the whole frames at the start of `data` and return the bytes used.

        Return early once `connection.is_held`. For an unfinished frame, check its length and set `wanted` to it.
        """

    def congested(self, on: bool) -> None:
        """The peer has stopped or resumed reading: pause or resume its subscriptions."""

    def blocked(self, reason: str) -> None:
        """This connection's publishes have begun to be postponed, or with "" are flowing again."""

    def beat(self) -> None:
        """Send a heartbeat."""

    def expelled(self, reason: CloseReason) -> None:
        """Say goodbye, if the protocol can. The connection closes next."""

    def closed(self) -> None:
        """The last call, made once, and after all work given to `hold` has ended: close the session."""


class Connection:
    """An inbound connection, between its `Transport` and its protocol's `Handler`."""

    __slots__ = (
        "_awaits_unblocking",
        "_beat_every",
        "_beat_is_question",
        "_connections",
        "_dead_after",
        "_deadline",
        "_has_ended",
        "_has_input_ended",
        "_has_session",
        "_holds",
        "_input",
        "_input_bytes",
        "_is_gone",
        "_is_parsing",
        "_is_reading",
        "_obstacles",
        "_output",
        "_output_bytes",
        "_postponed",
        "_postponed_bytes",
        "_reason",
        "_room",
        "_sent_while_congested",
        "_silence",
        "_slow_until",
        "_spoke",
        "_spoke_at",
        "_swept_at",
        "_transport",
        "_unsent",
        "address",
        "certificate",
        "farewell",
        "handler",
        "is_closed",
        "is_congested",
        "is_held",
        "is_tls",
        "is_websocket",
        "listener",
        "must_postpone",
        "own_address",
        "wanted",
    )  # fmt: skip

    handler: Handler

    def __init__(self, connections: Connections, transport: Transport, address: str) -> None:
        self.address = address
        self.own_address = ("", 0)  # the host and port that the peer reached; a TCP transport sets it
        self.listener: object = None  # the one that it came in by
        self.certificate: str | None = None  # the name in a verified client certificate; the transport sets it
        self.is_tls = False  # likewise
        self.is_websocket = False
        self.farewell = ""  # why it is expelled, in words for the peer
        self.wanted = 0  # how many bytes `parse` needs before it is worth calling again
        self.is_held = False  # parsing must stop
        self.is_closed = False
        self.is_congested = False
        self.must_postpone = connections.broker.backpressure.has_obstacles  # ask `must_wait` about each publish
        self._connections = connections
        self._transport = transport
        self._input: list[bytes] = []
        self._input_bytes = 0
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._sent_while_congested = 0
        self._unsent = 0  # what `Connections` has counted for this connection
        self._room: asyncio.Event | None = None  # only while something waits for it
        self._holds = 0
        self._slow_until = 0.0
        self._postponed: list[Callable[[], None]] = []
        self._postponed_bytes = 0
        self._obstacles: list[Callable[[], str]] = []  # one for each that is postponed
        self._reason = ""
        self._awaits_unblocking = False
        self._is_reading = True
        self._is_parsing = False
        self._has_input_ended = False
        self._is_gone = False  # nothing more can reach the peer
        self._has_ended = self._has_session = False
        self._beat_is_question = False
        self._silence = Silence()
        self._spoke = False
        self._swept_at = self._spoke_at = connections.now()
        self._deadline = self._swept_at + HANDSHAKE_SECONDS
        self._beat_every = self._dead_after = 0.0
        connections.all.add(self)

    # For the handler

    def send(self, data: bytes) -> None:
        """Over a WebSocket, each call is one message."""
        if self._is_gone:
            return
        if not self._output:
            self._connections.flush_soon(self)
        self._output.append(data)
        self._output_bytes += len(data)

    def flush_burst(self) -> None:
        """Write a large output now, so that congestion pauses the other consumers before each adds a burst too."""
        if self._output_bytes > _GATHERED_BYTES:
            self.flush()

    def is_overflowing(self) -> bool:
        """So much is unsent that at-most-once messages must be dropped, and counted."""
        if self._output_bytes > _GATHERED_BYTES:
            self.flush()  # a burst must not count against a peer that had no chance to read it
        if self._is_gone or not self.is_congested:
            return self._is_gone
        return self._output_bytes + self._transport.unsent() > self._connections.unsent_limit

    async def wait_for_room(self) -> bool:
        """Return once the peer keeps up with what is sent. False if nothing more can reach it."""
        self.flush_burst()
        while self.is_congested and not self._is_gone:
            self._room = self._room or asyncio.Event()
            await self._room.wait()
        return not self._is_gone

    def established(self, beat_every: float = 0, dead_after: float = 0, beat_is_question: bool = False) -> None:
        """End the handshake's time limit, and set the heartbeat in seconds. 0 is never.

        A beat is due when we have been silent. One that is a question is due when the peer has been.
        """
        if not self.is_closed:
            self._deadline, self._beat_every, self._dead_after = 0.0, beat_every, dead_after
            self._beat_is_question = beat_is_question

    def serve(
        self, session: Session, protocol: str, client: str = "", properties: dict[str, Any] | None = None
    ) -> None:
        """List the connection, slow down when the session's user publishes too fast, and end when its login does."""
        login, self._has_session = session.login, True
        login.introduce(Peer(protocol, self.address, self.is_tls, client, self.is_websocket, properties))
        login.on_excess, login.on_expiry = self._slow_down, lambda: self._dismiss(login)
        # Or a new connection for each message would get round the rate.
        if login.publishing is not None and (seconds := login.publishing.wait()):
            self._slow_down(seconds)

    def set_deadline(self, seconds: float) -> None:
        """Drop the connection after this long, unless `established` is called first."""
        if not self.is_closed:
            self._deadline = self._connections.now() + seconds

    def hold(self, work: Awaitable[object]) -> None:
        """Parse no more until this ends, then go on in order. It runs to its end even if the connection is lost."""
        self._holds += 1
        self.is_held = True
        self._connections.spawn(self._await(work))

    def hold_until_stored(self, then: Callable[[], None]) -> None:
        """Call `then` once all that was done so far is durable. Parsing waits for it, so answers keep their order."""
        self.hold(self._after_stored(then))

    def must_wait(self, obstacle: Callable[[], str]) -> bool:
        """If true, hand the publish to `postpone`. `obstacle` says why its own queues can take nothing now."""
        if not self._postponed:  # else it must not overtake them
            self._reason = self._connections.broker.backpressure.blocked or obstacle()
            if not self._reason:
                return False
        self._obstacles.append(obstacle)
        return True

    def postpone(self, publish: Callable[[], None], size: int) -> None:
        """Call `publish` once the site takes messages again. Parsing goes on meanwhile, as far as there is room."""
        if not self._postponed and self._reason == READING_IDS:
            self.hold(self._wait_for_ids())
        elif not self._postponed:
            self.handler.blocked(self._reason)
        size += _POSTPONED_OVERHEAD
        self._postponed.append(publish)
        self._postponed_bytes += size
        self._connections.postponed_bytes += size
        if self._postponed_bytes > _POSTPONED_BYTES or self._connections.is_crowded():
            self.wait_for_postponed()

    def wait_for_postponed(self) -> bool:
        """For a frame that must not overtake publishes. If true, leave the frame unparsed: it is offered again."""
        if self._postponed:
            self._awaits_unblocking = self.is_held = True
        return bool(self._postponed)

    def count_abandoned(self, number: int = 1) -> None:
        """Count postponed publishes as dropped, since their publisher has left."""
        self._connections.broker.drops.count("publisher left while blocked", "the site", number)

    def close(self, problem: str = "") -> None:
        """Send what is buffered and close. A problem is logged."""
        if self.is_closed:
            return
        if problem:
            shown = problem if problem.isprintable() else repr(problem)
            text = f"closed the connection from {self.address}: {shown}"
            log.warning("%s", text) if self._has_session else self._connections.strangers.warn(self.address, text)
        self.flush()
        if self.is_closed:  # by a handler that failed during the flush
            return
        self.is_closed = self.is_held = self._is_gone = True
        self._deadline = self._connections.now() + _CLOSE_SECONDS
        self._input = []
        if self._postponed:
            self.count_abandoned(len(self._postponed))
            self._postponed.clear()
            self._obstacles.clear()
            self._connections.postponed_bytes -= self._postponed_bytes
        self._wake_waiting()
        self._transport.close()
        self._connections.call_soon(self._end)

    # For the transport

    def received(self, data: bytes) -> None:
        self._silence.has_heard = True
        if self.is_closed or self._connections.is_closing:
            return
        self._input.append(data)
        self._input_bytes += len(data)
        self._parse()

    def input_ended(self) -> None:
        """What has arrived is still acted on, as a client may publish and leave without waiting."""
        self._has_input_ended = True
        self._parse()

    def lost(self) -> None:
        self._connections.all.discard(self)
        self._is_gone, self._output, self._output_bytes = True, [], 0
        self._count_unsent(0)
        self._wake_waiting()
        self.input_ended()
        if not self.is_closed:
            self._stop_deliveries()

    def set_congested(self, on: bool) -> None:
        if self._is_gone or self._connections.is_closing:
            return
        self.is_congested, self._sent_while_congested = on, 0
        self._count_unsent(self._transport.unsent() if on else 0)
        self._guarded(lambda: self.handler.congested(on))
        self._wake_waiting()
        self._update_reading()

    # For `Connections`

    def flush(self) -> None:
        if not self._output:
            return
        parts, size = self._output, self._output_bytes
        self._output, self._output_bytes, self._spoke = [], 0, not self._beat_is_question
        was_congested = self.is_congested
        self._transport.write_all(parts)
        if was_congested and self.is_congested and not self._is_gone:
            self._sent_while_congested += size
            self._count_unsent(self._unsent + size)
            self._update_reading()

    def backpressure_changed(self) -> None:
        flow = self._connections.broker.backpressure
        self.must_postpone = flow.has_obstacles or bool(self._postponed)
        if not self._postponed or flow.blocked or self._connections.is_closing:
            return
        reason = first_obstacle(obstacle() for obstacle in self._obstacles)
        if reason == READING_IDS:
            self.hold(self._wait_for_ids())
        elif not reason:
            self._guarded(self._publish_postponed)
            self._parse()

    def sweep(self, now: float) -> None:
        """Enforce the deadline and the heartbeat, and send a beat if one is due."""
        is_draining, is_backed_up = False, self.is_congested and not self._is_gone
        if is_backed_up:
            unsent = self._transport.unsent()
            is_draining = unsent < self._unsent
            self._count_unsent(unsent)
            self._update_reading()
        seconds, self._swept_at = min(now - self._swept_at, _STALL_SECONDS), now
        # A pause in our reading is no excuse for a peer that takes nothing of what we send.
        if self._silence.advance(seconds, self._is_reading or is_backed_up, is_draining):
            self._spoke = self._spoke or self._beat_is_question
        if self._spoke:
            self._spoke, self._spoke_at = False, now
        if self.is_closed:
            if now > self._deadline:
                self._transport.abort()
        elif (0 < self._deadline < now and not self._holds) or 0 < self._dead_after < self._silence.seconds:
            self.expel(CloseReason.SILENT)
        elif 0 < self._beat_every <= now - self._spoke_at + self._connections.SWEEP_SECONDS * 2:
            if self._beat_is_question:  # it is asked once an interval, however long the answer takes
                self._spoke_at = now
            self._guarded(self.handler.beat)

    def wind_down(self) -> None:
        """No acknowledgement is read from here on, so whatever was delivered now would be delivered twice."""
        if not self.is_closed:
            self._stop_deliveries()

    def expel(self, reason: CloseReason, why: str = "") -> None:
        if not self.is_closed:
            self.farewell = why or reason.value
            self._guarded(lambda: self.handler.expelled(reason))
            self.close("" if reason is CloseReason.SHUTDOWN else self.farewell)

    def _dismiss(self, login: Login) -> None:
        if not login.is_dismissed:
            self.expel(CloseReason.EXPIRED)
        else:
            self.expel(CloseReason.REVOKED if login.is_revoked else CloseReason.DISMISSED, login.ending)

    def _parse(self) -> None:
        if self._is_parsing or self.is_closed or self._connections.is_closing:
            return
        if not self.is_held and self._input_bytes >= max(self.wanted, 1):
            broker = self._connections.broker
            uncommitted = broker.uncommitted
            self._is_parsing, broker.workload.on_heavy = True, self._wait_for_commit
            self._guarded(self._parse_input)
            self._is_parsing, broker.workload.on_heavy = False, None
            if broker.uncommitted > max(uncommitted, broker.backpressure.commit_bytes):
                self._wait_for_commit()
        if self._has_input_ended and not self._holds:
            self.close()
        elif self.is_held or not self._is_reading:
            self._update_reading()

    def _wait_for_commit(self) -> None:
        if not self.is_closed:
            self.hold(self._connections.broker.stored())

    def _parse_input(self) -> None:
        data = self._input[0] if len(self._input) == 1 else b"".join(self._input)
        self.wanted = 0
        used = self.handler.parse(data)
        self._input = [data[used:]] if used < len(data) and not self.is_closed else []
        self._input_bytes = len(data) - used
        if used > _BYTES_PER_TURN and not self.is_held:
            # The loop would read a busy socket many times over before it turned to any other.
            self.hold(asyncio.sleep(0))

    def _slow_down(self, seconds: float) -> None:
        if not self._slow_until:
            self.hold(self._wait_for_rate())
        self._slow_until = self._connections.now() + seconds

    async def _wait_for_rate(self) -> None:
        while (left := self._slow_until - self._connections.now()) > 0 and not self.is_closed:
            await asyncio.sleep(min(left, self._connections.SWEEP_SECONDS))
        self._slow_until = 0.0

    async def _wait_for_ids(self) -> None:
        """That takes a moment, so the client is not told, and loses nothing if it leaves."""
        broker, reason = self._connections.broker, ""
        for _ in range(_MOST_ID_READS):
            await broker.ids_read()
            reason = broker.backpressure.blocked or first_obstacle(obstacle() for obstacle in self._obstacles)
            if reason != READING_IDS:
                break
        if self._postponed and reason in ("", READING_IDS):
            self._publish_postponed()
        elif self._postponed and self._reason == READING_IDS:
            self._reason = reason
            self.handler.blocked(reason)

    def _publish_postponed(self) -> None:
        self._connections.postponed_bytes -= self._postponed_bytes
        postponed, self._postponed, self._postponed_bytes = self._postponed, [], 0
        self.must_postpone, self._awaits_unblocking, self._obstacles = (
            self._connections.broker.backpressure.has_obstacles,
            False,
            [],
        )
        self.is_held = bool(self._holds)
        self.handler.blocked("")
        for publish in postponed:
            if self.is_closed:
                self.count_abandoned()
            else:
                publish()

    async def _after_stored(self, then: Callable[[], None]) -> None:
        await self._connections.broker.stored()
        then()

    async def _await(self, work: Awaitable[object]) -> None:
        try:
            await work
        except asyncio.CancelledError:
            self.close()
            raise
        except Exception:
            self._fail()
        finally:
            self._holds -= 1
            if self.is_closed:
                self._connections.call_soon(self._end)
        self.is_held = bool(self._holds) or self._awaits_unblocking or self.is_closed
        if self._deadline and not self.is_closed:
            # The wait was ours, such as for a password check, and must not use up the peer's time.
            self._deadline = max(self._deadline, self._connections.now() + _CLOSE_SECONDS)
        self._parse()

    def _end(self) -> None:
        if self._holds:  # a login that is under way may yet open a session
            self._stop_deliveries()
        elif not self._has_ended:
            self._has_ended = True
            self._guarded(self.handler.closed)

    def _stop_deliveries(self) -> None:
        if not self.is_congested:
            self.is_congested = True
            self._guarded(lambda: self.handler.congested(True))

    def _wake_waiting(self) -> None:
        if self._room is not None:
            self._room.set()
            self._room = None

    def _count_unsent(self, unsent: int) -> None:
        self._connections.count_unsent(unsent - self._unsent)
        self._unsent = unsent

    def _update_reading(self) -> None:
        is_swamped = self.is_held and self._input_bytes > _UNPARSED_BYTES
        wanted = not is_swamped and min(self._sent_while_congested, self._unsent) <= _UNREAD_ANSWER_BYTES
        if wanted != self._is_reading and not self._is_gone:
            self._is_reading = wanted
            self._transport.set_reading(wanted)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            self._fail()

    def _fail(self) -> None:
        log.exception("closed the connection from %s after an internal error", self.address)
        self.close()
