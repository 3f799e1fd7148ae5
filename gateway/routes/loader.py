"""Reads a route file. Opens that file, what it includes and its secret files, and nothing else."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.routes.includes import Files
from gateway.routes.inputs import Inputs
from gateway.routes.model import Routes
from gateway.routes.problems import Diagnostic, Findings, MissingSecret, RouteFileError
from gateway.routes.resolve.routes import resolve
from gateway.routes.schema.sections import RouteFile


@dataclass(frozen=True, slots=True)
class Report:
    """Each part is in the order of the files."""

    routes: Routes | None  # None if there is an error or a missing secret
    errors: tuple[Diagnostic, ...]
    warnings: tuple[Diagnostic, ...]
    missing: tuple[MissingSecret, ...]  # empty where secrets are needed, since each is then an error
    inputs: Inputs


def load(path: str | Path, environment: Mapping[str, str] | None = None) -> Routes:
    """The routes, with their warnings. Raises `RouteFileError` with every error in the file."""
    report = check(path, environment)
    if report.routes is None:
        raise RouteFileError(report.errors, report.warnings)
    return report.routes


def check(path: str | Path, environment: Mapping[str, str] | None = None, *, needs_secrets: bool = True) -> Report:
    findings = Findings()
    files = Files(Path(path), os.environ if environment is None else environment, findings)
    routes = None
    if files.tree is not None:
        routes = resolve(RouteFile.read(files.tree, findings), findings, is_complete=files.is_complete)
    if needs_secrets:
        for secret in findings.missing:
            findings.error(secret.place, secret.cause)
        findings.missing.clear()
    warnings = tuple(sorted(findings.warnings))
    if routes is not None:
        routes = None if findings.errors or findings.missing else replace(routes, warnings=warnings)
    return Report(routes, tuple(sorted(findings.errors)), warnings, tuple(sorted(findings.missing)), findings.inputs)
