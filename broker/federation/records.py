"""What the store keeps of a feed."""

from typing import Final

from msgspec import Struct

from broker.model.settings import Federating

FEED_RECORD: Final = "feed"
WANT_RECORD: Final = "want"


class DownstreamRecord(Struct):
    exchange: str
    terms: Federating
    peer: str = ""  # the receiving site, once it has been reached
