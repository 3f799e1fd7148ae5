"""Resolves remotes."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Final

from adapters.link.specs import SECURE_SCHEMES, Remote, RemoteTls, RemoteUrl
from gateway.routes.problems import Findings, MissingSecret, one_of
from gateway.routes.schema.auth import RemoteTlsSection
from gateway.routes.schema.sections import RemoteSection
from gateway.routes.yaml.tree import Scalar
from gateway.routes.yaml.variables import beside

_KINDS_WITH: Final = {"headers": ("http", "crossdock"), "version": ("mqtt", "stomp"), "client_id": ("mqtt",)}
_VERSIONS: Final = {"mqtt": ("5", "3.1.1"), "stomp": ("1.2", "1.1")}
_SECURE_SCHEME_OF: Final = {clear: secure for secure, clear in SECURE_SCHEMES.items()}
_HEADER_NAME: Final = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS: Final = ("connection", "content-length", "expect", "idempotency-key", "transfer-encoding", "upgrade")


def resolve_remote(name: Scalar, section: RemoteSection, findings: Findings) -> Remote | None:
    if section.lacks("url"):
        findings.error(name.place, f"the remote {name.shown} needs a `url`")
    if not (urls := _urls(section, findings)):
        return None
    remote = Remote(name.text, urls)
    for key, kinds in _KINDS_WITH.items():
        if section.has(key) and remote.kind not in kinds:
            cause = f"`{key}` is only for a remote of the kind {one_of(kinds)}"
            advice = "to set headers on messages, move it to the shovel" if key == "headers" else "leave it out"
            findings.error(section.place_of(key), f"{cause}; {advice}")
    return replace(
        remote,
        heartbeat=section.heartbeat / 1000 if section.heartbeat else remote.heartbeat,
        timeout=section.timeout / 1000 if section.timeout else remote.timeout,
        rate=section.rate,
        trust_user_id=section.trust_user_id,
        tls=resolve_tls(section.tls, findings),
        headers=_headers(section, remote, findings) if remote.kind in _KINDS_WITH["headers"] else {},
        version=_version(section.version, remote.kind, findings),
        client_id=section.client_id.text if section.client_id else None,
    )


def _urls(section: RemoteSection, findings: Findings) -> tuple[RemoteUrl, ...]:
    urls = []
    for written in section.url:
        url, first = written.url, section.url[0]
        for key, in_url in (("user", url.user), ("password", url.password)):
            if in_url and section.has(key):
                findings.error(section.place_of(key), f"`{key}` is in the URL too; give it once")
        if section.has("password") and not url.user and section.lacks("user"):
            findings.error(section.place_of("password"), "`password` needs a `user`, beside it or in the URL")
        if written.kind != first.kind:
            findings.error(written.place, "all URLs of a remote must be for one protocol; declare a remote for each")
        elif url.vhost != first.url.vhost:
            findings.error(written.place, "all URLs of a remote must have the same path, which is its vhost")
        if section.has("tls") and not url.is_secure:
            cause = f"`tls` does not apply to a URL in the clear; start it with `{_SECURE_SCHEME_OF[url.scheme]}://`"
            findings.error(written.place, cause)
        user = section.user.text if section.user else url.user
        if written.kind == "http" and user and ":" in user:
            findings.error(written.place, "HTTP cannot log in a user whose name holds a `:`; use `headers` for a token")
        urls.append(replace(url, user=user, password=section.password.text if section.password else url.password))
    return tuple(urls)


def resolve_tls(tls: RemoteTlsSection | None, findings: Findings) -> RemoteTls:
    if tls is None:
        return RemoteTls()
    if tls.has("key") and tls.lacks("cert"):
        findings.error(tls.place_of("key"), "`key` needs the `cert` that it belongs to")
    return RemoteTls(*(existing_file(value, findings) if value else None for value in (tls.ca, tls.cert, tls.key)))


def existing_file(value: Scalar, findings: Findings) -> Path:
    path = beside(value.place, value.text).absolute()
    if not os.path.isfile(path):
        # As typed, since a variable may hold the key itself where its path belongs.
        findings.missing.add(MissingSecret(value.place, "file", value.typed, f"there is no file {value.shown}"))
    return path


def _headers(section: RemoteSection, remote: Remote, findings: Findings) -> dict[str, str]:
    """No message quotes a name that is not valid, since it may be a whole header line."""
    seen = set()
    for name, value in section.headers.items():
        folded = name.text.lower()
        if not _HEADER_NAME.fullmatch(name.text):
            findings.error(name.place, "this is no header name; write `Name: value`, with a space after the colon")
        elif folded in _OWN_HEADERS:
            findings.error(name.place, f"the header {name.shown} is set by the link; leave it out")
        elif folded in seen:
            findings.error(name.place, f"the header {name.shown} is given twice; join its values with a comma")
        elif folded == "authorization" and remote.kind == "http" and any(url.user for url in remote.urls):
            findings.error(name.place, "the remote's `user` and `password` are sent in this header; give one of them")
        if not value.text.replace("\t", "").isprintable():
            findings.error(value.place, "a header cannot hold a line break or another control character")
        seen.add(folded)
    return {name.text: value.text for name, value in section.headers.items()}


def _version(value: Scalar | None, kind: str, findings: Findings) -> str | None:
    if value is None or kind not in _VERSIONS:
        return None
    version = value.text.strip()
    if version == "5.0":
        version = "5"
    if version not in _VERSIONS[kind]:
        findings.error(value.place, f"`version`: {value.shown} is not {one_of(_VERSIONS[kind])}")
    return version
