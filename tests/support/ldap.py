"""A real OpenLDAP on loopback."""

import subprocess
from pathlib import Path

from tests.support.certificates import Authority
from tests.support.install import debian_program
from tests.support.peers import Peer
from tests.support.process import Process

BASE = "dc=example,dc=com"


class OpenLdap(Peer):
    """`config` is its entries below BASE, as LDIF. Only those who have bound may read them."""

    PROTOCOLS = ("ldap", "ldaps")
    SETTINGS: tuple[str, ...] = ()  # further lines of slapd.conf

    def _install(self) -> Path:
        return debian_program("slapd")

    def _spawn(self) -> Process:
        settings = self.folder / "slapd.conf"
        if not settings.exists():
            self._fill(settings)
        urls = " ".join(f"{scheme}://127.0.0.1:{self.port(scheme)}" for scheme in self.PROTOCOLS)
        return Process([self._program, "-f", settings, "-h", urls, "-d", "stats"], self._log)

    def _fill(self, settings: Path) -> None:
        self.authority = Authority(self.folder)
        issued = self.authority.issue()
        self._write(
            settings.name,
            *(f"include /etc/ldap/schema/{name}.schema" for name in ("core", "cosine", "nis", "inetorgperson")),
            "modulepath /usr/lib/ldap",
            "moduleload back_mdb",
            "allow bind_anon_dn",  # As Active Directory does: any name with an empty password binds.
            f"TLSCertificateFile {issued.cert}",
            f"TLSCertificateKeyFile {issued.key}",
            *self.SETTINGS,
            "database mdb",
            f'suffix "{BASE}"',
            f"directory {self.folder}",
            "access to attrs=userPassword by anonymous auth",
            "access to * by users read",
        )
        entries = self._write("entries.ldif", f"dn: {BASE}\nobjectClass: domain\ndc: example\n", self.config)
        subprocess.run([self._program, "-T", "add", "-f", settings, "-l", entries], check=True, timeout=60)

    def _has_started(self, log: str) -> bool:
        return "slapd starting" in log
