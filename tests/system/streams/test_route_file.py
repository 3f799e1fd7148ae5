import pytest

from broker.model.settings import Binding, DedupSettings
from broker.model.stream_settings import StreamSettings
from tests.gateway.routes.conftest import Folder
from tests.support import amqp


def test_streams_are_declared_at_the_top_and_in_vhosts(tmp_path):
    routes = Folder(tmp_path).load("""
        streams:
          log: {bind: {topic: "a/#"}, max_age: 1h, max_length: 5, max_bytes: 1KiB, overflow: reject, dedup: 1m}
        vhosts:
          v:
            streams: {log: }
            queues: {q: {dead_letter: {exchange: "", key: log}}}
    """)
    assert routes.vhosts["/"].streams == {"log": StreamSettings(3_600_000, 5, 1024, True, DedupSettings(60_000))}
    assert routes.vhosts["/"].bindings == (Binding("amq.topic", "log", b"a.#"),)
    assert routes.vhosts["v"].streams == {"log": StreamSettings()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{queues: {s: }, streams: {s: }}", "cannot have the name of a queue"),
        ("streams: {amq.s: }", "are reserved"),
        ("streams: {s: {ttl: 1h}}", "did you mean `max_age`?"),
        ("streams: {s: {bind: {exchange: nope}}}", "is not declared"),
        ("{streams: {s: }, shovels: {m: {from: {queue: s}, to: {queue: q}}}}", "write `stream` in place of `queue`"),
        ("{queues: {q: }, shovels: {m: {from: {stream: s}, to: {stream: q}}}}", "write `queue` in place of `stream`"),
        ("{streams: {m.buffer: }, shovels: {m: {from: {topic: a}, to: {queue: q}}}}", "kept for the buffer"),
        ("shovels: {m: {from: {stream: s}, to: {stream: s}}}", "into itself"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    assert cause in Folder(tmp_path).error(text)


def test_a_declared_stream_cannot_be_deleted_and_keeps_its_messages_when_it_leaves_the_file(make_site):
    site = make_site("streams: {log: {bind: {key: a}}}")
    amqp.publish(site, "a", [b"1", b"2"], "amq.topic")
    with amqp.channel(site) as channel, pytest.raises(Exception, match="declared in the route file"):
        channel.queue_delete("log")
    site.stop()
    site.rewrite("queues: {log: }")
    site.spawn()
    assert site.wait_for_exit() != 0
    assert "stream 'log' exists" in site.log()
    site.rewrite("")
    amqp.publish(site.start(), "a", [b"3"], "amq.topic")
    with amqp.channel(site) as channel:
        assert channel.queue_delete("log").method.message_count == 2
