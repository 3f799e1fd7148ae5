"""What the operator's commands share: their options, and JSON requests to the site's admin listener."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote

from gateway.cli.client.http import ANSWER_SECONDS, DEFAULT_FILE, HttpClient, TlsFiles, find_site
from gateway.cli.options import RoutesFile, TlsCa, TlsCert, TlsKey, Url, User
from gateway.cli.terminal import CommandError, plain_errors

UNREACHABLE: Final = 3
_OPTIONS: Final = {
    "url": Url,
    "routes": RoutesFile,
    "user": User,
    "tls_ca": TlsCa,
    "tls_cert": TlsCert,
    "tls_key": TlsKey,
}

Query = Mapping[str, object]


@dataclass
class AdminClient:
    """Makes JSON requests to a site's admin listener, which it looks for at the first request."""

    url: str | None
    routes: Path | None
    user: str | None
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    patience: float = ANSWER_SECONDS  # seconds for an answer

    def prefer(self, file: Path) -> None:
        """Find the site by this route file, unless the user has named it in another way."""
        if not self.url and self.routes is None and not DEFAULT_FILE.exists():
            self.routes = file

    @cached_property
    def client(self) -> HttpClient:
        tls = TlsFiles(self.tls_ca, self.tls_cert, self.tls_key)
        return find_site(self.url, self.routes, self.user, None, tls, for_admin=True)

    def look_again(self) -> None:
        """A site that restarts may come back on another port. While it cannot be found, the old one stands."""
        known = self.client
        del self.client
        try:
            _ = self.client
        except CommandError:
            self.client = known

    def get(self, path: str, query: Query | None = None, wait: float = 0) -> Any:
        return self.call("GET", path, None, query, wait)

    def post(self, path: str, body: object = None, query: Query | None = None, wait: float = 0) -> Any:
        return self.call("POST", path, body, query, wait)

    def call(self, method: str, path: str, body: object = None, query: Query | None = None, wait: float = 0) -> Any:
        """Bytes are sent as they are, and any other body as JSON."""
        client, is_raw = self.client, body is None or isinstance(body, bytes)
        content = body if isinstance(body, bytes) else b"" if is_raw else json.dumps(body).encode()
        headers = {} if is_raw else {"Content-Type": "application/json"}
        with closing(client.connect(self.patience + wait)) as connection, client.talking():
            answer = client.request(connection, method, path, query or {}, content, headers).read()
        try:
            return json.loads(answer) if answer else None
        except ValueError:
            raise client.stranger("JSON") from None


def admin_command(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that name a site and a login. They reach the command as its first argument, an `AdminClient`."""

    @wraps(command)
    def with_site(**given: Any) -> None:
        site = AdminClient(**{name: given.pop(name) for name in _OPTIONS})
        with plain_errors(unreachable_code=UNREACHABLE):
            command(site, **given)

    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    # Typer reads both.
    with_site.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    with_site.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return with_site


def segment(name: str) -> str:
    """A name as one part of a URL's path."""
    return quote(os.fsencode(name), safe="")
