"""The embedded proxy's listener, and its side of each client's connection."""

import asyncio
import math
from time import monotonic
from typing import cast

from moorage.lifetime import Lifetime
from moorage.router.framing import Incoming, RequestReader, header_lines, status_line
from moorage.router.pages import JSON, LocalReply, Pages
from moorage.router.relay import Relay
from moorage.router.service import MemoryClaim, Service, out_of_room
from moorage.routing import apis
from moorage.routing.refusal import REASON_HEADER, SHUTTING_DOWN, Refusal
from moorage.web.server import Address, listening_sockets

# Longer than load balancers keep an idle connection, so that they are the ones to close it.
_IDLE_SECONDS = 620.0
# Closing with bytes unread would reset the connection, and the client might never see why.
_LINGER_SECONDS = 5.0


class Proxy:
    def __init__(self, service: Service, pages: Pages, allowed_paths: tuple[str, ...]) -> None:
        self.service = service
        self.pages = pages
        self.limits = service.limits
        self.allowed_paths = allowed_paths
        self.clients: set[_Client] = set()

    async def start(self, lifetime: Lifetime, address: Address) -> Address:
        loop = asyncio.get_running_loop()
        sockets = await listening_sockets(address)
        self._servers = [
            await loop.create_server(lambda: _Client(self), sock=sock, backlog=4096)
            for sock in sockets
        ]
        lifetime.defer("proxy", self._close)
        lifetime.spawn("proxy's timeouts", self._sweep())
        return Address(address.host, sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        for server in self._servers:
            server.close()
        for client in list(self.clients):
            client.close_if_idle()

    @property
    def busy(self) -> bool:
        return any(client.busy for client in self.clients)

    async def _sweep(self) -> None:
        """One timer for all, since one for each request would be a good part of its cost."""
        while True:
            await asyncio.sleep(self.limits.check_seconds)
            now = monotonic()
            for client in list(self.clients):
                client.check_time(now)

    def _close(self) -> None:
        for server in self._servers:
            server.close()
        for client in list(self.clients):
            client.shut_down()


class _Client(asyncio.Protocol):
    """Answers one connection's requests, in order."""

    transport: asyncio.Transport

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._reader = RequestReader(proxy.limits.body_bytes)
        self._current: Incoming | None = None
        self._relay: Relay | None = None
        self._page: asyncio.Task[None] | None = None
        self._claim = MemoryClaim(proxy.service)
        self._fresh = True
        self._reading = True
        self._since = self._heard = monotonic()  # when the request began to arrive; its last byte
        self._blocked_since = self._lingers_until = math.inf

    @property
    def busy(self) -> bool:
        working = self._current is not None or self._reader.partial is not None
        return working or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._proxy.clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._proxy.clients.discard(self)
        self._claim.shrink_to(0)
        self._reader.close()
        if self._relay is not None:
            self._relay.cancel()
        if self._page is not None:
            self._page.cancel()
        self._relay = self._page = None

    def eof_received(self) -> None:
        if self._current is not None:  # it has left, and there is nobody to flush the reply to
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader.failed:
            return
        self._heard = monotonic()
        if reader.partial is None:
            self._since = self._heard
        if not self._claim.grow(len(data)):
            self._give_way()
            return
        reader.feed(data)
        if reader.ready:
            self._claim.has_arrived()
        elif self._current is None:
            self._claim.awaits_more(self._give_way)
        self._advance()

    def pause_writing(self) -> None:
        self._blocked_since = monotonic()
        if self._relay is not None:
            self._relay.pause()

    def resume_writing(self) -> None:
        self._blocked_since = math.inf
        if self._relay is not None:
            self._relay.resume()
        else:
            self._advance()

    def closing_line(self) -> bytes:
        return b"" if self._stays_open() else b"connection: close\r\n"

    def refuse(self, refusal: Refusal, request_id: str = "") -> None:
        headers = {REASON_HEADER: refusal.reason, "x-request-id": request_id}
        lines = header_lines({name: value for name, value in headers.items() if value})
        self._answer(LocalReply(refusal.status, JSON, refusal.as_json()), lines)

    def body_freed(self) -> None:
        if not self._reader.ready:  # otherwise a request that was sent ahead is held too
            self._claim.shrink_to(self._reader.body_bytes)

    def finished(self) -> None:
        stays_open, reader = self._stays_open(), self._reader
        self._current = self._relay = self._page = None
        self._since = self._heard = monotonic()
        self.body_freed()
        if self.transport.is_closing():
            return
        if not stays_open:
            self._linger()
        elif reader.ready or reader.expects_continue:
            asyncio.get_running_loop().call_soon(self._advance)

    def check_time(self, now: float) -> None:
        patience, reader = self._proxy.limits.client_seconds, self._reader
        if now - self._blocked_since > patience or now > self._lingers_until:
            self.transport.abort()
        elif self._relay is not None:
            if self._blocked_since == math.inf:
                self._relay.check_silence(now)
        elif self._current is not None or reader.failed or reader.ready:
            return
        elif reader.partial is not None or self._fresh:
            if self._proxy.limits.too_slow(now - self._heard, now - self._since, reader.body_bytes):
                reader.fail(Refusal(408, f"the request stalled; the limit is {patience:g} s"))
                self._advance()
        elif now - self._heard > _IDLE_SECONDS:
            self.transport.abort()

    def close_if_idle(self) -> None:
        if not self.busy and not self._fresh:  # a new connection's request may be on its way
            self.transport.close()

    def shut_down(self) -> None:
        if self._relay is not None:
            self._relay.give_up(Refusal(503, "the router is shutting down", SHUTTING_DOWN))
        self.transport.abort()

    def _give_way(self) -> None:
        self._reader.fail(out_of_room())
        self._advance()

    def _advance(self) -> None:
        reader, transport = self._reader, self.transport
        if transport.is_closing():
            return
        if self._current is None and self._blocked_since == math.inf:
            if reader.ready:
                self._serve(reader.ready.popleft())
            elif reader.expects_continue:
                reader.expects_continue = False
                transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        # Requests sent ahead of their turn wait in the kernel, not here.
        if self._reading == bool(reader.ready) and not transport.is_closing():
            self._reading = not self._reading
            (transport.resume_reading if self._reading else transport.pause_reading)()

    def _serve(self, request: Incoming | Refusal) -> None:
        proxy, self._fresh = self._proxy, False
        if isinstance(request, Refusal):
            self._current = Incoming()
            proxy.service.dispatcher.count_refusal(request)
            self.refuse(request)
            return
        self._current = request
        if request.method in ("GET", "HEAD") and proxy.pages.has(request.path):
            self._page = proxy.service.in_background(self._serve_page(request))
        elif apis.is_inference(request.method, request.path) or apis.is_allowed(
            request.path, proxy.allowed_paths
        ):
            self._relay = Relay(proxy.service, self, request)
            self._relay.start()
        else:
            refusal = Refusal(404, "this is not an inference API; see the router's --allow-path")
            proxy.service.dispatcher.count_refusal(refusal)
            self.refuse(refusal)

    async def _serve_page(self, request: Incoming) -> None:
        self._answer(await self._proxy.pages.get(request.path, request.headers))

    def _answer(self, page: LocalReply, more_lines: bytes = b"") -> None:
        assert self._current is not None
        lines = header_lines(
            {"content-type": page.content_type, "content-length": str(len(page.body))}
        )
        head = b"".join((status_line(page.status), lines, more_lines, self.closing_line(), b"\r\n"))
        if not self.transport.is_closing():
            self.transport.write(head if self._current.method == "HEAD" else head + page.body)
        self.finished()

    def _stays_open(self) -> bool:
        wanted = self._current is not None and self._current.keep_alive
        return wanted and not self._proxy.service.draining

    def _linger(self) -> None:
        """End our side, and discard whatever still comes until the client ends its own."""
        self._reader.close()
        self._claim.shrink_to(0)
        unsent = self.transport.get_write_buffer_size()
        extra = self._proxy.limits.client_seconds if unsent else 0
        self._lingers_until = monotonic() + _LINGER_SECONDS + extra
        self._reading = True
        self.transport.resume_reading()
        self.transport.write_eof()
