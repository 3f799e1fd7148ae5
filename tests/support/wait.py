"""Waiting for a condition, in place of sleeping."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    predicate: Callable[[], T],
    timeout: float = 20,
    what: str = "",
    *,
    ignoring: type[Exception] | tuple[type[Exception], ...] = (),
    show: Callable[[], object] | None = None,
) -> T:
    """Call `predicate` until it returns something true, and return that.

    An exception in `ignoring` means "not yet". On failure, what `show` returns is added to the message.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while True:
        is_last_try = time.monotonic() >= deadline
        try:
            value = predicate()
        except ignoring as error:
            outcome = f"raised {error!r}"
        else:
            if value:
                return value
            outcome = f"gave {value!r}"
        if is_last_try:
            state = f"\n{show()}" if show else ""
            raise AssertionError(f"waited {timeout:g} s for {what or _name(predicate)}; the last try {outcome}{state}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)


def _name(predicate: Callable[[], object]) -> str:
    code = getattr(predicate, "__code__", None)
    return f"the condition at {code.co_filename}:{code.co_firstlineno}" if code else repr(predicate)
