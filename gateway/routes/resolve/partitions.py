"""Resolves `partition_by`: such a shovel runs as one link that sorts messages into buffers, and one for each remote."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from adapters.link.local.queue import buffer_name
from gateway.routes.model import Destination, Partition, Share, Shovel, Source
from gateway.routes.problems import BadValue
from gateway.routes.schema.shapes import any_case, shaped, text_like
from gateway.routes.yaml.tree import Scalar

_FORMS: Final = rf"{any_case(['key', 'id'])}|\{{[1-9][0-9]?\}}|{any_case(['header'])}:\S.*"
_EXPECTED: Final = '`key`, `id`, `header:NAME`, or what a wildcard matched, such as `"{1}"`'


@shaped(text_like(_FORMS, _EXPECTED))
def partition_by(value: Scalar) -> str:
    text = value.text.strip()
    if not re.fullmatch(_FORMS, text):
        raise BadValue(f"expected {_EXPECTED}, not {value.shown}")
    kind, colon, header = text.partition(":")
    return kind.lower() + colon + header


def share_name(shovel: str, remote: str) -> str:
    return f"{shovel}.{remote}"


def partitioned(whole: Shovel, by: str, destinations: Sequence[Destination]) -> Iterator[Shovel]:
    """Dedup, headers and the rate are the sorting link's, so they hold for the shovel as a whole."""
    ends = {to.remote.name: to for to in destinations if to.remote is not None}
    buffers = {remote: buffer_name("", share_name(whole.name, remote)) for remote in sorted(ends)}
    yield replace(whole, destination=Destination(vhost=whole.vhost, partition=Partition(by, buffers)))
    share = Share(whole.name, whole.source.exchange is not None or whole.source.stream is not None)
    for remote, to in ends.items():
        source = Source(vhost=whole.vhost, queue=buffers[remote], patterns=whole.source.patterns, share=share)
        name = share_name(whole.name, remote)
        yield replace(whole, name=name, source=source, destination=to, dedup=None, headers={}, rate=None)
