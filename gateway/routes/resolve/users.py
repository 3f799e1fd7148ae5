"""Resolves `users`."""

import re
from collections.abc import Collection
from typing import Final

from broker.model.identity import Grants
from broker.model.settings import DEFAULT_VHOST, ExchangeType
from gateway.routes.model import Role, User
from gateway.routes.problems import Findings
from gateway.routes.resolve.names import Names
from gateway.routes.resolve.topology import check_one_syntax, distinct_patterns
from gateway.routes.schema.sections import Patterns, UserSection
from gateway.routes.yaml.tree import Scalar

_RIGHTS: Final = ("configure", "write", "read", "publish", "subscribe")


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


def _keys(section: Patterns | None, findings: Findings) -> tuple[bytes, ...] | None:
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
