"""Refuses a start that would leave a route file's store behind, as after a change of `site` or `store`.

Several sites may keep their stores in one folder, so each store notes which route file runs it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from broker.store import StoreError
from broker.store.sqlite.file import DATABASE_NAME
from gateway.routes.model import Routes

_OWNER: Final = "route-file"  # its path as seen from the store's folder, so that the two can move together


def check_for_former_store(routes: Routes, file: Path, rename: bool, new_store: bool) -> None:
    """Before a store is opened. `new_store` is the operator's word that the former one may stay behind."""
    folder = routes.store if isinstance(routes.store, Path) else None
    if folder is not None and os.path.exists(folder / DATABASE_NAME):
        return
    former = list(dict.fromkeys(_former_stores(routes.site, folder, file)))
    if new_store:
        for each in former:
            disown(each)
    if new_store or not former:
        return
    shown = " or ".join(map(str, former[:5]))
    if folder is None:
        raise StoreError(
            f"{file.name} now names another kind of store, and would leave the one in {shown} behind. Copy it to a "
            "database with `crossdock copy-store`, or to go on without it, run once with --new-store"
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
        if _read(folder / _OWNER) != (owner := _seen_from(folder, file)):
            (folder / _OWNER).write_bytes(owner)
        (folder / _OWNER).chmod(0o600)  # like all in the folder
    with suppress(OSError):  # the file's folder is often read-only
        if folder.parent.resolve() != _default_place(file) and _read(_pointer_of(file)) != os.fsencode(folder):
            _pointer_of(file).write_bytes(os.fsencode(folder))


def disown(folder: Path) -> None:
    """No start need care for this store any more."""
    with suppress(OSError):
        (folder / _OWNER).write_bytes(b"none")


def _former_stores(site: str, folder: Path | None, file: Path) -> Iterator[Path]:
    places = dict.fromkeys([_default_place(file), *([folder.parent] if folder else [])])
    found = [path.parent for place in places for path in sorted(place.glob(f"*/{DATABASE_NAME}"))]
    if pointer := _read(_pointer_of(file)):
        found += [path for path in [Path(os.fsdecode(pointer))] if os.path.exists(path / DATABASE_NAME)]
    for each in found:
        if owner := _read(each / _OWNER):
            is_ours = owner == _seen_from(each, file)
        else:  # made by an earlier version
            is_ours = folder is not None and (folder.parent.name == "data" or each.name == site) and _is_idle(each)
        if is_ours:
            yield each


def _default_place(file: Path) -> Path:
    return file.absolute().parent.resolve() / "data"


def _pointer_of(file: Path) -> Path:
    """It names a store that lies elsewhere."""
    return file.with_name(f".{file.name}.store")


def _read(note: Path) -> bytes:
    try:
        return note.read_bytes()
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
