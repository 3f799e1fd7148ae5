"""Starts a site without the parsers of its command line and its route file, which would be a fifth of its memory.

A child process runs them while this one loads the site's code. The site loads the file's parser at its first reload.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from io import StringIO
from typing import NoReturn


def run_lean(arguments: list[str]) -> bool:
    """Runs the site to its end. False leaves it all to the usual way, as for `--help` or a wrong option."""
    if sys.platform != "linux" or "typer" in sys.modules or threading.active_count() > 1:
        return False  # a child would not be safe, or would save nothing
    ours, theirs = os.pipe()
    try:
        child = os.fork()
    except OSError:
        os.close(ours)
        os.close(theirs)
        return False
    if not child:
        os.close(ours)
        _parse(arguments, theirs)
    os.close(theirs)
    try:
        from gateway.cli.serve import serve

        with open(ours, "rb") as pipe:
            sent = pipe.read()
    except KeyboardInterrupt:
        sys.exit(130)
    with suppress(ChildProcessError):  # where SIGCHLD is ignored
        os.waitpid(child, 0)
    try:
        report, options = pickle.loads(sent)
    except (EOFError, pickle.UnpicklingError):
        return False
    del sent
    serve(report, **options)
    return True


def _parse(arguments: list[str], pipe: int) -> NoReturn:
    """Whatever goes wrong here goes wrong again in the parent, which then says so."""
    try:
        sys.stdout = sys.stderr = StringIO()
        from gateway.cli.commands import options_of
        from gateway.routes import loader

        options = options_of("run", arguments)
        with open(pipe, "wb") as parent:
            parent.write(pickle.dumps((loader.check(options["file"]), options)))
    finally:
        os._exit(0)
