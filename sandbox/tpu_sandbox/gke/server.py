"""The emulator over HTTP, on loopback."""

import contextlib
import socket
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from tpu_sandbox.errors import SandboxError
from tpu_sandbox.gke.gate import describe_request
from tpu_sandbox.gke.live import Gke
from tpu_sandbox.gke.replies import DROPPED, Refusal, Reply, invalid
from tpu_sandbox.tokens import Tokens
from tpu_sandbox.types import Json

TOKEN_REVIEW_PATH = "/sandbox/tokenreview"


class GkeServer(socketserver.ThreadingTCPServer):
    """Holds its port from construction, and answers between `start` and `stop`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096
    gke: Gke

    def __init__(self, tokens: Tokens, port: int = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise SandboxError(
                f"Cannot listen on 127.0.0.1:{port} ({error}). Choose another port, or 0 for any."
            ) from None
        self.tokens = tokens
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.connections: set[socket.socket] = set()

    def start(self, gke: Gke) -> None:
        self.gke = gke
        threading.Thread(target=self.serve_forever, args=(0.2,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Clients that are killed in mid-request are part of the job.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: GkeServer

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        """The model keeps the log."""

    def _serve(self) -> None:
        try:
            reply = self._answer()
        except Refusal as refusal:
            reply, self.close_connection = refusal.reply, True
        if reply is DROPPED:
            self.close_connection = True
            return
        payload = msgspec.json.encode(reply.body)
        self.send_response(reply.status)
        self.send_header("Content-Type", "application/json; charset=UTF-8")
        self.send_header("Content-Length", str(len(payload)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _serve  # noqa: N815

    def _answer(self) -> Reply:
        if not self.path.startswith("/"):
            raise Refusal("PERMISSION_DENIED", "The sandbox is not a proxy.")
        body, gke, tokens = self._body(), self.server.gke, self.server.tokens
        if self.path.partition("?")[0] == TOKEN_REVIEW_PATH:
            return Reply(200, tokens.review(body or {}))
        if hook := gke.before_request:
            hook(describe_request(time.monotonic(), self.command, self.path, body))
        time.sleep(gke.timings.request)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        return gke.handle(self.command, self.path, body, tokens.role(token))

    def _body(self) -> Json | None:
        try:
            if self.headers.get("Transfer-Encoding") == "chunked":
                data = b""
                while size := int(self.rfile.readline(), 16):
                    data += self.rfile.read(size + 2)[:size]
                self.rfile.readline()
            else:
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return msgspec.json.decode(data, type=Json) if data else None
        except (ValueError, msgspec.DecodeError) as error:
            raise invalid(f"Invalid JSON payload received. {error}") from None
