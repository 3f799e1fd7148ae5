"""The sections of a message, and how the core's message holds them."""

from typing import Any, Final

from msgspec import Struct

from adapters.amqp10_format.decode import COMPOUND_KEY, Decoder, Malformed, Symbol, extent, skip
from broker.model.properties import Properties

HEADER: Final = 0x70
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
_CODES: Final = {f"amqp:{name}": HEADER + index for index, name in enumerate(_NAMES)}


class Sections(Struct, array_like=True, gc=False):
    """All of a message but its body, as it was encoded."""

    header: bytes = b""
    annotations: bytes = b""
    properties: bytes = b""
    application: bytes = b""
    lead: bytes = b""  # what goes before the body; empty if the body is whole sections
    footer: bytes = b""
    size: int = 0  # of the body that these came with

    def around(self, body: bytes) -> bytes:
        return b"".join(
            (self.header, self.annotations, self.properties, self.application, self.lead, body, self.footer)
        )


class WithSections(Properties, omit_defaults=True):
    """In the neutral format, whose readers pass over a field they do not know. So older sites can read it too."""

    sections: Sections | None = None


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
        value = decoder.value()
        is_list = code in (HEADER, PROPERTIES)
        if value is not None and (not isinstance(value, list if is_list else dict) or payload[at] >= 0xE0):
            raise Malformed(f"the section {_NAMES[code - HEADER]} holds another type")
        if code in (ANNOTATIONS, APPLICATION) and value and COMPOUND_KEY in value:
            # A lenient client would make a name of it, which the site has not seen.
            raise Malformed(f"the section {_NAMES[code - HEADER]} has a key that is not of a simple type")
        raw[code], values[code] = payload[start:end], value
    front = [raw.get(code, b"") for code in (HEADER, ANNOTATIONS, PROPERTIES, APPLICATION)]
    lead, body = payload[lead_start:body_start], payload[body_start:body_end]
    return Sections(front[0], front[1], front[2], front[3], lead, raw.get(FOOTER, b""), len(body)), values, body


def _section_code(payload: bytes, decoder: Decoder) -> int:
    if payload[decoder.at]:
        raise Malformed("a message holds something that is not a section")
    decoder.at += 1
    name = decoder.value()
    code = _CODES.get(name.name) if isinstance(name, Symbol) else name
    if not isinstance(code, int) or not HEADER <= code <= FOOTER:
        raise Malformed("a message holds an unknown section")
    return code
