"""What the delivery suite needs to know of one kind of end. It finds every `Kit` in the modules `kit_*.py`.

A kit works on the real server directly, with a client of its own and never through a line. Each `name` is new, of
lower-case letters and digits, and stands for one place: a queue, a stream, a branch of topics. The messages that a
link sends there have the key `NAME.ok`, or `NAME.refused`.
"""

import importlib
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Letter:
    """A message in no protocol's terms. A kit leaves out what its protocol cannot carry."""

    body: bytes
    id: str | None = None
    headers: dict[str, Any] = field(default_factory=dict)
    content_type: str | None = None


class Kit(ABC):
    """Made for each test. All kits with the same `server_name` share one server, and run together in each scenario."""

    name: ClassVar[str]  # a class without its own is only a base for others
    server_name: ClassVar[str]
    is_heavy: ClassVar[bool] = False  # the server takes seconds to start, so one worker runs all its tests
    runs_in_ci: ClassVar[bool] = True  # else the suite takes its server only under `make peers`

    is_source: ClassVar[bool] = True
    is_destination: ClassVar[bool] = True
    is_lossless: ClassVar[bool] = True  # else at most once: only what is sent while the link runs must arrive
    carries_ids: ClassVar[bool] = True  # so a link from here repeats nothing, and each try to here has the same id
    drops_repeats: ClassVar[bool] = False  # as a destination, by their ids
    redelivers_in_order: ClassVar[bool] = True  # as a source, after a cut
    holds_backlog: ClassVar[bool] = True  # as a source; else the link takes everything into its buffer at once
    header_values: ClassVar[Literal["typed", "text", "none"]] = "text"  # "none" has no content type either
    lost_headers: ClassVar[tuple[str, ...]] = ()  # those of the suite's typed ones that the server cannot keep
    max_body: ClassVar[int | None] = None  # the server refuses a larger message; at most 16 MiB
    login_refused: ClassVar[str] = "login"  # a regular expression for the link's error after a wrong password

    def __init__(self, server: Any) -> None:
        self.server = server

    @classmethod
    def make_server(cls, folder: Path) -> Any:
        """Not yet started, with a `Peer`'s start, stop and close. It must check passwords, and keep what it holds.

        Where `server_name` is that of a peer's fixture, the tests share that peer, and only the benchmark calls this.
        """
        raise NotImplementedError

    @property
    def port(self) -> int:
        return self.server.port()

    @abstractmethod
    def url(self, port: int, password: str | None = None) -> str:
        """The remote's URL with its login, on this loopback port. `password` replaces the right one."""

    def remote(self) -> dict[str, Any]:
        """The remote's keys besides `url`, such as `version`."""
        return {}

    def source(self, name: str) -> dict[str, Any]:
        """Prepare the place, and return the keys of `from` besides `remote`."""
        raise NotImplementedError

    def put(self, name: str, letters: list[Letter]) -> None:
        """Into a source, persistent and in order. Returns once the server has them. Called after the link first ran."""
        raise NotImplementedError

    def delete_source(self, name: str) -> bool:
        """Delete the queue, consumer or session under the running link. False if there is no such thing."""
        return False

    def destination(self, name: str) -> dict[str, Any]:
        """Prepare the place so that it keeps what arrives, and return the keys of `to` besides `remote`.

        Where the key matters, spell the template out, as in `{"topic": "{key}"}`.
        """
        raise NotImplementedError

    def refusing_destination(self, name: str) -> dict[str, Any] | None:
        """Like `destination`, but the key `NAME.refused` is refused for good. None if the protocol cannot say so."""
        return None

    def take(self, name: str) -> list[Letter]:
        """What has reached a destination since the last call, in order and with repeats. It hardly waits."""
        raise NotImplementedError

    def reconnect(self) -> None:
        """The server has restarted, so the kit's own connections are gone."""
        return

    def close(self) -> None:
        return


def kits_by_server() -> dict[str, list[type[Kit]]]:
    found: dict[str, list[type[Kit]]] = {}
    for path in sorted(Path(__file__).parents[1].glob("*/remote/kit.py")):
        members = vars(importlib.import_module(f"tests.adapters.{path.parts[-3]}.remote.kit")).values()
        for kit in filter(inspect.isclass, members):
            if issubclass(kit, Kit) and "name" in vars(kit) and kit not in found.get(kit.server_name, ()):
                found.setdefault(kit.server_name, []).append(kit)
    return found
