"""The keys under `auth` and those of TLS, with the parsers of their values. No message shows a secret."""

# ruff: noqa: RUF012  # pydantic copies a mutable default

import re
from typing import Annotated, Final
from urllib.parse import urlsplit

from adapters.transport.certificates import NameField, VerifyClient
from gateway.routes.model import ALGORITHMS, Directory, is_loopback
from gateway.routes.password_hashes import PasswordHash, read_hash
from gateway.routes.problems import BadValue
from gateway.routes.schema import values
from gateway.routes.schema.fields import Many, Named, Parsed, Section, describe, printable_text
from gateway.routes.schema.values import Milliseconds, Name, PlainText, Secret, Switch, Text, choice
from gateway.routes.yaml.tree import Scalar, YamlList

_LDAP_PORTS: Final = {"ldap": 389, "ldaps": 636}
_NAME_FIELDS: Final = {
    "cn": NameField.COMMON_NAME,
    "dns": NameField.DNS,
    "email": NameField.EMAIL,
    "uri": NameField.URI,
}
_VERIFY: Final = {word: VerifyClient.ALWAYS if on else VerifyClient.NEVER for word, on in values.SWITCH.items()} | {
    "optional": VerifyClient.OPTIONAL
}


def _directory(value: Scalar) -> Directory:
    try:
        url = urlsplit(value.text.strip())
        if url.scheme in _LDAP_PORTS and url.hostname and url.path in ("", "/") and not (url.query or url.username):
            return Directory(url.hostname, url.port or _LDAP_PORTS[url.scheme], url.scheme == "ldaps")
    except ValueError:
        pass
    raise BadValue("expected `ldaps://host:port` or `ldap://host:port`, without a login or a path")


def _jwks_url(value: Scalar) -> str:
    text = printable_text(value).text.strip()
    try:
        url = urlsplit(text)
        if url.hostname and url.port != 0 and url.scheme in ("https", "http" if is_loopback(url.hostname) else "https"):
            return text
    except ValueError:
        pass
    raise BadValue("expected an `https://` URL; `http://` is only for loopback, since these keys decide who may log in")


def ldap_name(value: Scalar) -> Scalar:
    if not re.match(r"\s*[A-Za-z0-9.-]+\s*=.", printable_text(value).text):
        raise BadValue(f"{value.shown} is not a distinguished name such as `ou=people,dc=example,dc=com`")
    return value


def _ldap_filter(value: Scalar) -> Scalar:
    text = printable_text(value).text
    if not re.fullmatch(r"\(.+=.*\)", text) or text.count("(") != text.count(")"):
        raise BadValue(f"{value.shown} is not an LDAP filter such as `(objectClass=person)`")
    return value


def _ldap_attribute(value: Scalar) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", value.text):
        raise BadValue(f"{value.shown} is not the name of an attribute, such as `uid`")
    return value.text


Hash = Annotated[PasswordHash, Parsed(lambda value: read_hash(value.text.strip()), {"type": "string"})]
_LdapFilter = Annotated[Scalar, Parsed(_ldap_filter)]


class RemoteTlsSection(Section):
    ca: Text | None = describe("A PEM file of the authority that signs the other side's certificate.")
    cert: Text | None = describe("A PEM file of our own certificate.")
    key: Text | None = describe("A PEM file of its key.", otherwise="In `cert`")


class ListenerTlsSection(Section):
    ca: Text | None = describe(
        "A PEM file of the authorities that sign clients. The system's never count.",
        otherwise="Required with `verify_client`",
    )
    cert: Text | None = describe("A PEM file of the certificate and its intermediates.", otherwise="Required")
    key: Text | None = describe("A PEM file of its private key, without a passphrase.", otherwise="In `cert`")
    verify_client: Annotated[VerifyClient, choice(_VERIFY)] = describe(
        "`true` demands a client certificate that `ca` has signed, and `optional` checks one if given. "
        "[`auth.certificate`](logins.md#certificates) makes it a login.",
        VerifyClient.NEVER,
    )


class CertificateSection(Section):
    short_form = "enabled"
    may_be_blank = True

    enabled: Switch = describe("The long form of `true` and `false`.", True)
    name: Annotated[NameField, choice(_NAME_FIELDS)] = describe(
        "Where the user's name is: `cn`, or the first `dns`, `email` or `uri` alternative name.", NameField.COMMON_NAME
    )
    otherwise: Name | None = describe(
        "The user whose rights a name gets that is not under `users`. It keeps its own name.", otherwise="Refused"
    )

    @classmethod
    def expand(cls, node: Scalar | YamlList) -> str:
        return "name" if isinstance(node, Scalar) and node.text.strip().lower() in _NAME_FIELDS else "enabled"


