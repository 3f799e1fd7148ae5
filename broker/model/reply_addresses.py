"""Reply addresses across protocols: some name a queue, others a topic, and each can stand for the other."""

from typing import Final

from broker.model.properties import Properties
from broker.model.settings import TOPIC_EXCHANGE

# Publishing to a queue whose name starts so reaches one connection directly, with no queue between.
DIRECT_REPLY: Final = "amq.rabbitmq.reply-to"
# A queue name that stands for the key after it on amq.topic.
TOPIC_AS_QUEUE: Final = b"amq.topic.reply-to."
# A key on amq.topic that stands for a queue. The name is in hex, since a topic cannot hold every character.
QUEUE_AS_TOPIC: Final = b"$reply."
REPLY_PREFIXES: Final = (QUEUE_AS_TOPIC, TOPIC_AS_QUEUE)


def reply_as_queue(properties: Properties) -> str:
    """The queue name to show a consumer that replies to queues, or "" if no reply is wanted."""
    if properties.reply_key:
        return queue_behind(properties.reply_key) or (TOPIC_AS_QUEUE + properties.reply_key).decode(errors="replace")
    return properties.reply_queue


def reply_as_key(properties: Properties) -> bytes:
    """The key on amq.topic to show a subscriber that replies to topics, or b"" if no reply is wanted."""
    if not properties.reply_queue:
        return properties.reply_key
    name = properties.reply_queue.encode()
    return name[len(TOPIC_AS_QUEUE) :] if name.startswith(TOPIC_AS_QUEUE) else QUEUE_AS_TOPIC + name.hex().encode()


def real_address(exchange: str, key: bytes) -> tuple[str, bytes]:
    """Where it really goes, since a topic can stand for a queue and a queue for a topic."""
    if key.startswith(REPLY_PREFIXES):
        if exchange == TOPIC_EXCHANGE and (name := queue_behind(key)):
            return "", name.encode()
        if not exchange and key.startswith(TOPIC_AS_QUEUE):
            return TOPIC_EXCHANGE, key[len(TOPIC_AS_QUEUE) :]
    return exchange, key


def queue_behind(key: bytes) -> str:
    """The queue that a key on amq.topic stands for, or "" for an ordinary key."""
    if not key.startswith(QUEUE_AS_TOPIC):
        return ""
    try:
        return bytes.fromhex(key[len(QUEUE_AS_TOPIC) :].decode()).decode()
    except ValueError:
        return ""
