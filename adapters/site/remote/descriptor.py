"""Another site as a kind of remote."""

from collections.abc import Mapping
from dataclasses import dataclass

from adapters.link.descriptor import RemoteKind, UrlScheme
from adapters.link.keys import Duration, Options, ValueType, key


@dataclass(frozen=True)
class SiteOptions(Options):
    headers: Mapping[str, str] = key(ValueType.HTTP_HEADERS, "HTTP headers of the request that opens the connection.")
    linger: float = key(Duration(3600), "How long a message may wait for others to travel with, at most 1h.", 0.0)


class SiteKind(RemoteKind):
    name = "crossdock"
    label = "site"
    noun = "another site"
    title = "Another site"
    schemes = (UrlScheme("crossdock", 15672, "crossdocks", 15672),)
    remote_options = SiteOptions
    can_federate = True
    is_site = True
