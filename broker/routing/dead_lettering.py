"""Where one vhost's dead messages go: on to their dead-letter exchange, into a backlog that waits for it, or away."""

from collections import deque
from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from broker.model.dead_letter import TOO_LONG, addressed, as_dead_letter, queues_in_cycle
from broker.model.message import Message
from broker.model.names import MQTT_QUEUES, STOMP_SUBSCRIPTIONS, backlog_name, source_of_backlog
from broker.model.settings import QueueSettings
from broker.queues.queue import Queue
from broker.routing.dead_letter_backlog import DeadLetterBacklog, DeadLetterHost, send
from broker.routing.exchange import Place
from broker.routing.publish import ROUTED, PublishResult
from broker.runtime import trace_log
from broker.runtime.context import Context

NOT_TAKEN: Final = "no queue took the dead letter"


class Waiting(Struct, frozen=True):
    """The dead letters of one queue that cannot go on yet."""

    vhost: str
    queue: str  # in which they died; it may have gone since
    held_in: str
    messages: int
    oldest_ms: int
    reason: str  # as last known; empty if none has been tried yet


class DeadLettering:
    def __init__(self, context: Context, vhost: DeadLetterHost) -> None:
        self._context = context
        self._vhost = vhost
        self._backlogs: dict[str, DeadLetterBacklog] = {}  # by the queue in which they died
        self._dying: deque[tuple[Queue, Message, bool, str]] = deque()

    def bury(self, queue: Queue, message: Message, keep: bool, reason: str) -> None:
        # A dead letter can overflow another queue, so chains are worked off in a loop.
        self._dying.append((queue, message, keep, reason))
        if len(self._dying) > 1:
            return
        while self._dying:
            try:
                self._bury(*self._dying[0])
            finally:
                self._dying.popleft()

    def held_for(self, name: str) -> Queue | None:
        """The queue that holds this one's waiting dead letters."""
        backlog = self._backlogs.get(name)
        return None if backlog is None else backlog.queue

    def onward(self, places: list[Place], message: Message) -> set[Place]:
        """Where it would be stored if it died in these places, and then in those. Nothing changes."""
        found: set[Place] = set()
        ahead = [(place, message) for place in places]
        while ahead:
            place, letter = ahead.pop()
            if not isinstance(place, Queue) or place.settings.dead_letter_exchange is None:
                continue
            if (held := self.held_for(place.name)) is not None:
                found.add(held)
            letter = addressed(letter, place.settings)
            for target in self._vhost.pipeline.places_of(letter):
                if target not in found:
                    found.add(target)
                    ahead.append((target, letter))
        return found

    def waiting(self) -> Iterator[Waiting]:
        now = self._context.clock.now()
        for name, backlog in self._backlogs.items():
            held = backlog.queue
            if held.backlog.count:
                age = max(now - (held.oldest_stamp() or now), 0)
                yield Waiting(self._vhost.name, name, held.name, held.backlog.count, age, backlog.reason())

    def queue_set(self, queue: Queue, is_restored: bool) -> None:
        """What waits follows the queue's present settings, so correcting a wrong name frees it."""
        if (source := source_of_backlog(queue.name)) is not None:
            if source not in self._backlogs:
                self._backlogs[source] = DeadLetterBacklog(self._context, self._vhost, queue)
        elif not is_restored and (held := self.held_for(queue.name)) is not None:
            settings = _holding(queue.settings)
            if settings.dead_letter_exchange is not None and settings != held.given:
                self._vhost.set_queue(held.name, settings)

    def queue_deleted(self, queue: Queue) -> None:
        if (source := source_of_backlog(queue.name)) is not None:
            self._backlogs.pop(source).close()

    def pass_time(self) -> None:
        for backlog in list(self._backlogs.values()):
            held = backlog.queue
            if held.backlog.count or held.unsettled or held.consumers.members:
                backlog.go_on()
            else:
                self._vhost.delete_queue(held)

    def _bury(self, queue: Queue, message: Message, keep: bool, reason: str) -> None:
        context, vhost, settings = self._context, self._vhost, queue.settings
        cause = _cause_of_overflow(queue) if reason == TOO_LONG else reason
        if (name := settings.dead_letter_exchange) is not None:
            state = context.journal.state
            state.last_serial += 1
            letter = as_dead_letter(message, queue.name, reason, state.last_serial, context.clock.wall())
            context.trace.note_message(trace_log.DEAD_LETTERED, vhost.name, message, queue=queue.name, exchange=name)
            if settings.at_least_once:
                self._send_or_hold(queue, letter, keep)
                return
            if (exchange := vhost.exchanges.get(name)) is not None:
                letter = addressed(letter, settings)
                outcome = vhost.pipeline.publish_dead_letter(exchange, letter, keep, False, queues_in_cycle(letter))
                if outcome in (ROUTED, PublishResult.DUPLICATE):
                    return
            cause = NOT_TAKEN
            context.trace.note_message(trace_log.DROPPED, vhost.name, message, queue=queue.name, reason=cause)
        queue.count_drop(cause)

    def _send_or_hold(self, queue: Queue, letter: Message, keep: bool) -> None:
        backlog, obstacle = self._backlogs.get(queue.name), None
        if backlog is None or backlog.may_be_overtaken():
            obstacle = send(self._vhost, letter, queue.settings, keep, False)
            if obstacle is None:
                return
        if backlog is None:
            self._vhost.set_queue(backlog_name(queue.name), _holding(queue.settings))
        self._backlogs[queue.name].hold(letter, obstacle)


def _holding(source: QueueSettings) -> QueueSettings:
    """It has the address itself, so its letters go on also after their queue has expired or been pruned."""
    return QueueSettings(
        keep_all=True, dead_letter_exchange=source.dead_letter_exchange, dead_letter_key=source.dead_letter_key
    )


def _cause_of_overflow(queue: Queue) -> str:
    """A subscriber has not asked for the bounds that the site sets on its queue."""
    if queue.name.startswith(MQTT_QUEUES):
        return "session backlog full"
    return "slow subscriber" if queue.name.startswith(STOMP_SUBSCRIPTIONS) and not queue.is_durable else TOO_LONG
