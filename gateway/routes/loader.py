"""Reads a route file. Opens that file, what it includes and its secret files, and nothing else."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Final

from gateway.routes.model import Routes
from gateway.routes.problems import Findings, RouteFileError
from gateway.routes.resolve.routes import resolve
from gateway.routes.result import CheckResult
from gateway.routes.schema.sections import FileHeader
from gateway.routes.yaml.tree import Scalar, YamlList, YamlMap, describe_earlier, read_tree
from gateway.routes.yaml.variables import Variables, beside

VERSION: Final = 1
MAX_FILES: Final = 1000
MAX_INCLUDE_DEPTH: Final = 8
_TOO_MANY_FILES: Final = f"brings in more than the limit of {MAX_FILES} files"
_WILDCARD: Final = re.compile(r"[*?[]")
# How many levels of a section are merged. Below that is a name, which may stand only once.
_MERGED_LEVELS: Final = {"site": 0, "store": 0, "vhosts": 3}


def load(path: str | Path, environment: Mapping[str, str] | None = None) -> Routes:
    """The routes, with their warnings. Raises `RouteFileError` with every error in the file."""
    report = check(path, environment)
    if report.routes is None:
        raise RouteFileError("\n".join(map(str, report.errors)))
    return report.routes


def check(path: str | Path, environment: Mapping[str, str] | None = None, *, needs_secrets: bool = True) -> CheckResult:
    findings = Findings()
    files = Files(Path(path), os.environ if environment is None else environment, findings)
    routes = resolve(files.tree, findings, is_complete=files.is_complete) if files.tree else None
    if needs_secrets:
        for secret in findings.missing:
            findings.error(secret.place, secret.cause)
        findings.missing.clear()
    warnings = tuple(sorted(findings.warnings))
    if routes is not None:
        routes = None if findings.errors or findings.missing else replace(routes, warnings=warnings)
    errors, missing = tuple(sorted(findings.errors)), tuple(sorted(findings.missing))
    return CheckResult(routes, errors, warnings, missing, findings.inputs)


class Files:
    """A route file and all that it includes, as one tree."""

    def __init__(self, path: Path, environment: Mapping[str, str], findings: Findings) -> None:
        self._variables = Variables(environment, findings)
        self._findings = findings
        self._seen: set[str] = set()
        self.is_complete = True  # false if a file could not be read, so that any name may be declared in it
        self.tree = self._read(path, ())

    def _read(self, path: Path, includers: tuple[str, ...]) -> YamlMap | None:
        identity = os.path.realpath(path)
        self._seen.add(identity)
        self._findings.inputs.add(path)
        if (whole := read_tree(path, self._variables, self._findings)) is None:
            self.is_complete = False
            return None
        entries = dict(whole.entries)
        own = {key: entries.pop(key) for key in FileHeader.model_fields if key in entries}
        header = FileHeader.read(YamlMap(whole.place, own), self._findings)
        if header.version > VERSION:
            # Its other keys may mean anything, so they are not judged.
            cause = f"`version: {header.version}` needs a newer crossdock; this one reads version {VERSION}"
            header.error(cause, "version")
            self.is_complete = False
            return None
        if "include" in own:
            written = own["include"][1]
            self.is_complete &= len(header.include) == (len(written.items) if isinstance(written, YamlList) else 1)
        tree = YamlMap(whole.place, entries)
        chain = (*includers, identity)
        for pattern in header.include:
            for included in self._find(pattern):
                if self._admit(included, pattern, chain) and (other := self._read(included, chain)):
                    tree = self._merge(tree, other, None)
        return tree

    def _find(self, pattern: Scalar) -> list[Path]:
        path = beside(pattern.place, pattern.text)
        if not _WILDCARD.search(pattern.text):
            if not os.path.isfile(path):
                self._findings.inputs.add(path)
                self._refuse(pattern, "is not a file" if os.path.exists(path) else "does not exist")
                return []
            return [path]
        # The folder of the route file is never a pattern, whatever characters its name has.
        folder = Path(pattern.place.file).parent
        text = os.path.expanduser(pattern.text) if pattern.text.startswith("~/") else pattern.text
        self._findings.inputs.add_pattern(folder, text)
        fixed = folder.joinpath(*takewhile(lambda part: not _WILDCARD.search(part), Path(text).parts))
        if not os.path.isdir(fixed):
            self._refuse(pattern, "is in a folder that does not exist")
            return []
        matches = (folder / name for name in glob.iglob(text, root_dir=folder, recursive=True))
        # A broken link is kept, to be reported.
        files = (match for match in matches if os.path.isfile(match) or not os.path.exists(match))
        if not (found := sorted(islice(files, MAX_FILES + 1))):
            self._findings.warn(pattern.place, f"`include`: {pattern.shown} matches no file")
        if len(found) > MAX_FILES:
            self._refuse(pattern, _TOO_MANY_FILES)
            return []
        return found

    def _admit(self, path: Path, pattern: Scalar, chain: tuple[str, ...]) -> bool:
        identity = os.path.realpath(path)
        if identity in chain and not _WILDCARD.search(pattern.text):
            self._findings.error(pattern.place, f"`include`: {pattern.shown} leads back to this file, in a cycle")
        elif identity in self._seen:
            pass
        elif len(chain) > MAX_INCLUDE_DEPTH:
            self._refuse(pattern, f"nests includes deeper than the limit of {MAX_INCLUDE_DEPTH}")
        elif len(self._seen) >= MAX_FILES:
            self._refuse(pattern, _TOO_MANY_FILES)
        else:
            return True
        return False

    def _refuse(self, pattern: Scalar, cause: str) -> None:
        self._findings.error(pattern.place, f"`include`: {pattern.shown} {cause}")
        self.is_complete = False

    def _merge(self, first: YamlMap, second: YamlMap, levels: int | None) -> YamlMap:
        """`levels` is how many more levels are merged, or None at the top of the file."""
        entries = dict(first.entries)
        for text, (key, value) in second.entries.items():
            if text not in entries:
                entries[text] = key, value
                continue
            earlier_key, earlier = entries[text]
            below = _MERGED_LEVELS.get(text, 1) if levels is None else levels - 1
            is_vhost = levels == _MERGED_LEVELS["vhosts"]
            if below and isinstance(earlier, YamlMap) and isinstance(value, YamlMap):
                entries[text] = earlier_key, self._merge(earlier, value, below)
            elif is_vhost and isinstance(earlier, Scalar) and earlier.is_blank:
                entries[text] = key, value
            elif not (is_vhost and isinstance(value, Scalar) and value.is_blank):
                where = describe_earlier(earlier_key.place, key.place)
                cause = "must be a mapping, to be merged with the one" if below else "is given twice; the first is"
                if below and not isinstance(earlier, YamlMap):
                    cause = "cannot be merged, since it is not a mapping"
                self._findings.error(key.place, f"{key.shown} {cause} {where}")
        return YamlMap(first.place, entries)
