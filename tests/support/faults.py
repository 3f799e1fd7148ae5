"""Faults in a real site's disk store and wall clock, switched by files in the site's folder.

    site = make_site(routes, launcher=faults.LAUNCHER)
    with Faults(site).commits_held(): ...

A fault can be set before the site starts, and stays set across restarts until it is cleared.
"""

import contextlib
import time
from pathlib import Path

from tests.support.wait import wait_until

LAUNCHER = ("-m", "tests.support.faults")

_FOLDER = "faults"


class Faults:
    def __init__(self, site):
        self._folder = site.folder / _FOLDER
        self._folder.mkdir(exist_ok=True)

    def hold_commits(self, containing=b""):
        """Stop the first commit that writes these bytes just before it does. Reads of the store wait behind it."""
        self._set("held", None)
        self._set("hold", containing)

    def wait_for_held_commit(self):
        wait_until((self._folder / "held").exists, what="a commit to be held")

    def release_commits(self):
        self._set("hold", None)

    @contextlib.contextmanager
    def commits_held(self, containing=b""):
        self.hold_commits(containing)
        try:
            yield self
        finally:
            self.release_commits()

    def fail_commit(self, containing=b"", written=False):
        """Fail one commit, the next that writes these bytes. With `written` it reaches the disk all the same."""
        self._set("fail-after" if written else "fail-before", containing)

    def set_full(self, on):
        """Every commit finds no space, even one that only settles."""
        self._set("full", b"" if on else None)

    def set_free_space(self, size):
        """What the site takes for its disk's free bytes, within a quarter of a second. None is the truth."""
        self._set("free", None if size is None else b"%d" % size)

    def set_read_delay(self, seconds):
        """Each read of rows takes so much longer."""
        self._set("delay", b"%f" % seconds)

    def set_dedup_room(self, size):
        """The bytes of memory for all dedup windows, from the next start."""
        self._set("dedup", b"%d" % size)

    def set_clock_offset(self, seconds):
        """Put the wall clock this far from the true time: `-time.time()` is 1970."""
        self._set("clock", b"%f" % seconds)

    def _set(self, name, value):
        if value is None:
            (self._folder / name).unlink(missing_ok=True)
        else:
            draft = self._folder / f"{name}.new"
            draft.write_bytes(value)
            draft.replace(self._folder / name)


# The rest runs in the site's process, whose working folder is the site's.


def _setting(name):
    try:
        return Path(_FOLDER, name).read_bytes()
    except FileNotFoundError:
        return None


def _applies(name, changes):
    wanted = _setting(name)
    return wanted is not None and any(wanted in data for data in changes.values() if data is not None)


class _FaultyStore:
    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        return getattr(self._store, name)

    def commit(self, changes):
        from broker.store import StoreFull

        if _applies("hold", changes):
            Path(_FOLDER, "held").touch()
            while _applies("hold", changes):
                time.sleep(0.005)
        if _setting("full") is not None:
            raise StoreFull("the disk is full (injected)")
        self._fail_if("fail-before", changes)
        self._store.commit(changes)
        self._fail_if("fail-after", changes)

    def read(self, rows):
        if delay := _setting("delay"):
            time.sleep(float(delay))
        return self._store.read(rows)

    def free_bytes(self):
        pretended = _setting("free")
        return self._store.free_bytes() if pretended is None else int(pretended)

    def _fail_if(self, name, changes):
        from broker.store import StoreError

        if _applies(name, changes):
            Path(_FOLDER, name).unlink()
            raise StoreError("cannot write the store: disk I/O error (injected)")


def _main():
    true_time = time.time
    time.time = lambda: true_time() + float(_setting("clock") or 0)

    from gateway.cli import main
    from gateway.node import open_store as stores

    open_store = stores.SqliteStore
    stores.SqliteStore = lambda *args, **options: _FaultyStore(open_store(*args, **options))
    if room := _setting("dedup"):
        from broker.broker import Broker

        def start(broker, start=Broker.start):
            broker._context.dedup._room = lambda: int(room)
            start(broker)

        Broker.start = start
    main.main()


if __name__ == "__main__":
    _main()
