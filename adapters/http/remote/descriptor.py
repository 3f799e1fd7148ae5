"""A webhook as a kind of remote."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from adapters.link.descriptor import Fault, Guarantee, RemoteKind, Routing, UrlPath, UrlScheme, Written
from adapters.link.keys import Options, ValueType, WholeNumber, key
from adapters.link.specs import Remote

_MOST_PARALLEL: Final = 256


@dataclass(frozen=True)
class WebhookOptions(Options):
    headers: Mapping[str, str] = key(ValueType.HTTP_HEADERS, "HTTP headers of each request.")


@dataclass(frozen=True)
class WebhookEndOptions(Options):
    path: str = key(ValueType.PATH_TEMPLATE, "A [template](route-file.md#templates) that is added to the URL.", "")
    parallel: int = key(
        WholeNumber(_MOST_PARALLEL),
        f"Requests at a time, from 1 to {_MOST_PARALLEL}. More than 1 gives up the order.",
        1,
    )


class WebhookKind(RemoteKind):
    name = "http"
    label = "HTTP"
    noun = "a webhook"
    title = "Webhook"
    guarantees = (Guarantee("Webhook", "", "At least once"),)
    schemes = (UrlScheme("http", 80, "https", 443),)
    url_path = UrlPath.RESOURCE
    routing = Routing.ADDRESSES
    source_keys = destination_keys = ()
    remote_options = WebhookOptions
    destination_options = WebhookEndOptions
    why_no_source = "a webhook cannot be a source; let its callers post to this site's `http` listener"
    nameless_end = "webhook"
    connector = "adapters.http.remote.destination:HttpConnector"

    def check_remote(self, remote: Remote, written: Written) -> Iterator[Fault]:
        users = [url.user for url in remote.urls if url.user]
        if any(":" in user for user in users):
            cause = "HTTP cannot log in a user whose name holds a `:`; use `headers` for a token"
            yield Fault(cause, "url", at_value=True)
        for name in WebhookOptions.of(remote).headers if users else ():
            if name.lower() == "authorization":
                cause = "the remote's `user` and `password` are sent in this header; give one of them"
                yield Fault(cause, "headers", entry=name)
