"""`--health-port`: probes on every node. A process of their own answers them, so they see a frozen supervisor."""

import math
import mmap
import socket
import socketserver
import struct
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from moesaic.launch.network import listen_for_clients

_STATE = struct.Struct("d?")  # until when the supervisor counts as alive, and whether the job takes requests
_CLIENT_SECONDS = 5


class Probes:
    """The supervisor reports, and its forked child serves. They share a page of memory."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _STATE.size)
        self.report(alive_for=math.inf, ready=False)  # the wait for rank 0 has a deadline of its own

    def report(self, alive_for: float, ready: bool) -> None:
        # One assignment: `pack_into` clears its target first, and a probe could read that.
        self._memory[:] = _STATE.pack(time.monotonic() + alive_for, ready)

    @property
    def last_report(self) -> bytes:
        """Differs from one report to the next."""
        return self._memory[:]

    def status(self, path: str) -> HTTPStatus:
        alive_until, ready = _STATE.unpack(self._memory[:])
        alive = time.monotonic() < alive_until
        good = {"/health": alive, "/ready": alive and ready}.get(path)
        return HTTPStatus.NOT_FOUND if good is None else HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE

    def serve(self, host: str, port: int) -> None:
        status = self.status

        class Handler(BaseHTTPRequestHandler):
            timeout = _CLIENT_SECONDS

            def do_GET(self) -> None:
                self.send_response_only(status(self.path))
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, format: str, *args: object) -> None:
                pass

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = True

            def handle_error(self, request: socket.socket | tuple[bytes, socket.socket], client: object) -> None:
                """A prober that hangs up early is not worth a traceback."""

        server = Server((host, port), Handler, bind_and_activate=False)
        server.socket = listen_for_clients(host, port, "--health-port")
        server.serve_forever()
