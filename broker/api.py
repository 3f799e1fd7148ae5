"""The door into the core. With `broker.model`, this is all that an adapter may import of it."""

from broker.broker import Broker
from broker.inspect.trace_query import Tracer, TraceScope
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
from broker.routing.exchange import LiveSubscription
from broker.routing.publish import ROUTED, PublishResult
from broker.runtime.in_flight import InFlightShare
from broker.runtime.token_bucket import TokenBucket
from broker.session.admin_session import AdminSession
from broker.session.federation import Arrivals, Departures
from broker.session.link_session import Depth, LinkSession
from broker.session.login import Login, Peer
from broker.session.parking import Parking, ParkingResult, ReplayLink, ReplayOptions, Selection
from broker.session.session import Session
from broker.session.stream_subscription import StreamSubscription
from broker.session.streams import Streams
from broker.store.dedup import DedupWindow, Seen
from broker.store.pages import Entry
from broker.streams.consumers.consumer import ConsumerGroup
from broker.streams.consumers.cursor import BATCH
from broker.streams.consumers.model import MAX_IN_FLIGHT, NEVER, Acks, ConsumerSettings, GroupDelivery
from broker.streams.key_index import KeyFilter
from broker.streams.link_cursors import LinkCursor
from broker.streams.stream import Stream

__all__ = [
    "ACK_TIMEOUT_MS",
    "BATCH",
    "LAST_RESORT",
    "MAX_IN_FLIGHT",
    "NEVER",
    "ROUTED",
    "UNLIMITED",
    "Acks",
    "AdminSession",
    "Arrivals",
    "Broker",
    "CancelReason",
    "ConsumeOptions",
    "ConsumerGroup",
    "ConsumerSettings",
    "DedupWindow",
    "Departures",
    "Depth",
    "Entry",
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
    "PublishResult",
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
    "TraceScope",
    "Tracer",
]
