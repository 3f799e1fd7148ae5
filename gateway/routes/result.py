"""What a check of a route file found. It is apart from the loader, so that having one takes no parser."""

from dataclasses import dataclass

from gateway.routes.inputs import Inputs
from gateway.routes.model import Routes
from gateway.routes.problems import Diagnostic, MissingSecret


@dataclass(frozen=True, slots=True)
class CheckResult:
    """What a check of a route file found. Each part is in the order of the files."""

    routes: Routes | None  # None if there is an error or a missing secret
    errors: tuple[Diagnostic, ...]
    warnings: tuple[Diagnostic, ...]
    missing: tuple[MissingSecret, ...]  # empty where secrets are needed, since each is then an error
    inputs: Inputs
