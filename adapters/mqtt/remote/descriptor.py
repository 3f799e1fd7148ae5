"""An MQTT broker as a kind of remote."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from adapters.link.descriptor import PATTERN_KEYS, Fault, Guarantee, RemoteKind, Routing, UrlPath, UrlScheme, Written
from adapters.link.keys import OneOf, Options, ValueType, key
from adapters.link.specs import End
from broker.model.topic_syntax import REST

_QOS: Final = OneOf(
    {"0": 0, "1": 1}, {"2": "a link does not use QoS 2; write `1`, which loses nothing, and leave repeats to `dedup`"}
)


def _version(text: str) -> str:
    if text not in ("5", "5.0", "3.1.1"):
        raise ValueError("{value} is not `5` or `3.1.1`")
    return text.removesuffix(".0")


@dataclass(frozen=True)
class MqttOptions(Options):
    version: str | None = key(_version, "The version of MQTT: `5` or `3.1.1`.", otherwise="The newest that works")
    client_id: str | None = key(ValueType.NAME, "The name of our session.", otherwise="`crossdock.SITE.REMOTE`")


@dataclass(frozen=True)
class MqttEndOptions(Options):
    qos: int = key(_QOS, "The quality of service: `1`, or `0` for at most once.", 1)


class MqttKind(RemoteKind):
    name = "mqtt"
    label = title = "MQTT"
    noun = "an MQTT remote"
    guarantees = (
        Guarantee("MQTT 5", "Once with the user property `message-id`, else at least once", "At least once"),
        Guarantee("MQTT 3.1.1", "At least once; no ids, headers or expiry", "Likewise"),
        Guarantee("MQTT at QoS 0", "At most once", "At most once"),
    )
    schemes = (UrlScheme("mqtt", 1883, "mqtts", 8883),)
    url_path = UrlPath.NONE
    routing = Routing.TOPICS
    source_keys = PATTERN_KEYS
    destination_keys = (*PATTERN_KEYS, "unroutable")
    remote_options = MqttOptions
    source_options = destination_options = MqttEndOptions
    shares_session = True
    connector = "adapters.mqtt.remote.connector:MqttConnector"

    def check_source(self, end: End, written: Written) -> Iterator[Fault]:
        if written.lacks(*PATTERN_KEYS):
            yield Fault('`from` needs a `topic`, such as `"sensors/#"`')
        else:
            yield from self.check_destination(end, written)

    def check_destination(self, end: End, written: Written) -> Iterator[Fault]:
        if MqttEndOptions.of(end).qos == 0:
            yield Fault("QoS 0 is at most once: an outage loses messages; 1 keeps them", "qos", is_warning=True)

    def key_fault(self, key: bytes) -> str | None:
        words = key.split(b".")
        if REST in words[:-1]:
            return "MQTT allows a wildcard for the rest only as the last level; write `+` for each level"
        if any(word != REST and re.search(rb"[+#]", word) for word in words):
            return "an MQTT topic cannot hold the characters `+` and `#`; write a level without them"
        return None

    def needs_spool(self, source: End) -> bool:
        return True
