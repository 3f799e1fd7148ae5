"""The door into the core. With `broker.model`, this is all that an adapter may import of it."""

from broker.access.regex_permissions import Permission, RegexPermissions, TopicPermission, expanded, matcher
from broker.broker import Broker
from broker.inspect.trace_query import Tracer, TraceScope
from broker.queues.queue import Queue
from broker.queues.subscription import (
    ACK_TIMEOUT_MS,
    LAST_RESORT,
    UNLIMITED,
    CancelReason,
    ConsumeOptions,
    Outcome,
    SharedWindow,
    Subscription,
)
from broker.routing.exchange import Exchange, LiveSubscription
from broker.routing.publish import ROUTED, PublishResult
from broker.routing.vhost import Vhost, identity
from broker.runtime.in_flight import InFlightShare
from broker.runtime.token_bucket import TokenBucket
from broker.session.admin_session import AdminSession
from broker.session.declare import check_depth, check_not_default
from broker.session.federation import Arrivals, Departures
from broker.session.link_session import Depth, LinkSession
from broker.session.login import EXPIRED, Login, Peer, check_vhost
from broker.session.parking import Parking, ParkingResult, ReplayLink, ReplayOptions, Selection
from broker.session.partial_bindings import bind_granted, regrant, unbind_granted
from broker.session.session import Session
from broker.session.stream_consumers import ConsumerGroups
from broker.session.stream_subscription import StreamSubscription
from broker.session.streams import Streams
from broker.store.dedup import NEW, DedupWindow, Seen
from broker.store.pages import Entry
from broker.streams.consumers.consumer import ConsumerGroup
from broker.streams.consumers.cursor import BATCH
from broker.streams.consumers.model import MAX_IN_FLIGHT, NEVER, Acks, ConsumerSettings, GroupDelivery
from broker.streams.key_index import KeyFilter
from broker.streams.link_cursors import LinkCursor
from broker.streams.log import size_of
from broker.streams.stream import Stream

__all__ = [
    "ACK_TIMEOUT_MS",
    "BATCH",
    "EXPIRED",
    "LAST_RESORT",
    "MAX_IN_FLIGHT",
    "NEVER",
    "NEW",
    "ROUTED",
    "UNLIMITED",
    "Acks",
    "AdminSession",
    "Arrivals",
    "Broker",
    "CancelReason",
    "ConsumeOptions",
    "ConsumerGroup",
    "ConsumerGroups",
    "ConsumerSettings",
    "DedupWindow",
    "Departures",
    "Depth",
    "Entry",
    "Exchange",
    "GroupDelivery",
    "InFlightShare",
    "KeyFilter",
    "LinkCursor",
    "LinkSession",
    "LiveSubscription",
    "Login",
    "Outcome",
    "Parking",
    "ParkingResult",
    "Peer",
    "Permission",
    "PublishResult",
    "Queue",
    "RegexPermissions",
    "ReplayLink",
    "ReplayOptions",
    "Seen",
    "Selection",
    "Session",
    "SharedWindow",
    "Stream",
    "StreamSubscription",
    "Streams",
    "Subscription",
    "TokenBucket",
    "TopicPermission",
    "TraceScope",
    "Tracer",
    "Vhost",
    "bind_granted",
    "check_depth",
    "check_not_default",
    "check_vhost",
    "expanded",
    "identity",
    "matcher",
    "regrant",
    "size_of",
    "unbind_granted",
]
