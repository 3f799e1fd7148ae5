"""The core's public surface: the broker, its sessions, the handles that they give out, and those handles' options.

An adapter imports only this and `broker.model`. The gateway may also read `broker.inspect` and open stores.
"""

from broker.broker import Broker
from broker.inspect.trace_query import Tracer, TraceScope
from broker.queues.delivered import IN_ITS_STREAM, LOST_IN_RESTORE, DeliveredLog, Owed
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
from broker.routing.retained_comparison import Offer
from broker.routing.retained_copies import RetainedCopy
from broker.routing.retained_search import RetainedSearch
from broker.runtime.alarms import Alarms
from broker.runtime.in_flight import InFlightShare
from broker.runtime.output_room import LARGE_BODY, OutputRoom, SharedBody
from broker.runtime.token_bucket import TokenBucket
from broker.runtime.turnstile import Turnstile
from broker.session.admin_session import AdminSession
from broker.session.federation import Arrivals, Departures
from broker.session.link_session import Depth, LinkSession
from broker.session.login import Login, Peer
from broker.session.parking import Parking, ParkingResult, ReplayLink, ReplayOptions, Selection
from broker.session.session import Session
from broker.session.streams import Streams, StreamSubscription
from broker.store.dedup import DedupWindow, Seen
from broker.store.dedup_reader import READING_IDS, first_obstacle
from broker.store.pages import Entry
from broker.store.runs import MOST_RUNS
from broker.store.scratch import Scratch
from broker.streams.consumers.consumer import ConsumerGroup
from broker.streams.consumers.cursor import BATCH
from broker.streams.consumers.member import GroupDelivery
from broker.streams.consumers.model import MAX_IN_FLIGHT, NEVER, Acks, ConsumerSettings
from broker.streams.link_cursors import LinkCursor
from broker.streams.search import KeyFilter
from broker.streams.stream import Stream