class LdapSection(Section):
    holds_secrets = True

    url: Many[Annotated[Directory, Parsed(_directory, {"type": "string"})]] = describe(
        "`ldaps://host:port` or `ldap://host:port`, or several to try in turn.", [], otherwise="Required"
    )
    starttls: Switch = describe("Demands TLS on an `ldap://` connection.", False)
    tls: RemoteTlsSection | None = describe(
        "PEM files: the directory's `ca`, and our own `cert` and `key`.", otherwise="The system's authorities"
    )
    timeout: Milliseconds = describe("How long to wait for the connection, and for each answer.", 5000)
    cache: Annotated[int, values.duration(may_be_zero=True)] = describe(
        "How long a login that passed is remembered. `SIGHUP` forgets it.", 60_000
    )
    user_dn: Text | None = describe("A person's DN, such as `uid={user},ou=people,dc=example,dc=com`.")
    user_base: Annotated[Scalar, Parsed(ldap_name)] | None = describe(
        "In place of `user_dn`: where to search for people."
    )
    user_attribute: Annotated[str, Parsed(_ldap_attribute)] = describe(
        "For that search: the attribute that holds the login name.", "uid"
    )
    user_filter: _LdapFilter | None = describe("A filter that the person's entry must match too.")
    bind_dn: Text | None = describe("The account that searches.", otherwise="Anonymous, then the person")
    bind_password: Secret | None = describe("That account's password.")
    groups: Named[Name] = describe("For each group's DN, the user whose rights its members get.", {})
    group_filter: _LdapFilter | None = describe(
        "A filter that a group matches if `{dn}` or `{user}` is a member.",
        otherwise="`member`, `uniqueMember` or `memberUid`",
    )
    otherwise: Name | None = describe("The user whose rights someone in none of the groups gets.", otherwise="Refused")


class OAuth2Section(Section):
    advice = {"resource_server_id": "did you mean `audience`?"}

    issuer: Text | None = describe("What a token's `iss` must be.", otherwise="Required")
    audience: Text | None = describe("What a token's audience must hold.", otherwise="Required")
    audience_claim: PlainText = describe(
        "The claim with the audience, such as `client_id` where tokens have no `aud`.", "aud"
    )
    jwks_url: Annotated[str, Parsed(_jwks_url, {"type": "string"})] | None = describe(
        "Where the issuer publishes its key set: over `https` or on loopback, and without redirects."
    )
    keys: Many[Text] = describe("In place of `jwks_url`: files, each a key set or a PEM public key or certificate.", [])
    tls: RemoteTlsSection | None = describe(
        "PEM files for `jwks_url`: `ca`, `cert` and `key`.", otherwise="The system's authorities"
    )
    algorithms: Many[Annotated[str, choice({name.lower(): name for name in ALGORITHMS})]] = describe(
        "The signatures that are accepted: any of `RS256`, `PS256` and `ES256`, the same with 384 or 512, and `EdDSA`.",
        [],
        otherwise="All",
    )
    refresh: Milliseconds = describe("The age at which the keys are read again.", 300_000)
    user_claim: PlainText = describe("The claim with the user's name, which must not be under `users`.", "sub")
    scope_claim: Many[PlainText] = describe(
        "The claims with scopes. `realm_access.roles` names a nested one.", ["scope"]
    )
    scope_prefix: Annotated[Scalar, Parsed(printable_text, may_be_empty=True)] | None = describe(
        "What this site's scopes start with. Others are ignored.", otherwise="The audience and a dot"
    )
    limits_of: Name | None = describe(
        "The user whose `rate`, `stamp` and `trust_user_id` each token's user gets.", otherwise="None"
    )


class AuthSection(Section):
    anonymous: Name | None = describe("The user that a client without a login becomes.")
    certificate: CertificateSection | None = describe("Logs clients in by their verified certificates.")
    ldap: LdapSection | None = describe("Checks names that are not under `users` with a directory.")
    oauth2: OAuth2Section | None = describe("Accepts JSON Web Tokens as passwords.")
