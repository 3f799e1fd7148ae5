"""Runs a site with what `TRICK` in its environment names. As a module it can be forked, which saves a second."""

import gc
import os
import resource
import signal
import sys
from pathlib import Path


def trick(name):
    """The options for `make_site`. An empty `site.env["TRICK"]` makes later starts ordinary."""
    return {"launcher": ("-m", "tests.system.store.launcher"), "forked": True, "env": {"TRICK": name}}


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _die_while_copying():
    from broker.store.encryption import store

    recode, copied = store._recode, 0

    def recode_or_die(row, data, *ciphers):
        nonlocal copied
        copied += len(data)
        return recode(row, data, *ciphers) if copied < 9 << 20 else _die()  # more than SQLite's cache holds

    store._recode = recode_or_die


def _die_before_the_swap():
    Path.replace = lambda *_: _die()


def _die_after_the_swap():
    Path.replace = lambda *paths: (os.replace(*paths), _die())


def _rename():
    sys.argv.append("--rename-site")


def _standby():
    sys.argv.append("--standby")


def _counted_brokers():
    def count(*_):
        gc.unfreeze()
        gc.collect()
        print("brokers in memory:", sum(type(each).__name__ == "Broker" for each in gc.get_objects()), flush=True)

    signal.signal(signal.SIGUSR1, count)


def _counted_connections():
    """Only the site's own watch collects garbage, and it looks often."""
    from gateway.node import garbage

    def count(*_):
        print(
            "connections in memory:", sum(type(each).__name__ == "Connection" for each in gc.get_objects()), flush=True
        )

    garbage._LOOK_SECONDS, garbage._THRESHOLDS = 0.1, (0,)
    signal.signal(signal.SIGUSR1, count)


def _small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))


def _another_user():
    """Permissions mean nothing to root."""
    from gateway.node import open_store as stores

    open_store = stores.SqliteStore
    stores.SqliteStore = lambda folder: (os.geteuid() or os.seteuid(65534), open_store(folder))[1]


def _mounted_disk():
    from tests.system.store.disks import join_holder

    join_holder(os.environ["DISK_HOLDER"])


def _counted_disk():
    from tests.system.store.disks import count_writes

    count_writes(Path("disk").resolve())


if __name__ == "__main__":
    from gateway.cli import main

    if os.environ["TRICK"]:
        globals()["_" + os.environ["TRICK"].replace(" ", "_")]()
    main.main()
