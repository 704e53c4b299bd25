"""One request on its way through the proxy: to a model server, to another if that fails, and back.

A reply's head is held back until its body begins. Servers send the head of a stream at once, so
this is what lets a request that is still waiting or in prefill be tried elsewhere.
"""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

from moorage.router import handover
from moorage.router.backend import Backend, ServerConnection, describe_failure
from moorage.router.framing import (
    HOP_BY_HOP,
    Incoming,
    header_lines,
    named_in,
    new_request_id,
    safe_headers,
    status_line,
)
from moorage.router.service import Service
from moorage.routing.apis import FAILED, NO_ANSWER
from moorage.routing.catalog import DATA_PARALLEL, NOT_FOR_SERVERS, PREFILLER
from moorage.routing.pool import ModelServer
from moorage.routing.refusal import Refusal
from moorage.routing.replies import ReplyReader
from moorage.routing.request import Request
from moorage.routing.ticket import Ticket

_OUR_OWN_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS
_NOT_SENT = HOP_BY_HOP | NOT_FOR_SERVERS | {"host", "content-length", "expect", "http2-settings"}
_NOT_RETURNED = frozenset(name.encode() for name in (*HOP_BY_HOP, "content-length"))


class ClientSide(Protocol):
    transport: asyncio.Transport

    def closing_line(self) -> bytes:
        """The header that says that the connection ends with this reply, if it does."""

    def refuse(self, refusal: Refusal, request_id: str = "") -> None: ...

    def body_freed(self) -> None: ...

    def finished(self) -> None: ...


