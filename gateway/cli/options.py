"""Options and arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Final

import typer

Url = Annotated[
    str | None, typer.Option("--url", envvar="CROSSDOCK_URL", metavar="URL", help="The site, as http[s]://HOST:PORT.")
]
RoutesFile = Annotated[
    Path | None,
    typer.Option("--routes", metavar="FILE", readable=False, help="Find the site from this file, not routes.yaml."),
]
SiteFiles = Annotated[
    list[Path] | None,
    typer.Argument(metavar="FILE", help="Route files, one per site. The default is routes.yaml.", readable=False),
]
User = Annotated[
    str | None,
    typer.Option(
        "--user",
        "-u",
        envvar="CROSSDOCK_USER",
        metavar="NAME[:PASSWORD]",
        help="Without a password here, it comes from CROSSDOCK_PASSWORD or the route file.",
    ),
]
Vhost = Annotated[str | None, typer.Option("--vhost", metavar="NAME", help="By default the listener's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def _pem_file(name: str, help: str) -> Any:
    return typer.Option(
        f"--tls-{name}", envvar=f"CROSSDOCK_TLS_{name.upper()}", metavar="FILE", dir_okay=False, exists=True, help=help
    )


TlsCa = Annotated[Path | None, _pem_file("ca", "The authority that signed the site's certificate.")]
TlsCert = Annotated[Path | None, _pem_file("cert", "A client certificate.")]
TlsKey = Annotated[Path | None, _pem_file("key", "Its key, if that is in another file.")]

_SECONDS_IN: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|[smhd])", text)
    if not parts or "".join(map("".join, parts)) != text:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms, 30s or 5m")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
