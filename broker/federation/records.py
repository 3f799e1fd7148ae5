"""What the store keeps of a downstream."""

from typing import Final

from msgspec import Struct, field

from broker.model.settings import Federating

DOWNSTREAM_RECORD: Final = "feed"
INTEREST_RECORD: Final = "want"


class DownstreamRecord(Struct):
    exchange: str
    options: Federating = field(name="terms")  # as it is stored
    peer: str = ""  # the receiving site, once it has been reached
