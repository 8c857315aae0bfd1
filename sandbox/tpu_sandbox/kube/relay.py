"""The cluster's published address: a TCP relay to the API server that can be cut."""

import asyncio
import contextlib
import socket
import threading

from tpu_sandbox.kube.processes import reserve_port


class Relay:
    """A TCP relay. Cutting it simulates an outage without the seconds that a restart takes."""

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self.port = reserve_port()
        self._server: asyncio.Server | None = None
        self._socket = self._bind()
        self._connections: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def open(self) -> None:
        asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def cut(self) -> None:
        """Drop every connection and refuse new ones, keeping hold of the port."""
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    def close(self) -> None:
        self.cut()
        self._socket.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _bind(self) -> socket.socket:
        # asyncio turns on TCP_NODELAY only if the protocol is spelled out.
        bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", self.port))
        return bound

    async def _open(self) -> None:
        if self._server is None:
            self._server = await asyncio.start_server(self._accept, sock=self._socket, backlog=4096)

    async def _cut(self) -> None:
        if self._server is None:
            return
        self._server.close()
        self._server, self._socket = None, self._bind()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._server is None:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            replies, requests = await asyncio.open_connection("127.0.0.1", self._target_port)
            await asyncio.gather(_pump(reader, requests), _pump(replies, writer))


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(1 << 18):
            sink.write(data)
            await sink.drain()
