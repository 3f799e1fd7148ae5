"""How much of the record one asker may see."""

from typing import Final

from msgspec import Struct

from broker.access.authorizer import Authorizer
from broker.model.errors import Refused
from broker.model.identity import Right
from broker.model.message import Message
from broker.model.names import STOMP_SUBSCRIPTIONS

_NAMED_FOR_CLIENTS: Final = ("amq.mqtt", STOMP_SUBSCRIPTIONS)


class TraceScope(Struct, frozen=True):
    vhosts: frozenset[str] | None = None  # None is all of them
    is_monitor: bool = True  # it may learn who the consumers are
    authorizer: Authorizer | None = None  # of a linked site whose user has grants

    def has_vhost(self, vhost: str) -> bool:
        return self.vhosts is None or vhost in self.vhosts

    def has_site(self, site: str) -> bool:
        return self.authorizer is None or site == self.authorizer.client

    def has_message(self, exchange: str, key: bytes, sites: tuple[str, str]) -> bool:
        """`sites` are where it was published, and where it last was."""
        authorizer = self.authorizer
        return (
            authorizer is None
            or authorizer.client in sites
            or authorizer.may_hear(exchange, Message(exchange, key, b""))
        )

    def has_queue(self, queue: str, has_message: bool) -> bool:
        """One that it may only fill shows what became of its own messages."""
        if self.authorizer is not None:
            try:
                self.authorizer.check_queue(None if has_message else Right.READ, queue)
            except Refused:
                return False
        return True

    def shown(self, queue: str) -> str:
        hidden = () if self.is_monitor else _NAMED_FOR_CLIENTS
        return next((f"{prefix}..." for prefix in hidden if queue.startswith(prefix)), queue)
