"""A connector may be closed at any moment, also while its session is being opened."""

import asyncio
import gc
import itertools

import pytest

from adapters.link.specs import DestinationSpec
from adapters.mqtt import codes
from adapters.mqtt.remote.connector import MqttConnector
from adapters.mqtt.remote.descriptor import MqttEndOptions, MqttOptions
from tests.adapters.link.listeners import Bench, serving

DISCONNECT = b"\xe0\x00"


class Greeter:
    """Takes any login in MQTT 5. `endings` has what each connection sent after its CONNECT, once it has ended."""

    def __init__(self, hangs_up):
        self.hangs_up, self.endings, self.connections = hangs_up, [], 0

    async def serve(self, reader, writer):
        self.connections += 1
        rest = b""
        try:
            _, size = await reader.readexactly(2)
            await reader.readexactly(size)
            writer.write(bytes([codes.CONNACK << 4, 3, 0, 0, 0]))
            rest = await (reader.readexactly(len(DISCONNECT)) if self.hangs_up else reader.read())
        finally:
            self.endings.append(rest)


@pytest.mark.parametrize("hangs_up", [True, False], ids=["answered", "ignored"])
async def test_closing_at_any_step_leaves_no_socket_and_no_task(caplog, hangs_up):
    others = asyncio.all_tasks()
    for turns in itertools.count(0, 1 if hangs_up else 10):  # an ignored goodbye takes a second
        broker = Greeter(hangs_up)
        async with serving(broker.serve) as port:
            async with Bench(MqttConnector, f"mqtt://127.0.0.1:{port}", options=MqttOptions()) as bench:
                spec = DestinationSpec("move", exchange="amq.topic", options=MqttEndOptions())
                opening = asyncio.create_task(bench.destination(spec))
                for _ in range(turns):
                    await asyncio.sleep(0)
                was_open = not opening.cancel() and opening.result()
            for _ in range(5):  # the server accepts what was dialled last
                await asyncio.sleep(0)
            if left := asyncio.all_tasks() - others:  # among them the broker's, which ends with its socket
                assert not (await asyncio.wait(left, timeout=10))[1], turns
        assert len(broker.endings) == broker.connections
        if was_open:
            break
    gc.collect()  # an exception that nobody took is logged only now
    assert broker.endings == [DISCONNECT] and not caplog.records
