"""Inputs that once broke a target, cut down to what matters. Each is a list of steps."""

from gateway.backups.formats import OPENING
from tests.fuzz.shapes import encode, number, sized
from tests.fuzz.web import request, websocket_opening

_CUT_TABLE = [number(2, 0x2000), sized(4, b"\1aS\0")]

FINDINGS = {
    # A frame that is broken, and sent before the handshake is answered. The bytes seed whether the rig waits for that.
    "http": [[[websocket_opening("mqtt")], b"\x8f\x80\0\0\0" + bytes([mask])] for mask in range(12)],
    # The client leaves before its body is whole.
    "operator": [
        [encode(request(f"POST {path}", {"queue": "dead"}))[:-1]] for path in ("/v1/parked/drop", "/v1/prune")
    ],
    # A `max_payload` that is no number, an answer nested too deep, and an answer that names a serial twice.
    "remote-nats": [[b"\x80} change", b"\2} change"]],
    "remote-jetstream": [[b"\ta c\x7fange"]],
    "site": [[b"a changefa change"]],
    "stored-amqp": [[b"\r"], [b"\0\1"], [_CUT_TABLE]],
    "rabbit-headers": [[_CUT_TABLE]],
    "regex": [["a{" + "9" * 5000 + "}"]],
    "backup-stream": [[OPENING, [number(8, 1), number(4, (1 << 31) - 1)]]],
    # SQLite quotes the damaged schema in its error, which is then no UTF-8.
    "backup-file": [[b"\0:\x80"]],
    "mosquitto-conf": [["acl_file " + "a" * 300]],
}
