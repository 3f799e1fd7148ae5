"""Small disks for the folder `disk` of a site."""

import contextlib
import ctypes
import errno
import os
import shutil
import sqlite3
from pathlib import Path
from types import SimpleNamespace

from tests.support.process import Process
from tests.support.wait import wait_until

MIB = 1 << 20
DISK_BYTES = 48 * MIB


class SmallDisk:
    def assert_sound(self, scratch):
        copy = shutil.copytree(self.view / "store", scratch / "copy")
        with contextlib.closing(sqlite3.connect(copy / "store.db")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


class MountedDisk(SmallDisk):
    """A tmpfs that exists only for the process that holds it, and for the site."""

    def __init__(self, site, holder):
        self.site, self._holder = site, holder
        self.view = Path(f"/proc/{holder.pid}/root{site.folder}/disk")
        site.env |= {"TRICK": "mounted disk", "DISK_HOLDER": str(holder.pid)}

    @classmethod
    def mount(cls, site):
        """None if this machine does not allow it."""
        if not shutil.which("unshare"):
            return None
        path, log = site.folder / "disk", site.folder / "disk.log"
        path.mkdir()
        script = f'mount -t tmpfs -o size={DISK_BYTES} none "$0" && echo ready && exec sleep 600'
        holder = Process(["unshare", "-rm", "sh", "-c", script, path], log)
        wait_until(lambda: log.read_text() == "ready\n" or holder.exit_code() is not None)
        return cls(site, holder) if holder.exit_code() is None else None

    def fill_up(self):
        with (self.view / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(MIB))

    def close(self):
        self._holder.kill()


def join_holder(pid):
    """Runs in the site's process."""
    folder, libc = Path.cwd(), ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(folder)


class CountedDisk(SmallDisk):
    """An ordinary folder, in which SQLite's system calls fail as on a full disk once its files pass a total size."""

    def __init__(self, site):
        self.site, self.view = site, site.folder / "disk"
        self.view.mkdir(exist_ok=True)
        site.env["TRICK"] = "counted disk"

    def fill_up(self):
        (self.view / "filler").write_bytes(bytes(_free_in(self.view)))

    def close(self):
        """The folder goes with the site's."""


def _free_in(folder):
    used = 0
    for place in (folder, folder / "store"):
        with contextlib.suppress(FileNotFoundError), os.scandir(place) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    used += entry.stat().st_size if entry.is_file() else 0
    return max(0, DISK_BYTES - used)


_Pwrite = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64, use_errno=True
)
_SetSystemCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, _Pwrite)
_hooks = []  # SQLite keeps only their addresses


class _Vfs(ctypes.Structure):
    """`sqlite3_vfs`, as far as `xSetSystemCall`."""

    _fields_ = (("numbers", ctypes.c_int * 3), ("others", ctypes.c_void_p * 16), ("set_system_call", _SetSystemCall))


def count_writes(folder):
    """Runs in the site's process. It uses the hook that SQLite offers for injecting faults into its system calls."""
    import _sqlite3

    def pwrite(descriptor, data, size, offset):
        growth = offset + size - os.fstat(descriptor).st_size
        if growth > 0 and growth > (free := _free_in(folder)):
            size -= growth - free  # a real disk takes the part that fits
        if size <= 0:
            ctypes.set_errno(errno.ENOSPC)
            return -1
        return os.pwrite(descriptor, ctypes.string_at(data, size), offset)

    _hooks.append(_Pwrite(pwrite))
    find = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_vfs_find
    find.restype = ctypes.POINTER(_Vfs)
    vfs = find(None)
    results = [vfs.contents.set_system_call(vfs, name, _hooks[0]) for name in (b"pwrite", b"pwrite64")]
    assert sqlite3.SQLITE_OK in results
    shutil.disk_usage = lambda _: SimpleNamespace(total=DISK_BYTES, free=_free_in(folder))
