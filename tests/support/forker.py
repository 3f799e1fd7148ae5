"""Starts `python -m MODULE` as a fork of a process that has done the imports, which saves a second for each site.

The result is a process like any other, but it shares memory with its siblings, so benchmarks must not use this.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import inspect
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.build import BUILD, PROJECT, search_path

_IMPORTED_LATE = ("aiohttp", "pydantic.dataclasses", "pydantic.v1", "uvicorn.lifespan.off", "uvloop")


class Forked:
    """The part of `subprocess.Popen` that `Process` needs."""

    def __init__(self, arguments: list[str], log: Path, env: dict[str, str]) -> None:
        self._status, theirs = socket.socketpair()
        with theirs:
            request = json.dumps([arguments, str(log), env]).encode()
            socket.send_fds(_parent()[0], [request], [theirs.fileno()])
        self.pid = self._read_number()
        self._code: int | None = None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self._code is None:
            self._status.settimeout(timeout)
            with contextlib.suppress(TimeoutError, BlockingIOError):
                self._code = self._read_number()
                self._status.close()
        return self._code

    def wait(self, timeout: float | None = None) -> int | None:
        return self.poll(timeout)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _read_number(self) -> int:
        data = self._status.recv(8, socket.MSG_WAITALL)
        assert data, "the forker has died"
        return int.from_bytes(data, signed=True)


@functools.cache
def _parent() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", "tests.support.forker"]
        return ours, subprocess.Popen(
            command, stdin=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": search_path()}
        )


def _import_everything() -> None:
    gc.disable()  # a collection would leave holes in the pages, which each child would then fill and have to copy
    for package in ("gateway", "adapters"):
        for module in pkgutil.walk_packages([str(BUILD / package)], f"{package}."):
            # A site that needs a broken module will say so in its own log.
            with contextlib.suppress(Exception):
                if not module.name.endswith("__main__"):
                    importlib.import_module(module.name)
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with contextlib.suppress(Exception):
        _fill_caches()
    with contextlib.suppress(ImportError):  # a fork has every module, so its size says nothing about a site's
        importlib.import_module("gateway.node.memory_gauge").STATM = ""
    gc.freeze()
    gc.enable()


def _fill_caches() -> None:
    """Does what is slow only the first time, and leaves no state of a site behind."""
    from gateway.cli.commands import make_app
    from gateway.routes import loader

    with contextlib.suppress(SystemExit):
        make_app(["run"])(["run", "--help"])
    loader.check(PROJECT / "routes.yaml")
    inspect.getsourcelines(_fill_caches)  # FastAPI reads the source of each endpoint


def _serve() -> list[str]:
    """Returns only in a new child, with its arguments. Ends when the tests' end of the socket closes."""
    statuses: dict[int, int] = {}  # by process id, the descriptor that waits for its exit code
    woken, wake = socket.socketpair()
    with woken, wake, socket.socket(fileno=os.dup(0)) as requests:
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            if woken in select.select([woken, requests], [], [])[0]:
                woken.recv(4096)
                _pass_on_exit_codes(statuses)
                continue
            request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 1)
            if not request:
                os._exit(0)
            if not (pid := os.fork()):
                break
            statuses[pid] = descriptors[0]
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    arguments, log, env = json.loads(request)
    # Not a session: Linux would give each site as much of the processors as all test workers together.
    os.setpgid(0, 0)
    os.write(descriptors[0], os.getpid().to_bytes(8))
    for status in (*descriptors, *statuses.values()):
        os.close(status)
    os.chdir(Path(log).parent)
    os.environ.clear()
    os.environ.update(env)
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for file, number in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(file.fileno(), number)
    return arguments


def _pass_on_exit_codes(statuses: dict[int, int]) -> None:
    while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        status = statuses.pop(ended[0])
        with contextlib.suppress(OSError):
            os.write(status, os.waitstatus_to_exitcode(ended[1]).to_bytes(8, signed=True))
        os.close(status)


def _run_and_exit(module: str) -> None:
    """Waits for threads and runs the exit handlers as Python would, but frees no modules: that is half a site's CPU."""
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ending:
        if not isinstance(code := ending.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _import_everything()
    sys.argv = _serve()
    _run_and_exit(sys.argv[0])
