"""Installs the programs that tests need, once for all test processes. Run as a script, it installs all of them."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

CACHE = Path.home() / ".cache" / "peers"
_DEBIAN_PACKAGES = {  # by program
    **{name: name for name in ("mosquitto", "nats-server", "activemq", "slapd", "pgbouncer")},
    "chromium-headless-shell": "chromium-headless-shell",
    "javac": "default-jdk-headless",
    "nginx": "nginx-light",
    "mosquitto_pub": "mosquitto-clients",
    "promtool": "prometheus",
    "pg_ctlcluster": "postgresql",
    "patroni": "patroni",
    "syncobj_admin": "python3-pysyncobj",
}
# The versions of each broker that links are tested against: the oldest, the one for most tests, and the newest.
VERSIONS = {
    "rabbitmq": {"oldest": "3.13", "usual": "4.2", "newest": "4.2"},
    "mosquitto": {"oldest": "2.0", "usual": "2.0", "newest": "2.1"},
    "nats": {"oldest": "2.9", "usual": "2.9", "newest": "2.15"},
}
_NATS_MODULE = "github.com/nats-io/nats-server/v2@v2.15.3"
_ARTEMIS = "2.40.0"
_MOSQUITTO_SUITE = "forky"  # the first Debian with Mosquitto 2.1


class UnavailableError(Exception):
    """A program is missing and cannot be installed on this machine."""


def debian_program(name: str, package: str | None = None) -> Path:
    """The path of a program, installed with apt if it is missing."""
    _install_missing({name: package or name})
    if not (path := _find(name)):
        raise UnavailableError(f"the package {package or name} has no program {name}")
    return Path(path)


def version_of(broker: str, age: str | None = None) -> str:
    """`age` is oldest, usual or newest. By default it is CROSSDOCK_PEERS, which `make peers` sets."""
    return VERSIONS[broker][age or os.environ.get("CROSSDOCK_PEERS") or "usual"]


def conda_prefix(name: str, package: str, program: str) -> Path:
    """The folder of a conda-forge environment that holds `package`, created if `bin/program` is missing."""
    create = ["micromamba", "create", "--yes", "--quiet", "-c", "conda-forge", *package.split(), "-p"]
    return _cached(name, program, lambda prefix: _run(package, [*create, str(prefix)]))


def rabbitmq_prefix(age: str | None = None) -> Path:
    version = version_of("rabbitmq", age)
    return conda_prefix(f"rabbitmq-{version}", f"rabbitmq-server={version}", "rabbitmq-server")


def mosquitto_program(age: str | None = None) -> Path:
    if (version := version_of("mosquitto", age)) == "2.0":
        return debian_program("mosquitto")
    return _cached(f"mosquitto-{version}", "mosquitto", _build_mosquitto) / "bin/mosquitto"


def nats_program(age: str | None = None) -> Path:
    if (version := version_of("nats", age)) == "2.9":
        return debian_program("nats-server")

    def build(prefix: Path) -> None:
        _run("nats-server", ["env", f"GOBIN={prefix}/bin", "go", "install", _NATS_MODULE])

    return _cached(f"nats-{version}", "nats-server", build) / "bin/nats-server"


def artemis_home() -> Path:
    def unpack(prefix: Path) -> None:
        archive = f"-Dartifact=org.apache.activemq:apache-artemis:{_ARTEMIS}:tar.gz:bin"
        with tempfile.TemporaryDirectory() as folder:
            _run("Artemis", [str(maven), "-q", "-B", "dependency:copy", archive, "-DoutputDirectory=."], folder)
            prefix.mkdir()
            file = f"apache-artemis-{_ARTEMIS}-bin.tar.gz"
            _run("Artemis", ["tar", "-xzf", file, "-C", str(prefix), "--strip-components=1"], folder)

    maven = debian_program("mvn", "maven")
    return _cached(f"artemis-{_ARTEMIS}", "artemis", unpack)


def newest_postgres_prefix() -> Path:
    """For root it is outside the cache, since the server runs as a user who may not enter root's home."""
    name = "postgresql-17" if os.geteuid() else "/var/cache/crossdock-tests-postgresql-17"
    return conda_prefix(name, "postgresql=17", "initdb")


