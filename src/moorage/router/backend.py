"""Pooled HTTP/1.1 connections to one model server.

Replies are handed on by callback, with no task and no buffer for each, and whatever arrives in
one read goes on in one piece. A call of 1 KB takes 19 µs of CPU here, and 71 µs with aiohttp's
client. The connections of `moorage.kube` need a task for each call, and pass on no headers.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import httptools

from moorage.routing.pool import join_address

CONNECT_SECONDS = 3.0
_MAX_IDLE = 256
_MAX_HEAD_BYTES = 256 * 1024
_MAX_FETCH_BYTES = 32 * 2**20
# By the line that opens a chunk of 16 to 4,095 bytes: its size, and its length with its framing.
_CHUNK_SIZES = {
    line: (size, len(line) + size + 2)
    for size in range(16, 4096)
    for line in (b"%x\r\n" % size, b"%X\r\n" % size)
}


class Receiver(Protocol):
    def received(self, connection: "ServerConnection", piece: bytes, done: bool) -> None:
        """More of the body. The connection's `status` and `headers` are complete."""

    def broken(self, connection: "ServerConnection", cause: str) -> None:
        """The reply will never be finished."""


class ServerConnection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are called by the parser."""

    transport: asyncio.Transport

    def __init__(self, backend: "Backend") -> None:
        self.uses = 0
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        """Names are in lower case."""
        self.skim: Callable[[bytes, int], None] | None = None
        """If set, it gets each read that is one whole chunk of whole events, framing and all, and
        the size of those events. Nearly every token arrives so, and skips the parser."""
        self._between_chunks = False
        self._backend = backend
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._pieces: list[bytes] = []
        self._unparsed = 0
        self._done = self._reusable = self._head_only = False

    def send(self, head: bytes, body: bytes, receiver: Receiver) -> None:
        self.uses += 1
        self._between_chunks = False
        self.status, self.headers, self._unparsed = 0, [], 0
        self._receiver, self._done, self._head_only = receiver, False, head.startswith(b"HEAD ")
        self.transport.writelines((head, body))

    def abandon(self) -> None:
        """Closing the connection is what tells a model server to stop generating."""
        self._receiver = self.skim = None
        self.transport.abort()

    def header(self, name: bytes) -> bytes:
        for key, value in self.headers:
            if key == name:
                return value
        return b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._backend.forget(self)
        receiver, self._receiver, self.skim = self._receiver, None, None
        if receiver is None:
            return
        framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not framed and exc is None:
            receiver.received(self, b"", True)
        else:
            receiver.broken(self, "it closed the connection")

    def data_received(self, data: bytes) -> None:
        if self.skim and self._between_chunks and data.endswith(b"\n\n\r\n"):
            size = _CHUNK_SIZES.get(data[:4]) or _CHUNK_SIZES.get(data[:5])
            if size and len(data) == size[1] and data.find(b'_tokens"') < 0:
                self.skim(data, size[0])
                return
        receiver = self._receiver
        if receiver is None:
            self.transport.abort()
            return
        problem = ""
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable, problem = False, "its reply is not valid HTTP"
        piece = b"".join(self._pieces)
        self._pieces.clear()
        self._between_chunks = self._between_chunks and data.endswith(b"\r\n")
        if self._done:
            self._receiver = self.skim = None
            self._release()
            receiver.received(self, piece, True)
        elif problem or self._unparsed > _MAX_HEAD_BYTES:
            self.abandon()
            receiver.broken(self, problem or "its reply's headers are too large")
        elif piece:
            receiver.received(self, piece, False)

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # otherwise it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
            return
        self.status = status
        if self._head_only:  # the parser would wait for a body
            self._done, self._reusable = True, False

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_body(self, piece: bytes) -> None:
        if not self.status:
            raise ValueError("a body after a status below 200")
        self._unparsed = 0
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status and not self._done:
            self._done, self._reusable = True, self._parser.should_keep_alive()

    def _release(self) -> None:
        # A server may answer before it has read the whole request.
        if self._reusable and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._backend.keep(self)
        else:
            self.transport.abort()


class Fetched(NamedTuple):
    status: int
    body: bytes


class Backend:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        self._host_line = b"host: %b\r\n" % join_address(host, port).encode()
        self._host, self._port, self._tls = host, port, tls
        self._idle: dict[ServerConnection, None] = {}
        self._closed = False

    def take_idle(self) -> ServerConnection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self) -> ServerConnection:
        """Raises OSError."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await loop.create_connection(
                    lambda: ServerConnection(self), self._host, self._port, ssl=self._tls
                )
        except TimeoutError:
            raise ConnectionError(f"no connection within {CONNECT_SECONDS:g} s") from None
        return connection

    def head(self, method: str, target: bytes, header_lines: bytes, length: int) -> bytes:
        framing = b"content-length: %d\r\n" % length if length or method.startswith("P") else b""
        parts = method.encode(), target, self._host_line, header_lines, framing
        return b"%b %b HTTP/1.1\r\n%b%b%b\r\n" % parts

    async def fetch(
        self, target: bytes, header_lines: bytes = b"", body: bytes = b"", *, timeout: float
    ) -> Fetched:
        """GET, or POST `body`, and return the whole reply. Raises OSError."""
        head = self.head("POST" if body else "GET", target, header_lines, len(body))
        async with asyncio.timeout(timeout):
            if connection := self.take_idle():
                try:
                    return await _Gatherer().exchange(connection, head, body)
                except ConnectionError:
                    if connection.status:  # otherwise the server had closed it for being idle
                        raise
            return await _Gatherer().exchange(await self.connect(), head, body)

    def keep(self, connection: ServerConnection) -> None:
        if self._closed or len(self._idle) >= _MAX_IDLE:
            connection.transport.close()
        else:
            self._idle[connection] = None

    def forget(self, connection: ServerConnection) -> None:
        self._idle.pop(connection, None)

    def close(self) -> None:
        """Connections in use are closed when their replies end."""
        self._closed = True
        while connection := self.take_idle():
            connection.transport.close()


class _Gatherer:
    def __init__(self) -> None:
        self._body = bytearray()
        self._failure = ""
        self._ended = asyncio.Event()

    async def exchange(self, connection: ServerConnection, head: bytes, body: bytes) -> Fetched:
        connection.send(head, body, self)
        try:
            await self._ended.wait()
        finally:
            if not self._ended.is_set():
                connection.abandon()
        if self._failure:
            raise ConnectionError(self._failure)
        return Fetched(self._status, bytes(self._body))

    def received(self, connection: ServerConnection, piece: bytes, done: bool) -> None:
        self._body += piece
        if done:
            self._status = connection.status
            self._ended.set()
        elif len(self._body) > _MAX_FETCH_BYTES:
            connection.abandon()
            self.broken(connection, "its reply is too large")

    def broken(self, connection: ServerConnection, cause: str) -> None:
        self._failure = cause
        self._ended.set()


def describe_failure(error: OSError) -> str:
    return error.strerror or str(error) or "it did not answer in time"
