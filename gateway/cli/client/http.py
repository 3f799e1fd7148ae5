"""How a command finds a running site and talks to its HTTP listener."""

import base64
import json
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead, InvalidURL
from pathlib import Path
from typing import Annotated, Any, Final
from urllib.parse import quote, unquote, urlencode, urlsplit

import typer

from adapters.transport.client import client_context
from gateway.cli.options import option, with_option_groups
from gateway.cli.terminal import CommandError, Unreachable, plain_errors

ANSWER_SECONDS: Final = 45.0
UNREACHABLE: Final = 3  # the exit code
DEFAULT_FILE: Final = Path("routes.yaml")
_NOT_TLS: Final = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # by the version of OpenSSL

Query = Mapping[str, object]


def path_to(kind: str, name: str) -> str:
    """Such as `/v1/queues/NAME`. Only a topic keeps its slashes."""
    return f"/v1/{kind}/{quote(os.fsencode(name), safe='/' if kind == 'topics' else '')}"


@dataclass(frozen=True)
class HttpClient:
    """Makes a command's requests to one site, and words their failures."""

    url: str  # without a login
    login: bytes = field(repr=False)
    vhost: str | None
    tls: ssl.SSLContext | None = None

    def post(self, path: str, query: Query, body: bytes = b"", wait: float = 0) -> Any:
        with closing(self.connect(ANSWER_SECONDS + wait)) as connection, self.talking():
            answer = _object_in(self.request(connection, "POST", path, query, body).read())
        if answer is None:
            raise self.stranger("JSON")
        return answer

    def connect(self, timeout: float) -> HTTPConnection:
        url = urlsplit(self.url)
        try:
            if self.tls is None:
                connection = HTTPConnection(url.netloc, timeout=timeout)
            else:
                connection = HTTPSConnection(url.netloc, timeout=timeout, context=self.tls)
            connection.connect()
        except ssl.SSLError as error:
            raise self._tls_failure(error) from None
        except (OSError, UnicodeError, InvalidURL) as error:
            cause = getattr(error, "strerror", None) or error
            raise Unreachable(f"cannot reach a site at {self.url}: {cause}; is `crossdock run` running?") from None
        return connection

    def request(
        self, connection: HTTPConnection, method: str, path: str, query: Query, body: bytes = b"", is_json: bool = False
    ) -> HTTPResponse:
        given = {name: value for name, value in {"vhost": self.vhost, **query}.items() if value is not None}
        target = quote(urlsplit(self.url).path, safe="/%") + path + "?" + urlencode(given, errors="surrogateescape")
        headers = {"Authorization": "Basic " + base64.b64encode(self.login).decode()} if self.login else {}
        if is_json:
            headers["Content-Type"] = "application/json"
        connection.request(method, target, body or None, headers)
        try:
            response = connection.getresponse()
        except ConnectionError:
            cause = "the site has stopped, or that is not its `http` listener"
            raise Unreachable(f"{self.url} closed the connection without an answer; {cause}") from None
        if 200 <= response.status < 300:
            return response
        answer = _object_in(response.read())
        if answer is None or "error" not in answer:
            raise self.stranger(f"a reason for the status {response.status}")
        hint = self._login_hint() if response.status == 401 else ""
        raise CommandError(f"{answer['error']}{hint}", answer, response.status)

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Unreachable(f"the site at {self.url} did not answer in time") from None
        except (OSError, IncompleteRead) as error:
            if isinstance(error, ssl.SSLError) and "ALERT" in (error.reason or ""):
                raise self._tls_failure(error) from None
            raise Unreachable(f"lost the connection to the site at {self.url}") from None
        except HTTPException:
            raise self.stranger("HTTP") from None

    def _login_hint(self) -> str:
        if self.login and not self.login.partition(b":")[2]:
            return "; no password was found for this --user, so set CROSSDOCK_PASSWORD"
        return "; give --user NAME, with the password in CROSSDOCK_PASSWORD"

    def _tls_failure(self, error: ssl.SSLError) -> CommandError:
        if isinstance(error, ssl.SSLCertVerificationError):
            return CommandError(f"the certificate of {self.url} is not trusted: {error.verify_message}; see --tls-ca")
        cause = (error.reason or "the connection was lost").lower().replace("_", " ")
        hint = "; see --tls-cert" if "alert" in cause else ""
        if error.reason in _NOT_TLS:
            hint = "; if that listener has no `tls`, write http://"
        return CommandError(f"TLS with {self.url} failed: {cause}{hint}")

    def stranger(self, lacking: str) -> CommandError:
        return CommandError(f"{self.url} did not answer with {lacking}; is it a site's `http` listener?")


def _pem_file(name: str, help: str) -> Any:
    return typer.Option(
        f"--tls-{name}", envvar=f"CROSSDOCK_TLS_{name.upper()}", metavar="FILE", dir_okay=False, exists=True, help=help
    )


