"""Loopback servers that take a write and then fail, and a run whose model asks for that write again."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

from policyloop import Tool
from policyloop.testing import call
from tests.support.runs import Driver

PATIENT, HASTY = 20, 0.2


@dataclass
class Answer:
    """A status, or one of: hang, reset, close, garbage, cut, stall."""

    how: int | str
    body: str = ""
    headers: dict = field(default_factory=dict)
    takes: bool = True  # whether the write is done first
    then_down: bool = False  # whether the next connection is refused


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = server.answers[server.requests % len(server.answers)]
        server.requests += 1
        server.writes += answer.takes
        if answer.then_down:
            server.shutdown()
            server.socket.close()
        with suppress(OSError):
            self._send(answer)

    def _send(self, answer):
        if answer.how == "hang":
            self.server.done.wait(PATIENT)
        elif answer.how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif answer.how == "garbage":
            self.wfile.write(b"no such protocol\r\n\r\n")
        elif answer.how in ("cut", "stall"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\n{")
            self.server.done.wait(PATIENT if answer.how == "stall" else 0)
        elif answer.how != "close":
            self.send_response(answer.how)
            for name, value in {"content-length": len(answer.body), **answer.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(answer.body.encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def running(server):
    server.daemon_threads = True
    server.port = server.server_address[1]
    threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def vendor(*answers, tls=None):
    """An HTTP server that gives these answers in turn, round and round, and counts its `writes`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answers, server.requests, server.writes, server.done = answers, 0, 0, threading.Event()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with running(server):
        try:
            yield server
        finally:
            server.done.set()


@contextmanager
def losing_replies(port, marker, *, hang=False, then_down=False):
    """A relay to a server's port. It drops the reply to a request that holds `marker`, and closes unless it `hang`s."""

    class Relay(BaseRequestHandler):
        is_marked = False

        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream, suppress(OSError):
                threading.Thread(target=self.hand_back, args=(upstream,), daemon=True).start()
                while data := self.request.recv(65536):
                    self.is_marked |= marker in data
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

        def hand_back(self, upstream):
            with suppress(OSError):
                while (data := upstream.recv(65536)) and not self.is_marked:
                    self.request.sendall(data)
                if then_down and self.is_marked:
                    self.server.shutdown()
                    self.server.socket.close()
                if not hang:
                    self.request.shutdown(socket.SHUT_RDWR)

    with running(ThreadingTCPServer(("127.0.0.1", 0), Relay)) as relay:
        yield relay.port


def asked_twice(work, policy=""):
    """Give `work` to a write that the model asks for twice. Returns how often it ran, and its first failure."""
    runs = []

    def pay(order: str):
        runs.append(order)
        return work()

    outcome = Driver()([call("pay", {"order": "A-1"})] * 2 + ["Done."], [Tool(pay)], policy)
    return len(runs), outcome.failed_calls[0]


def assert_held(work):
    runs, failure = asked_twice(work)
    assert (runs, failure.outcome_unknown) == (1, True), failure
    assert failure.kind != "invalid_input"
    return failure


def assert_known(work):
    runs, failure = asked_twice(work)
    assert (runs, failure.outcome_unknown) == (2, False), failure
    return failure
