"""A webhook as a link's destination: one POST for each message."""

import asyncio
import ssl
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Final

import aiohttp

from adapters.http.remote.descriptor import WebhookEndOptions, WebhookOptions
from adapters.http.remote.request import StatusPolicy, describe, fixed_headers, headers_of, is_too_large, target_of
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

_CHUNK_BYTES: Final = 64 << 10
# An answer's body is read only so that its connection can serve the next request.
_ANSWER_BYTES: Final = 64 << 10
_ANSWER_SECONDS: Final = 1.0


class ReconnectState:
    """What one link keeps from one attempt to the next. Its URLs take turns of their own: one path may fail alone."""

    def __init__(self, remote: Remote) -> None:
        self.failover = Failover(remote)
        self.statuses = StatusPolicy()


class WebhookDestination(Destination):
    """Posts messages, up to `parallel` at a time, and counts each as taken at a 2xx."""

    _listener: DestinationListener
    _url: RemoteUrl
    _session: aiohttp.ClientSession

    def __init__(self, remote: Remote, spec: DestinationSpec, state: ReconnectState, goodbyes: Goodbyes) -> None:
        self._remote = remote
        self._spec = spec
        self._failover = state.failover
        self._statuses = state.statuses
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
            headers=fixed_headers(self._url, WebhookOptions.of(self._remote).headers),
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
        if is_too_large(status, retry_after, delivery):
            self._listener.answered([], [Nack(delivery.serial, NackReason.REFUSED, f"{self._url}: {describe(status)}")])
            return
        if not 200 <= status < 300:
            raise self._statuses.error_for(self._url, status, retry_after, delivery, self._spec.address_varies)
        self._statuses.taken(delivery.serial)
        self._listener.answered([delivery.serial])

    async def _post(self, delivery: Delivery) -> tuple[int, str]:
        """The status, and the value of Retry-After."""
        body, headers = delivery.message.body, headers_of(delivery.message, self._overridden)
        async with asyncio.timeout(self._remote.timeout) as deadline:
            data: bytes | AsyncIterator[bytes] = body
            if len(body) > _CHUNK_BYTES:
                data = self._chunks(body, deadline)
                headers.append(("Content-Length", str(len(body))))
            target = target_of(self._url, delivery.address)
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
                async with self._session.options(target_of(self._url), allow_redirects=False):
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
        self._states: defaultdict[str, ReconnectState] = defaultdict(lambda: ReconnectState(remote))  # by link
        self._goodbyes = Goodbyes()

    def source(self, spec: SourceSpec) -> Source:
        raise TypeError("a webhook is no source")

    def destination(self, spec: DestinationSpec) -> WebhookDestination:
        return WebhookDestination(self._remote, spec, self._states[spec.link], self._goodbyes)

    async def close(self) -> None:
        await self._goodbyes.wait()
