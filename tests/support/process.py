"""Child processes that cannot outlive this one, however it ends."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.support.forker import Forked

# PR_SET_PDEATHSIG would fire when the starting thread ends, and would miss grandchildren. So a watchdog is told of
# each process group, and kills those that are left when its pipe closes.
_WATCHDOG = """
import contextlib, os, signal, sys
groups = set()
for line in sys.stdin:
    (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
"""


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-ISc", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


class Process:
    """A command in a process group of its own, with its output appended to `log`. `forked` is for `python -m`."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None, forked: bool = False
    ) -> None:
        self._watchdog = _watchdog().stdin
        env = {**os.environ, **(env or {})}
        if forked:
            self._child = Forked([str(part) for part in command[2:]], log, env)
        else:
            with log.open("ab") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                self._child = subprocess.Popen(command, cwd=log.parent, env=env, start_new_session=True, **streams)
        self.pid = self._child.pid
        self._is_watched = True
        self._watchdog.write(b"+%d\n" % self.pid)

    def exit_code(self) -> int | None:
        """None while it runs."""
        code = self._child.poll()
        if code is not None and self._is_watched:
            self._is_watched = False
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self._watchdog.write(b"-%d\n" % self.pid)
        return code

    def wait(self, timeout: float) -> int | None:
        """The exit code, or None if it still runs after `timeout`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        return self.exit_code()

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def stop(self, timeout: float) -> int | None:
        """The exit code after SIGTERM, or None if it had to be killed."""
        self._child.terminate()
        code = self.wait(timeout)
        self.kill()
        return code

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self.exit_code()
