"""Three PostgreSQL servers under Patroni, which agree through its own Raft, with one synchronous standby."""

import contextlib
import os
import shutil
import signal

import psycopg
import yaml

from tests.support.install import debian_program
from tests.support.ports import free_port, release_port
from tests.support.postgres import ACCESS, SET_UP, SMALL, own_folder, programs, query, unprivileged, url_for
from tests.support.process import Process
from tests.support.wait import wait_until


class Member:
    def __init__(self, name):
        self.name = name
        self.folder = own_folder()
        self.port, self.api_port, self.raft_port = free_port(), free_port(), free_port()
        self._process = None

    def start(self, patroni, others):
        address, api = f"127.0.0.1:{self.port}", f"127.0.0.1:{self.api_port}"
        timers = {"ttl": 5, "loop_wait": 1, "retry_timeout": 2}
        settings = {
            "scope": "test",
            "name": self.name,
            "restapi": {"listen": api, "connect_address": api},
            "raft": {
                "self_addr": f"127.0.0.1:{self.raft_port}",
                "partner_addrs": [f"127.0.0.1:{other.raft_port}" for other in others],
            },
            "bootstrap": {
                "dcs": timers | {"synchronous_mode": True, "synchronous_mode_strict": True},
                "initdb": ["no-sync", "no-locale", {"encoding": "UTF8"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.folder / "data"),
                "bin_dir": str(programs()),
                "pgpass": str(self.folder / "pgpass"),
                "authentication": {role: {"username": "postgres"} for role in ("superuser", "replication")},
                "parameters": SMALL,
                "pg_hba": ACCESS,
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
            },
            "watchdog": {"mode": "off"},
        }
        file = self.folder / "patroni.yaml"
        file.write_text(yaml.safe_dump(settings))
        file.chmod(0o644)
        self._process = Process(unprivileged(patroni, file), self.folder / "log", {"HOME": str(self.folder)})

    def ask(self, statement):
        """None while the server is down."""
        with contextlib.suppress(psycopg.OperationalError):
            return query(self.port, statement)[0][0]
        return None

    def kill(self, number=signal.SIGKILL):
        """Patroni and its server, which is in a session of its own. The server's other processes then end at once."""
        if self._process is not None:
            self._process.kill()
            self._process = None
            with contextlib.suppress(OSError, ValueError):
                os.kill(int((self.folder / "data/postmaster.pid").read_text().partition("\n")[0]), number)

    def close(self):
        self.kill(signal.SIGQUIT)
        for port in (self.port, self.api_port, self.raft_port):
            release_port(port)
        shutil.rmtree(self.folder, ignore_errors=True)


class Cluster:
    def __init__(self):
        programs()
        debian_program("syncobj_admin", "python3-pysyncobj")
        self._patroni = debian_program("patroni")
        self.members = [Member(name) for name in ("one", "two", "three")]
        self.url = url_for(*(member.port for member in self.members))

    def start(self):
        for member in self.members:
            member.start(self._patroni, [other for other in self.members if other is not member])
        query(self.wait_for_primary(standbys=2).port, ";".join(SET_UP))
        return self

    def wait_for_primary(self, standbys):
        """Until Patroni has named a synchronous standby, it would promote none."""
        is_ready = f"""
            SELECT count(*) = {standbys} AND bool_or(sync_state = 'sync')
                AND current_setting('synchronous_standby_names') <> '*'
            FROM pg_stat_replication WHERE state = 'streaming'
        """
        return wait_until(lambda: next((one for one in self.members if one.ask(is_ready)), None), 240, show=self.logs)

    def logs(self):
        return "\n".join(f"{member.name}:\n{(member.folder / 'log').read_text()[-2500:]}" for member in self.members)

    def close(self):
        for member in self.members:
            member.close()
