"""`crossdock check`, `schema` and `hash-password`: help with writing a route file."""

import getpass
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import AsJson, SiteFiles, option
from gateway.cli.terminal import CommandError, note, plain_errors, say
from gateway.routes.problems import Diagnostic, Position
from gateway.routes.units import counted

if TYPE_CHECKING:
    from gateway.routes.result import CheckResult


def check(
    files: SiteFiles = None,
    no_secrets: Annotated[
        bool, option("--no-secrets", "List unset variables and missing secret files, and check the rest.")
    ] = False,
    strict: Annotated[bool, option("--strict", "Fail on warnings too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check route files without opening a store or a socket."""
    from gateway.routes import loader

    reports = [(file, loader.check(file, needs_secrets=not no_secrets)) for file in files or [Path("routes.yaml")]]
    if len(reports) > 1 and any(report.routes is None or report.routes.remotes for _, report in reports):
        reports = _with_faults_between(reports)
    all_pass = all(_passes(report, strict) for _, report in reports)
    if as_json:
        described = [_describe(file, report, strict) for file, report in reports]
        print(json.dumps({"ok": all_pass, "files": described}, indent=2))
    else:
        for file, report in reports:
            _print(file, report, strict)
    if not all_pass:
        raise typer.Exit(1)


def _with_faults_between(reports: "list[tuple[Path, CheckResult]]") -> "list[tuple[Path, CheckResult]]":
    import asyncio

    from gateway.cli.explain.between_sites import warnings_between

    found = asyncio.run(warnings_between([file for file, report in reports if not report.errors]))
    return [
        (file, replace(report, warnings=(*report.warnings, *(fault for path, fault in found if path == file))))
        for file, report in reports
    ]


def _passes(report: "CheckResult", strict: bool) -> bool:
    return not report.errors and not (strict and report.warnings)


def _print(file: Path, report: "CheckResult", strict: bool) -> None:
    note(*sorted(report.errors + report.warnings))
    say(*report.missing)
    parts = (("error", report.errors), ("warning", report.warnings), ("missing secret", report.missing))
    counts = "".join(f", {counted(len(found), noun)}" for noun, found in parts if found)
    if _passes(report, strict):
        say(f"{file}: ok{counts}")
    else:
        note(f"{file}: failed{counts}")


def _describe(file: Path, report: "CheckResult", strict: bool) -> dict[str, object]:
    def located(place: Position) -> dict[str, object]:
        return {"file": place.file, "line": place.line, "column": place.column}

    def listed(problems: tuple[Diagnostic, ...]) -> list[dict[str, object]]:
        return [located(problem.place) | {"message": problem.cause} for problem in problems]

    return {
        "file": str(file),
        "ok": _passes(report, strict),
        "errors": listed(report.errors),
        "warnings": listed(report.warnings),
        "missing": [located(secret.place) | {"kind": secret.kind, "name": secret.name} for secret in report.missing],
    }


def schema() -> None:
    """Print the JSON Schema of the route file, for editors.

    \b
    crossdock schema > routes.schema.json
    Then start the route file with: # yaml-language-server: $schema=routes.schema.json
    """
    from gateway.routes.schema.json_schema import route_file_schema

    with plain_errors():
        print(json.dumps(route_file_schema(), indent=2), flush=True)


def hash_password() -> None:
    """Print a `password_hash` for the route file.

    It asks for the password, or reads it from standard input. An argument would show in the list of processes.
    """
    from gateway.routes.password_hashes import MAX_PASSWORD_BYTES, make_hash

    with plain_errors():
        print(make_hash(_password(MAX_PASSWORD_BYTES)))


def _password(most_bytes: int) -> bytes:
    if sys.stdin.isatty():
        typed = getpass.getpass()
        if typed != getpass.getpass("Again: "):
            raise CommandError("the two passwords differ")
        password = typed.encode(errors="surrogateescape")
    else:
        password = re.sub(rb"\r?\n\Z", b"", sys.stdin.buffer.read(most_bytes + 3))
    if not password:
        raise CommandError("the password is empty")
    if b"\n" in password or len(password) > most_bytes:
        raise CommandError(f"give one password, on one line of at most {most_bytes} bytes")
    return password
