"""The last release, taken from this repository's history and run as plain Python."""

import subprocess
import tempfile
from pathlib import Path

from tests.support.build import PROJECT
from tests.support.install import CACHE, UnavailableError
from tests.support.site import Site

COMMIT = "dd8ed7d"
_PACKAGES = ("adapters", "broker", "gateway")


def released_packages() -> Path:
    """The folder in the cache that holds the release's packages, unpacked if it is missing."""
    folder = CACHE / f"crossdock-{COMMIT}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            archive, unpacked = Path(scratch, "release.tar"), Path(scratch, "release")
            unpacked.mkdir()
            _run("git", "-C", PROJECT, "archive", "--output", archive, COMMIT, *_PACKAGES)
            _run("tar", "-xf", archive, "-C", unpacked)
            try:
                unpacked.rename(folder)
            except OSError:
                if not folder.exists():  # else another test process was quicker
                    raise
    return folder


def use_release(site: Site, packages: Path) -> None:
    """Later starts of the site run the release."""
    site.env["PYTHONPATH"] = str(packages)
    site.forked = False  # a fork has today's modules already


def upgrade(site: Site) -> None:
    """Later starts of the site run the code under test."""
    del site.env["PYTHONPATH"]


def _run(*command: str | Path) -> None:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"could not unpack commit {COMMIT}: {error}") from error
    if result.returncode != 0:
        raise UnavailableError(f"could not unpack commit {COMMIT}, which needs the history: {result.stderr.strip()}")
