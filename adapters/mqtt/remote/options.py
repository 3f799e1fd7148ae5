"""The route file's keys for an MQTT remote and its ends. Both its descriptor and its connector read them."""

from dataclasses import dataclass
from typing import Final

from adapters.link.keys import Choice, Form, Options, key

_QOS: Final = Choice(
    {"0": 0, "1": 1}, {"2": "a link does not use QoS 2; write `1`, which loses nothing, and leave repeats to `dedup`"}
)


def _version(text: str) -> str:
    if text not in ("5", "5.0", "3.1.1"):
        raise ValueError("{value} is not `5` or `3.1.1`")
    return text.removesuffix(".0")


@dataclass(frozen=True)
class MqttOptions(Options):
    version: str | None = key(_version, "The version of MQTT: `5` or `3.1.1`.", otherwise="The newest that works")
    client_id: str | None = key(Form.NAME, "The name of our session.", otherwise="`crossdock.SITE.REMOTE`")


@dataclass(frozen=True)
class MqttEndOptions(Options):
    qos: int = key(_QOS, "The quality of service: `1`, or `0` for at most once.", 1)
