"""What `crossdock run` does once its options and its route file are read."""

import logging
import os
import sys
from pathlib import Path

import uvloop

from gateway.node.logs import LogFormat, configure
from gateway.node.node import Node, SiteError
from gateway.node.open_store import RunOptions
from gateway.routes.result import CheckResult


def serve(
    report: CheckResult,
    file: Path,
    rename_site: bool,
    new_store: bool,
    watch: bool,
    standby: bool,
    log_format: LogFormat,
) -> None:
    configure(log_format, "" if report.routes is None else report.routes.site)

    def tell(level: int, text: object, prefix: str = "") -> None:
        if log_format is LogFormat.JSON:
            logging.getLogger("crossdock").log(level, "%s", text)
        else:
            print(f"{prefix}{text}", file=sys.stderr)

    for problem in sorted(report.errors + report.warnings):
        tell(logging.WARNING if problem.is_warning else logging.ERROR, problem)
    if report.routes is None:
        if not os.path.lexists(file):
            tell(logging.ERROR, "name a route file, or write one; the line `site: local` is enough", "error: ")
        sys.exit(1)
    try:
        uvloop.run(Node(RunOptions(file, rename_site, watch, standby, new_store), report.routes, report.inputs).run())
    except SiteError as error:
        tell(logging.ERROR, error, "error: ")
        sys.exit(1)
