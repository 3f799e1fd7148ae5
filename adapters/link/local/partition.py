"""The end at which a partitioned shovel sorts its messages into one buffer for each remote."""

from adapters.link.contract import DestinationInfo, DestinationListener, EndLocation
from adapters.link.local.queue import LocalDestination
from broker.api import PublishResult
from broker.model.message import Message


class PartitionDestination(LocalDestination):
    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._listener, self._is_open = listener, True
        return DestinationInfo(
            EndLocation(self._broker.site, self._session.vhost_name, None), self._session.max_message_size
        )

    def _obstacle(self, message: Message) -> str:
        assert self._spec.choose_queue is not None
        return self._session.obstacle_at(self._spec.choose_queue(message), True)

    def _publish_inbound(self, message: Message) -> PublishResult:
        assert self._spec.choose_queue is not None
        queue = self._spec.choose_queue(message)
        message.exchange, message.federation_header, message.version = "", None, None
        outcome = self._session.publish_inbound(message, queue)
        if outcome is PublishResult.REFUSED:
            self._name = f"buffer {queue!r}"
        return outcome
