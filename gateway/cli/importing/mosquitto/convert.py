"""From `mosquitto.conf` to a draft: its listeners, general options and bridges."""

import re
from itertools import count
from pathlib import Path
from typing import Final, NamedTuple

from adapters.link.specs import join_address
from broker.model.topic_syntax import TopicSyntax, to_key_pattern
from broker.model.topics import covers, overlap, steps_of
from gateway.cli.importing.draft import NO_DEDUP, Draft, Entry, LeftOut, as_template, size, unused
from gateway.cli.importing.mosquitto.conf import Configuration, ConfLine, ListenerBlock, OptionBlock, read_configuration
from gateway.cli.importing.mosquitto.users import ListenerLogins, add_users
from gateway.cli.terminal import CommandError
from gateway.routes.model import LOOPBACK, is_loopback
from gateway.routes.units import duration

_WHY_NOT: Final = {
    r"persistence.*|autosave_.*": "a site always keeps its sessions and retained messages, in its own `store`",
    r"log_.*|connection_messages": "a site logs to stderr",
    r"pid_file|user": "that is for whatever starts the site",
    r"max_queued_.*": "a session's queue has no bound unless `limits.buffer` sets one",
}
# Without these, a listener would let in more than it did.
_UNENFORCEABLE: Final = ("mount_point", "psk_hint", "crlfile", "bind_interface", "use_subject_as_username")

_VERSIONS: Final = {"mqttv50": "5", "mqttv311": "3.1.1"}
_SYSTEM_AUTHORITIES: Final = "/etc/ssl/certs"


class _Listener(NamedTuple):
    what: str
    host: str
    logins: ListenerLogins
    protocol: str
    entry: Entry


def from_mosquitto(path: Path, text: str) -> Draft:
    draft = Draft()
    configuration = read_configuration(path, text, draft)
    general = configuration.general
    blocks = [general, *configuration.listeners, *configuration.bridges]
    if not any(block.lines for block in (*blocks, configuration.listeners[0].logins)):
        raise CommandError(f"{path}: the file has no options")
    _add_listeners(configuration, draft)
    for bridge in configuration.bridges:
        _add_bridge(bridge, draft)
    if (line := general.take("message_size_limit")) and line.as_number() > 0:
        draft.section("limits")["message_size"] = size(line.as_number())
    for line in (line for block in blocks for line in block.lines):
        reasons = (why for options, why in _WHY_NOT.items() if re.fullmatch(options, line.option))
        draft.omit(str(line), next(reasons, "there is no such setting"))
    return draft


def _add_listeners(configuration: Configuration, draft: Draft) -> None:
    default, *listeners = configuration.listeners
    names_default = any(line.option in ("port", "bind_address") for line in default.lines)
    is_local_only = not listeners and not names_default
    if not listeners or names_default:
        listeners.insert(0, default)
    is_per_listener = configuration.general.switch("per_listener_settings")
    shared = [line for each in configuration.listeners for line in each.logins.lines]
    prefixes = configuration.general.take_all("clientid_prefixes")
    usable = []
    for listener in listeners:
        head = listener.take("listener", "port")
        what = str(head or "the default listener")
        host, port = _address(head, listener, is_local_only)
        # Options that come before the first listener are the first one's.
        own = listener.logins.lines + (default.logins.lines if listener is listeners[0] is not default else [])
        logins = ListenerLogins.read(
            OptionBlock([*(own if is_per_listener else shared), *prefixes]), listener, is_local_only
        )
        try:
            usable.append(_Listener(what, host, logins, *_listener(listener, host, port, logins, draft, what)))
        except LeftOut as reason:
            draft.omit(what, f"left out: {reason}")
            listener.lines.clear()
    if usable:
        _add_those_that_agree(usable, draft)
    else:
        draft.omit("listeners", "none was carried over, so the site serves the usual ports on loopback")


def _add_those_that_agree(listeners: list[_Listener], draft: Draft) -> None:
    """A site has one set of logins and rights: that which leaves the most listeners no more open than they were."""
    chosen = max(listeners, key=lambda choice: sum(each.logins.admit_all_of(choice.logins) for each in listeners))
    logins = chosen.logins
    kept = [each for each in listeners if each.logins.admit_all_of(logins)]
    for each in listeners:
        if each not in kept:
            draft.omit(each.what, f"left out: a site has one set of logins and rights, which is that of {chosen.what}")
            continue
        if (each.logins.allows_anonymous, each.logins.paths) != (logins.allows_anonymous, logins.paths):
            draft.omit(each.what, f"narrowed: it has the logins and rights of {chosen.what}")
        entry = each.entry if len(each.entry) > 1 else each.entry["address"]
        draft.section("listen").setdefault(each.protocol, []).append(entry)
    add_users(logins, all(is_loopback(each.host) for each in kept), draft)


