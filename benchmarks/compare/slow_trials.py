"""What is measured on a slow or metered line. Each trial gives its `figure`, and what that was worked out from."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks.compare.slow_links import Link
from benchmarks.load.clients import LoadError
from benchmarks.load.trickle import READINGS_A_SECOND, Message, readings, trickle
from tests.support import amqp
from tests.support.line import TO_TARGET, Line
from tests.support.mqtt import MqttClient
from tests.support.site import Site
from tests.support.wait import wait_until

Outcome = dict[str, float]
Burst = tuple[float, int]  # when it began, and the bill before it

_BULK_BYTES = 2 << 20
_ALARM_INTERVAL = 3
_LAST_ANSWER_SECONDS = 12  # longer than the `linger` of any row
_MONTH_SECONDS = 30 * 86_400
_IDLE_PERIODS = 2
_IDLE_SECONDS = 188  # for three of Mosquitto's pings, which have two whole periods between them
_QUIET_SECONDS = 1


def alarm(link: Link, seconds: float, *, size: int) -> Outcome:
    """The longest delay of alarms that are sent for half of `seconds`, behind messages of `size` bytes."""
    count = max(2, int(seconds / 2 / _ALARM_INTERVAL))
    alarms = [("plant/hall/alarm", b'{"alarm": "overheated", "number": %d}' % number) for number in range(count)]
    with _clients(link) as clients:
        _fill(link.edge, size, link.line.bandwidth * seconds)
        time.sleep(_ALARM_INTERVAL)
        began, before = time.monotonic(), link.line.bytes[TO_TARGET]
        delays = trickle(*clients, alarms, _ALARM_INTERVAL, patience=seconds)
    busy = (link.line.bytes[TO_TARGET] - before) / (time.monotonic() - began) / link.line.bandwidth
    longest = max(delays.seconds)
    if busy < 0.5 and not delays.missing:
        raise LoadError(f"alarms took up to {longest:.1f} s, but had little to overtake: the line was {busy:.0%} busy")
    return {"figure": longest, "alarms": count, "missing": delays.missing, "busy": busy}


def bytes_a_reading(link: Link, seconds: float, *, tail: float = _LAST_ANSWER_SECONDS) -> Outcome:
    """From a quiet line to a quiet line, so that every batch and answer is paid for."""
    first, *rest = readings(1 + max(1, round(seconds * READINGS_A_SECOND)))
    with _clients(link) as clients:
        _deliver(clients, [first])
        time.sleep(tail)
        before = link.line.billed
        delays = _deliver(clients, rest)
        time.sleep(tail)
    return {"figure": (link.line.billed - before) / len(rest), "readings": len(rest), "longest_s": max(delays)}


def idle_month(link: Link, _seconds: float, *, period: float) -> Outcome:
    """Billed megabytes. A reading before and one after show that the silence was that of a working link."""
    first, last = readings(2)
    with _clients(link) as clients:
        _deliver(clients, [first])
        bursts = watch(link.line, _IDLE_SECONDS)
        _deliver(clients, [last])
    billed, seconds = whole_periods(bursts, period)
    return {"figure": billed / seconds * _MONTH_SECONDS / 1e6, "billed": billed, "seconds": seconds}


def use_between_cuts(link: Link, seconds: float, *, period: float, is_pulled: bool = False) -> Outcome:
    """Body bytes that arrive in whole periods, from one cut to a later one, as a percentage of the line's capacity."""
    line, (sender, receiver) = link.line, (link.hub, link.edge) if is_pulled else (link.edge, link.hub)
    span = max(1, round(seconds / period)) * period
    bodies = _fill(sender, 256, line.bandwidth * (span + period))
    cuts = line.cuts
    wait_until(lambda: line.cuts > cuts, 4 * period + 20, "a cut")
    time.sleep(line.delay)  # What came just before the cut is stored by now, and nothing new can have crossed.
    began, before = time.monotonic(), amqp.depth(receiver, "bulk.in")
    time.sleep(max(0, began + span - time.monotonic()))
    after = amqp.depth(receiver, "bulk.in")
    if after and amqp.bodies_of(amqp.take(receiver, "bulk.in", after)) != bodies[:after]:
        raise LoadError(f"a message was lost, repeated or damaged among the first {after}")
    delivered = sum(map(len, bodies[before:after]))
    return {"figure": 100 * delivered / (line.bandwidth * span), "messages": after - before, "seconds": span}


def watch(line: Line, seconds: float, quiet: float = _QUIET_SECONDS) -> list[Burst]:
    """Each time that the bill begins to grow after `quiet` seconds of rest."""
    bursts, bill, changed = [], line.billed, time.monotonic()
    deadline = changed + seconds
    while (now := time.monotonic()) < deadline:
        if (new := line.billed) != bill:
            if now - changed >= quiet:
                bursts.append((now, bill))
            bill, changed = new, now
        time.sleep(quiet / 20)
    return bursts


def whole_periods(bursts: Sequence[Burst], period: float) -> tuple[int, float]:
    """The billed bytes and the seconds up to the last burst, from the one that came whole periods before it."""
    span = _IDLE_PERIODS * period
    if bursts:
        ended, after = bursts[-1]
        began, before = min(bursts, key=lambda burst: abs(ended - burst[0] - span))
        if abs(ended - began - span) <= 0.03 * span:
            return after - before, ended - began
    moments = [round(moment - bursts[0][0]) for moment, _ in bursts]
    raise LoadError(f"the idle line does not repeat itself every {period:g} s: it was used at the seconds {moments}")


@contextmanager
def _clients(link: Link) -> Iterator[tuple[MqttClient, MqttClient]]:
    with MqttClient(link.edge.port("mqtt")) as publisher, MqttClient(link.hub.port("mqtt")) as subscriber:
        subscriber.subscribe("plant/#")
        yield publisher, subscriber


def _deliver(clients: tuple[MqttClient, MqttClient], messages: Sequence[Message]) -> list[float]:
    delays = trickle(*clients, messages, 1 / READINGS_A_SECOND, patience=30)
    if delays.missing:
        raise LoadError(f"{delays.missing} of {len(messages)} readings were lost or stuck")
    return delays.seconds


def _fill(site: Site, size: int, carried: float) -> list[bytes]:
    """Queue up random bodies with ids: 2 MiB, or more if the line could carry that much meanwhile."""
    chance = random.Random(size)
    bodies = [chance.randbytes(size) for _ in range(-(-max(_BULK_BYTES, int(2 * carried)) // size))]
    amqp.publish(site, "bulk.out", bodies, ids=[f"bulk{number:010}" for number in range(len(bodies))])
    return bodies
