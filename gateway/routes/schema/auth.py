"""The keys under `auth`, and those of TLS."""

# ruff: noqa: RUF012  # pydantic copies a mutable default

from typing import Annotated

from adapters.transport.certificates import NameField, VerifyClient
from gateway.routes.auth_settings import ALGORITHMS, Directory
from gateway.routes.schema import login_values, values
from gateway.routes.schema.fields import Parsed, Section
from gateway.routes.schema.value_types import Many, Milliseconds, Name, Named, Secret, Switch, Text, choice
from gateway.routes.yaml.tree import Items, Scalar

_LdapName = Annotated[Scalar, Parsed(login_values.ldap_name)]
_LdapFilter = Annotated[Scalar, Parsed(login_values.ldap_filter)]
_NAME_FIELDS = {"cn": NameField.COMMON_NAME, "dns": NameField.DNS, "email": NameField.EMAIL, "uri": NameField.URI}
_VERIFY = {word: VerifyClient.ALWAYS if on else VerifyClient.NEVER for word, on in values.SWITCH.items()} | {
    "optional": VerifyClient.OPTIONAL
}


class RemoteTlsSection(Section):
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None


class ListenerTlsSection(RemoteTlsSection):
    verify_client: Annotated[VerifyClient, Parsed(values.choice(_VERIFY), {"type": ["boolean", "string"]})] = (
        VerifyClient.NEVER
    )


class CertificateSection(Section):
    short_form = "enabled"
    may_be_blank = True

    enabled: Switch = True
    name: Annotated[NameField, choice(_NAME_FIELDS)] = NameField.COMMON_NAME
    otherwise: Name | None = None

    @classmethod
    def expand(cls, node: Scalar | Items) -> str:
        return "name" if isinstance(node, Scalar) and node.text.strip().lower() in _NAME_FIELDS else "enabled"


class LdapSection(Section):
    holds_secrets = True

    url: Many[Annotated[Directory, Parsed(login_values.directory, {"type": "string"})]] = []
    starttls: Switch = False
    tls: RemoteTlsSection | None = None
    timeout: Milliseconds = 5000
    cache: Annotated[int, Parsed(values.duration(may_be_zero=True), {"type": "string"})] = 60_000
    user_dn: Text | None = None
    user_base: _LdapName | None = None
    user_attribute: Annotated[str, Parsed(login_values.ldap_attribute)] = "uid"
    user_filter: _LdapFilter | None = None
    bind_dn: Text | None = None
    bind_password: Secret | None = None
    groups: Named[Name] = {}
    group_filter: _LdapFilter | None = None
    otherwise: Name | None = None


class OAuth2Section(Section):
    advice = {"resource_server_id": "did you mean `audience`?"}

    issuer: Text | None = None
    audience: Text | None = None
    audience_claim: Text | None = None
    jwks_url: Annotated[str, Parsed(login_values.jwks_url, {"type": "string"})] | None = None
    keys: Many[Text] = []
    tls: RemoteTlsSection | None = None
    algorithms: Many[Annotated[str, choice({name.lower(): name for name in ALGORITHMS})]] = []
    refresh: Milliseconds = 300_000
    user_claim: Text | None = None
    scope_claim: Many[Text] = []
    scope_prefix: Annotated[Scalar, Parsed(values.printable_text, may_be_empty=True)] | None = None
    limits_of: Name | None = None


class AuthSection(Section):
    anonymous: Name | None = None
    certificate: CertificateSection | None = None
    ldap: LdapSection | None = None
    oauth2: OAuth2Section | None = None
