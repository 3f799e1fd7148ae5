"""`crossdock backup`, `restore` and `copy-store`."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from gateway.cli.client.http import AdminClient, admin_command
from gateway.cli.options import AsJson, Yes, argument, option
from gateway.cli.terminal import CommandError, confirm, note, plain_errors, print_json, say
from gateway.routes.units import counted, size

if TYPE_CHECKING:
    from gateway.backups.formats import Manifest

_PLACE: Final = "A route file, a store's folder, or a postgresql:// URL."
File = Annotated[Path, argument("FILE", "The backup.")]


@admin_command
def backup(site: AdminClient, file: File, yes: Yes = False, as_json: AsJson = False) -> None:
    """Save a running site's store to a file. It holds all that the site had confirmed, as at one moment."""
    from gateway.backups.formats import Reader, save

    _check_target(file, yes)
    client = site.client
    with _store_errors(), closing(client.connect(site.patience)) as connection:
        with client.talking():
            response = client.request(connection, "GET", "/v1/backup", {})

        def read(count: int) -> bytes:
            with client.talking():
                return response.read(count)

        manifest = save(Reader(read), file)
    _report(manifest, file, as_json, {}, f"is in {file}")


def restore(
    file: File,
    routes_file: Annotated[Path, option("--routes FILE", "The route file that names the store.")] = Path("routes.yaml"),
    check: Annotated[bool, option("--check", "Only verify the backup. It needs no route file.")] = False,
    rename_site: Annotated[bool, option("--rename-site", "Take a backup of another site name.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Put a backup in the place of a stopped site's store. What is there now is set aside."""
    from gateway.backups import copy_store as copying
    from gateway.backups.formats import opened
    from gateway.routes import loader

    with plain_errors(), _store_errors(), opened(file) as found:
        manifest = found.manifest
        if check:
            found.verify()
            _report(manifest, file, as_json, {}, f"in {file} is sound")
            return
        report = loader.check(routes_file)
        if (routes := report.routes) is None:
            raise CommandError(f"cannot find the store from the route file: {report.errors[0]}")
        if manifest.site != routes.site and not rename_site:
            raise CommandError(
                f"the backup is of the site {manifest.site!r}, not {routes.site!r}; if the site has a new name, "
                "give --rename-site, here and to its first `run`"
            )
        question = f"Replace the store in {routes.store} with its state at {manifest.taken_at}?"
        aside = copying.restore(found, routes, lambda: confirm(question, yes))
        more = {"store": str(routes.store), "set_aside": None if aside is None else str(aside)}
        _report(manifest, file, as_json, more, f"is restored to {routes.store}")
        if aside is not None:
            note(f"the former store is in {aside}; delete it once the site runs well")
        note("the store has gone backwards: what came since is lost, and what left since will be sent again")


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
        figures = {"rows": copied.rows, "bytes": copied.bytes, "sha256": copied.sha256.hexdigest()}
        print_json({"source": str(places[0]), "target": str(places[1]), **figures})
    else:
        print(f"Copied and verified {copied.rows:,} rows ({copied.bytes:,} bytes) from {places[0]} to {places[1]}.")
        print("Start the site on the copy only: the source would deliver the same messages again.")


def _check_target(file: Path, is_agreed: bool) -> None:
    from broker.store import StoreError
    from gateway.backups.formats import opened

    if not file.parent.is_dir():
        raise CommandError(f"there is no folder {file.parent}")
    if file.is_dir():
        raise CommandError(f"{file} is a folder; name a file in it")
    if file.exists() and not (file.is_file() and file.stat().st_size == 0):
        try:
            with opened(file) as earlier:
                manifest = earlier.manifest
        except StoreError:
            raise CommandError(f"{file} exists and is no backup, so it is left alone; choose another name") from None
        confirm(f"Replace {file}, the backup of site {manifest.site} at {manifest.taken_at}?", is_agreed)


@contextmanager
def _store_errors() -> Iterator[None]:
    """SIGTERM ends it as Ctrl-C does, so that its draft is removed."""
    from broker.store import StoreError

    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except StoreError as error:
        raise CommandError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _report(manifest: "Manifest", file: Path, as_json: bool, more: dict[str, str | None], outcome: str) -> None:
    held = manifest.contents
    if as_json:
        figures = {"rows": held.rows, "bytes": held.bytes, "encrypted": held.encrypted, "damaged_rows": held.damaged}
        print_json({"file": str(file), "site": manifest.site, "taken_at": manifest.taken_at, **figures, **more})
    else:
        form = f"{size(held.bytes)}, {'encrypted' if held.encrypted else 'not encrypted'}"
        say(f"the backup of site {manifest.site} at {manifest.taken_at} ({form}) {outcome}")
    if held.damaged:
        note(f"warning: the site's store had {counted(held.damaged, 'damaged row')}, and so has the backup")
