"""The `auth` section, as checked. Each `users` value names the entry of `users` that gives the rights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from adapters.link.specs import RemoteTls
from adapters.transport.certificates import NameField

# No HMAC: whoever can check such a token can make one, and a public key must never pass for its secret.
ALGORITHMS: Final = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")


@dataclass(frozen=True, slots=True)
class CertificateAuth:
    name: NameField = NameField.COMMON_NAME
    otherwise: str | None = None  # for a name that is not under `users`


@dataclass(frozen=True, slots=True)
class Directory:
    """An LDAP server."""

    host: str
    port: int
    is_secure: bool


@dataclass(frozen=True, slots=True)
class LdapAuth:
    directories: tuple[Directory, ...]
    starttls: bool
    tls: RemoteTls
    timeout: float
    cache: float
    user_dn: str | None  # a template; without it the user is searched for
    user_base: str | None
    user_attribute: str
    user_filter: str
    bind_dn: str | None
    bind_password: str = field(repr=False)
    groups: Mapping[str, str]  # by the group's DN
    group_filter: str
    otherwise: str | None  # for someone in none of the groups


@dataclass(frozen=True, slots=True)
class OAuth2:
    issuer: str
    audience: str
    audience_claim: str
    jwks_url: str | None = field(repr=False)
    key_files: tuple[Path, ...]
    tls: RemoteTls
    algorithms: tuple[str, ...]
    refresh: float
    user_claim: str
    scope_claims: tuple[str, ...]
    scope_prefix: str
    limits_of: str | None  # gives `rate`, `stamp` and `trust_user_id`, since scopes cannot

    @property
    def addressing(self) -> tuple[str, str, str]:
        """What makes a token one for this site. A login ends when this changes."""
        return self.issuer, self.audience, self.audience_claim


@dataclass(frozen=True, slots=True)
class Auth:
    anonymous: str | None = None
    certificate: CertificateAuth | None = None
    ldap: LdapAuth | None = None
    oauth2: OAuth2 | None = None

    def lends_rights_of(self, user: str) -> bool:
        """To people in the directory, or to the holders of tokens."""
        by_directory = self.ldap is not None and user in (*self.ldap.groups.values(), self.ldap.otherwise)
        return by_directory or (self.oauth2 is not None and user == self.oauth2.limits_of)

    def against_certificate(self, user: str, has_password: bool, has_role: bool) -> str:
        """Why a certificate stands for this user only if the user says so. Empty if nothing speaks against it."""
        if has_role or has_password:
            return "has a role" if has_role else "has a password"
        is_for_certificates = self.certificate is not None and self.certificate.otherwise == user
        return "lends its rights to other logins" if self.lends_rights_of(user) and not is_for_certificates else ""