@dataclass
class SiteLocator:
    """Finds a site by the options that name it and a login."""

    url: Annotated[str | None, option("--url URL", "The site, as http[s]://HOST:PORT.", envvar="CROSSDOCK_URL")] = None
    routes: Annotated[Path | None, option("--routes FILE", "Find the site from this file, not routes.yaml.")] = None
    user: Annotated[
        str | None,
        option(
            "--user -u NAME[:PASSWORD]",
            "Without a password here, it comes from CROSSDOCK_PASSWORD or the route file.",
            envvar="CROSSDOCK_USER",
        ),
    ] = None
    tls_ca: Annotated[Path | None, _pem_file("ca", "The authority that signed the site's certificate.")] = None
    tls_cert: Annotated[Path | None, _pem_file("cert", "A client certificate.")] = None
    tls_key: Annotated[Path | None, _pem_file("key", "Its key, if that is in another file.")] = None

    def find(self, vhost: str | None = None, *, for_admin: bool = False) -> HttpClient:
        """`routes` goes before `url`, which may only have come from the environment."""
        url, routes, user = self.url, self.routes, self.user
        passwords: Mapping[str, str] = {}
        own_certificate, served = None, ""
        if routes is not None or not url:
            from gateway.cli.client.site_address import find_in_routes

            if routes is None and not os.path.lexists(DEFAULT_FILE):
                hint = "name the site with --url http://HOST:PORT or --routes FILE"
                raise CommandError(f"there is no routes.yaml here; {hint}")
            (url, certificate, served), passwords, default_user = find_in_routes(routes or DEFAULT_FILE, for_admin)
            user, own_certificate = user or default_user, Path(certificate) if certificate else None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable:
            raise CommandError("the URL must look like http://HOST:PORT")
        if (parts.hostname or "").isdigit():  # the resolver would take it for an IPv4 address, and send the login there
            raise CommandError(f"the URL needs a host before its port, as in http://127.0.0.1:{parts.hostname}")
        name, has_password, password = (user or "").partition(":")
        if not user and parts.username:
            name, password = unquote(parts.username), unquote(parts.password or "")
        if not password and not has_password:
            password = os.environ.get("CROSSDOCK_PASSWORD") or passwords.get(name, "")
        address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        context = self._tls_context(own_certificate, served) if parts.scheme == "https" else None
        return HttpClient(address, os.fsencode(f"{name}:{password}") if name else b"", vhost, context)

    def _tls_context(self, own_certificate: Path | None, served: str) -> ssl.SSLContext:
        if self.tls_key and not self.tls_cert:
            raise CommandError("--tls-key needs --tls-cert")
        try:
            if own_certificate is None or self.tls_ca:
                context = client_context(self.tls_ca)
            else:
                from gateway.listeners.run_file import first_certificate

                # The file gives an address, not the site's public name, so trust that one certificate under any name.
                context = client_context(pem=served or first_certificate(own_certificate) or "none")
                context.check_hostname = False
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except (ssl.SSLError, TypeError):
            given = ", ".join(
                str(file) for file in (self.tls_ca or own_certificate, self.tls_cert, self.tls_key) if file
            )
            raise CommandError(f"cannot use these as certificates and their key, in PEM form: {given}") from None
        return context


class AdminClient(SiteLocator):
    """Makes JSON requests to a site's admin listener, which it looks for at the first request."""

    patience = ANSWER_SECONDS  # seconds for an answer

    def prefer(self, file: Path) -> None:
        """Find the site by this route file, unless the user has named it in another way."""
        if not self.url and self.routes is None and not DEFAULT_FILE.exists():
            self.routes = file

    @cached_property
    def client(self) -> HttpClient:
        return self.find(for_admin=True)

    def look_again(self) -> None:
        """A site that restarts may come back on another port. While it cannot be found, the old one stands."""
        known = self.client
        del self.client
        try:
            _ = self.client
        except CommandError:
            self.client = known

    def get(self, path: str, query: Query | None = None, wait: float = 0) -> Any:
        return self._call("GET", path, None, query, wait)

    def post(self, path: str, body: object = None, wait: float = 0) -> Any:
        return self._call("POST", path, body, None, wait)

    def _call(self, method: str, path: str, body: object, query: Query | None, wait: float) -> Any:
        """Bytes are sent as they are, and any other body as JSON."""
        client, is_raw = self.client, body is None or isinstance(body, bytes)
        content = body if isinstance(body, bytes) else b"" if is_raw else json.dumps(body).encode()
        with closing(client.connect(self.patience + wait)) as connection, client.talking():
            answer = client.request(connection, method, path, query or {}, content, not is_raw).read()
        try:
            return json.loads(answer) if answer else None
        except ValueError:
            raise client.stranger("JSON") from None


def admin_command(command: Callable[..., None]) -> Callable[..., None]:
    """One that takes an `AdminClient`, and has an exit code of its own for a site that cannot be reached."""
    return with_option_groups(plain_errors(unreachable_code=UNREACHABLE)(command))


def _object_in(body: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(body)
    except ValueError:
        return None
    return found if isinstance(found, dict) else None
