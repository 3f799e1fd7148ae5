"""The route file's keys for a webhook and its ends. Both its descriptor and its connector read them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from adapters.link.keys import Form, Number, Options, key

_MOST_PARALLEL: Final = 256


@dataclass(frozen=True)
class WebhookOptions(Options):
    headers: Mapping[str, str] = key(Form.HTTP_HEADERS, "HTTP headers of each request.")


@dataclass(frozen=True)
class WebhookEndOptions(Options):
    path: str = key(Form.PATH_TEMPLATE, "A [template](route-file.md#templates) that is added to the URL.", "")
    parallel: int = key(
        Number(_MOST_PARALLEL), f"Requests at a time, at most {_MOST_PARALLEL}. More than 1 gives up the order.", 1
    )
