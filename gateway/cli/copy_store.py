"""`crossdock copy-store`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Final

import typer

from gateway.cli.options import AsJson, argument, option
from gateway.cli.terminal import note

_PLACE: Final = "A route file, a store's folder, or a postgresql:// URL."


def copy_store(
    source: Annotated[str, argument("SOURCE", _PLACE)],
    target: Annotated[str, argument("TARGET", f"{_PLACE} Its store must be new.")],
    site: Annotated[
        str | None, option("--site NAME", "The site whose schema a URL means, if neither side is a route file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a stopped site's store. Either side may be SQLite or PostgreSQL."""
    from broker.store import StoreError, StoreInUse
    from gateway.backups import copy_store as copying
    from gateway.node.open_store import disown
    from gateway.routes.problems import BadValue, RouteFileError

    try:
        places = copying.locate(source, target, site)
        copied = copying.copy_store(*places)
    except RouteFileError as error:
        note(*str(error).split("\n"))
        raise typer.Exit(1) from None
    except (StoreError, BadValue, OSError) as error:
        hint = "; stop every node of the site first, the standbys too" * isinstance(error, StoreInUse)
        note(f"error: {error}{hint}")
        raise typer.Exit(1) from None
    if isinstance(places[0], Path):
        disown(places[0])
    if as_json:
        print(json.dumps({"source": str(places[0]), "target": str(places[1]), **asdict(copied)}))
    else:
        print(f"Copied and verified {copied.rows:,} rows ({copied.bytes:,} bytes) from {places[0]} to {places[1]}.")
        print("Start the site on the copy only: the source would deliver the same messages again.")
