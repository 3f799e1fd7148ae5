"""Mosquitto's bridges, each as a remote and a shovel for each direction of a `topic` line."""

import re
from itertools import count
from typing import Final, NamedTuple

from broker.model.topic_syntax import TopicSyntax, to_key_pattern
from broker.model.topics import covers, overlap, steps_of
from gateway.cli.importing.draft import NO_DEDUP, Draft, Entry, as_template, unused
from gateway.cli.importing.mosquitto.conf import ConfLine, OptionBlock
from gateway.routes.units import duration

_VERSIONS: Final = {"mqttv50": "5", "mqttv311": "3.1.1"}
_SYSTEM_AUTHORITIES: Final = "/etc/ssl/certs"


class _BridgeTopic(NamedTuple):
    line: ConfLine
    direction: str  # "in" or "out"
    pattern: str
    old_prefix: str
    new_prefix: str

    @property
    def steps(self) -> list[bytes]:
        return steps_of(to_key_pattern((self.old_prefix + self.pattern).encode(), TopicSyntax.TOPIC))

    @property
    def template(self) -> str:
        if not self.old_prefix or self.old_prefix == self.new_prefix:
            return as_template(self.new_prefix.removeprefix(self.old_prefix)) + "{key}"
        numbers = count(1)
        return as_template(self.new_prefix) + re.sub(
            r"[+#]", lambda _: f"{{{next(numbers)}}}", as_template(self.pattern)
        )


def add_bridge(bridge: OptionBlock, draft: Draft) -> None:
    head = bridge.take("connection")
    assert head is not None
    name, what = unused(head.value, draft.section("remotes")), f"bridge {head.value}"
    if bridge.take_all("bridge_psk", "bridge_identity"):
        draft.omit(what, "left out: there is no TLS by a pre-shared key")
        bridge.lines.clear()
        return
    draft.section("remotes")[name] = _remote(name, head, bridge, draft)
    retry = _retry(bridge)
    for way in _distinct([way for line in bridge.take_all("topic") for way in _ways(line, draft)], draft):
        source, to = {"topic": way.old_prefix + way.pattern}, {"topic": way.template}
        is_out, remote = way.direction == "out", {"remote": name}
        ends = {"from": source if is_out else remote | source, "to": remote | to if is_out else to}
        subject = "-".join(re.findall(r"\w+", way.pattern or way.old_prefix)[:2]) or "all"
        shovels = draft.section("shovels")
        shovels[unused(f"{name}-{subject}-{way.direction}", shovels)] = ends | retry | NO_DEDUP
    if bridge.switch("notifications", True):
        draft.omit(f"{what}, notifications", "a link's state is in `crossdock status`, not under $SYS")
    if bridge.switch("cleansession"):
        draft.omit(f"{what}, cleansession", "the session at the remote is always kept, and collects while we are away")
    bridge.switch("try_private")  # a link never echoes
    if (line := bridge.take("start_type")) and line.value.lower() != "automatic":
        draft.omit(str(line), "a link is always connected")


