"""What a route file tells a command about its site: where it listens, and who may log in."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gateway.auth.identity import is_limited
from gateway.cli.terminal import CommandError
from gateway.listeners.run_file import AdminEndpoint, endpoint, look_up
from gateway.routes.loader import Files
from gateway.routes.model import Listener, Role, Serve, User
from gateway.routes.problems import Findings, Position
from gateway.routes.resolve.routes import resolve
from gateway.routes.yaml.text import Unreadable, read_text
from gateway.routes.yaml.tree import MAX_FILE_BYTES, YamlMap, parse_tree
from gateway.routes.yaml.variables import Variables


def find_in_routes(file: Path, for_admin: bool) -> tuple[AdminEndpoint, dict[str, str], str]:
    """Where the site is reached, the passwords by user, and the user to log in as by default.

    Secrets may be missing. An operator's command also gets past errors, since it may be wanted for just those.
    """
    findings, purpose = Findings(), Serve.ADMIN if for_admin else Serve.CLIENTS
    files = Files(file, os.environ, findings)
    routes = resolve(files.tree, findings, is_complete=files.is_complete) if files.tree else None
    address = look_up(file) if for_admin else None
    if routes is not None and not findings.errors:
        address, users = address or endpoint(routes.listeners, purpose), routes.users
        if address is None:
            unset = "".join(f"; {secret.cause}" for secret in findings.missing)
            hint = unset or "; commands need one, such as `http: 15672` under `listen`"
            raise CommandError(f"{file} has no `http` listener that serves `{purpose.value}`{hint}")
    else:
        # A broken file could lead to a default port, where another site may listen.
        if for_admin and address is None:
            address = endpoint(_written_listeners(file, files.tree), purpose)
        if address is None:
            raise CommandError(f"cannot find the site from its route file: {min(findings.errors)}; give --url")
        users = routes.users if routes is not None else _written_users(file)
    passwords = {name: user.password for name, user in users.items() if user.password}
    return address, passwords, _first_admin(users) if for_admin else ""


def _first_admin(users: Mapping[str, User]) -> str:
    """One of the whole site goes before a limited one."""
    admins = sorted((user for user in users.values() if user.role is Role.ADMIN), key=is_limited)
    if os.environ.get("CROSSDOCK_PASSWORD"):
        return admins[0].name if admins else ""
    return next((user.name for user in admins if user.password), "")


def _written_listeners(file: Path, tree: YamlMap | None) -> tuple[Listener, ...]:
    """Those of the `listen` section, if that is sound by itself.

    A command that runs as another user or in another container cannot see the site's run file.
    """
    findings = Findings()
    if tree is None:
        tree = _section_alone(file, "listen", findings)
    if tree is None or "listen" not in tree.entries:
        return ()
    routes = resolve(YamlMap(Position(str(file)), {"listen": tree.entries["listen"]}), findings)
    return () if findings.errors else routes.listeners


def _written_users(file: Path) -> Mapping[str, User]:
    tree = _section_alone(file, "users", Findings())
    return resolve(tree, Findings()).users if tree else {}


def _section_alone(file: Path, name: str, findings: Findings) -> YamlMap | None:
    """One section of a file that is not YAML as a whole: from its key to the next line that starts with a word."""
    with suppress(Unreadable):
        text = re.sub(r"\r\n?", "\n", read_text(file, MAX_FILE_BYTES))
        if section := re.search(rf"(?ms)^{name}:.*?(?=^[^\s#]|\Z)", text):
            return parse_tree(section[0], str(file), Variables(os.environ, findings), findings)
    return None
