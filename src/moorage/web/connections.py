"""Accepts a server's connections, and bounds their number, their stalls and the bytes they hold.

Past a cap it is the longest-waiting connection that goes, so that clients which stall cannot
keep out those which do not, such as probes and the API server.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_SMALL_BYTES = 16 << 10  # too little to be worth a connection, and bounded by their number


@dataclass(frozen=True)
class Limits:
    connections: int = 512
    header_seconds: float = 10.0
    """For the TLS handshake, and again for a request's headers."""
    body_seconds: float = 30.0
    reading_seconds: float = 30.0
    """How long a client may leave us unable to send."""
    idle_seconds: float = 50.0
    request_bytes: int = 64 << 20
    """Of all requests that are arriving or being answered."""
    answer_bytes: int = 128 << 20
    """Of all answers that clients may not have read yet. One alone may be larger."""


class Connections:
    """Give the application `middleware` first, and `count_answer` for `on_response_prepare`."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.open: dict[_Connection, None] = {}
        """Ordered by when each was made, or began its latest request."""
        self.request_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []

    def listen(
        self, sock: socket.socket, http: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """The loop's own servers would hide connections until their TLS handshakes had ended."""

        def accept() -> None:
            try:
                client, _ = sock.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # out of file descriptors, which would make this spin
                log.warning("cannot accept a connection: %s", error)
                self._loop.remove_reader(sock)
                self._loop.call_later(1, resume)
                return
            if self._make_room():
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.open[_Connection(self, client, http(), tls)] = None
            else:
                client.close()

        def resume() -> None:
            if sock in self._sockets:
                self._loop.add_reader(sock, accept)

        sock.setblocking(False)
        self._sockets.append(sock)
        resume()

    def stop_listening(self) -> None:
        while self._sockets:
            self._loop.remove_reader(sock := self._sockets.pop())
            sock.close()

    async def drop_all(self) -> None:
        for connection in list(self.open):
            connection.drop()
        await asyncio.sleep(0)  # transports let go of their sockets on the next turn

    async def keep_deadlines(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            now = self._loop.time()
            for connection in [c for c in self.open if min(c.send_by, c.read_by) < now]:
                connection.drop()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = _connection_of(request)
        if connection is not None:
            connection.begin(request)
        try:
            return await handler(request)
        except ConnectionError:
            if request.transport is not None:
                raise
            raise web.HTTPBadRequest from None  # a client that left is not worth a traceback

    async def count_answer(self, request: web.Request, response: web.StreamResponse) -> None:
        connection, size = _connection_of(request), response.content_length or 0
        if connection is None or size <= _SMALL_BYTES:
            return
        others = [other for other in self.open if other.answer_bytes and other is not connection]
        connection.answer_bytes = size
        total = size + sum(other.answer_bytes for other in others)
        for other in others:
            if total > self.limits.answer_bytes:
                total -= other.answer_bytes
                other.drop()

    def shed_requests(self) -> None:
        large = [connection for connection in self.open if connection.received > _SMALL_BYTES]
        for connection in sorted(large, key=lambda connection: connection.waits_for_us):
            if self.request_bytes > self.limits.request_bytes:
                connection.drop()

    def _make_room(self) -> bool:
        if len(self.open) >= self.limits.connections:
            oldest = next((other for other in self.open if not other.waits_for_us), None)
            if oldest is None:
                return False
            oldest.drop()
        return True


class _Connection(asyncio.Protocol):
    """Stands between a socket and aiohttp's protocol, `http`."""

    def __init__(
        self,
        owner: Connections,
        client: socket.socket,
        http: asyncio.Protocol,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.received = 0
        """The bytes of requests that have not been answered."""
        self.answer_bytes = 0
        self._owner, self._limits, self._http = owner, owner.limits, http
        self._loop = asyncio.get_running_loop()
        self.send_by = self._loop.time() + self._limits.header_seconds
        self.read_by = math.inf
        self._idle = False
        self._transport: asyncio.Transport | None = None
        self._answering: asyncio.Task[Any] | None = None
        self._opening = asyncio.create_task(self._open(client, tls))

    @property
    def waits_for_us(self) -> bool:
        return self.send_by == self.read_by == math.inf

    def drop(self) -> None:
        self._forget()
        if self._transport is not None:
            self._transport.abort()
        else:
            self._loop.call_soon(self._opening.cancel)  # once it has begun, and owns the socket
        if self._answering is not None:
            self._answering.cancel()

    def begin(self, request: web.Request) -> None:
        """Call in the task that answers the request, once its headers have come."""
        self._start_over(self._limits.body_seconds)
        self.answer_bytes = 0
        task = self._answering = cast(asyncio.Task[Any], asyncio.current_task())

        def arrived() -> None:
            if self._answering is task:
                self.send_by = math.inf

        def answered(_: object) -> None:
            # Requests sent ahead of their turn stay counted. The margins are for HTTP's framing.
            head = len(request.raw_path) + sum(len(k) + len(v) + 4 for k, v in request.raw_headers)
            body = getattr(request.content, "total_bytes", 0)
            self._count(-min(self.received, head + body + body // 64 + 256))
            if self._answering is task:
                self._answering, self._idle = None, True
                self.send_by = self._loop.time() + self._limits.idle_seconds
                if self._transport is None:
                    self._forget()

        request.content.on_eof(arrived)
        task.add_done_callback(answered)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._start_over(self._limits.header_seconds)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._idle:
            self._start_over(self._limits.header_seconds)
        self._count(len(data))
        if self._owner.request_bytes > self._limits.request_bytes:
            self._owner.shed_requests()
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self.read_by = self._loop.time() + self._limits.reading_seconds
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self.read_by = math.inf
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._transport is not None:
            self._transport = None
            self._http.connection_lost(exc)
        if self._answering is None:
            self._forget()
        else:  # its handler still holds the request, but should be the first to go
            self.send_by = min(self.send_by, self._loop.time() + self._limits.body_seconds)

    async def _open(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            with suppress(OSError):
                await self._loop.connect_accepted_socket(lambda: self, client, ssl=tls)
        finally:
            if self._transport is None and self._answering is None:
                self._forget()

    def _start_over(self, seconds: float) -> None:
        self.send_by, self._idle = self._loop.time() + seconds, False
        if self in self._owner.open:
            self._owner.open[self] = self._owner.open.pop(self)

    def _count(self, change: int) -> None:
        if self in self._owner.open:
            self.received += change
            self._owner.request_bytes += change

    def _forget(self) -> None:
        self._count(-self.received)
        self._owner.open.pop(self, None)


def _connection_of(request: web.Request) -> _Connection | None:
    transport = request.transport
    return cast(_Connection | None, transport and transport.get_protocol())
