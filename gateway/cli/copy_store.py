"""`crossdock copy-store`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from gateway.cli.options import AsJson
from gateway.cli.terminal import note

if TYPE_CHECKING:
    from broker.store.postgres.settings import Database, PostgresServer

_PLACE: Final = "A route file, a store's folder, or a postgresql:// URL."


def copy_store(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_PLACE)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help=f"{_PLACE} Its store must be new.")],
    site: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The site whose schema a URL means, if neither side is a route file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a stopped site's store. Either side may be SQLite or PostgreSQL."""
    from broker.store import StoreError, StoreInUse
    from gateway.backups import copy_store as copying
    from gateway.node.open_store import disown
    from gateway.routes.problems import BadValue

    try:
        (source_place, source_site), (target_place, target_site) = _locate(source), _locate(target)
        site = site or source_site or target_site
        places = _with_schema(source_place, site), _with_schema(target_place, site)
        copied = copying.copy_store(*places)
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


def _locate(text: str) -> "tuple[Path | Database | PostgresServer, str | None]":
    """The store, and its site if a route file names it."""
    from gateway.routes import loader
    from gateway.routes.problems import BadValue
    from gateway.routes.schema.store import is_url, server_url

    if is_url(text):
        return server_url(text), None
    path = Path(text)
    if not path.is_file() and path.suffix not in (".yaml", ".yml"):
        return path.resolve(), None
    report = loader.check(path)
    if report.routes is None:
        for problem in sorted(report.errors):
            note(str(problem))
        raise typer.Exit(1)
    if report.routes.store is None:
        raise BadValue(f"{path} has the `memory` store, which ends with its process")
    return report.routes.store, report.routes.site


def _with_schema(place: "Path | Database | PostgresServer", site: str | None) -> "Path | Database":
    from broker.store.postgres.settings import Database, PostgresServer, schema_of
    from gateway.routes.problems import BadValue
    from gateway.routes.schema.store import schema_name

    if not isinstance(place, PostgresServer):
        return place
    if site is None:
        raise BadValue("each site has a schema of its own in PostgreSQL; name the site with --site")
    return Database(place, schema_name(schema_of(site)))