def _address(head: ConfLine | None, listener: ListenerBlock, is_local_only: bool) -> tuple[str, int]:
    port, _, host = (head.value if head else "1883").partition(" ")
    if head and (not re.fullmatch(r"[0-9]{1,5}", port) or " " in host.strip()):
        raise head.error(f"`{head.option}` needs a port, and then at most an address")
    bound = listener.take("bind_address")
    domain = listener.take("socket_domain")
    everywhere = "::" if domain and domain.value == "ipv6" else "0.0.0.0"
    return host.strip() or (bound.value if bound else LOOPBACK if is_local_only else everywhere), int(port)


def _listener(
    block: OptionBlock, host: str, port: int, logins: ListenerLogins, draft: Draft, what: str
) -> tuple[str, Entry]:
    if not port:
        raise LeftOut("a site does not listen on a Unix socket")
    if lines := [line for line in block.take_all(*_UNENFORCEABLE) if line.value.lower() != "false"]:
        raise LeftOut(f"there is no {lines[0].option}, and without it the listener would allow more")
    entry: Entry = {"address": port if host == LOOPBACK else join_address(host, port)}
    tls = block.take_paths(cert="certfile", key="keyfile", ca="cafile")
    if logins.needs_certificate:
        tls["verify_client"] = True
    else:
        tls.pop("ca", None)  # it checks nobody
    if tls:
        entry["tls"] = tls
    if (protocol := block.take("protocol")) is None or protocol.value.lower() == "mqtt":
        return "mqtt", entry
    if protocol.value.lower() != "websockets":
        raise protocol.error("`protocol` must be mqtt or websockets")
    draft.omit(f"{what}, websockets", "clients must use the path /ws, and pages need their `origins` listed")
    return "http", entry | {"serve": "clients"}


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


def _add_bridge(bridge: OptionBlock, draft: Draft) -> None:
    head = bridge.take("connection")
    assert head is not None
    name, what = unused(head.value, draft.section("remotes")), f"bridge {head.value}"
    if bridge.take_all("bridge_psk", "bridge_identity"):
        draft.omit(what, "left out: there is no TLS by a pre-shared key")
        bridge.lines.clear()
        return
    draft.section("remotes")[name] = _remote(name, head, bridge, draft)
    retry = _retry(bridge)
    for topic in _distinct([topic for line in bridge.take_all("topic") for topic in _topics(line, draft)], draft):
        source, to = {"topic": topic.old_prefix + topic.pattern}, {"topic": topic.template}
        is_out, remote = topic.direction == "out", {"remote": name}
        ends = {"from": source if is_out else remote | source, "to": remote | to if is_out else to}
        subject = "-".join(re.findall(r"\w+", topic.pattern or topic.old_prefix)[:2]) or "all"
        shovels = draft.section("shovels")
        shovels[unused(f"{name}-{subject}-{topic.direction}", shovels)] = ends | retry | NO_DEDUP
    if bridge.switch("notifications", True):
        draft.omit(f"{what}, notifications", "a link's state is in `crossdock status`, not under $SYS")
    if bridge.switch("cleansession"):
        draft.omit(f"{what}, cleansession", "the session at the remote is always kept, and collects while we are away")
    bridge.switch("try_private")  # a link never echoes
    if (line := bridge.take("start_type")) and line.value.lower() != "automatic":
        draft.omit(str(line), "a link is always connected")


def _remote(name: str, head: ConfLine, bridge: OptionBlock, draft: Draft) -> Entry | list[str]:
    tls = bridge.take_paths(ca="bridge_cafile", cert="bridge_certfile", key="bridge_keyfile")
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


def _topics(line: ConfLine, draft: Draft) -> list[_BridgeTopic]:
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
    topics = {
        "out": _BridgeTopic(line, "out", pattern, local, remote),
        "in": _BridgeTopic(line, "in", pattern, remote, local),
    }
    return [topic for name, topic in topics.items() if direction.lower() in (name, "both")]


def _distinct(topics: list[_BridgeTopic], draft: Draft) -> list[_BridgeTopic]:
    """A bridge sends a message once however many of its lines match, but each shovel would send it."""
    kept: list[_BridgeTopic] = []
    for topic in topics:
        alike = [each for each in kept if (each.direction, *each[3:]) == (topic.direction, *topic[3:])]
        if not any(covers(each.steps, topic.steps) for each in alike):
            kept = [each for each in kept if each not in alike or not covers(topic.steps, each.steps)] + [topic]
    for index, topic in enumerate(kept):
        for other in kept[:index]:
            if other.direction == topic.direction and overlap(other.steps, topic.steps):
                draft.omit(
                    str(topic.line), f"it overlaps line {other.line.number}, and what matches both crosses twice"
                )
    return kept
