"""Kept-alive HTTP/1.1 connections to one server.

Binding a pod takes two small requests, and a general client spends several times more CPU on them
than the engine spends on the decision. It also hides the moment at which a request leaves, which
is when a leader must check its lease. Parsing is left to httptools.
"""

import asyncio
import base64
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple, cast
from urllib.parse import SplitResult, unquote, urlsplit

import httptools

from moorage.kube.errors import TimedOut, TransportError, Unreachable

CONNECT_SECONDS = 10.0


class Answer(NamedTuple):
    status: int
    body: bytes
    retry_after: bytes


class Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are called by the parser."""

    transport: asyncio.Transport

    def __init__(self, server: str) -> None:
        self.open = True
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[Answer] | None = None
        self._on_data: Callable[[bytes], None] | None = None
        self._chunks: list[bytes] = []
        self._retry_after = b""

    async def exchange(
        self, request: bytes, timeout: float, on_data: Callable[[bytes], None] | None = None
    ) -> Answer:
        """Send at once and await the answer. `on_data` gets the body of a 200 as it arrives."""
        self.transport.write(request)
        waiter: asyncio.Future[Answer] = self._loop.create_future()
        self._waiter = waiter
        self._on_data, self._retry_after = on_data, b""
        timer = self._loop.call_later(timeout, self._time_out, timeout)
        try:
            return await waiter
        except BaseException:
            self.close()
            raise
        finally:
            timer.cancel()

    def close(self) -> None:
        self._break("the connection was closed")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._break(str(exc or "the connection was closed"))

    def data_received(self, data: bytes) -> None:
        if self._waiter is None or self._waiter.done():
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break(f"the answer is not HTTP: {error}")
        self._pass_on()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) == 11 and name.lower() == b"retry-after":
            self._retry_after = value

    def on_headers_complete(self) -> None:
        self._chunks.append(b"")  # so that a stream is known to be open before it says anything

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            return
        self._pass_on()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(Answer(status, b"".join(self._chunks), self._retry_after))
        self._chunks.clear()
        if not self._parser.should_keep_alive():
            self.close()

    def _pass_on(self) -> None:
        if self._on_data is None or not self._chunks or self._parser.get_status_code() != 200:
            return
        data = b"".join(self._chunks)
        self._chunks.clear()
        try:
            self._on_data(data)
        except Exception as error:
            self._fail(error)

    def _time_out(self, seconds: float) -> None:
        self._fail(TimedOut(f"no answer from {self._server}: timed out after {seconds:g} s"))

    def _break(self, why: str) -> None:
        self._fail(TransportError(f"no answer from {self._server}: {why}"))

    def _fail(self, error: Exception) -> None:
        self._on_data = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(error)
        if self.open:
            self.open = False
            self.transport.abort()


class Pool:
    """Opens as many connections as are used at once. Callers bound that."""

    def __init__(self, server: str, *, tls_server_name: str = "", proxy: str = "") -> None:
        self._server = server
        self._url = urlsplit(server)
        self._tls_server_name = tls_server_name or self._url.hostname
        self._proxy = urlsplit(proxy) if proxy else None
        self._tls: ssl.SSLContext | None = None
        self._idle: list[Connection] = []
        self._current: set[Connection] = set()
        self._closed = False

    async def take(self, tls: ssl.SSLContext) -> Connection:
        """Raises `Unreachable`. A new `tls` retires the connections that were made with the old."""
        if tls is not self._tls:
            self._tls = tls
            self._current = set()
            while self._idle:
                self._idle.pop().close()
        while self._idle:
            if (connection := self._idle.pop()).open:
                return connection
            self._current.discard(connection)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._connect(tls)
        except (OSError, UnicodeError) as error:
            why = str(error) or "timed out"
            raise Unreachable(f"cannot connect to {self._server}: {why}") from None
        if self._closed or not connection.open:
            connection.close()
            raise Unreachable(f"cannot connect to {self._server}: the connection was closed")
        if tls is self._tls:
            self._current.add(connection)
        return connection

    def give_back(self, connection: Connection) -> None:
        if connection.open and connection in self._current:
            self._idle.append(connection)
        else:
            self._current.discard(connection)
            connection.close()

    async def close(self) -> None:
        self._closed = True
        while self._current:
            self._current.pop().close()
        await asyncio.sleep(0)  # transports let go of their sockets on the next turn

    async def _connect(self, tls: ssl.SSLContext) -> Connection:
        loop = asyncio.get_running_loop()
        sock = await _dial(self._proxy or self._url)
        try:
            if self._proxy is not None:
                await _tunnel(sock, self._proxy, self._url)
        except BaseException:
            sock.close()
            raise
        # In two steps, or uvloop logs a fatal error if we are cancelled during the handshake.
        plain, connection = await loop.create_connection(
            lambda: Connection(self._server), sock=sock
        )
        if self._url.scheme == "https":
            try:
                secure = await loop.start_tls(
                    plain, connection, tls, server_hostname=self._tls_server_name
                )
            except BaseException:
                connection.close()
                raise
            connection.transport = cast(asyncio.Transport, secure)
        return connection


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


async def _dial(url: SplitResult) -> socket.socket:
    loop = asyncio.get_running_loop()
    failure = OSError(f"{url.hostname} has no address")
    for family, type_, proto, _, address in await loop.getaddrinfo(
        url.hostname, _port(url), type=socket.SOCK_STREAM
    ):
        sock = socket.socket(family, type_, proto)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A watch on a dead connection is merely silent, so have the kernel probe it.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            await loop.sock_connect(sock, address)
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return sock
    raise failure


async def _tunnel(sock: socket.socket, proxy: SplitResult, server: SplitResult) -> None:
    loop = asyncio.get_running_loop()
    target = server.netloc if server.port else f"{server.netloc}:{_port(server)}"
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        request += f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n"
    await loop.sock_sendall(sock, f"{request}\r\n".encode())
    head = b""
    while b"\r\n\r\n" not in head and len(head) < 1 << 16:
        if not (data := await loop.sock_recv(sock, 4096)):
            break
        head += data
    status = head.partition(b"\r\n")[0].decode(errors="replace")
    if status.split()[1:2] != ["200"]:
        raise OSError(f"the proxy answered {status[:100]!r}")
