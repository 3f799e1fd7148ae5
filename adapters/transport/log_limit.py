"""Keeps strangers from filling the log."""

import asyncio
import logging
from collections import Counter
from typing import Final

_PERIOD_SECONDS: Final = 10


def host_of(address: str) -> str:
    """From `host:port`."""
    return address.rpartition(":")[0].strip("[]") or address


class LimitedLog:
    """Writes so many warnings in each period, for each host and in all, and then how many it left out."""

    def __init__(self, log: logging.Logger, what: str, each: int = 10, in_all: int = 50) -> None:
        self._log = log
        self._what = what
        self._each = each
        self._in_all = in_all
        self._written: Counter[str] = Counter()
        self._left_out = 0
        self._last_left_out = ""

    def warn(self, address: str, text: str) -> None:
        host = host_of(address)
        if not self._written:
            asyncio.get_running_loop().call_later(_PERIOD_SECONDS, self._end_period)
        if self._written[host] < self._each and self._written.total() < self._in_all:
            self._written[host] += 1
            self._log.warning("%s", text)
        else:
            self._left_out += 1
            self._last_left_out = host

    def _end_period(self) -> None:
        if self._left_out:
            summary = "%d more %s in %d s, the last from %s"
            self._log.warning(summary, self._left_out, self._what, _PERIOD_SECONDS, self._last_left_out)
        self._written.clear()
        self._left_out = 0
