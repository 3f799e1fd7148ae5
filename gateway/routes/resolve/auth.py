"""Resolves `auth` and `users`."""

import re
from collections.abc import Collection
from typing import Final

from broker.model.identity import Grants
from broker.model.settings import DEFAULT_VHOST, ExchangeType
from gateway.routes.model import ALGORITHMS, Auth, CertificateAuth, LdapAuth, OAuth2, Role, User, is_loopback
from gateway.routes.problems import BadValue, Findings
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.remotes import existing_file, resolve_tls
from gateway.routes.resolve.topology import check_one_syntax, distinct_patterns
from gateway.routes.schema.auth import LdapSection, OAuth2Section, ldap_name
from gateway.routes.schema.fields import Section
from gateway.routes.schema.sections import PatternsSection, RouteFile, UserSection
from gateway.routes.yaml.tree import Scalar

_GROUP_FILTER = "(|(member={dn})(uniqueMember={dn})(memberUid={user}))"

_RIGHTS: Final = ("configure", "write", "read", "publish", "subscribe")


class AuthResolver:
    def __init__(self, file: RouteFile, findings: Findings, is_complete: bool) -> None:
        self._section = file.auth
        self._findings = findings
        self._entries = file.users or {}
        self._users = {name.text for name in self._entries}
        self._knows_all_users = is_complete and (file.users is not None or file.lacks("users"))
        self.passwordless: set[str] | None = set()  # the users that need no password; None is all of them

    def resolve(self) -> Auth:
        if (section := self._section) is None:
            return Auth()
        if section.lacks("anonymous", "certificate", "ldap", "oauth2"):
            self._findings.error(section.place, "`auth` needs `anonymous`, `certificate`, `ldap` or `oauth2`")
        written, certificate = section.certificate, None
        if written and written.enabled:
            certificate = CertificateAuth(written.name, self._user(written.otherwise))
        auth = Auth(
            self._user(section.anonymous),
            certificate,
            self._ldap(section.ldap) if section.ldap else None,
            self._oauth2(section.oauth2) if section.oauth2 else None,
        )
        if certificate:
            self.passwordless = None
            self._warn_of_refused_certificates(auth, certificate)
        return auth

    def _warn_of_refused_certificates(self, auth: Auth, certificate: CertificateAuth) -> None:
        """For the users who are plainly meant to log in by one."""
        for name, user in self._entries.items():
            has_password = not user.lacks("password", "password_hash")
            has_other_way = has_password or name.text == auth.anonymous or auth.lends_rights_of(name.text)
            obstacle = auth.against_certificate(name.text, has_password, user.role is not None)
            if obstacle and not user.certificate and (name.text == certificate.otherwise or not has_other_way):
                cause = f"the user {name.shown} {obstacle}, so no certificate stands for it without `certificate: true`"
                self._findings.warn(name.place, cause)

    def _user(self, name: Scalar | None) -> str | None:
        if name is None:
            return None
        if name.text not in self._users and self._knows_all_users:
            hint = self._findings.hint(name.text, self._users)
            self._findings.error(name.place, f"the user {name.shown} is not declared under `users`{hint}")
        if self.passwordless is not None:
            self.passwordless.add(name.text)
        return name.text

    def _ldap(self, section: LdapSection) -> LdapAuth:
        findings = self._findings
        self._require(section, "ldap", "url")
        self._require_one(section, "ldap", "user_dn", "user_base")
        if section.lacks("groups", "otherwise"):
            findings.error(section.place, "`ldap` needs `groups` or `otherwise`, to say which rights its people get")
        for key, other in (("bind_dn", "bind_password"), ("bind_password", "bind_dn")):
            if section.has(key) and section.lacks(other):
                findings.error(section.place_of(key), f"`{key}` needs `{other}`")
        if section.has("user_dn") and section.has("user_attribute"):
            findings.error(section.place_of("user_attribute"), "`user_attribute` is for a search under `user_base`")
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
            findings.error(section.place_of("tls"), "`tls` needs `ldaps://` URLs, or `starttls: true`")
        elif not all(is_loopback(each.host) for each in in_clear):
            cause = "passwords go to this directory in the clear; use `ldaps://` or `starttls: true`"
            findings.warn(section.place_of("url"), cause)
        return LdapAuth(
            directories=tuple(section.url),
            starttls=section.starttls,
            tls=resolve_tls(section.tls, findings),
            timeout=section.timeout / 1000,
            cache=section.cache / 1000,
            user_dn=_text(section.user_dn),
            user_base=_text(section.user_base),
            user_attribute=section.user_dn.text.partition("=")[0] if section.user_dn else section.user_attribute,
            user_filter=_text(section.user_filter) or "(objectClass=*)",
            bind_dn=_text(section.bind_dn),
            bind_password=_text(section.bind_password) or "",
            groups={group.text: self._user(user) or "" for group, user in section.groups.items()},
            group_filter=_text(section.group_filter) or _GROUP_FILTER,
            otherwise=self._user(section.otherwise),
        )

    def _oauth2(self, section: OAuth2Section) -> OAuth2:
        self._require(section, "oauth2", "issuer", "audience")
        self._require_one(section, "oauth2", "jwks_url", "keys")
        audience = _text(section.audience) or ""
        return OAuth2(
            issuer=_text(section.issuer) or "",
            audience=audience,
            audience_claim=section.audience_claim,
            jwks_url=section.jwks_url,
            key_files=tuple(existing_file(value, self._findings) for value in section.keys),
            tls=resolve_tls(section.tls, self._findings),
            algorithms=tuple(section.algorithms) or ALGORITHMS,
            refresh=section.refresh / 1000,
            user_claim=section.user_claim,
            scope_claims=tuple(section.scope_claim),
            scope_prefix=section.scope_prefix.text if section.scope_prefix else f"{audience}.",
            limits_of=self._user(section.limits_of),
        )

    def _require(self, section: Section, name: str, *keys: str) -> None:
        for key in filter(section.lacks, keys):
            self._findings.error(section.place, f"`{name}` needs `{key}`")

    def _require_one(self, section: Section, name: str, first: str, second: str) -> None:
        if section.lacks(first, second) or (section.has(first) and section.has(second)):
            self._findings.error(section.place_of(second), f"`{name}` needs exactly one of `{first}` and `{second}`")


