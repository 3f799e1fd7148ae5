"""The sections of a message."""

from typing import Any, Final

from adapters.amqp10_format.decode import COMPOUND_KEY, Decoder, Malformed, extent, skip
from adapters.amqp10_format.stored import Sections
from adapters.amqp10_format.values import Symbol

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
_NAMES: Final = (
    "header:list", "delivery-annotations:map", "message-annotations:map", "properties:list",
    "application-properties:map", "data:binary", "amqp-sequence:list", "amqp-value:*", "footer:map",
)  # fmt: skip
_FIELDS: Final = ("header", "delivery", "annotations", "properties", "application", "", "", "", "footer")
_CODES: Final = {f"amqp:{name}": HEADER + index for index, name in enumerate(_NAMES)}


def around(sections: Sections, body: bytes) -> bytes:
    """The whole message."""
    front = sections.header + sections.annotations + sections.properties + sections.application + sections.lead
    return front + body + sections.footer


def split(payload: bytes) -> tuple[Sections, dict[int, Any], bytes]:
    """The sections, their values by code, and the body. The body's own values are not looked into."""
    decoder, last, metadata, count = Decoder(payload), 0, 0, 0
    sections = Sections()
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
        raw, decoder.at = payload[start:end], end
        values[code] = value_of(code, raw)
        setattr(sections, _FIELDS[code - HEADER], raw)
    sections.lead, sections.size = payload[lead_start:body_start], body_end - body_start
    return sections, values, payload[body_start:body_end]


def value_of(code: int, section: bytes) -> Any:
    """What a section other than the body holds."""
    if not section:
        return None
    decoder = Decoder(section)
    if _section_code(section, decoder) != code:
        raise Malformed(f"another section stands in the place of {_NAMES[code - HEADER]}")
    at, value = decoder.at, decoder.value()
    is_right = isinstance(value, list) if code in (HEADER, PROPERTIES) else isinstance(value, dict)
    if decoder.at < len(section) or (value is not None and (not is_right or section[at] >= 0xE0)):
        raise Malformed(f"the section {_NAMES[code - HEADER]} holds another type")
    if code in (ANNOTATIONS, APPLICATION) and value and COMPOUND_KEY in value:
        # A lenient client would make a name of it, which the site has not seen.
        raise Malformed(f"the section {_NAMES[code - HEADER]} has a key that is not of a simple type")
    return value


def _section_code(payload: bytes, decoder: Decoder) -> int:
    if payload[decoder.at]:
        raise Malformed("a message holds something that is not a section")
    decoder.at += 1
    name = decoder.value()
    code = name if isinstance(name, int) else _CODES.get(name.name) if isinstance(name, Symbol) else None
    if code is None or not HEADER <= code <= FOOTER:
        raise Malformed("a message holds an unknown section")
    return code
