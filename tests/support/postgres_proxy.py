"""A loopback relay in front of a test's own PostgreSQL, which counts round trips and can lose a commit."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """`fault` says what befalls the next message that has `marker` in it.

    "request": it is lost. "reply": its answer is lost. "late": the client is cut off and the message arrives
    once `resume` is set. "half": the server gets all but its end, and then nothing.
    """

    def __init__(self, url):
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        self.round_trips = 0
        self.fault, self.marker = None, b""
        self.struck, self.resume, self.answered = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.resume.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return None
                if source is server:
                    client.sendall(data)
                elif self.fault and self.marker in data:
                    fault, self.fault = self.fault, None
                    return self._strike(fault, client, server, data)
                else:
                    # A client waits after a Sync, unless that only ends a transaction that wrote nothing.
                    self.round_trips += data.endswith(b"S\0\0\0\4") and b"\0END\0" not in data
                    server.sendall(data)

    def _strike(self, fault, client, server, data):
        if fault == "half":
            server.sendall(data[:-20])
        elif fault == "late":
            client.close()
        self.struck.set()
        if fault in ("half", "late"):
            self.resume.wait()
        if fault in ("reply", "late"):
            server.sendall(data)
            server.recv(1 << 20)
            self.answered.set()
