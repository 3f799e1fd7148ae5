"""Resolves remotes."""

import os
from dataclasses import replace
from pathlib import Path

from adapters.link.descriptor import RemoteKind
from adapters.link.keys import ValueType
from adapters.link.specs import Remote, RemoteTls, RemoteUrl
from gateway.routes.problems import Findings, MissingSecret, one_of
from gateway.routes.schema.auth import ListenerTlsSection, RemoteTlsSection
from gateway.routes.schema.sections import RemoteSection, RouteFile
from gateway.routes.yaml.tree import Scalar
from gateway.routes.yaml.variables import beside


def resolve_remotes(file: RouteFile) -> dict[str, Remote]:
    resolved = (_remote(name, section, file.findings) for name, section in (file.remotes or {}).items())
    return {remote.name: remote for remote in resolved if remote}


def _remote(name: Scalar, section: RemoteSection, findings: Findings) -> Remote | None:
    if section.lacks("url"):
        findings.error(name.place, f"the remote {name.shown} needs a `url`")
    if not section.url:
        kinds = section.implied_kinds()
        types = [_types_at(kind, section) for kind in kinds]
        if kinds and all(each == types[0] for each in types):  # they would all read its keys alike
            section.read_options(kinds[0])
        return None
    kind = section.url[0].kind
    if kind.extra and (cause := kind.extra.fault(kind.noun)):
        findings.error(section.url[0].place, cause)
    _refuse_keys_of_others(kind, section)
    remote = Remote(
        name.text,
        _urls(section, findings),
        heartbeat=section.heartbeat / 1000,
        timeout=section.timeout / 1000,
        rate=section.rate,
        tls=resolve_tls(section.tls),
        options=section.read_options(kind),
        trust_user_id=section.trust_user_id,
    )
    section.report(kind.check_remote(remote, section))
    return remote


def _types_at(kind: RemoteKind, section: RemoteSection) -> dict[str, object]:
    return {key: each.type for key, each in kind.remote_options.declared().items() if section.has(key)}


def _refuse_keys_of_others(kind: RemoteKind, section: RemoteSection) -> None:
    for key, kinds in section.kinds_by_key().items():
        if section.has(key) and kind not in kinds:
            cause = f"`{key}` is only for a remote of the kind {one_of(each.name for each in kinds)}"
            is_headers = kinds[0].remote_options.declared()[key].type is ValueType.HTTP_HEADERS
            advice = "to set headers on messages, move it to the shovel" if is_headers else "leave it out"
            section.error(f"{cause}; {advice}", key)


def _urls(section: RemoteSection, findings: Findings) -> tuple[RemoteUrl, ...]:
    urls: list[RemoteUrl] = []
    for written in section.url:
        url, first = written.urls[0], section.url[0]
        for key, in_url in (("user", url.user), ("password", url.password)):
            if in_url and section.has(key):
                section.error(f"`{key}` is in the URL too; give it once", key)
        if section.has("password") and not url.user and section.lacks("user"):
            section.error("`password` needs a `user`, beside it or in the URL", "password")
        if written.kind is not first.kind:
            findings.error(written.place, "all URLs of a remote must be for one protocol; declare a remote for each")
        elif url.vhost != first.urls[0].vhost:
            findings.error(written.place, "all URLs of a remote must have the same path, which is its vhost")
        if section.has("tls") and not url.is_secure:
            secure = next(each.tls_name for each in written.kind.schemes if each.name == url.scheme)
            findings.error(written.place, f"`tls` does not apply to a URL in the clear; start it with `{secure}://`")
        user = section.user.text if section.user else url.user
        password = section.password.text if section.password else url.password
        urls += (replace(each, user=user, password=password) for each in written.urls)
    return tuple(urls)


def resolve_tls(tls: RemoteTlsSection | None) -> RemoteTls:
    if tls is None:
        return RemoteTls()
    if tls.has("key") and tls.lacks("cert"):
        tls.error("`key` needs the `cert` that it belongs to", "key")
    return tls_files(tls)


def tls_files(tls: RemoteTlsSection | ListenerTlsSection) -> RemoteTls:
    return RemoteTls(*(existing_file(value, tls.findings) if value else None for value in (tls.ca, tls.cert, tls.key)))


def existing_file(value: Scalar, findings: Findings) -> Path:
    path = beside(value.place, value.text).absolute()
    if not os.path.isfile(path):
        # As typed, since a variable may hold the key itself where its path belongs.
        findings.missing.add(MissingSecret(value.place, "file", value.typed, f"there is no file {value.shown}"))
    return path
