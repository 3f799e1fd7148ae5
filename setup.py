"""Compiles the modules that every message passes through with mypyc. Without a C compiler they run as Python.

CROSSDOCK_COMPILE=0 skips the compiling, and CROSSDOCK_COMPILE=1 makes a failure to compile an error. An editable
install is never compiled, since the result would hide later edits.
"""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# Compiled, a module keeps no exact annotations, so none of these may define a Struct that is decoded.
HOT = {
    "broker/federation": "outbound reply_routes seen",
    "broker/model": "clock effective groups header_match key_index memory_cost sender_headers topics",
    "broker/queues": "backlog fan_out paged_fifo paging queue round_robin subscription",
    "broker/routing": "exchange federate publish route_cache router vhost",
    "broker/runtime": "agenda backpressure bodies context fair_share in_flight output_room trace_log workload",
    "broker/session": "admin_session declare federation link_session login session streams",
    "broker/store": "blocks dedup dedup_archive dedup_segments fingerprint journal pages records rows tail",
    "broker/streams": "followers log reading stream",
    "broker/streams/consumers": "consumer cursor member pending",
    "adapters/amqp": "content convert frames tables",
    "adapters/amqp/server": "connection consuming publishing unacked",
    "adapters/amqp10": "connection consuming context frames publishing session",
    "adapters/amqp10_format": "convert decode encode sections",
    "adapters/http": "convert",
    "adapters/link": "spool stamp",
    "adapters/link/local": "federated queue stream",
    "adapters/mqtt": "codec convert fields properties topics",
    "adapters/mqtt/server": "connection delivery filters publishing writer",
    "adapters/nats": "codec convert headers subjects subscriptions",
    "adapters/nats/jetstream": "client delivery",
    "adapters/nats/server": "connection",
    "adapters/rabbit_stream": "codec commands convert publishing",
    "adapters/site": "already_received batches channel codec congestion receiver",
    "adapters/stomp": "codec convert",
    "adapters/stomp/server": "connection subscriptions",
    "adapters/transport": "connection heartbeat input_room integers outbox text websocket_ping",
    "gateway/links": "dedup failures rewrite transfer",
}
WISH = os.environ.get("CROSSDOCK_COMPILE", "")


class AllOrNothing(build_ext):
    """The modules share one library, so a part of them would not load."""

    def run(self):
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            if WISH == "1":
                raise
            for extension in self.extensions:
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.extensions = []
            print(f"crossdock is not compiled, and will run as plain Python: {error}", file=sys.stderr)

    def build_extensions(self):
        """setuptools would compile the library's files one after another."""
        compile_files = self.compiler.compile

        def compile_in_parallel(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return [
                    made for each in pool.map(lambda one: compile_files([one], **options), sources) for made in each
                ]

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


def has_compiler():
    program = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    return bool(shutil.which(program)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def extensions():
    if WISH == "0" or not {"bdist_wheel", "build_ext"}.intersection(sys.argv) or not (WISH == "1" or has_compiler()):
        return []
    from mypyc.build import mypycify

    files = [f"{folder}/{name}.py" for folder, names in HOT.items() for name in names.split()]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    # Most of the time is spent in the interpreter's own functions, so a higher level would only slow the install.
    return mypycify([*options, *files], opt_level="1", debug_level="0", multi_file=True, group_name="crossdock")


setup(ext_modules=extensions(), cmdclass={"build_ext": AllOrNothing})
