"""Logins by OAuth2 access tokens that are signed JWTs, and the public keys that sign them."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple
from urllib.parse import unquote

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from broker.model.identity import Grants, Identity
from broker.model.topic_syntax import LITERAL, ONE, REST
from gateway.auth.errors import BadSetting, Rejected, Unavailable, client_context, is_usable_name, why_unreachable
from gateway.auth.identity import Admitted, LoginBasis, LoginMethod, own_site
from gateway.auth.pool import CheckPool
from gateway.routes.model import OAuth2

log = logging.getLogger("crossdock.auth")

RETRY_SECONDS: Final = 5.0  # between reads, however many tokens name a key that we lack
FETCH_SECONDS: Final = 5.0
MAX_SET_BYTES: Final = 1 << 20
MAX_KEYS: Final = 100
_LEAST_RSA_BITS: Final = 2048
_BY_CURVE: Final = {"secp256r1": ("ES256",), "secp384r1": ("ES384",), "secp521r1": ("ES512",)}
MAX_SCOPES: Final = 256
ADMIN_SCOPE: Final = "tag:administrator"
MONITOR_TAGS: Final = frozenset({ADMIN_SCOPE, "tag:monitoring"})
_CLOCK_SKEW_SECONDS: Final = 60  # by which the issuer may be ahead of us; expiry has no grace
_LATEST_EXPIRY: Final = 1 << 40
_CAUSES: Final[Mapping[type[Exception], str]] = {
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is not valid yet",
    jwt.InvalidIssuerError: "the token is from another issuer",
}
_MALFORMED: Final = "the token is malformed"


class SigningKey(NamedTuple):
    """A public key, with the algorithms that it can verify."""

    public: Any
    algorithms: tuple[str, ...]
    id: str | None = None


class _Unusable(Exception):
    """The text completes a sentence that starts with the source."""


class SigningKeys:
    """The issuer's keys, from files or from a JWKS URL. They are read again as the issuer rotates them."""

    def __init__(self, settings: OAuth2, on_change: Callable[[], None]) -> None:
        """Raises BadSetting. A URL is not asked yet: a site must start while its issuer is down."""
        self._settings = settings
        self._on_change = on_change
        self._context = client_context(settings.tls, "oauth2") if settings.jwks_url else None
        self._reading: asyncio.Task[None] | None = None
        self._retry_at = self._stale_at = 0.0
        try:
            self._keys = _read_files(settings.key_files)
        except _Unusable as error:
            raise BadSetting(f"the keys for tokens cannot be used: {error}") from None

    def refresh(self) -> None:
        self._retry_at = self._stale_at = 0.0
        self._begin_reading()

    def refresh_if_stale(self) -> None:
        if time.monotonic() >= self._stale_at:
            self._begin_reading()

    async def matching(self, key_id: object, algorithm: str) -> list[SigningKey]:
        if not self._matching(key_id, algorithm):
            self._begin_reading()
            if self._reading is not None:
                await asyncio.shield(self._reading)
        if not self._keys:
            raise Unavailable("there are no keys yet to check a token with")
        return self._matching(key_id, algorithm)

    def _matching(self, key_id: object, algorithm: str) -> list[SigningKey]:
        return [
            key for key in self._keys if algorithm in key.algorithms and (key_id is None or key.id in (None, key_id))
        ]

    def _begin_reading(self) -> None:
        if self._reading is None and time.monotonic() >= self._retry_at:
            self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        settings = self._settings
        try:
            if settings.jwks_url is None:
                keys = await asyncio.to_thread(_read_files, settings.key_files)
            else:
                keys = _keys_in(await self._fetch(settings.jwks_url), "`jwks_url`")
        except _Unusable as error:
            log.warning("the keys for tokens stay as they were: %s", error)
        else:
            self._stale_at = time.monotonic() + settings.refresh
            if keys != self._keys:
                self._keys = keys
                self._on_change()
        finally:
            self._reading, self._retry_at = None, time.monotonic() + min(RETRY_SECONDS, settings.refresh)

    async def _fetch(self, url: str) -> bytes:
        import aiohttp

        content = b""
        try:
            async with (
                asyncio.timeout(FETCH_SECONDS),
                aiohttp.ClientSession() as session,
                session.get(url, ssl=self._context or True, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise _Unusable(f"`jwks_url` answers HTTP {response.status}")
                while len(content) <= MAX_SET_BYTES and (more := await response.content.read(MAX_SET_BYTES)):
                    content += more
        except (aiohttp.ClientError, OSError) as error:
            raise _Unusable(f"`jwks_url` cannot be reached: {why_unreachable(error)}") from None
        return content


def _read_files(paths: tuple[Path, ...]) -> list[SigningKey]:
    keys = []
    for path in paths:
        try:
            with path.open("rb") as file:
                keys += _keys_in(file.read(MAX_SET_BYTES + 1), str(path))
        except OSError as error:
            raise _Unusable(f"{path} cannot be read: {error.strerror}") from None
    return keys


def _keys_in(content: bytes, source: str) -> list[SigningKey]:
    if len(content) > MAX_SET_BYTES:
        raise _Unusable(f"{source} has more than {MAX_SET_BYTES} bytes")
    try:
        if content.lstrip().startswith(b"{"):
            document = json.loads(content)
            keys = [key for entry in document.get("keys", [document])[:MAX_KEYS] if (key := _from_jwk(entry))]
        else:
            is_certificate = b"BEGIN CERTIFICATE" in content
            public = (
                x509.load_pem_x509_certificate(content).public_key() if is_certificate else load_pem_public_key(content)
            )
            keys = [SigningKey(public, _algorithms_for(public))]
    except (ValueError, TypeError, KeyError, RecursionError, UnsupportedAlgorithm):
        raise _Unusable(f"{source} is neither a JSON key set nor a public key or certificate in PEM form") from None
    if not any(key.algorithms for key in keys):
        raise _Unusable(
            f"{source} has no public key for signatures: RSA of {_LEAST_RSA_BITS} bits or more, EC or EdDSA"
        )
    return keys


def _from_jwk(entry: Any) -> SigningKey | None:
    """A set may hold keys for other purposes, and of kinds to come."""
    try:
        public = jwt.PyJWK(entry).key
    except (jwt.PyJWTError, ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
        return None
    algorithms = tuple(each for each in _algorithms_for(public) if entry.get("alg", each) == each)
    return SigningKey(public, algorithms, entry.get("kid")) if algorithms and entry.get("use", "sig") == "sig" else None


def _algorithms_for(public: object) -> tuple[str, ...]:
    if isinstance(public, rsa.RSAPublicKey) and public.key_size >= _LEAST_RSA_BITS:
        return ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
    if isinstance(public, ec.EllipticCurvePublicKey):
        return _BY_CURVE.get(public.curve.name, ())
    return ("EdDSA",) if isinstance(public, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey) else ()


class Tokens:
    """Checks access tokens, and turns their scopes into rights."""

    def __init__(self, settings: OAuth2) -> None:
        self._settings = settings
        self._pool = CheckPool(threads=1, remember_seconds=settings.refresh)
        self._keys = SigningKeys(settings, self._pool.forget)

    async def identify(self, token: bytes, key: bytes, origin: str) -> Identity:
        self._keys.refresh_if_stale()
        if (known := self._pool.recall(key)) is not None:
            return known
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise Rejected(_MALFORMED) from None
        algorithm = header.get("alg")
        if algorithm not in self._settings.algorithms:
            raise Rejected("the token is signed with an algorithm that this site does not accept")
        keys = await self._keys.matching(header.get("kid"), algorithm)
        return await self._pool.check(key, origin, partial(self._verify, token, algorithm, keys))

    def forget(self) -> None:
        self._keys.refresh()

    def _verify(self, token: bytes, algorithm: str, keys: list[SigningKey]) -> Identity:
        for key in keys:
            try:
                claims = jwt.decode(
                    token,
                    key.public,
                    [algorithm],
                    options={"require": ["exp", "iss"], "verify_aud": False},  # it could look only at `aud`
                    issuer=[self._settings.issuer],
                    leeway=_CLOCK_SKEW_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            except jwt.MissingRequiredClaimError as error:
                raise Rejected(f"the token has no `{error.claim}`") from None
            except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
                raise Rejected(_CAUSES.get(type(error), _MALFORMED)) from None
            return self._identity(claims)
        raise Rejected("the token is not signed by any of the issuer's keys")

    def _identity(self, claims: dict[str, Any]) -> Identity:
        settings, expiry = self._settings, claims["exp"]
        if not isinstance(expiry, int | float):
            raise Rejected(_MALFORMED)
        if expiry <= time.time():
            raise Rejected(_CAUSES[jwt.ExpiredSignatureError])
        self._check_audience(claims)
        name = _claim(claims, settings.user_claim)
        if not isinstance(name, str) or not is_usable_name(name):
            raise Rejected(f"the token has no usable name in `{settings.user_claim}`")
        scopes = self._scopes(claims)
        grants = grants_in(scopes, settings.user_claim)
        # Also by a scope that grants nothing here.
        names_rights = any(scope.startswith(("configure:", "write:", "read:")) for scope in scopes)
        return Admitted(
            name,
            vhosts=(),  # `Users` knows which there are
            sites=own_site(name),
            may_monitor=not MONITOR_TAGS.isdisjoint(scopes),
            may_administer=ADMIN_SCOPE in scopes,
            admin_limits=grants if ADMIN_SCOPE in scopes and names_rights else None,
            grants=grants,
            basis=LoginBasis(LoginMethod.TOKEN, settings.addressing),
            expires_ms=int(min(expiry, _LATEST_EXPIRY) * 1000),
        )

    def _check_audience(self, claims: dict[str, Any]) -> None:
        name = self._settings.audience_claim
        if (value := _claim(claims, name)) is None:
            answer = f"the token has no `{name}`"
            raise Rejected(answer, f"{answer}; if another claim holds the audience, set `auth.oauth2.audience_claim`")
        if self._settings.audience not in (value if isinstance(value, list) else [value]):
            raise Rejected("the token is for another audience")

    def _scopes(self, claims: dict[str, Any]) -> list[str]:
        prefix, found = self._settings.scope_prefix, []
        for name in self._settings.scope_claims:
            value = _claim(claims, name)
            texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
            found += [scope.removeprefix(prefix) for scope in " ".join(texts).split() if scope.startswith(prefix)]
        if len(found) > MAX_SCOPES:
            raise Rejected(f"the token has more than {MAX_SCOPES} scopes for this site")
        return found


def _claim(claims: dict[str, Any], name: str) -> object:
    """The claim of this very name, or else the one that it leads to, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: object = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def grants_in(scopes: Iterable[str], user_claim: str) -> tuple[Grants, ...]:
    """From scopes in RabbitMQ's form: `read:VHOST/NAME`, `write:VHOST/NAME/KEY` and `configure:VHOST/NAME`.

    One that has no exact counterpart grants less than on RabbitMQ, never more.
    """
    return tuple(grants for scope in scopes if (grants := _grants(scope.replace(f"{{{user_claim}}}", "{user}"))))


def _grants(scope: str) -> Grants | None:
    right, _, where = scope.partition(":")
    parts = [unquote(part) for part in where.split("/")]
    # A glob cannot say that `?` or `*` stands for itself.
    if len(parts) not in (2, 3) or "%2a" in where.lower() or "?" in parts[0] + parts[1]:
        return None
    vhosts, names = (parts[0],), (parts[1],)
    keys = None if parts[2:] in ([], ["*"]) else (_binding_key(parts[2]),)
    if right == "configure":
        return Grants(configure=names, vhosts=vhosts)
    if right == "write":
        return Grants(write=names, publish=keys, vhosts=vhosts, only_narrows=True)
    return Grants(read=names, subscribe=keys, vhosts=vhosts, only_narrows=True) if right == "read" else None


def _binding_key(pattern: str) -> bytes:
    """There `*` is any text. Here it is one level, or one and more at either end, and within a level only itself."""
    words = [LITERAL + word if word == REST else word for word in pattern.encode(errors="replace").split(b".")]
    if words[-1] == ONE:
        words.append(REST)
    if words[0] == ONE:
        words.insert(0, REST)
    return b".".join(words)
