"""From `mosquitto.conf` to a draft: its listeners and general options."""

import re
from pathlib import Path
from typing import Final, NamedTuple

from adapters.link.specs import join_address
from gateway.cli.importing.draft import CannotImport, Draft, Entry, LeftOut, size
from gateway.cli.importing.mosquitto.bridges import add_bridge
from gateway.cli.importing.mosquitto.conf import Configuration, ConfLine, ListenerBlock, OptionBlock, read_configuration
from gateway.cli.importing.mosquitto.users import ListenerLogins, add_users
from gateway.routes.model import LOOPBACK, is_loopback

_WHY_NOT: Final = {
    r"persistence.*|autosave_.*": "a site always keeps its sessions and retained messages, in its own `store`",
    r"log_.*|connection_messages": "a site logs to stderr",
    r"pid_file|user": "that is for whatever starts the site",
    r"max_queued_.*": "a session's queue has no bound unless `limits.buffer` sets one",
}
# Without these, a listener would let in more than it did.
_UNENFORCEABLE: Final = ("mount_point", "psk_hint", "crlfile", "bind_interface", "use_subject_as_username")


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
        raise CannotImport(f"{path}: the file has no options")
    _add_listeners(configuration, draft)
    for bridge in configuration.bridges:
        add_bridge(bridge, draft)
    if (line := general.take("message_size_limit")) and line.as_number() > 0:
        draft.section("limits")["message_size"] = size(line.as_number())
    for line in (line for block in blocks for line in block.lines):
        reasons = (why for options, why in _WHY_NOT.items() if re.fullmatch(options, line.option))
        draft.omit(str(line), next(reasons, "there is no such setting"))
    return draft


def _add_listeners(configuration: Configuration, draft: Draft) -> None:
    default, *listeners = configuration.listeners
    is_local_only = not listeners and not any(line.option in ("port", "bind_address") for line in default.lines)
    if not listeners or any(line.option in ("port", "bind_address") for line in default.lines):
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
    files = {ours: block.take(theirs) for ours, theirs in (("cert", "certfile"), ("key", "keyfile"), ("ca", "cafile"))}
    tls: Entry = {key: str((line.file.parent / line.value).absolute()) for key, line in files.items() if line}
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
