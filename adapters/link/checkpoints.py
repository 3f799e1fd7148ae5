"""What the ends on another kind of broker may use of this site."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from adapters.link.specs import SourceSpec
from broker.api import Broker, LinkSession
from broker.model.drops import Drops

_KIND: Final = "link bookmark"


class Checkpoints:
    """Stores what a remote does not remember for us, such as a stream position. A change joins the next commit."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._all = broker.recall(_KIND)

    def get(self, name: str) -> bytes | None:
        return self._all.get(name.encode())

    def set(self, name: str, value: bytes | None) -> None:
        if value is None:
            self._all.pop(name.encode(), None)
        else:
            self._all[name.encode()] = value
        self._broker.remember(_KIND, name.encode(), lambda: value)


def _no_store(link: str) -> tuple[Broker, LinkSession]:
    raise LookupError(f"link {link!r} runs outside a site")


@dataclass(frozen=True, slots=True)
class LocalSite:
    """This site, as an end at another kind of broker sees it."""

    site: str
    drops: Drops
    checkpoints: Checkpoints
    # Every source in the route file, by its remote's name: a session that several links share must know them all.
    sources: Mapping[str, Sequence[SourceSpec]]
    # By a link's name, the broker and the site's session in that link's vhost: for a source that stores messages here.
    store_of: Callable[[str], tuple[Broker, LinkSession]] = _no_store
    # Called with a remote's name when a shared session has connected, so that all its sources open at once.
    connected: Callable[[str], None] = lambda remote: None
    # What a source may ask of its remote, and what it may hold beyond that. See `Backpressure`.
    source_bytes: Callable[[], int] = lambda: 16 << 20
    unasked_bytes: Callable[[], int] = lambda: 32 << 20
