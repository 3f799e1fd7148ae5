"""nginx with its default limits, as a proxy on loopback."""

from pathlib import Path

from tests.support.install import debian_program
from tests.support.peers import Peer
from tests.support.process import Process


class Nginx(Peer):
    """`config` is the inside of its one `server` block, such as `location / {proxy_pass URL;}`."""

    PROTOCOLS = ("http",)

    def _install(self) -> Path:
        return debian_program("nginx", "nginx-light")

    def _spawn(self) -> Process:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        file = self._write(
            "nginx.conf",
            "daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {}",
            "http { access_log off;",
            *(f"{kind}_temp_path {kind};" for kind in kinds),
            f"server {{ listen 127.0.0.1:{self.port()}; {self.config} }} }}",
        )
        return Process([self._program, "-p", self.folder, "-e", "stderr", "-c", file], self._log)

    def _has_started(self, log: str) -> bool:
        return "nginx/" in log
