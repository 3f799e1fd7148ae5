"""PostgreSQL as real processes on loopback: one server, a standby of one, or PgBouncer before one."""

import contextlib
import functools
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from broker.store.postgres.settings import Database
from gateway.routes.schema.store import server_url
from tests.support.install import UnavailableError, debian_program, newest_postgres_prefix
from tests.support.ports import free_port, is_listening, release_port
from tests.support.process import Process
from tests.support.wait import wait_until

PASSWORD = "hunter2-of-the-database"
# The sites' role has no special rights. Hashing its password is kept cheap, as they log in by the hundred.
SET_UP = (
    "SET password_encryption = md5",
    f"CREATE ROLE site LOGIN PASSWORD '{PASSWORD}'",
    "GRANT CREATE ON DATABASE postgres TO site",
)
ACCESS = [
    "host all site 127.0.0.1/32 md5",
    "host all all 127.0.0.1/32 trust",
    "host replication all 127.0.0.1/32 trust",
]
SMALL = {"shared_buffers": "16MB", "fsync": "on", "unix_socket_directories": "", "wal_retrieve_retry_interval": "200ms"}


@functools.cache
def programs():
    """Debian keeps them off the path."""
    debian_program("pg_ctlcluster", "postgresql")
    found = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not found:
        raise UnavailableError("there is no PostgreSQL server in /usr/lib/postgresql")
    return max(found, key=lambda folder: float(folder.parent.name))


def unprivileged(*command):
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return [str(part) for part in command]
    user = pwd.getpwnam("nobody")
    return ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups", *map(str, command)]


def own_folder():
    """Not one of pytest's, which only their owner may enter."""
    folder = Path(tempfile.mkdtemp(prefix="crossdock-postgres-"))
    if not os.geteuid():
        shutil.chown(folder, "nobody")
    return folder


def url_for(*ports, password=PASSWORD):
    return f"postgresql://site:{password}@{','.join(f'127.0.0.1:{port}' for port in ports)}/postgres"


def query(port, statement, *values):
    """As the superuser."""
    options = {"host": "127.0.0.1", "port": port, "user": "postgres", "connect_timeout": 10}
    with psycopg.connect(autocommit=True, **options) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def new_name():
    """For a site, or a schema."""
    return f"s{secrets.token_hex(4)}"


@contextlib.contextmanager
def running(kind, *arguments, **options):
    """For a fixture. A server that cannot be installed fails its tests under CI, and skips them elsewhere."""
    try:
        server = kind(*arguments, **options)
    except UnavailableError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
    with contextlib.closing(server):
        yield server.start()


class Postgres:
    """Keeps its port and its data across restarts. With `primary`, a port, it is a standby of that server."""

    def __init__(self, primary=None, settings=SMALL, age=None):
        self._programs = newest_postgres_prefix() / "bin" if age == "newest" else programs()
        self.folder = own_folder()
        self.port = free_port()
        self.url = url_for(self.port)
        self._primary = primary
        self._settings = settings | {"port": self.port, "listen_addresses": "127.0.0.1"}
        self._data = self.folder / "data"
        self._process = None

    def start(self):
        is_new = not self._data.exists()
        if is_new and self._primary:
            source = f"host=127.0.0.1 port={self._primary} user=postgres"
            self._run(
                "pg_basebackup", "--dbname", source, "--write-recovery-conf", "--checkpoint=fast", "--no-manifest"
            )
        elif is_new:
            self._run("initdb", "--username=postgres", "--auth=trust", "--no-locale", "--encoding=UTF8")
            (self._data / "pg_hba.conf").write_text("\n".join(ACCESS) + "\n")
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        log = self.folder / "server.log"
        self._process = Process(unprivileged(self._programs / "postgres", "-D", self._data, *options), log)
        wait_until(lambda: self.query("SELECT 1"), 90, ignoring=psycopg.OperationalError, show=log.read_text)
        if is_new and not self._primary:
            self.query(";".join(SET_UP))
        return self

    def query(self, statement, *values):
        return query(self.port, statement, *values)

    def database(self, **options):
        """A schema that nothing has used."""
        return Database(server_url(self.url), new_name(), **options)

    def configure(self, name, value):
        self.query(f"ALTER SYSTEM SET {name} = '{value}'")
        self.query("SELECT pg_reload_conf()")
        wait_until(lambda: self.query(f"SHOW {name}") == [(value,)])

    def crash(self):
        """Every process of it ends at once, with no checkpoint."""
        if self._process is not None and self._process.exit_code() is None:
            self._process.signal(signal.SIGQUIT)
            assert self._process.wait(60) is not None

    def close(self):
        self.crash()
        release_port(self.port)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _run(self, program, *arguments):
        command = unprivileged(self._programs / program, "--pgdata", self._data, "--no-sync", *arguments)
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


class PgBouncer:
    """Before the server on the port `target`."""

    def __init__(self, target, mode="transaction"):
        self._program = debian_program("pgbouncer")
        self.folder = own_folder()
        self.port = free_port()
        self.url = url_for(self.port)
        self._process = None
        (self.folder / "users").write_text(f'"site" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={target}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = md5\nauth_file = {self.folder}/users\npool_mode = {mode}\nserver_login_retry = 0.1\n"
        )

    def start(self):
        log = self.folder / "pgbouncer.log"
        self._process = Process(unprivileged(self._program, self.folder / "pgbouncer.ini"), log)
        wait_until(lambda: is_listening(self.port), 60, show=log.read_text)
        return self

    def close(self):
        if self._process is not None:
            self._process.kill()
        release_port(self.port)
        shutil.rmtree(self.folder, ignore_errors=True)
