"""A few MQTT messages a second at QoS 1, each timed and compared. At this pace an ordinary client will do."""

import json
import queue
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.load.clients import LoadError
from tests.support.mqtt import MqttClient

READINGS_A_SECOND = 4
Message = tuple[str, bytes]  # the topic and the body


class Delays(NamedTuple):
    """Each message's seconds under way. The last `missing` had not arrived, and have their seconds so far."""

    seconds: list[float]
    missing: int


def readings(count: int) -> list[Message]:
    """From four sensors in turn, with random values. A topic and its body have about 132 bytes."""
    chance, messages = random.Random(0), []
    for number in range(count):
        sensor = number % READINGS_A_SECOND
        reading = {
            "sensor": f"sensor-{sensor}",
            "time": 1_900_000_000_000 + number * 1000 // READINGS_A_SECOND + chance.randrange(7),
            "celsius": round(chance.gauss(40 + 5 * sensor, 2), 2),
            "humidity": round(chance.gauss(45, 5), 1),
            "volts": round(chance.gauss(24, 0.4), 2),
            "status": "ok",
        }
        messages.append((f"plant/hall/sensor-{sensor}", json.dumps(reading).encode()))
    return messages


def trickle(
    publisher: MqttClient, subscriber: MqttClient, messages: Sequence[Message], interval: float, patience: float
) -> Delays:
    """Publish one each `interval`, and wait until all have arrived, but at most `patience` seconds after the last."""
    began, sent = time.monotonic(), []
    for number, (topic, body) in enumerate(messages):
        time.sleep(max(0, began + number * interval - time.monotonic()))
        sent.append(time.monotonic())
        publisher.publish(topic, body, qos=1)
    deadline, seconds = time.monotonic() + patience, []
    for number, message in enumerate(messages):
        try:
            got = subscriber.messages.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return Delays(seconds + [deadline - moment for moment in sent[number:]], len(messages) - number)
        if (got.topic, got.payload) != message:
            raise LoadError(f"a message was lost, repeated or damaged: {got.payload!r} came where {message} was due")
        seconds.append(got.timestamp - sent[number])  # paho stamps an arrival with the monotonic clock.
    return Delays(seconds, 0)