def _text(value: Scalar | None) -> str | None:
    return value.text if value else None


def resolve_user(name: Scalar, section: UserSection, names: Names, passwordless: Collection[str] | None) -> User:
    """`passwordless` are the users that `auth` has a use for. None is all of them."""
    findings = names.findings
    if section.lacks("password", "password_hash") and passwordless is not None and name.text not in passwordless:
        shown = "" if ":" in name.text else f" {name.shown}"  # it may be `name:password`, for want of a space
        findings.error(name.place, f"the user{shown} needs a `password` or a `password_hash`")
    if section.has("password") and section.has("password_hash"):
        findings.error(section.place_of("password_hash"), "give only one of `password` and `password_hash`")
    for vhost in section.vhosts or ():
        names.check_vhost(vhost)
    rate = section.rate
    if rate and rate.has("both") and not rate.lacks("publish", "deliver"):
        findings.error(rate.place_of("both"), "`both` cannot stand beside `publish` or `deliver`")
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
    check_one_syntax(section, findings)
    for written in section.patterns:
        _check_placeholders(written.value, findings)
    return tuple(each.binding_key for each in distinct_patterns(section.patterns, ExchangeType.TOPIC, findings))


def _check_placeholders(value: Scalar, findings: Findings) -> None:
    if set(re.findall(r"\{(\w*)\}", value.text)) - {"user", "client"}:
        findings.error(value.place, f"{value.shown} has a placeholder other than `{{user}}` and `{{client}}`")
    elif re.search(r"(?:^|[./])%[uc](?:$|[./])", value.text):
        findings.warn(value.place, f"in {value.shown}, write `{{user}}` for `%u` and `{{client}}` for `%c`")
