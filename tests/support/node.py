"""Installs the npm packages that tests need, once for all test processes."""

import hashlib
from pathlib import Path

from tests.support.install import UnavailableError, _find, _install_lock, _run, debian_program


def node_modules(folder: Path) -> Path:
    """`folder/node_modules`, holding what `folder/package-lock.json` lists. Afterwards `node` is on PATH.

    Write the lock with `npm install --package-lock-only --omit-lockfile-registry-resolved`, so it names no host.
    """
    if not _find("node"):
        debian_program("node", "nodejs")
    npm = debian_program("npm")
    modules = folder / "node_modules"
    stamp = modules / ".installed-from"
    wanted = hashlib.sha256((folder / "package-lock.json").read_bytes()).hexdigest()
    with _install_lock("npm"):
        if not stamp.exists() or stamp.read_text() != wanted:
            flags = ["--ignore-scripts", "--no-audit", "--no-fund"]
            _run(f"the npm packages of {folder.name}", [str(npm), "ci", "--prefix", str(folder), *flags])
            if not modules.is_dir():
                raise UnavailableError(f"npm installed nothing in {folder}")
            stamp.write_text(wanted)
    return modules
