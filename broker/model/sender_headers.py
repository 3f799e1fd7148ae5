"""What names a message's verified sender: its `user_id`, and the stamps. Only `Message.added` can hold real stamps."""

from collections.abc import Callable
from typing import Final

from msgspec import Raw, msgpack
from msgspec.structs import replace

from broker.model.message import Message
from broker.model.properties import NEUTRAL, Properties, encode_neutral, properties_of

USER_HEADER: Final = "x-crossdock-user"
CLIENT_HEADER: Final = "x-crossdock-client"
CLAIMED_USER_HEADER: Final = "x-user-id"

_NAMES: Final = (USER_HEADER, CLIENT_HEADER)
_PREFIX: Final = b"x-crossdock-"


def _neutral_may_have_user_id(raw: bytes) -> bool:
    return raw.find(b"user_id") >= 0


def _neutral_without_user_id(raw: bytes) -> bytes:
    """The fields that only some protocols read stay as they are."""
    fields = msgpack.decode(raw, type=dict[str, Raw])
    return raw if fields.pop("user_id", None) is None else msgpack.encode(fields)


# By format, for those that have a `user_id`.
_user_id_tests: Final[dict[int, Callable[[bytes], bool]]] = {NEUTRAL: _neutral_may_have_user_id}
_user_id_removers: Final[dict[int, Callable[[bytes], bytes]]] = {NEUTRAL: _neutral_without_user_id}


def register_user_id(format: int, test: Callable[[bytes], bool], remove: Callable[[bytes], bytes]) -> None:
    """`test` is a quick look at raw properties, which may be true of some without one. `remove` raises ValueError."""
    _user_id_tests[format], _user_id_removers[format] = test, remove


def may_be_forged(properties: bytes) -> bool:
    lowered = properties.lower()
    # With bytes on its left, `in` first raises and clears an error, and takes several times as long.
    return lowered.find(_PREFIX) >= 0 and any(name.encode() in lowered for name in _NAMES)


def set_stamp(message: Message, user: str, client: str) -> None:
    """Empty names say that nothing was verified. Other spellings are emptied too, as some readers ignore case."""
    added = dict(message.added or {})
    names = properties_of(message).headers if may_be_forged(message.properties) else added
    added.update({name: "" for name in names if name.strip().lower() in _NAMES})
    added[USER_HEADER], added[CLIENT_HEADER] = user, client
    message.added, message.amended = added, True


def clear_forgery(message: Message, trusts_added: bool) -> None:
    added = message.added
    if added and trusts_added and USER_HEADER in added:
        return
    if _may_have_stamp(message):
        if added and added.get(USER_HEADER):
            message.added = {CLAIMED_USER_HEADER: added[USER_HEADER], **added}
        set_stamp(message, "", "")


def demote_user_id(message: Message) -> None:
    """Move the `user_id`, which consumers take as verified, to an ordinary header."""
    if not _may_have_user_id(message):
        return
    raw, claimed = message.properties, properties_of(message).user_id
    try:
        message.properties = _user_id_removers[message.format](raw)
    except (ValueError, RecursionError):  # a lenient client might still read a name out of them
        unreadable = Properties(headers={"x-unreadable-properties": raw})
        message.format, message.properties = NEUTRAL, encode_neutral(unreadable)
    if claimed:
        message.added, message.amended = {**(message.added or {}), CLAIMED_USER_HEADER: claimed}, True


def unverified(message: Message) -> Message:
    """The message from a remote that is not trusted to name senders. It is copied if anything must change."""
    if _may_have_user_id(message) or _may_have_stamp(message):
        message = replace(message)
        demote_user_id(message)
        clear_forgery(message, False)
    return message


def _may_have_user_id(message: Message) -> bool:
    test = _user_id_tests.get(message.format)
    return test is not None and test(message.properties)


def _may_have_stamp(message: Message) -> bool:
    added = message.added
    return may_be_forged(message.properties) or (
        added is not None and any(name.strip().lower() in _NAMES for name in added)
    )
