"""Logins by OAuth2 access tokens that are signed JWTs."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import jwt

from broker.model.identity import Identity
from gateway.auth.errors import Rejected, is_usable_name
from gateway.auth.identity import Admitted, LoginBasis, LoginMethod, own_site
from gateway.auth.pool import CheckPool
from gateway.auth.scopes import ADMIN_SCOPE, MONITOR_TAGS, grants_in, names_rights
from gateway.auth.signing_keys import SigningKey, SigningKeys
from gateway.routes.auth_settings import OAuth2

MAX_SCOPES: Final = 256
_CLOCK_SKEW_SECONDS: Final = 60  # by which the issuer may be ahead of us; expiry has no grace
_LATEST_EXPIRY: Final = 1 << 40
_CAUSES: Final[Mapping[type[Exception], str]] = {
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is not valid yet",
    jwt.InvalidIssuerError: "the token is from another issuer",
}
_MALFORMED: Final = "the token is malformed"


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
        self._keys.expire()
        self._keys.refresh_if_stale()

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
        return Admitted(
            name,
            vhosts=(),  # `Users` knows which there are
            sites=own_site(name),
            may_monitor=not MONITOR_TAGS.isdisjoint(scopes),
            may_administer=ADMIN_SCOPE in scopes,
            admin_limits=grants if ADMIN_SCOPE in scopes and names_rights(scopes) else None,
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
