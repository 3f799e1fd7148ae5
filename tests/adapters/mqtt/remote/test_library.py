"""What we assume of the inside of paho-mqtt. One of these fails when a new version changes it."""

import socket

import pytest
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from adapters.mqtt.remote.library import PackedProperties, Pipe, PipedClient

CONNACK = b"\x20\x03\x01\x00\x00"


@pytest.fixture
def client():
    """It has sent its CONNECT. Were it to dial by itself, this port would refuse it."""
    client = PipedClient(CallbackAPIVersion.VERSION2, "id", protocol=MQTTProtocolVersion.MQTTv5)
    client.pipe = Pipe()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client.connect(*unused.getsockname())
    return client


def written_by(client):
    written, client.pipe.written = client.pipe.written, []
    return b"".join(written)


def test_it_writes_to_the_pipe_at_once_and_reads_a_packet_in_one_call(client):
    assert written_by(client).startswith(b"\x10\x0f\x00\x04MQTT\x05")
    sessions = []
    client.on_connect = lambda _, __, flags, *___: sessions.append(flags.session_present)
    client.pipe.unread = CONNACK
    assert (client.loop_read(), client.pipe.unread, sessions) == (0, b"", [True])
    client.disconnect()
    assert written_by(client) == b"\xe0\x00"


def test_packed_properties_go_out_as_they_are_and_no_message_is_kept(client):
    client.pipe.unread = CONNACK
    client.loop_read()
    written_by(client)
    # A user property ahead of the content type, which paho's own would put behind it.
    field = b"\x0b\x26\x00\x01b\x00\x01a\x03\x00\x01t"
    packet_id = client.publish("a", b"body", 1, False, PackedProperties(field)).mid
    assert written_by(client) == b"\x32\x15\x00\x01a" + packet_id.to_bytes(2) + field + b"body"
    assert [message.mid for message in client.drop_out_messages()] == [packet_id]
    assert client.drop_out_messages() == []
