"""Basic and Bearer logins, and the vhost that a request acts in."""

import base64
from collections.abc import Callable

from fastapi import Request

from adapters.http import urls
from adapters.http.errors import Failure
from broker.api import Broker, Session
from broker.model.identity import Credentials, Identity


class HttpLogins:
    """Turns a request's Authorization header or client certificate into an identity or a session."""

    def __init__(
        self, broker: Broker, default_vhost: str, is_prefix: Callable[[str], bool], is_open: Callable[[], bool]
    ) -> None:
        """`is_prefix` tells the vhosts that a login may name as `vhost:user`. A reload may change both answers."""
        self._broker = broker
        self._default_vhost = default_vhost
        self._is_prefix = is_prefix
        self._is_open = is_open

    async def identify(self, request: Request) -> Identity:
        return await self._broker.identify(self._read(request)[0])

    async def connect(self, request: Request, vhost: str | None) -> Session:
        """The caller closes the session."""
        login, login_vhost = self._read(request)
        return self._broker.connect(await self._broker.identify(login), vhost or login_vhost)

    def _read(self, request: Request) -> tuple[Credentials, str]:
        host, port = request.scope.get("client") or ("unknown", 0)
        address, certificate = f"{host}:{port}", request.scope.get("state", {}).get("certificate")
        header = urls.header(request, b"authorization")
        if header[:7].lower() == "bearer ":
            return Credentials(None, header[7:].strip().encode(), address, certificate), self._default_vhost
        user, _, password = self._credentials(header).partition(b":")
        name, vhost = user.decode(errors="replace"), self._default_vhost
        # Basic ends the user name at the first colon, so the rest of `vhost:user` arrives in the password.
        if self._is_prefix(name) and b":" in password:
            user, _, password = password.partition(b":")
            name, vhost = user.decode(errors="replace"), name
        return Credentials(name or None, password, address, certificate), vhost

    def _credentials(self, header: str) -> bytes:
        scheme, _, encoded = header.partition(" ")
        try:
            if scheme.lower() == "basic":
                return base64.b64decode(encoded.strip(), validate=True)
        except ValueError:
            pass
        if header and not self._is_open():
            forms = "`Basic` and then user:password in base64, or `Bearer` and then a token"
            raise Failure(401, "login", f"the Authorization header must be {forms}")
        return b""
