"""A webhook as a link's destination: one POST for each message, and what each answer means."""

import asyncio
import base64
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Final

import aiohttp
from msgspec.structs import replace
from yarl import URL

from adapters.http.convert import to_delivery
from adapters.http.header_names import PREFIX, to_lines
from adapters.http.remote.descriptor import WebhookEndOptions, WebhookOptions
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import (
    Delivery,
    Destination,
    DestinationInfo,
    DestinationListener,
    EndLocation,
    LinkError,
    Nack,
    NackReason,
    PoisonSuspected,
    Source,
    as_link_error,
)
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.transport.client import Failover, Goodbyes, cause_of, open_transport, tls_context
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
_LOGIN_ADVICE: Final = "check the remote's login and `headers`"
_CHUNK_BYTES: Final = 64 << 10
# An answer's body is read only so that its connection can serve the next request.
_ANSWER_BYTES: Final = 64 << 10
_ANSWER_SECONDS: Final = 1.0


def _target_of(url: RemoteUrl, address: bytes = b"") -> URL:
    """The address continues the URL's path, and its query follows the URL's. Both are already percent-encoded."""
    base, _, base_query = url.path.partition("?")
    more, _, more_query = address.decode().partition("?")
    path = base.removesuffix("/") + more if more else base or "/"
    query = "&".join(filter(None, (base_query, more_query)))
    return URL(f"{url.scheme}://{url.address}{path}{'?' if query else ''}{query}", encoded=True)


def _fixed_headers(url: RemoteUrl, configured: Mapping[str, str]) -> dict[str, str]:
    headers = dict(configured)
    if url.user is not None:
        headers["Authorization"] = "Basic " + base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
    if "user-agent" not in map(str.lower, headers):
        headers["User-Agent"] = "crossdock"
    return headers


def _headers_of(message: Message, overridden: Collection[str] = ()) -> list[tuple[str, str]]:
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


def _describe(status: int) -> str:
    """Nothing that the webhook wrote is shown, since an error page often repeats the path with its token."""
    return f"HTTP {status} {responses.get(status, '')}".rstrip()


def _is_too_large(status: int, retry_after: str, delivery: Delivery) -> bool:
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
        cause = f"{url}: {_describe(status)}"
        error: LinkError
        if 300 <= status < 400:
            error = LinkError(f"{cause}; redirects are not followed, so give the remote its final URL")
        elif status in (401, 403):
            error = LinkError(f"{cause}; {_LOGIN_ADVICE}")
        elif self._may_be_the_message(status, bool(retry_after), delivery.serial, path_varies):
            head = sum([len(name) + len(value.encode()) for name, value in _headers_of(delivery.message)])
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


