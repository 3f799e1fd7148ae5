"""How a command finds a running site and talks to its HTTP listener."""

import base64
import http.client
import json
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

from adapters.transport.client import client_context
from gateway.cli.terminal import CommandError, Unreachable

ANSWER_SECONDS: Final = 45.0
DEFAULT_FILE: Final = Path("routes.yaml")
_NOT_TLS: Final = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # by the version of OpenSSL


def path_to(kind: str, name: str) -> str:
    return f"/v1/{kind}/{quote(os.fsencode(name), safe='/' if kind == 'topics' else '')}"


class TlsFiles(NamedTuple):
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


@dataclass(frozen=True)
class HttpClient:
    """Makes a command's requests to one site, and words their failures."""

    url: str  # without a login
    login: bytes = field(repr=False)
    vhost: str | None
    tls: ssl.SSLContext | None = None

    def post(self, path: str, query: Mapping[str, object], body: bytes = b"", wait: float = 0) -> Any:
        with closing(self.connect(ANSWER_SECONDS + wait)) as connection, self.talking():
            answer = _object_in(self.request(connection, "POST", path, query, body).read())
        if answer is None:
            raise self.stranger("JSON")
        return answer

    def connect(self, timeout: float) -> http.client.HTTPConnection:
        url = urlsplit(self.url)
        try:
            if self.tls is None:
                connection = http.client.HTTPConnection(url.netloc, timeout=timeout)
            else:
                connection = http.client.HTTPSConnection(url.netloc, timeout=timeout, context=self.tls)
            connection.connect()
        except ssl.SSLError as error:
            raise self._tls_failure(error) from None
        except (OSError, UnicodeError, http.client.InvalidURL) as error:
            cause = getattr(error, "strerror", None) or error
            raise Unreachable(f"cannot reach a site at {self.url}: {cause}; is `crossdock run` running?") from None
        return connection

    def request(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: bytes,
        headers: Mapping[str, str] | None = None,
    ) -> http.client.HTTPResponse:
        given = {name: value for name, value in {"vhost": self.vhost, **query}.items() if value is not None}
        target = quote(urlsplit(self.url).path, safe="/%") + path + "?" + urlencode(given, errors="surrogateescape")
        login = {"Authorization": "Basic " + base64.b64encode(self.login).decode()} if self.login else {}
        connection.request(method, target, body or None, {**login, **(headers or {})})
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
        except (OSError, http.client.IncompleteRead) as error:
            if isinstance(error, ssl.SSLError) and "ALERT" in (error.reason or ""):
                raise self._tls_failure(error) from None
            raise Unreachable(f"lost the connection to the site at {self.url}") from None
        except http.client.HTTPException:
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


def find_site(
    url: str | None, routes: Path | None, user: str | None, vhost: str | None, tls: TlsFiles, for_admin: bool = False
) -> HttpClient:
    """`routes` goes before `url`, which may only have come from the environment."""
    passwords: Mapping[str, str] = {}
    own_certificate, served = None, ""
    if routes is not None or not url:
        from gateway.cli.client.site_address import find_in_routes

        if routes is None and not os.path.lexists(DEFAULT_FILE):
            raise CommandError(
                "there is no routes.yaml here; name the site with --url http://HOST:PORT or --routes FILE"
            )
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
    context = _tls_context(tls, own_certificate, served) if parts.scheme == "https" else None
    return HttpClient(address, os.fsencode(f"{name}:{password}") if name else b"", vhost, context)


def _tls_context(files: TlsFiles, own_certificate: Path | None, served: str) -> ssl.SSLContext:
    if files.key and not files.cert:
        raise CommandError("--tls-key needs --tls-cert")
    try:
        if own_certificate is None or files.ca:
            context = client_context(files.ca)
        else:
            from gateway.listeners.run_file import first_certificate

            # The file gives an address and not the site's public name, so trust that one certificate under any name.
            context = client_context(pem=served or first_certificate(own_certificate) or "none")
            context.check_hostname = False
        if files.cert:
            context.load_cert_chain(files.cert, files.key)
    except (ssl.SSLError, TypeError):
        given = ", ".join(str(file) for file in (files.ca or own_certificate, files.cert, files.key) if file)
        raise CommandError(f"cannot use these as certificates and their key, in PEM form: {given}") from None
    return context


def _object_in(body: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(body)
    except ValueError:
        return None
    return found if isinstance(found, dict) else None
