"""The bounds of links' buffers."""

from typing import Final

from msgspec.structs import replace

from broker.definitions import QueueSettings

NO_BOUND: Final = -1  # a value of `link_max_bytes`
# Stores without `link_max_bytes` hold this bound for each buffer for which nobody had set one.
_FORMER_DEFAULT: Final = 1 << 30


def within_limit(settings: QueueSettings, limit: int | None) -> QueueSettings:
    """For a buffer that is kept for another site: the lower of its link's bound and this site's, if either is set."""
    asked = settings.link_max_bytes
    if asked is None:
        if not settings.keep_all or settings.max_bytes is None:  # no such buffer
            return settings
        asked = NO_BOUND if settings.max_bytes == _FORMER_DEFAULT else settings.max_bytes
    bounds = [bound for bound in (asked, limit) if bound is not None and bound != NO_BOUND]
    return replace(settings, max_bytes=min(bounds, default=None), link_max_bytes=asked)
