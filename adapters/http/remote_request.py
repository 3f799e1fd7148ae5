"""A message as a webhook's request, and what the webhook's answer means."""

import base64
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Final

from msgspec.structs import replace
from yarl import URL

from adapters.ends.contract import Suspect, WayDown
from adapters.ends.specs import RemoteUrl
from adapters.http.convert import to_delivery
from adapters.transport.ids import id_text
from broker.message import Message

_UNFIT_IN_NAME: Final = re.compile(rb"[^a-z0-9_.-]")
_WAY_DOWN: Final = (401, 403, 404, 408, 429)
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


def headers_of(message: Message) -> dict[str, str]:
    """As the HTTP adapter reads them, so that a webhook may be another site."""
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
    headers = {name: value for name, value in known.items() if value}
    for name, value in delivery.headers.items():
        spelt = _UNFIT_IN_NAME.sub(lambda found: b"%%%02X" % found[0][0], name.encode())
        headers[f"X-Header-{spelt.decode()}"] = _value(value)
    return headers


def _value(text: str) -> str:
    return id_text(text.encode())


def describe(status: int) -> str:
    """Nothing that the webhook wrote is shown, since an error page often repeats the path with its token."""
    return f"HTTP {status} {_PHRASES.get(status, '')}".rstrip()


def setback(url: RemoteUrl, status: int, retry_after: str, serial: int, path_varies: bool) -> WayDown | None:
    """For an answer other than 2xx. None if it refuses this message for good."""
    cause = f"{url}: {describe(status)}"
    error: WayDown
    if status == 500 or (status == 404 and path_varies):
        error = Suspect(cause, serial)
    elif 300 <= status < 400:
        error = WayDown(f"{cause}; redirects are not followed, so give the remote its final URL")
    elif status in (401, 403):
        error = WayDown(f"{cause}; {_LOGIN_ADVICE}")
    elif status in _WAY_DOWN or not 400 <= status < 500:
        error = WayDown(cause)
    else:
        return None
    error.retry_after = _seconds(retry_after.strip())
    return error


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.isdecimal():
        return float(retry_after)
    try:
        moment = parsedate_to_datetime(retry_after)
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0
