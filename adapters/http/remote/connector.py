"""A webhook as a link's destination: one POST for each message."""

import asyncio
import ssl
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

import aiohttp

from adapters.http.remote.request import Verdicts, describe, fixed_headers, headers_of, is_too_large, target_of
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import (
    Delivery,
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
from adapters.transport.client import Failover, cause_of, tls_context

_CHUNK_BYTES: Final = 64 << 10
# An answer's body is read only so that its connection can serve the next request.
_ANSWER_BYTES: Final = 64 << 10
_ANSWER_SECONDS: Final = 1.0


class HttpConnector:
    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._remote = remote
        self._failovers: dict[str, _Urls] = {}
        self._verdicts: defaultdict[str, Verdicts] = defaultdict(Verdicts)
        self._closing: set[asyncio.Task[None]] = set()

    def source(self, spec: SourceSpec) -> Source:
        raise TypeError("a webhook is no source")

    def destination(self, spec: DestinationSpec) -> "WebhookDestination":
        # One path may fail where another works, so each link finds its own way.
        urls = self._failovers.setdefault(spec.link, _Urls(self._remote))
        return WebhookDestination(self._remote, spec, urls, self._verdicts[spec.link], self._closing)

    async def close(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=1)


class _Urls:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._failover = Failover(remote)

    async def first_listening(self) -> tuple[RemoteUrl, ssl.SSLContext | None]:
        """Connects and sends nothing, so that a link shows a wrong address or certificate before it has a message."""

        async def knock(url: RemoteUrl) -> tuple[RemoteUrl, ssl.SSLContext | None]:
            tls = tls_context(self._remote, url)
            transport, _ = await asyncio.get_running_loop().create_connection(
                asyncio.Protocol, url.host, url.port, ssl=tls
            )
            transport.close()
            return url, tls

        return await self._failover.first_working(knock)

    def put_last(self, url: RemoteUrl) -> None:
        urls = self._remote.urls
        after = urls.index(url) + 1
        self._failover = Failover(replace(self._remote, urls=urls[after:] + urls[:after]))


class WebhookDestination:
    _listener: DestinationListener
    _url: RemoteUrl
    _session: aiohttp.ClientSession

    def __init__(
        self, remote: Remote, spec: DestinationSpec, urls: _Urls, verdicts: Verdicts, closing: set[asyncio.Task[None]]
    ) -> None:
        self._remote = remote
        self._spec = spec
        self._urls = urls
        self._verdicts = verdicts
        self._closing = closing
        self._overridden = {name.lower() for name in remote.headers}
        self._waiting: deque[Delivery] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._working = 0
        self._failures: list[LinkError] = []
        self._is_open = False

    async def open(self, listener: DestinationListener, store: str, unsettled: list[int]) -> DestinationInfo:
        self._url, tls = await self._urls.first_listening()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=self._spec.parallel, ssl=tls or True),
            headers=fixed_headers(self._url, self._remote.headers),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=_ANSWER_BYTES,
            max_field_size=_ANSWER_BYTES,
        )
        self._listener, self._is_open = listener, True
        return DestinationInfo(EndLocation(self._remote.name, self._url.vhost, None), at_once=self._spec.parallel)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self._is_open or self._failures:
            return
        self._waiting.extend(deliveries)
        for _ in range(min(len(self._waiting), self._spec.parallel - self._working)):
            self._working += 1
            _start(self._work(), self._workers)

    def forget(self, serials: list[int]) -> None:
        """It keeps no receipts."""

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            for worker in self._workers:
                worker.cancel()
            _start(self._session.close(), self._closing)

    async def _work(self) -> None:
        try:
            while self._waiting and not self._failures:
                await self._deliver(self._waiting.popleft())
        except Exception as error:
            self._failures.append(as_link_error(error, self._spec.link))
        self._working -= 1
        # Requests under way are heard out first, or each would be sent twice.
        if self._failures and not self._working and self._is_open:
            worst = max(
                self._failures, key=lambda failure: (not isinstance(failure, PoisonSuspected), failure.retry_after)
            )
            if not isinstance(worst, PoisonSuspected):
                self._urls.put_last(self._url)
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
            raise self._verdicts.setback(self._url, status, retry_after, delivery, self._spec.address_varies)
        self._verdicts.taken(delivery.serial)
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


def _start(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
