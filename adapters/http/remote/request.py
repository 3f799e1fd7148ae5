"""A message as a webhook's request, and what the webhook's answer means."""

import base64
import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Final

from msgspec.structs import replace
from yarl import URL

from adapters.http.convert import to_delivery
from adapters.http.header_names import PREFIX, to_lines
from adapters.link.contract import Delivery, LinkError, PoisonSuspected
from adapters.link.specs import RemoteUrl
from adapters.transport.text import id_text
from broker.model.message import Message

# These speak of the login, the connection, the endpoint or the moment, whatever the message is.
_NOT_THE_MESSAGE: Final = frozenset(
    {401, 402, 403, 405, 406, 407, 408, 411, 417, 421, 423, 424, 425, 426, 428, 429, 499}
)
_OF_THE_PATH: Final = (404, 410)
_CONFLICT: Final = 409
# A conflict passes once the endpoint has finished an earlier try. But some answer so to a repeat for ever.
_CONFLICT_SECONDS: Final = 300.0
_MOST_CONFLICTS: Final = 10_000
_LARGE_BODY: Final = 100_000  # the smallest limit that common servers have by default
# Common servers refuse a request whose head is larger, and not all of them say why.
_LARGE_HEAD: Final = 8_000
_PHRASES: Final = {status.value: status.phrase for status in HTTPStatus}
_LOGIN_ADVICE: Final = "check the remote's login and `headers`"


def target_of(url: RemoteUrl, address: bytes = b"") -> URL:
    """The address continues the URL's path, and its query follows the URL's. Both are already percent-encoded."""
    base, _, base_query = url.path.partition("?")
    more, _, more_query = address.decode().partition("?")
    path = base.removesuffix("/") + more if more else base or "/"
    query = "&".join(filter(None, (base_query, more_query)))
    return URL(f"{url.scheme}://{url.address}{path}{'?' if query else ''}{query}", encoded=True)


def fixed_headers(url: RemoteUrl, configured: Mapping[str, str]) -> dict[str, str]:
    headers = dict(configured)
    if url.user is not None:
        headers["Authorization"] = "Basic " + base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
    if "user-agent" not in map(str.lower, headers):
        headers["User-Agent"] = "crossdock"
    return headers


def headers_of(message: Message, overridden: Collection[str] = ()) -> list[tuple[str, str]]:
    """As the HTTP adapter reads them, so that a webhook may be another site. `overridden` are in lower case."""
    delivery = to_delivery(replace(message, body=b""))
    known = {
        "Idempotency-Key": delivery.id,
        "Routing-Key": id_text(message.key),
        "Content-Type": _value(delivery.content_type),
        "Content-Encoding": _value(delivery.content_encoding),
        "Correlation-Id": delivery.correlation_id,
        "Reply-To": _value(delivery.reply_to),
        "Expiration": None if delivery.expiration is None else str(delivery.expiration),
    }
    own = {name: value for name, value in delivery.headers.items() if (PREFIX + name).lower() not in overridden}
    lines = [(name, value) for name, value in known.items() if value] + to_lines(own)
    return [(name, value) for name, value in lines if name.lower() not in overridden]


def _value(text: str) -> str:
    return id_text(text.encode())


def describe(status: int) -> str:
    """Nothing that the webhook wrote is shown, since an error page often repeats the path with its token."""
    return f"HTTP {status} {_PHRASES.get(status, '')}".rstrip()


def is_too_large(status: int, retry_after: str, delivery: Delivery) -> bool:
    """This answer is believed at once. A few such messages fill a link's window, so that no other could be tried."""
    return status == 413 and not retry_after and len(delivery.message.body) > _LARGE_BODY


class StatusPolicy:
    """Tells of each answer other than 2xx whether it may be about the message. One serves all attempts of a link.

    None of them parks a message by itself, since a wrong deployment can give any of them to every message.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._conflicts: dict[int, float] = {}  # by serial, when a message that gets 409 first did

    def taken(self, serial: int) -> None:
        self._conflicts.pop(serial, None)

    def error_for(
        self, url: RemoteUrl, status: int, retry_after: str, delivery: Delivery, path_varies: bool
    ) -> LinkError:
        cause = f"{url}: {describe(status)}"
        error: LinkError
        if 300 <= status < 400:
            error = LinkError(f"{cause}; redirects are not followed, so give the remote its final URL")
        elif status in (401, 403):
            error = LinkError(f"{cause}; {_LOGIN_ADVICE}")
        elif self._may_be_the_message(status, bool(retry_after), delivery.serial, path_varies):
            head = sum([len(name) + len(value.encode()) for name, value in headers_of(delivery.message)])
            if head > _LARGE_HEAD and status in (400, 413, 431):
                cause += f"; the message's headers take {head} bytes, which may be more than it allows"
            error = PoisonSuspected(cause, delivery.serial, is_refusal=status != 500)
        else:
            error = LinkError(cause)
        error.retry_after = _seconds(retry_after.strip())
        return error

    def _may_be_the_message(self, status: int, has_retry_after: bool, serial: int, path_varies: bool) -> bool:
        if status == _CONFLICT:
            now = self._clock()
            if len(self._conflicts) > _MOST_CONFLICTS:  # those of parked messages are never taken
                del self._conflicts[next(iter(self._conflicts))]
            return now - self._conflicts.setdefault(serial, now) >= _CONFLICT_SECONDS
        if status in _OF_THE_PATH:
            return path_varies
        if status == 413:
            return not has_retry_after
        return 400 <= status <= 500 and status not in _NOT_THE_MESSAGE


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.isdecimal():
        return float(retry_after)
    try:
        moment = parsedate_to_datetime(retry_after)
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0
