"""The files that a route file was read from, and whether any has changed since."""

import glob
import os
from itertools import islice
from pathlib import Path
from typing import Final

_MOST_MATCHES: Final = 2000

Look = dict[Path | tuple[Path, str], object]


class Inputs:
    def __init__(self) -> None:
        self.as_read: Look = {}  # each taken before the reading, so that a change during it is not missed

    def add(self, path: Path) -> None:
        self.as_read.setdefault(path, _stamp(path))

    def add_pattern(self, folder: Path, pattern: str) -> None:
        self.as_read.setdefault((folder, pattern), _matches(folder, pattern))

    def look(self) -> Look:
        return {each: _stamp(each) if isinstance(each, Path) else _matches(*each) for each in self.as_read}


def _stamp(path: Path) -> object:
    """It follows links, so a swap of any link on the way shows as another file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _matches(folder: Path, pattern: str) -> object:
    return frozenset(islice(glob.iglob(pattern, root_dir=folder, recursive=True), _MOST_MATCHES))
