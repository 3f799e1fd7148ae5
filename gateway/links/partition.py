"""Which partition a message belongs to."""

from collections.abc import Callable, Sequence

from xxhash import xxh3_64_intdigest

from broker.model.message import Message
from broker.model.properties import properties_of
from gateway.routes.model import Partition, Pattern, Template
from gateway.routes.template import KeyRenderer


def sorter(partition: Partition, patterns: Sequence[Pattern]) -> Callable[[Message], str]:
    """Gives a message's buffer by rendezvous hashing, so a remote that comes or goes moves only its own values.

    Every site and every version must agree on it: only the value and the remotes' names go in.
    """
    value_of = _reader(partition.by, patterns)
    seeds = [(xxh3_64_intdigest(remote.encode()), buffer) for remote, buffer in partition.buffers.items()]

    def choose(message: Message) -> str:
        value = value_of(message)
        return max([(xxh3_64_intdigest(value, seed), buffer) for seed, buffer in seeds])[1]

    return choose


def _reader(by: str, patterns: Sequence[Pattern]) -> Callable[[Message], bytes]:
    if by == "key":
        return lambda message: message.key
    if by == "id":
        return lambda message: message.id
    if by.startswith("{"):
        render = KeyRenderer(Template(by), patterns).render
        return lambda message: render(message.key, "")
    name = by.removeprefix("header:")

    def header(message: Message) -> bytes:
        """As text, so that AMQP's number 7 and MQTT's "7" are one value."""
        value = properties_of(message).headers.get(name, b"")
        return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")

    return header
