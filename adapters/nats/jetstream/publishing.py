"""Publishing to a subject that a stream takes: the conditions in its headers, and its acknowledgement."""

import re
from functools import lru_cache
from typing import Final

from msgspec import json

from adapters.nats import headers
from adapters.nats.codec import Publish
from adapters.nats.convert import without_reply
from adapters.nats.jetstream.errors import ApiError, Code, unsupported
from adapters.nats.jetstream.replies import ReplyWriter
from adapters.nats.jetstream.stream_config import read_extras
from adapters.nats.jetstream.wire_format import shown_name
from adapters.transport.text import id_text
from broker.api import ROUTED, PublishResult, Stream
from broker.model.drops import Drops
from broker.model.message import Message

LAST_OF_SUBJECT: Final = b"Nats-Expected-Last-Subject-Sequence"

_STREAM: Final = b"Nats-Expected-Stream"
_LAST_SEQUENCE: Final = b"Nats-Expected-Last-Sequence"
_LAST_ID: Final = b"Nats-Expected-Last-Msg-Id"
_BUILT: Final = frozenset({_STREAM, _LAST_SEQUENCE, _LAST_ID, LAST_OF_SUBJECT})
_find_commands: Final = re.compile(
    rb"\r\n(Nats-(?:Expected-[\w-]+|Rollup|TTL|Incr|Batch-[\w-]+|Schedule(?:-[\w-]+)?)):[ \t]*([^\r\n]*?)[ \t]*(?=\r\n)"
).findall

Commands = dict[bytes, bytes]


def commands_in(block: bytes) -> Commands:
    return {name: value for name, value in _find_commands(block) if value} if block else {}


def choose(streams: list[Stream], commands: Commands) -> Stream:
    """The one that answers. Only those that were declared elsewhere can share a subject with another."""
    if len(streams) == 1:
        return streams[0]
    expected = commands.get(_STREAM)
    return min(streams, key=lambda each: (_token(each.name) != expected, not each.config, each.name))


def store(
    replies: ReplyWriter,
    drops: Drops,
    publish: Publish,
    message: Message,
    stream: Stream,
    commands: Commands,
    last: int,
) -> None:
    """`last` is the sequence number of the last message on its subject, if that is asked about. Raises Refused."""
    session = replies.session
    reply = b"" if read_extras(stream.config).no_ack else publish.reply
    if reply and session.streams.is_sole_receiver(message):
        message.properties = without_reply(message.properties)  # nobody else is to answer
    try:
        sequence = _check(replies, message, stream, commands, last) if commands else 0
        is_new = False
        if sequence:
            drops.count("duplicate")
        else:
            receipt = session.streams.publish(message, stream)
            sequence, is_new = receipt.sequence, receipt.outcome is ROUTED
            if not is_new and receipt.outcome is not PublishResult.DUPLICATE:
                raise _why_refused(message, stream)
    except ApiError as error:
        if error.code not in (Code.NOT_STORED, Code.MESSAGE_TOO_LARGE):  # the core has counted those
            drops.count("refused for its JetStream headers", "" if reply else f"stream {stream.name!r}")
        replies.answer(reply, json.encode({"error": error.shown(), "stream": shown_name(stream.name), "seq": 0}))
        return
    if reply:
        mark = b"" if is_new else b',"duplicate":true'
        replies.answer(reply, b'{"stream":%b,"seq":%d%b}' % (_quoted(stream.name), sequence, mark))


def _check(replies: ReplyWriter, message: Message, stream: Stream, commands: Commands, last_of_subject: int) -> int:
    """The sequence number of the original if this is a retry, whose conditions were met at that time; else 0."""
    replies.session.check_publish(message)  # the answers tell of the stream
    for name in commands.keys() - _BUILT:
        raise unsupported(Code.ROLLUP if name == b"Nats-Rollup" else Code.BAD_REQUEST, f"the header {name.decode()}")
    if _STREAM in commands and commands[_STREAM] != _token(stream.name):
        raise ApiError(Code.WRONG_STREAM, "expected stream does not match")
    if len(commands) == (_STREAM in commands):
        return 0
    if original := replies.session.streams.repeats(message, stream):
        return original
    for name, actual in ((LAST_OF_SUBJECT, last_of_subject), (_LAST_SEQUENCE, stream.last)):
        if name in commands and commands[name] != b"%d" % actual:
            raise ApiError(Code.WRONG_LAST_SEQUENCE, f"wrong last sequence: {actual}")
    if _LAST_ID in commands and headers.id_of(commands[_LAST_ID]) != stream.last_id:
        told = f": {id_text(stream.last_id)}" if replies.may_read(stream.name) else ""
        raise ApiError(Code.WRONG_LAST_ID, f"wrong last msg ID{told}")
    return 0


def _why_refused(message: Message, stream: Stream) -> ApiError:
    settings = stream.settings
    if settings.max_message_size is not None and len(message.body) > settings.max_message_size:
        return ApiError(Code.MESSAGE_TOO_LARGE, "message size exceeds maximum allowed")
    if stream.has_room(message):
        return ApiError(Code.NOT_STORED, "another queue or stream that takes the subject is full")
    is_too_long = settings.discard_new and settings.max_length is not None and stream.count >= settings.max_length
    return ApiError(Code.NOT_STORED, f"maximum {'messages' if is_too_long else 'bytes'} exceeded")


@lru_cache(1024)
def _token(name: str) -> bytes:
    return shown_name(name).encode()


@lru_cache(1024)
def _quoted(name: str) -> bytes:
    return json.encode(shown_name(name))
