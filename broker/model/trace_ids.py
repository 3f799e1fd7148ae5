"""What a message is called in the record: its id or, failing that, its serial, from which a link would mint one."""

import re
from typing import Final

from broker.model.message import Message

Name = bytes | int

_MINTED: Final = re.compile(rb"(.+)-([1-9a-f][0-9a-f]{0,14})")


def traced_id(message: Message, serial: int, store: str) -> bytes:
    """`serial` is the message's in that store."""
    return message.id or message.minted or b"%b-%x" % (store.encode(), serial)


def names_for(wanted: bytes, store: str) -> list[Name]:
    minted = _MINTED.fullmatch(wanted)
    return [wanted, int(minted[2], 16)] if minted and minted[1] == store.encode() else [wanted]
