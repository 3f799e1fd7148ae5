"""What a client says in CONNECT."""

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