def deployment_tools() -> Path:
    return conda_prefix("deploy", "docker-compose kubernetes-helm", "helm")


def _cached(name: str, program: str, install: Callable[[Path], None]) -> Path:
    """A folder in the cache, which `install` makes if `bin/program` is missing."""
    prefix = CACHE / name
    unfinished = CACHE / f"{name}.unfinished"
    with _install_lock(name):
        if unfinished.exists() or not (prefix / "bin" / program).exists():
            unfinished.touch()
            shutil.rmtree(prefix, ignore_errors=True)
            install(prefix)
            unfinished.unlink()
    return prefix


def _build_mosquitto(prefix: Path) -> None:
    """From a later Debian's source package, since its binary needs that Debian's libraries."""
    headers = {"/usr/include/cjson/cJSON.h": "libcjson-dev", "/usr/include/openssl/ssl.h": "libssl-dev"}
    _install_missing({"cmake": "cmake", "ninja": "ninja-build", "cc": "gcc", **headers})
    listed = _run("Mosquitto", ["apt-get", "update", "--print-uris"]).split()
    mirrors = [uri.strip("'").partition("dists/")[0] for uri in listed if "/debian/dists/" in uri]
    if not mirrors:
        raise UnavailableError("apt has no Debian mirror from which to get Mosquitto's source")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "lists/partial").mkdir(parents=True)
        keyring = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
        (folder / "sources.list").write_text(f"deb-src [{keyring}] {mirrors[0]} {_MOSQUITTO_SUITE} main\n")
        places = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "none", "State::lists": "lists", "Cache": ""}
        apt = ["apt-get", "-qq", *(f"-oDir::{key}={folder / place}" for key, place in places.items())]
        _run("Mosquitto", [*apt, "update"])
        _run("Mosquitto", [*apt, "source", "--download-only", "mosquitto"], name)
        [archive] = folder.glob("mosquitto_2.1.*.orig.tar.gz")
        _run("Mosquitto", ["tar", "-xzf", archive.name, "--strip-components=1"], name)
        left_out = ("TESTS", "DOCS", "PLUGINS", "CLIENTS", "APPS", "LIB_CPP", "LTO", "HTTP_API", "CTRL_SHELL")
        _run("Mosquitto", ["cmake", "-GNinja", "-B", "built", *(f"-DWITH_{part}=OFF" for part in left_out)], name)
        _run("Mosquitto", ["ninja", "-C", "built", "mosquitto"], name)
        (prefix / "bin").mkdir(parents=True)
        shutil.copy(folder / "built/src/mosquitto", prefix / "bin")


def _install_missing(packages: dict[str, str]) -> None:
    with _install_lock("apt"):
        if missing := [package for program, package in packages.items() if not _find(program)]:
            names = ", ".join(missing)
            if not _find("apt-get"):
                raise UnavailableError(f"there is no apt-get to install {names}")
            apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
            if os.geteuid() != 0:
                apt = ["sudo", "--non-interactive", *apt]
            _run(names, [*apt, "update"])
            _run(names, [*apt, "install", "--yes", "--no-install-recommends", *missing])


def _find(name: str) -> str | None:
    if os.path.isabs(name):
        return name if os.path.exists(name) else None
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin")


@contextlib.contextmanager
def _install_lock(name: str) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(what: str, command: list[str], folder: str | None = None) -> str:
    try:
        result = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=480
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"could not install {what}: {error}") from error
    if result.returncode != 0:
        raise UnavailableError(f"could not install {what}: {(result.stdout + result.stderr).strip()[-600:]}")
    return result.stdout


if __name__ == "__main__":
    for install in (
        lambda: _install_missing(_DEBIAN_PACKAGES),
        lambda: rabbitmq_prefix("newest"),
        lambda: rabbitmq_prefix("oldest"),
        lambda: mosquitto_program("newest"),
        lambda: nats_program("newest"),
        artemis_home,
        newest_postgres_prefix,
        deployment_tools,
    ):
        with contextlib.suppress(UnavailableError):  # the tests that need it try again, and say why it failed
            install()
