"""What we assume of stomp.py. These fail when it changes under `library.py`."""

import os
import subprocess
import sys

import pytest

from adapters.link.specs import RemoteUrl
from adapters.stomp.remote.library import FrameBuffer

IMPORT = """
import os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.get") and print(event))
import adapters.stomp.remote.connector
print([name for name in os.environ if name.startswith("STOMP")])
"""


def test_importing_it_looks_up_no_name_and_leaves_the_environment_as_it_was():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STOMP")}
    run = subprocess.run([sys.executable, "-c", IMPORT], env=environment, capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"


def test_it_logs_in_without_a_socket():
    buffer = FrameBuffer(RemoteUrl("stomp", "far", 1, "plant"))
    buffer.writer("1.1,1.2").connect("ann", "a:b", headers={"client-id": None}, with_connect_command=True)
    assert buffer.frames == [b"CONNECT\naccept-version:1.1,1.2\nhost:plant\nlogin:ann\npasscode:a:b\n\n\0"]


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_it_escapes_values_but_not_names_and_leaves_a_body_alone(version):
    buffer = FrameBuffer(RemoteUrl("stomp", "far", 1))
    buffer.writer(version).send("/queue/q", b"\xff\0", headers={"a\\cb": "c:d\n", "content-length": "2"})
    assert buffer.frames == [b"SEND\na\\cb:c\\cd\\n\ncontent-length:2\ndestination:/queue/q\n\n\xff\0\0"]
