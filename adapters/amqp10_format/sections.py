"""The sections of a message, and how the core's message holds them."""

from functools import lru_cache
from typing import Any, Final

from msgspec import Struct

from adapters.amqp10_format.decode import COMPOUND_KEY, MAX_VALUES, Decoder, Malformed, Symbol, extent, skip

HEADER: Final = 0x70
DELIVERY: Final = 0x71
ANNOTATIONS: Final = 0x72
PROPERTIES: Final = 0x73
APPLICATION: Final = 0x74
DATA: Final = 0x75
SEQUENCE: Final = 0x76
VALUE: Final = 0x77
FOOTER: Final = 0x78

MAX_METADATA: Final = 128 << 10  # all sections but the body
_MAX_SECTIONS: Final = 4096
_LONGEST_CACHED: Final = 256  # in bytes, and in values
_NAMES: Final = (
    "header:list", "delivery-annotations:map", "message-annotations:map", "properties:list",
    "application-properties:map", "data:binary", "amqp-sequence:list", "amqp-value:*", "footer:map",
)  # fmt: skip
_CODES: Final = {f"amqp:{name}": HEADER + index for index, name in enumerate(_NAMES)}


class Sections(Struct, array_like=True, gc=False):
    """All of a message but its body, as it was encoded. In MessagePack, it is the properties of the core's message."""

    header: bytes = b""
    annotations: bytes = b""
    properties: bytes = b""
    application: bytes = b""
    lead: bytes = b""  # what goes before the body; empty if the body is whole sections
    footer: bytes = b""
    size: int = 0  # of the body that these came with
    delivery: bytes = b""  # the delivery annotations, which only the stream protocol gives back

    def around(self, body: bytes) -> bytes:
        return b"".join(
            (self.header, self.annotations, self.properties, self.application, self.lead, body, self.footer)
        )


def split(payload: bytes) -> tuple[Sections, dict[int, Any], bytes]:
    """The sections, their values by code, and the body. The body's own values are not looked into."""
    decoder, last, metadata, count = Decoder(payload), 0, 0, 0
    raw: dict[int, bytes] = {}
    values: dict[int, Any] = {}
    lead_start = body_start = body_end = 0
    while decoder.at < len(payload):
        start = decoder.at
        code = _section_code(payload, decoder)
        is_body, is_repeat = DATA <= code <= VALUE, code == last and code in (DATA, SEQUENCE)
        if not is_repeat and (code <= last or (is_body and last >= DATA)):
            raise Malformed(f"the section {_NAMES[code - HEADER]} is repeated or out of order")
        at, last, count = decoder.at, code, count + 1
        end = skip(payload, at)
        if count > _MAX_SECTIONS:
            raise Malformed(f"a message has more than {_MAX_SECTIONS} sections")
        if is_body:
            kind = payload[at]
            if (code == DATA and kind not in (0xA0, 0xB0)) or (code == SEQUENCE and kind not in (0x45, 0xC0, 0xD0)):
                raise Malformed(f"the section {_NAMES[code - HEADER]} holds another type")
            if is_repeat:
                body_start = lead_start
            else:
                is_plain = kind in (0xA0, 0xB0, 0xA1, 0xB1)
                lead_start, body_start = start, extent(payload, at + 1, kind)[0] if is_plain else start
            decoder.at = body_end = end
            continue
        metadata += end - start
        if metadata > MAX_METADATA:
            raise Malformed(f"the sections around the body take more than {MAX_METADATA} bytes")
        raw[code], decoder.at = payload[start:end], end
        values[code] = value_of(code, raw[code])
    front = [raw.get(code, b"") for code in (HEADER, ANNOTATIONS, PROPERTIES, APPLICATION)]
    lead, body = payload[lead_start:body_start], payload[body_start:body_end]
    footer, delivery = raw.get(FOOTER, b""), raw.get(DELIVERY, b"")
    return Sections(front[0], front[1], front[2], front[3], lead, footer, len(body), delivery), values, body


def value_of(code: int, section: bytes) -> Any:
    """What a section other than the body holds. Do not change it: the short ones, which tend to repeat, are cached."""
    if not section:
        return None
    if len(section) <= _LONGEST_CACHED:
        try:
            return _cached_value(code, section, _LONGEST_CACHED)
        except Malformed:  # it may only have too many values: a short array can stand for thousands
            pass
    return _value(code, section, MAX_VALUES)


def _value(code: int, section: bytes, most_values: int) -> Any:
    decoder, name = Decoder(section, 0, most_values), _NAMES[code - HEADER]
    if _section_code(section, decoder) != code:
        raise Malformed(f"another section stands in the place of {name}")
    at, value = decoder.at, decoder.value()
    kind = list if code in (HEADER, PROPERTIES) else dict
    if decoder.at < len(section) or (value is not None and (not isinstance(value, kind) or section[at] >= 0xE0)):
        raise Malformed(f"the section {name} holds another type")
    if code in (ANNOTATIONS, APPLICATION) and value and COMPOUND_KEY in value:
        # A lenient client would make a name of it, which the site has not seen.
        raise Malformed(f"the section {name} has a key that is not of a simple type")
    return value


_cached_value: Final = lru_cache(maxsize=512)(_value)


def _section_code(payload: bytes, decoder: Decoder) -> int:
    if payload[decoder.at]:
        raise Malformed("a message holds something that is not a section")
    decoder.at += 1
    name = decoder.value()
    code = _CODES.get(name.name) if isinstance(name, Symbol) else name
    if not isinstance(code, int) or not HEADER <= code <= FOOTER:
        raise Malformed("a message holds an unknown section")
    return code