class Relay:
    def __init__(self, service: Service, client: ClientSide, incoming: Incoming) -> None:
        self.connection: ServerConnection | None = None
        self._service = service
        self._dispatcher = service.dispatcher
        self._client = client
        self._incoming = incoming
        self._ticket: Ticket
        self._task: asyncio.Task[None] | None = None
        self._prefilling: asyncio.Task[None] | None = None
        self._body = b""
        self._heard = 0.0
        self._begun = self._chunked = False

    def start(self) -> None:
        incoming = self._incoming
        headers = incoming.headers
        if not headers.get("x-request-id"):
            headers["x-request-id"] = new_request_id()
        request = Request(
            id=headers["x-request-id"], path=incoming.path, headers=headers, body=incoming.body
        )
        incoming.body = b""
        try:
            self._ticket = self._dispatcher.open(request, self, monotonic(), incoming.method)
        except Refusal as refusal:
            self._client.refuse(refusal, request.id)
            return
        self._ticket.resendable = True
        self._service.submit(self._ticket)

    def cancel(self) -> None:
        """The client has left."""
        self._hang_up()
        self._dispatcher.end(self._ticket, monotonic(), error="Cancelled")

    def give_up(self, refusal: Refusal) -> None:
        self._dispatcher.refuse(self._ticket, refusal, monotonic())

    def check_silence(self, now: float) -> None:
        if self.connection is None:
            return
        reply, patience = self._ticket.reply, self._service.limits.server_seconds
        if now - max(self._heard, (reply and reply.last_time) or 0) > patience:
            self._dispatcher.fail(
                self._ticket, f"it was silent for {patience:g} s", now, status=504
            )

    def pause(self) -> None:
        if self.connection is not None:
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        self._heard = monotonic()
        if self.connection is not None:
            self.connection.transport.resume_reading()

    def dispatched(self, ticket: Ticket) -> None:
        self._hang_up()
        self._body, reader = ticket.body_to_send(), ticket.decision.prefill
        if not isinstance(reader, ModelServer) or not ticket.request.model:
            self._send()
        elif reader.engine == "sglang":
            self._body = handover.for_sglang(self._body, reader)
            self._prefilling = self._service.in_background(self._prefill_beside(reader, self._body))
            self._send()
        else:
            self._task = self._service.in_background(self._prefill_first(reader))

    def refused(self, refusal: Refusal) -> None:
        self._hang_up()
        if self._begun:
            self._client.transport.abort()  # the one way to say that a reply is cut short
        else:
            self._client.refuse(refusal, self._ticket.request.id)

    def received(self, connection: ServerConnection, piece: bytes, done: bool) -> None:
        ticket, now = self._ticket, monotonic()
        self._heard = now
        if done:
            self.connection = None
        head = b""
        if not self._begun:
            known = dict(connection.headers)
            content_type = known.get(b"content-type", b"").decode("latin-1")
            if not self._dispatcher.answered(ticket, connection.status, content_type, now):
                return
            head = self._begin(connection, known)
        reply = ticket.reply
        assert reply is not None
        if piece:
            piece = self._dispatcher.see(ticket, piece, now)
        if done:
            piece += reply.flush()
        if self._chunked:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
            piece += b"0\r\n\r\n" if done else b""
        if not self._client.transport.is_closing():
            self._client.transport.write(head + piece)
        if done:
            self._hang_up()
            self._dispatcher.end(ticket, now)
            self._client.finished()
            return
        if head and ticket.free_body():
            self._client.body_freed()
        if self._chunked and not connection.skim and reply.skims:
            connection.skim = self._skimmer(reply)

    def broken(self, connection: ServerConnection, cause: str) -> None:
        self.connection = None
        if connection.uses > 1 and not connection.status:
            # Most likely the server closed an idle connection just as we took it.
            self._send(again=True)
        else:
            self._dispatcher.fail(self._ticket, cause, monotonic())

    def _skimmer(self, reply: ReplyReader) -> Callable[[bytes, int], None]:
        """All that is done for a token in the middle of a stream."""
        transport, observe = self._client.transport, self._ticket.tally.itl.observe

        def skim(chunk: bytes, size: int) -> None:
            if not transport.is_closing():
                transport.write(chunk)
            now = monotonic()
            observe(now - (reply.last_time or now))
            reply.last_time = now
            reply.size += size

        return skim

    def _send(self, *, again: bool = False) -> None:
        try:
            backend = self._service.backend(self._ticket.endpoint)
        except ConnectionError as error:
            self._dispatcher.unreachable(self._ticket, str(error), monotonic(), sent=again)
            return
        # If a used connection closes, there is no telling whether the server read the request.
        reuse = not again and NO_ANSWER in self._ticket.call.resend_after
        if reuse and (connection := backend.take_idle()):
            self._write(backend, connection)
        else:
            self._task = self._service.in_background(self._connect(backend, again=again))

    async def _connect(self, backend: Backend, *, again: bool) -> None:
        try:
            connection = await backend.connect()
            if connection.transport.is_closing():
                raise ConnectionError("it closed the connection")
        except OSError as error:
            self._task = None
            if error.errno in _OUR_OWN_SHORTAGES:
                self.give_up(Refusal(503, f"the router is overloaded: {error.strerror}"))
            else:
                cause = describe_failure(error)
                self._dispatcher.unreachable(self._ticket, cause, monotonic(), sent=again)
        else:
            self._task = None
            self._write(backend, connection)

    def _write(self, backend: Backend, connection: ServerConnection) -> None:
        incoming, body = self._incoming, self._body
        self.connection, self._heard = connection, monotonic()
        head = backend.head(incoming.method, incoming.target, self._header_lines(), len(body))
        connection.send(head, body, self)

    def _header_lines(self, *, plain: bool = False) -> bytes:
        request = self._ticket.request
        headers = request.headers.copy()
        for name in _NOT_SENT.intersection(headers):
            del headers[name]
        if "connection" in request.headers:
            for name in named_in(request.headers["connection"]):
                headers.pop(name, None)
        if plain or self._ticket.reads_reply:
            headers.pop("accept-encoding", None)
        if request.added_headers:
            headers.update(safe_headers(request.added_headers))
            for name in (PREFILLER, DATA_PARALLEL):  # requests to a sidecar, whose work we do
                headers.pop(name, None)
        return header_lines(headers)

    async def _prefill_first(self, reader: ModelServer) -> None:
        """If this fails, the decode endpoint reads the prompt itself."""
        body = handover.for_vllm_prefill(self._body, self._incoming.path)
        if answer := await self._ask_to_prefill(reader, body):
            with suppress(ValueError):
                self._body = handover.for_vllm_decode(self._body, answer)
        self._task = None
        self._send()

    async def _prefill_beside(self, reader: ModelServer, body: bytes) -> None:
        """If this fails, the decode endpoint would wait for a cache that never comes."""
        answer = await self._ask_to_prefill(reader, body)
        self._prefilling = None
        if answer is None and not self._begun:
            self._dispatcher.choose_afresh(self._ticket, reader, monotonic())

    async def _ask_to_prefill(self, reader: ModelServer, body: bytes) -> bytes | None:
        """The answer, or None if the server failed. A bad request is left for decode to refuse."""
        ticket, patience = self._ticket, self._service.limits.server_seconds
        try:
            status, answer = await self._service.backend(reader).fetch(
                self._incoming.target, self._header_lines(plain=True), body, timeout=patience
            )
            cause = f"it answered {status}" if status in FAILED else ""
        except OSError as error:
            cause = describe_failure(error)
            if isinstance(error, ConnectionRefusedError):
                reader.health.lose(cause, monotonic())
        self._dispatcher.prefilled(ticket, reader, cause, monotonic())
        return None if cause else answer

    def _begin(self, connection: ServerConnection, known: dict[bytes, bytes]) -> bytes:
        ticket, status, incoming = self._ticket, connection.status, self._incoming
        self._begun, self._body, ticket.resendable = True, b"", False
        reply = ticket.reply
        assert reply is not None
        lines, dropped = [status_line(status)], _NOT_RETURNED
        if ticket.request.response_headers or b"connection" in known:
            ours = safe_headers(ticket.request.response_headers)
            names = *ours, *named_in(known.get(b"connection", b"").decode("latin-1"))
            dropped = dropped.union([name.encode("latin-1") for name in names])
            lines.append(header_lines(ours))
        for pair in connection.headers:
            if pair[0] not in dropped:
                lines.append(b"%b: %b\r\n" % pair)
        if b"x-request-id" not in known and b"x-request-id" not in dropped:
            lines.append(b"x-request-id: %b\r\n" % ticket.request.id.encode("latin-1"))
        if b"content-length" in known and not reply.rewrites:
            lines.append(b"content-length: %b\r\n" % known[b"content-length"])
        elif incoming.chunks_allowed and incoming.method != "HEAD" and status not in (204, 304):
            self._chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        lines += self._client.closing_line(), b"\r\n"
        return b"".join(lines)

    def _hang_up(self) -> None:
        for task in (self._task, self._prefilling):
            if task is not None:
                task.cancel()
        self._task = self._prefilling = None
        if self.connection is not None:
            self.connection.abandon()
            self.connection = None
