"""Resolves `auth` and `users`."""

import re
from typing import Final

from broker.model.identity import Grants
from broker.model.settings import DEFAULT_VHOST, ExchangeType
from gateway.routes.model import ALGORITHMS, Auth, CertificateAuth, LdapAuth, OAuth2, Role, User, is_loopback
from gateway.routes.problems import BadValue, Findings
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.remotes import existing_file, resolve_tls
from gateway.routes.resolve.topology import check_one_syntax, distinct_patterns
from gateway.routes.schema.auth import AuthSection, LdapSection, OAuth2Section, ldap_name
from gateway.routes.schema.fields import Section
from gateway.routes.schema.sections import PatternsSection, UserSection
from gateway.routes.yaml.tree import Scalar

_GROUP_FILTER: Final = "(|(member={dn})(uniqueMember={dn})(memberUid={user}))"
_RIGHTS: Final = ("configure", "write", "read", "publish", "subscribe")


def resolve_auth(section: AuthSection | None, names: Names) -> Auth:
    if section is None:
        return Auth()
    if section.lacks("anonymous", "certificate", "ldap", "oauth2"):
        section.error("`auth` needs `anonymous`, `certificate`, `ldap` or `oauth2`")
    written = section.certificate
    return Auth(
        names.user(section.anonymous),
        CertificateAuth(written.name, names.user(written.otherwise)) if written and written.enabled else None,
        _ldap(section.ldap, names) if section.ldap else None,
        _oauth2(section.oauth2, names) if section.oauth2 else None,
    )


def _ldap(section: LdapSection, names: Names) -> LdapAuth:
    findings = names.findings
    _require(section, "ldap", "url", either=("user_dn", "user_base"))
    if section.lacks("groups", "otherwise"):
        section.error("`ldap` needs `groups` or `otherwise`, to say which rights its people get")
    for key, other in (("bind_dn", "bind_password"), ("bind_password", "bind_dn")):
        if section.has(key) and section.lacks(other):
            section.error(f"`{key}` needs `{other}`", key)
    if section.has("user_dn") and section.has("user_attribute"):
        section.error("`user_attribute` is for a search under `user_base`", "user_attribute")
    if section.user_dn and not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*=\{user\},.+", section.user_dn.text):
        findings.error(section.user_dn.place, "`user_dn` must look like `uid={user},ou=people,dc=example,dc=com`")
    if section.group_filter and not re.search(r"\{(dn|user)\}", section.group_filter.text):
        findings.error(section.group_filter.place, "`group_filter` needs `{dn}` or `{user}`, or all are members")
    for group in section.groups:
        try:
            ldap_name(group)
        except BadValue as error:
            findings.error(group.place, str(error))
    in_clear = [each for each in section.url if not each.is_secure and not section.starttls]
    if in_clear and section.has("tls"):
        section.error("`tls` needs `ldaps://` URLs, or `starttls: true`", "tls")
    elif not all(is_loopback(each.host) for each in in_clear):
        section.warn("passwords go to this directory in the clear; use `ldaps://` or `starttls: true`", "url")
    return LdapAuth(
        directories=tuple(section.url),
        starttls=section.starttls,
        tls=resolve_tls(section.tls),
        timeout=section.timeout / 1000,
        cache=section.cache / 1000,
        user_dn=_text(section.user_dn),
        user_base=_text(section.user_base),
        user_attribute=section.user_dn.text.partition("=")[0] if section.user_dn else section.user_attribute,
        user_filter=_text(section.user_filter) or "(objectClass=*)",
        bind_dn=_text(section.bind_dn),
        bind_password=_text(section.bind_password) or "",
        groups={group.text: names.user(user) or "" for group, user in section.groups.items()},
        group_filter=_text(section.group_filter) or _GROUP_FILTER,
        otherwise=names.user(section.otherwise),
    )


def _oauth2(section: OAuth2Section, names: Names) -> OAuth2:
    _require(section, "oauth2", "issuer", "audience", either=("jwks_url", "keys"))
    audience = _text(section.audience) or ""
    return OAuth2(
        issuer=_text(section.issuer) or "",
        audience=audience,
        audience_claim=section.audience_claim,
        jwks_url=section.jwks_url,
        key_files=tuple(existing_file(value, names.findings) for value in section.keys),
        tls=resolve_tls(section.tls),
        algorithms=tuple(section.algorithms) or ALGORITHMS,
        refresh=section.refresh / 1000,
        user_claim=section.user_claim,
        scope_claims=tuple(section.scope_claim),
        scope_prefix=section.scope_prefix.text if section.scope_prefix else f"{audience}.",
        limits_of=names.user(section.limits_of),
    )


