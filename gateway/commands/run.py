"""`crossdock run`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer


def run(
    file: Annotated[Path, typer.Argument(help="The site's route file.", readable=False)] = Path("routes.yaml"),
    rename_site: Annotated[
        bool, typer.Option("--rename-site", help="Open a store that another site name was used with.")
    ] = False,
) -> None:
    """Run a site until SIGTERM or Ctrl-C."""
    import uvloop

    from gateway.routes import loader
    from gateway.site import SiteError, run_site

    report = loader.check(file)
    for problem in sorted(report.errors + report.warnings):
        print(problem, file=sys.stderr)
    if report.routes is None:
        raise typer.Exit(1)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("crossdock").setLevel(logging.INFO)
    try:
        uvloop.run(run_site(report.routes, rename_site))
    except SiteError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
