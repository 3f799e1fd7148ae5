"""What a client says in CONNECT. It is apart from the codec, since a compiled module cannot hold a decoded Struct."""

import msgspec
from msgspec import Struct


class Connect(Struct, frozen=True):
    verbose: bool = True
    pedantic: bool = True
    echo: bool = True
    headers: bool = False
    no_responders: bool = False
    protocol: int = 0
    user: str = ""
    password: str = msgspec.field(default="", name="pass")
    auth_token: str = ""
    name: str = ""