def _remote(name: str, head: ConfLine, bridge: OptionBlock, draft: Draft) -> Entry | list[str]:
    files = {
        key: bridge.take(f"bridge_{option}file") for key, option in (("ca", "ca"), ("cert", "cert"), ("key", "key"))
    }
    tls: Entry = {key: str((line.file.parent / line.value).absolute()) for key, line in files.items() if line}
    folder, trusts_system = bridge.take("bridge_capath"), bridge.switch("bridge_tls_use_os_certs")
    if folder and "ca" not in tls and folder.value.rstrip("/") != _SYSTEM_AUTHORITIES:
        tls["ca"] = draft.variable(f"{name}_ca", f"one PEM file with the certificates in {folder.value}")
    elif folder and "ca" in tls:
        draft.omit(str(folder), "a remote has one `ca` file; add these certificates to it")
    if bridge.switch("bridge_insecure"):
        draft.omit(f"bridge {head.value}, bridge_insecure", "a remote's certificate must always name its host")
    scheme = "mqtts" if tls or folder or trusts_system else "mqtt"
    user, password = bridge.take("remote_username", "username"), bridge.take("remote_password", "password")
    if password and not user:
        draft.omit(str(password), "it has no user name, so Mosquitto does not send it either")
    urls = []
    for line in bridge.take_all("address", "addresses"):
        for address in line.value.split():
            host, colon, port = address.rpartition(":")
            if address.startswith("#") or (colon and not re.fullmatch(r"[0-9]{1,5}", port)):
                raise line.error("expected one or more of host or host:port; a comment needs a line of its own")
            host, number = (host.strip("[]"), int(port)) if colon else (address, 1883)
            urls.append(draft.url(name, scheme, host, number, user.value if user else "", bool(user and password)))
    if not urls:
        raise head.error("this bridge has no `address`")
    entry: Entry = {"url": urls} | ({"tls": tls} if tls else {})
    if client := bridge.take("remote_clientid", "clientid"):
        entry["client_id"] = client.value
    else:
        why = "the session at the remote is named after `site`, so each site needs a name of its own; see --site"
        draft.omit(f"bridge {head.value}, default client id", why)
    if (version := bridge.take("bridge_protocol_version")) and version.value.lower() in _VERSIONS:
        entry["version"] = _VERSIONS[version.value.lower()]
    elif version:
        draft.omit(str(version), "a link speaks MQTT 5 or 3.1.1")
    if (keepalive := bridge.take("keepalive_interval")) and keepalive.as_number() > 0:
        entry["heartbeat"] = duration(keepalive.as_number() * 1000)
        entry["timeout"] = duration(max(keepalive.as_number() * 2, 30) * 1000)
    return entry if len(entry) > 1 else urls


def _retry(bridge: OptionBlock) -> Entry:
    if (line := bridge.take("restart_timeout")) is None:
        return {}
    seconds = [max(line._replace(value=word).as_number(), 1) for word in line.value.split()[:2]]
    return {"retry": {"first": duration(min(seconds) * 1000), "max": duration(max(seconds) * 1000)}}


def _ways(line: ConfLine, draft: Draft) -> list[_BridgeTopic]:
    words = ["" if word == '""' else word for word in re.findall(r'""|"[^"]+"|\S+', line.value)]
    words = [word[1:-1] if re.fullmatch(r'".+"', word) else word for word in words]
    pattern, direction, qos, local, remote = (*words, *("", "out", "0", "", "")[len(words) :])[:5]
    if len(words) > 5 or direction.lower() not in ("in", "out", "both") or qos not in ("0", "1", "2"):
        raise line.error("expected a pattern, then in, out or both, a QoS, and the local and the remote prefix")
    if re.search(r"[+#]", local + remote) or not (pattern or (local and remote)):
        raise line.error("a prefix holds no wildcard, and an empty pattern needs both; a comment needs its own line")
    if (local + pattern).startswith("$SYS"):
        draft.omit(str(line), "left out: the site's own $SYS topics do not cross links")
        return []
    if qos == "2":
        draft.omit(f"{line}, QoS 2", "a link uses QoS 1, so the remote may get a repeat after a lost connection")
    ways = {
        "out": _BridgeTopic(line, "out", pattern, local, remote),
        "in": _BridgeTopic(line, "in", pattern, remote, local),
    }
    return [way for name, way in ways.items() if direction.lower() in (name, "both")]


def _distinct(ways: list[_BridgeTopic], draft: Draft) -> list[_BridgeTopic]:
    """A bridge sends a message once however many of its lines match, but each shovel would send it."""
    kept: list[_BridgeTopic] = []
    for way in ways:
        alike = [each for each in kept if (each.direction, *each[3:]) == (way.direction, *way[3:])]
        if not any(covers(each.steps, way.steps) for each in alike):
            kept = [each for each in kept if each not in alike or not covers(way.steps, each.steps)] + [way]
    for index, way in enumerate(kept):
        for other in kept[:index]:
            if other.direction == way.direction and overlap(other.steps, way.steps):
                draft.omit(str(way.line), f"it overlaps line {other.line.number}, and what matches both crosses twice")
    return kept
