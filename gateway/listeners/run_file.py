"""The run file, which tells commands where a running site serves `admin`. It is found by the route file's path.

The route file may since have been broken, or given another port, and that is when commands need the site most.
A run file counts only while its writer holds a lock on it, so one that a crash left behind leads nowhere.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Final, NamedTuple

from gateway.routes.model import Listener, Serve

_OWN_ADDRESS: Final = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class AdminEndpoint(NamedTuple):
    """Where a command reaches a site, and which certificate it trusts there."""

    url: str
    certificate: str | None  # the path of the listener's own
    served: str = ""  # that certificate as the site read it; after a renewal the file has another until the reload


def first_certificate(file: Path) -> str:
    """Without the key, which the file may hold too. Raises OSError."""
    first = re.search(r"(?s)-----BEGIN CERTIFICATE.*?END CERTIFICATE-----", file.read_text("latin-1"))
    return first[0] if first else ""


def endpoint(
    listeners: Iterable[Listener], purpose: Serve, served: Mapping[Listener, str] | None = None
) -> AdminEndpoint | None:
    """The listener that is easiest to reach from the site's own machine."""
    fitting = [listener for listener in listeners if purpose in listener.serve]
    if not fitting:
        return None
    chosen = min(fitting, key=lambda each: each.tls is not None)
    address = replace(chosen, host=_OWN_ADDRESS.get(chosen.host, chosen.host)).address
    if chosen.tls is None:
        return AdminEndpoint(f"http://{address}", None)
    return AdminEndpoint(f"https://{address}", str(chosen.tls.cert.absolute()), (served or {}).get(chosen, ""))


class RunFile:
    """Writes the site's run file. Where none can be written, commands go by the route file alone."""

    def __init__(self, route_file: Path) -> None:
        self._prefix = _prefix(route_file)
        self._held: tuple[Path, IO[str]] | None = None
        self._announced: AdminEndpoint | None = None

    def announce(self, served: Mapping[Listener, str]) -> None:
        """Each open listener, with its certificate if it has one."""
        if (admin := endpoint(served, Serve.ADMIN, served)) == self._announced:
            return
        self.close()
        self._announced = admin
        if admin is None:
            return
        with suppress(OSError):
            _folder().mkdir(mode=0o700, exist_ok=True)
            if _is_private(_folder()):
                self._write(admin)
                for path in _folder().glob("*.json"):
                    if _read_live(path) is None:
                        path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._held is not None:
            (path, file), self._held = self._held, None
            with suppress(OSError), file:
                path.with_suffix(".json").unlink(missing_ok=True)
                path.unlink(missing_ok=True)

    def _write(self, admin: AdminEndpoint) -> None:
        """It gets its name once it is locked, or another site could clear it away."""
        draft = _folder() / f"{self._prefix}-{secrets.token_hex(4)}.draft"
        file = draft.open("x")
        self._held = draft, file
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump(admin, file)
        file.flush()
        draft.rename(draft.with_suffix(".json"))


def look_up(route_file: Path) -> AdminEndpoint | None:
    with suppress(OSError, ValueError, TypeError):
        if _is_private(_folder()):
            for text in filter(None, map(_read_live, _folder().glob(f"{_prefix(route_file)}-*.json"))):
                return AdminEndpoint(*json.loads(text))
    return None


def _read_live(path: Path) -> bytes | None:
    """The content of a run file, or None unless its writer still holds the lock."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"crossdock-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    """Whoever could write a run file would be sent the operator's password."""
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def _prefix(route_file: Path) -> str:
    """The file itself may be a link that is swapped, so only its folder is resolved."""
    path = os.path.join(os.path.realpath(route_file.parent), route_file.name)
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
