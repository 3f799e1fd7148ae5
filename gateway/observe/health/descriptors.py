"""Notices that the process runs out of file descriptors, which nobody can ask about while it lasts."""

import os
import resource
from collections.abc import Iterator
from typing import Final

from adapters.transport.connections import Connections
from gateway.observe.health.problem import ERROR, WARNING, Problem
from gateway.routes.units import counted, span

_NEARLY: Final = 0.9
_ERROR_MS: Final = 60_000  # after the last shortage, as is the next
_WARNING_MS: Final = 3_600_000


class Descriptors:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._clock = connections.broker.clock
        self._refused = 0
        self._ran_out_at: int | None = None
        self._is_near = False

    def look(self) -> None:
        """A new descriptor gets the lowest free number, so at least that many are in use."""
        try:
            lowest = os.open(os.devnull, os.O_RDONLY)
            os.close(lowest)
        except OSError:
            lowest = -1
        self._is_near = lowest > _NEARLY * _limit()
        if lowest < 0 or self._refused != self._connections.lacked_descriptors:
            self._refused, self._ran_out_at = self._connections.lacked_descriptors, self._clock.now()

    def problems(self) -> Iterator[Problem]:
        advice = "raise the limit on open files, as with `LimitNOFILE` or `ulimit -n`"
        ago = _WARNING_MS if self._ran_out_at is None else self._clock.now() - self._ran_out_at
        if ago < _WARNING_MS:
            refused = f", and has refused {counted(self._refused, 'connection')}" if self._refused else ""
            text = f"the site ran out of its {_limit():,} file descriptors {span(ago / 1000)} ago{refused}"
            yield Problem(ERROR if ago < _ERROR_MS else WARNING, "connections", "descriptors", "", text, advice)
        elif self._is_near:
            text = f"the site uses over {_NEARLY:.0%} of its {_limit():,} file descriptors"
            yield Problem(WARNING, "connections", "descriptors", "", text, advice)


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