class WebhookDestination(Destination):
    """Posts messages, up to `parallel` at a time, and counts each as taken at a 2xx."""

    _listener: DestinationListener
    _url: RemoteUrl
    _session: aiohttp.ClientSession

    def __init__(
        self, remote: Remote, spec: DestinationSpec, failover: Failover, statuses: StatusPolicy, goodbyes: Goodbyes
    ) -> None:
        self._remote = remote
        self._spec = spec
        self._failover = failover
        self._statuses = statuses
        self._goodbyes = goodbyes
        self._overridden = {name.lower() for name in WebhookOptions.of(remote).headers}
        self._parallel = WebhookEndOptions.of(spec).parallel
        self._waiting: deque[Delivery] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._failures: list[LinkError] = []
        self._is_open = False

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._url, tls = await self._failover.first_working(self._probe)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=self._parallel, ssl=tls or True),
            headers=_fixed_headers(self._url, WebhookOptions.of(self._remote).headers),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=_ANSWER_BYTES,
            max_field_size=_ANSWER_BYTES,
        )
        self._listener, self._is_open = listener, True
        return DestinationInfo(EndLocation(self._remote.name, self._url.vhost, None), at_once=self._parallel)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self._is_open or self._failures:
            return
        self._waiting.extend(deliveries)
        for _ in range(min(len(self._waiting), self._parallel - len(self._workers))):
            self._workers.add(asyncio.create_task(self._work()))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            for worker in self._workers:
                worker.cancel()
            self._goodbyes.add(asyncio.create_task(self._session.close()))

    async def _probe(self, url: RemoteUrl) -> tuple[RemoteUrl, ssl.SSLContext | None]:
        """Connects and sends nothing, so that a link shows a wrong address or certificate before it has a message."""
        tls = tls_context(self._remote, url)
        (await open_transport(url, asyncio.Protocol(), tls)).close()
        return url, tls

    async def _work(self) -> None:
        try:
            while self._waiting and not self._failures:
                await self._deliver(self._waiting.popleft())
        except Exception as error:
            self._failures.append(as_link_error(error, self._spec.link))
        self._workers.discard(asyncio.current_task())
        # Requests under way are heard out first, or each would be sent twice.
        if self._failures and not self._workers and self._is_open:
            worst = max(
                self._failures, key=lambda failure: (not isinstance(failure, PoisonSuspected), failure.retry_after)
            )
            if not isinstance(worst, PoisonSuspected):
                self._failover.put_last(self._url)
            self.close()
            self._listener.failed(worst)

    async def _deliver(self, delivery: Delivery) -> None:
        try:
            status, retry_after = await self._post(delivery)
        except TimeoutError:
            raise LinkError(f"{self._url}: no answer within {self._remote.timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise LinkError(f"{self._url}: {cause_of(error)}") from None
        except aiohttp.ClientResponseError:
            raise LinkError(f"{self._url}: the answer is not HTTP") from None
        except (aiohttp.ClientError, OSError) as error:
            if await self._still_answers():
                raise PoisonSuspected(
                    f"{self._url}: it closed the connection without an answer", delivery.serial
                ) from None
            raise LinkError(f"{self._url}: {cause_of(error)}") from None
        if _is_too_large(status, retry_after, delivery):
            self._listener.answered(
                [], [Nack(delivery.serial, NackReason.REFUSED, f"{self._url}: {_describe(status)}")]
            )
            return
        if not 200 <= status < 300:
            raise self._statuses.error_for(self._url, status, retry_after, delivery, self._spec.address_varies)
        self._statuses.taken(delivery.serial)
        self._listener.answered([delivery.serial])

    async def _post(self, delivery: Delivery) -> tuple[int, str]:
        """The status, and the value of Retry-After."""
        body, headers = delivery.message.body, _headers_of(delivery.message, self._overridden)
        async with asyncio.timeout(self._remote.timeout) as deadline:
            data: bytes | AsyncIterator[bytes] = body
            if len(body) > _CHUNK_BYTES:
                data = self._chunks(body, deadline)
                headers.append(("Content-Length", str(len(body))))
            target = _target_of(self._url, delivery.address)
            response = await self._session.post(target, data=data, headers=headers, allow_redirects=False)
        async with response:
            await _skip_body(response)
            return response.status, response.headers.get("Retry-After", "")

    async def _chunks(self, body: bytes, deadline: asyncio.Timeout) -> AsyncIterator[bytes]:
        """The timeout starts anew with each, so that a large message can cross a slow line."""
        for start in range(0, len(body), _CHUNK_BYTES):
            yield body[start : start + _CHUNK_BYTES]
            with suppress(RuntimeError):  # an early answer has ended the deadline
                deadline.reschedule(asyncio.get_running_loop().time() + self._remote.timeout)
            if self._is_open:
                self._listener.progressed()

    async def _still_answers(self) -> bool:
        """A proxy in front of a dead server closes on every message, and that must not park them one by one."""
        try:
            async with asyncio.timeout(self._remote.timeout):
                async with self._session.options(_target_of(self._url), allow_redirects=False):
                    return True
        except (aiohttp.ClientError, OSError):
            return False


async def _skip_body(response: aiohttp.ClientResponse) -> None:
    if response.content.is_eof():
        return
    with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            room = _ANSWER_BYTES
            while room > 0 and (chunk := await response.content.readany()):
                room -= len(chunk)


class HttpConnector:
    """Makes the destinations of all links to one webhook."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._remote = remote
        # What each link keeps from one attempt to the next. Its URLs take turns of their own: one path may fail alone.
        self._states = defaultdict[str, tuple[Failover, StatusPolicy]](lambda: (Failover(remote), StatusPolicy()))
        self._goodbyes = Goodbyes()

    def source(self, spec: SourceSpec) -> Source:
        raise TypeError("a webhook is no source")

    def destination(self, spec: DestinationSpec) -> WebhookDestination:
        return WebhookDestination(self._remote, spec, *self._states[spec.link], self._goodbyes)

    async def close(self) -> None:
        await self._goodbyes.wait()
