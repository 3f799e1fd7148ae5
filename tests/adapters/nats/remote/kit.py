"""nats-server, with and without JetStream, through nats-py's public calls."""

import asyncio
import base64
import json
import threading
from types import SimpleNamespace

import nats

from tests.adapters.link.kit import Kit, Letter
from tests.support.peers import NatsServer

MAX_PAYLOAD = 256 << 10
CONFIG = f"""
max_payload: {MAX_PAYLOAD}
authorization {{ users: [
  {{user: link, password: secret}}
  {{user: limited, password: secret, permissions: {{publish: {{deny: "*.denied"}}, subscribe: {{deny: "*.denied"}}}}}}
] }}
"""


async def _ignore(error):
    """A test may stop the server."""


class _NatsKit(Kit):
    server_name = "natsd"
    max_body = MAX_PAYLOAD

    def __init__(self, server):
        super().__init__(server)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._inboxes = {}
        self.client = None
        self.reconnect()

    @classmethod
    def make_server(cls, folder):
        return NatsServer(folder, CONFIG)

    def url(self, port, password=None):
        return f"nats://link:{password or 'secret'}@127.0.0.1:{port}"

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def reconnect(self):
        if self.client is not None:
            self.run(self.client.close())
        self.client = self.run(nats.connect(self.url(self.port), allow_reconnect=False, error_cb=_ignore))
        for name in self._inboxes:
            self.listen(name)

    def close(self):
        self.run(self.client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def flush(self):
        for _ in range(2):  # the first PING can overtake what was written before
            self.run(self.client.flush(60))

    def api(self, call, request=None):
        body = b"" if request is None else json.dumps(request).encode()
        answer = json.loads(self.run(self.client.request(f"$JS.API.{call}", body, 60)).data)
        assert "error" not in answer, answer
        return answer

    def listen(self, name):
        """Keep what is published under `NAME.` from now on."""
        inbox = self._inboxes.setdefault(name, [])

        async def keep(message):
            inbox.append(message)

        self.run(self.client.subscribe(f"{name}.>", cb=keep))
        self.flush()

    def heard(self, name):
        inbox = self._inboxes[name]
        count = len(inbox)
        messages, inbox[:count] = inbox[:count], []
        return messages


def _headers(letter):
    known = {"Nats-Msg-Id": letter.id, "Content-Type": letter.content_type}
    return {name: value for name, value in known.items() if value} | letter.headers or None


def _letter(message):
    headers = dict(message.headers or {})
    return Letter(message.data, headers.pop("Nats-Msg-Id", None), headers, headers.pop("Content-Type", None))


class JetStreamKit(_NatsKit):
    name = "jetstream"
    drops_repeats = True

    def __init__(self, server):
        super().__init__(server)
        self._readers = {}

    def outwait_ack(self, stream, nanoseconds):
        """Returns once the server has found an acknowledgement that much overdue, at a consumer of the test's own."""
        config = {"durable_name": "clock", "ack_policy": "explicit", "ack_wait": nanoseconds, "deliver_policy": "last"}
        self.api(f"CONSUMER.DURABLE.CREATE.{stream}.clock", {"stream_name": stream, "config": config})
        for _ in range(2):
            self.run(self.client.request(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.clock", b"1", 60, old_style=True))
        self.api(f"CONSUMER.DELETE.{stream}.clock")

    def make_stream(self, name, **config):
        self.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [f"{name}.>"], **config})

    def consumer(self, name):
        """What the server says of the link's consumer."""
        [consumer] = self.api(f"CONSUMER.LIST.{name}")["consumers"]
        return consumer

    def source(self, name):
        self.make_stream(name)
        return {"stream": name, "subject": f"{name}.>"}

    def put(self, name, letters, word="ok"):
        async def publish():
            stream = self.client.jetstream()
            for start in range(0, len(letters), 1000):
                answers = [
                    await stream.publish_async(f"{name}.{word}", letter.body, headers=_headers(letter))
                    for letter in letters[start : start + 1000]
                ]
                await asyncio.gather(*answers)

        self.run(publish())

    def delete_source(self, name):
        self.api(f"CONSUMER.DELETE.{name}.{self.consumer(name)['name']}")
        return True

    def destination(self, name):
        self.make_stream(name)
        return {"stream": name, "subject": "{key}"}

    def refusing_destination(self, name):
        self.make_stream(name, subjects=[f"{name}.ok"])
        return {"stream": name, "subject": "{key}"}

    def stored(self, name):
        """The stream's messages since the last call."""
        return self.run(self._read(name))

    def take(self, name):
        letters = map(_letter, self.stored(name))
        # A link adds a digest to the publisher's id.
        return [Letter(x.body, x.id and x.id.rpartition("~")[0], x.headers, x.content_type) for x in letters]

    async def _read(self, name):
        stream, first = self.client.jetstream(timeout=60), self._readers.get(name, 1)
        last = min((await stream.stream_info(name)).state.last_seq, first + 1999)
        self._readers[name] = last + 1
        return await asyncio.gather(*(self._get(name, sequence) for sequence in range(first, last + 1)))

    async def _get(self, name, sequence):
        """nats-py's `get_msg` garbles header values that are not ASCII."""
        answer = await self.client.request(f"$JS.API.STREAM.MSG.GET.{name}", b'{"seq":%d}' % sequence, 60)
        stored = json.loads(answer.data)["message"]
        block, data = (base64.b64decode(stored.get(part, "")) for part in ("hdrs", "data"))
        headers = dict(line.split(": ", 1) for line in block.decode().split("\r\n")[1:] if line)
        return SimpleNamespace(subject=stored["subject"], data=data, headers=headers)


class CoreKit(_NatsKit):
    name = "nats"
    is_lossless = False

    def source(self, name):
        return {"subject": f"{name}.>"}

    def put(self, name, letters, word="ok"):
        async def publish():
            for letter in letters:
                await self.client.publish(f"{name}.{word}", letter.body, headers=_headers(letter))

        self.run(publish())
        self.flush()

    def destination(self, name):
        self.listen(name)
        return {"subject": "{key}"}

    def take(self, name):
        return [_letter(message) for message in self.heard(name)]
