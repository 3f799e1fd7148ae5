"""`crossdock run`."""

from pathlib import Path
from typing import Annotated

from gateway.cli.options import argument, option
from gateway.node.logs import LogFormat


def run(
    file: Annotated[Path, argument("FILE", "The site's route file.")] = Path("routes.yaml"),
    rename_site: Annotated[bool, option("--rename-site", "Open a store that another site name was used with.")] = False,
    new_store: Annotated[
        bool, option("--new-store", "Start with an empty store, and leave this file's former one behind.")
    ] = False,
    watch: Annotated[
        bool, option("--watch", "Reload when the file, or one that it names, is saved or replaced.")
    ] = False,
    standby: Annotated[
        bool, option("--standby", "If another process has the store, wait and take over from it.")
    ] = False,
    log_format: Annotated[
        LogFormat,
        option("--log-format", "json is one object a line.", envvar="CROSSDOCK_LOG_FORMAT", case_sensitive=False),
    ] = LogFormat.TEXT,
) -> None:
    """Run a site until SIGTERM or Ctrl-C. SIGHUP reloads its route file."""
    from gateway.cli.serve import serve
    from gateway.routes import loader

    serve(loader.check(file), file, rename_site, new_store, watch, standby, log_format)
