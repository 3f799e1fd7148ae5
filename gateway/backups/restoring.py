"""Putting a backup in the place of a stopped site's store."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from broker.store import StoreError, StoreInUse, rows
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from broker.store.sqlite.file import DATABASE_NAME, connect, lock_folder, sync_folder
from gateway.backups.copy_store import copy_into
from gateway.backups.formats import Backup
from gateway.routes.model import Routes


def restore(backup: Backup, routes: Routes, agree_to_replace: Callable[[], None]) -> Path | None:
    """Returns the folder that the former store was moved to, if there was one. Raises StoreError."""
    if routes.store is None:
        raise StoreError("the route file has the `memory` store, which starts empty; give it a folder or a database")
    backup.verify()
    _check_key(backup, routes)
    if not isinstance(routes.store, Path):
        copy_into(backup.scan(), routes.store)
        return None
    folder, draft = routes.store, routes.store / "restoring"
    try:
        lock = lock_folder(folder)
    except StoreInUse as error:
        raise StoreError(f"{error}; stop the site first") from None
    try:
        if has_store := (folder / DATABASE_NAME).exists():
            agree_to_replace()
        shutil.rmtree(draft, ignore_errors=True)  # left by a crash
        copy_into(backup.scan(), draft)
        aside = _set_aside(folder) if has_store else None
        # A log that has lost its file must not meet the new one.
        (folder / f"{DATABASE_NAME}-wal").unlink(missing_ok=True)
        (draft / DATABASE_NAME).replace(folder / DATABASE_NAME)
        _give_to_owner_of(folder)
        sync_folder(folder)
        return aside
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        os.close(lock)


def _check_key(backup: Backup, routes: Routes) -> None:
    """As the start will, but on the header alone."""
    header = MemoryStore()
    header.commit(dict(backup.scan(rows.STATE, rows.STATE)))
    unlock(header, routes.encryption)


def _set_aside(folder: Path) -> Path:
    """The file keeps its name too, until the new one takes it: after a crash in between, the site would start empty."""
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-%H%M%S-"), dir=folder))
    with suppress(StoreError):  # it may be damaged
        connect(folder / DATABASE_NAME).close()  # takes in its log
    for name in (DATABASE_NAME, f"{DATABASE_NAME}-wal"):
        if (folder / name).exists():
            try:
                os.link(folder / name, aside / name)
            except OSError:
                shutil.copy2(folder / name, aside / name)
    sync_folder(aside)
    return aside


def _give_to_owner_of(folder: Path) -> None:
    """Root restores, but the site runs as a user of its own."""
    if os.geteuid() == 0:
        owner = folder.stat()
        for name in (DATABASE_NAME, "lock"):
            with suppress(OSError):
                os.chown(folder / name, owner.st_uid, owner.st_gid, follow_symlinks=False)
