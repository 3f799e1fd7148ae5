"""A NATS client that sends exactly the bytes that it is given."""

import json
import socket

CONNECT = b'CONNECT {"verbose":false,"pedantic":false,"headers":true,"no_responders":true}\r\n'


class Raw:
    def __init__(self, port, hello=CONNECT, receive_buffer=0):
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(30)
        self.socket.connect(("127.0.0.1", port))
        self.file = self.socket.makefile("rb")
        self.info = json.loads(self.file.readline().removeprefix(b"INFO "))
        self.send(hello)

    def send(self, data):
        self.socket.sendall(data)

    def ask(self, data=b""):
        """All that the server says until it has dealt with `data`."""
        self.send(data + b"PING\r\n")
        lines = []
        while (line := self.file.readline()) != b"PONG\r\n":
            assert line, f"the server closed the connection after {b''.join(lines)[-500:]}"
            if line != b"PING\r\n":
                lines.append(line)
        return b"".join(lines)

    def last_words(self, data=b""):
        """All that the server says until it closes the connection."""
        self.send(data)
        return self.file.read()

    def close(self):
        self.file.close()
        self.socket.close()