def _require(section: Section, name: str, *keys: str, either: tuple[str, str]) -> None:
    for key in filter(section.lacks, keys):
        section.error(f"`{name}` needs `{key}`")
    if section.lacks(*either) or all(map(section.has, either)):
        section.error(f"`{name}` needs exactly one of `{either[0]}` and `{either[1]}`", either[1])


def _text(value: Scalar | None) -> str | None:
    return value.text if value else None


def resolve_user(name: Scalar, section: UserSection, auth: Auth, names: Names) -> User:
    findings = names.findings
    _check_login(name, section, auth)
    if section.has("password") and section.has("password_hash"):
        section.error("give only one of `password` and `password_hash`", "password_hash")
    for vhost in section.vhosts or ():
        names.check_vhost(vhost)
    rate = section.rate
    if rate and rate.has("both") and not rate.lacks("publish", "deliver"):
        rate.error("`both` cannot stand beside `publish` or `deliver`", "both")
    return User(
        name.text,
        section.password.text if section.password else None,
        section.role,
        (DEFAULT_VHOST,) if section.vhosts is None else tuple(dict.fromkeys(v.text for v in section.vhosts)),
        tuple(site.text for site in section.sites),
        hashes=tuple(section.password_hash),
        grants=_grants(section, findings) if any(map(section.has, _RIGHTS)) else None,
        publish_rate=(rate.publish or rate.both) if rate else None,
        delivery_rate=(rate.deliver or rate.both) if rate else None,
        stamp=section.stamp,
        certificate=section.certificate,
        trust_user_id=section.trust_user_id,
        names_vhosts=section.vhosts is not None and section.role is Role.ADMIN,
    )


def _check_login(name: Scalar, user: UserSection, auth: Auth) -> None:
    """That something uses this entry, and that a certificate stands for it where that is plainly meant."""
    has_password = not user.lacks("password", "password_hash")
    has_other_way = has_password or name.text == auth.anonymous or auth.lends_rights_of(name.text)
    if auth.certificate:
        obstacle = auth.against_certificate(name.text, has_password, user.role is not None)
        if obstacle and not user.certificate and (name.text == auth.certificate.otherwise or not has_other_way):
            cause = f"the user {name.shown} {obstacle}, so no certificate stands for it without `certificate: true`"
            user.findings.warn(name.place, cause)
    elif not has_other_way:
        shown = "" if ":" in name.text else f" {name.shown}"  # it may be `name:password`, for want of a space
        user.findings.error(name.place, f"the user{shown} needs a `password` or a `password_hash`")


def _grants(section: UserSection, findings: Findings) -> Grants:
    for glob in (*section.configure, *section.write, *section.read_):
        _check_placeholders(glob, findings)
        if glob.text == ".*" or glob.text.startswith("^") or glob.text.endswith("$"):
            cause = f"{glob.shown} looks like a regular expression, but is read as a glob, where `*` is any text"
            findings.warn(glob.place, cause)
    return Grants(
        configure=tuple(glob.text for glob in section.configure),
        write=tuple(glob.text for glob in section.write),
        read=tuple(glob.text for glob in section.read_),
        publish=_keys(section.publish, findings),
        subscribe=_keys(section.subscribe, findings),
    )


def _keys(section: PatternsSection | None, findings: Findings) -> tuple[bytes, ...] | None:
    if section is None:
        return None
    check_one_syntax(section)
    for written in section.patterns:
        _check_placeholders(written.value, findings)
    return tuple(each.binding_key for each in distinct_patterns(section.patterns, ExchangeType.TOPIC, findings))


def _check_placeholders(value: Scalar, findings: Findings) -> None:
    if set(re.findall(r"\{(\w*)\}", value.text)) - {"user", "client"}:
        findings.error(value.place, f"{value.shown} has a placeholder other than `{{user}}` and `{{client}}`")
    elif re.search(r"(?:^|[./])%[uc](?:$|[./])", value.text):
        findings.warn(value.place, f"in {value.shown}, write `{{user}}` for `%u` and `{{client}}` for `%c`")
