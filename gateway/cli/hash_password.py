"""`crossdock hash-password`."""

import getpass
import re
import sys

from gateway.cli.terminal import CommandError, plain_errors


def hash_password() -> None:
    """Print a `password_hash` for the route file.

    It asks for the password, or reads it from standard input. An argument would show in the list of processes.
    """
    from gateway.routes.password_hashes import make_hash

    with plain_errors():
        print(make_hash(_password()))


def _password() -> bytes:
    from gateway.auth.errors import MAX_PASSWORD_BYTES

    if sys.stdin.isatty():
        typed = getpass.getpass()
        if typed != getpass.getpass("Again: "):
            raise CommandError("the two passwords differ")
        password = typed.encode(errors="surrogateescape")
    else:
        password = re.sub(rb"\r?\n\Z", b"", sys.stdin.buffer.read(MAX_PASSWORD_BYTES + 3))
    if not password:
        raise CommandError("the password is empty")
    if b"\n" in password or len(password) > MAX_PASSWORD_BYTES:
        raise CommandError(f"give one password, on one line of at most {MAX_PASSWORD_BYTES} bytes")
    return password
