"""Refuses a start that would leave a route file's store behind, as after a change of `site` or `store`.

Several sites may keep their stores in one folder, so each store notes which route file runs it.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.store import StoreError
from broker.store.database import DATABASE_NAME
from gateway.routes.model import Routes

_OWNER: Final = "route-file"  # its path as seen from the store's folder, so that the two can move together


def check_for_former_store(routes: Routes, file: Path, rename: bool, new_store: bool) -> None:
    """Before a store is opened. `new_store` is the operator's word that the former one may stay behind."""
    folder = routes.store if isinstance(routes.store, Path) else None
    if routes.store is None or (folder is not None and os.path.exists(folder / DATABASE_NAME)):
        return
    is_default = folder is not None and (folder.parent.name, folder.name) == ("data", routes.site)
    places = {file.absolute().parent / "data", *([folder.parent] if folder else [])}
    former = [
        path.parent
        for place in places
        for path in sorted(place.glob(f"*/{DATABASE_NAME}"))
        if _is_idle(path.parent) and _was_run_by(path.parent, file, is_default)
    ]
    if new_store:
        for each in former:
            disown(each)
    if new_store or not former:
        return
    shown = " or ".join(map(str, former[:5]))
    if folder is None:
        raise StoreError(
            f"{file.name} now names a database, and would leave its store in {shown} behind. Copy it with "
            "`crossdock copy-store`, or to go on without it, run once with --new-store"
        )
    if rename:
        raise StoreError(f"{folder} holds no store to rename; first move the site's own there from {shown}")
    raise StoreError(
        f"site {routes.site} would start with an empty store, and leave the one in {shown} behind. To keep it, move "
        f"it to {folder}, and for a new site name run once with --rename-site. To start empty, run once with "
        "--new-store"
    )


def note_route_file(folder: Path, file: Path) -> None:
    """For a store that is open. A full disk must not stop the start."""
    with suppress(OSError):
        if _owner_of(folder) != (owner := _seen_from(folder, file)):
            (folder / _OWNER).write_bytes(owner)


def disown(folder: Path) -> None:
    """No start need care for this store any more."""
    with suppress(OSError):
        (folder / _OWNER).write_bytes(b"none")


def _was_run_by(folder: Path, file: Path, if_unknown: bool) -> bool:
    owner = _owner_of(folder)
    return owner == _seen_from(folder, file) if owner else if_unknown


def _owner_of(folder: Path) -> bytes:
    try:
        return (folder / _OWNER).read_bytes()
    except OSError:
        return b""


def _seen_from(folder: Path, file: Path) -> bytes:
    """The file itself may be a link whose target changes, as in a mounted ConfigMap."""
    return os.fsencode(os.path.relpath(file.absolute().parent.resolve() / file.name, folder.resolve()))


def _is_idle(folder: Path) -> bool:
    """By the process that last held it. Trying the lock could refuse the start of the site that it belongs to."""
    try:
        holder = int((folder / "lock").read_bytes())
    except (OSError, ValueError):
        return True
    return holder == os.getpid() or not os.path.exists(f"/proc/{holder}")  # in a container, each run has the same pid
