"""One request on its way through the proxy: to a model server, to another if that fails, and back.

A reply's head is held back until its body begins. Servers send the head of a stream at once, so
this is what lets a request that is still waiting or in prefill be tried elsewhere.
"""

import asyncio
import errno
from time import monotonic
from typing import Protocol

import msgspec

from moorage.router.backend import Backend, Connection, describe_failure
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
from moorage.routing.bodies import edit_body
from moorage.routing.catalog import DATA_PARALLEL, NOT_FOR_SERVERS, PREFILLER
from moorage.routing.dispatcher import Ticket
from moorage.routing.pool import ModelServer
from moorage.routing.refusal import Refusal
from moorage.routing.request import Request

# A request that crashes servers must not get to crash them all. Failed connections do not count.
_MAX_SENDS = 3
_FAILED = frozenset((500, 502, 503, 504))
_OUR_OWN_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS
_NOT_SENT = HOP_BY_HOP | NOT_FOR_SERVERS | {"host", "content-length", "expect", "http2-settings"}
_NOT_RETURNED = frozenset(name.encode() for name in (*HOP_BY_HOP, "content-length"))
_PREFILL_ONLY = {
    "stream": False,
    "kv_transfer_params": {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
    },
}


class _Prefilled(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw()


class Client(Protocol):
    transport: asyncio.Transport

    def closing_line(self) -> bytes:
        """The header that says that the connection ends with this reply, if it does."""

    def refuse(self, refusal: Refusal, request_id: str = "") -> None: ...

    def finished(self) -> None: ...


class Relay:
    def __init__(
        self, service: Service, client: Client, incoming: Incoming, patience: float
    ) -> None:
        self.connection: Connection | None = None
        self._service = service
        self._dispatcher = service.dispatcher
        self._client = client
        self._incoming = incoming
        self._patience = patience
        self._ticket: Ticket
        self._task: asyncio.Task[None] | None = None
        self._tried: list[ModelServer] = []
        self._sends = 0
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
        post = incoming.method == b"POST"
        try:
            self._ticket = self._dispatcher.open(request, self, monotonic(), read=post)
        except Refusal as refusal:
            self._client.refuse(refusal, request.id)
            return
        self._ticket.scheduled = post
        self._service.submit(self._ticket)

    def cancel(self) -> None:
        """The client has left."""
        self._hang_up()
        self._dispatcher.end(self._ticket, monotonic(), error="Cancelled")

    def give_up(self, refusal: Refusal) -> None:
        self._dispatcher.refuse(self._ticket, refusal, monotonic())

    def check_silence(self, now: float) -> None:
        if self.connection is not None and now - self._heard > self._patience:
            cause = f"it was silent for {self._patience:g} s"
            self._ticket.endpoint.fail(now, cause)
            self.give_up(Refusal(504, f"the model server failed: {cause}"))

    def pause(self) -> None:
        if self.connection is not None:
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        self._heard = monotonic()
        if self.connection is not None:
            self.connection.transport.resume_reading()

    def dispatched(self, ticket: Ticket) -> None:
        self._body = ticket.request.body
        if isinstance(reader := ticket.decision.prefill, ModelServer) and ticket.request.model:
            self._task = self._service.in_background(self._prefill(reader))
        else:
            self._send()

    def refused(self, refusal: Refusal) -> None:
        self._hang_up()
        if self._begun:
            self._client.transport.abort()  # the one way to say that a reply is cut short
        else:
            self._client.refuse(refusal, self._ticket.request.id)

    def received(self, connection: Connection, piece: bytes, done: bool) -> None:
        ticket, now = self._ticket, monotonic()
        self._heard = now
        if done:
            self.connection = None
        head = b""
        if not self._begun:
            if connection.status in _FAILED and self._retry_after_error(connection, now):
                return
            head = self._begin(connection)
        if piece:
            piece = ticket.see(piece, now)
        if done and ticket.reply is not None:
            piece += ticket.reply.flush()
        if self._chunked:
            piece = b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
            piece += b"0\r\n\r\n" if done else b""
        if not self._client.transport.is_closing():
            self._client.transport.write(head + piece)
        if done:
            self._dispatcher.end(ticket, now)
            self._client.finished()

    def broken(self, connection: Connection, cause: str) -> None:
        self.connection = None
        if connection.uses > 1 and not connection.status:
            # Most likely the server closed an idle connection just as we took it.
            self._send(again=True)
        else:
            self._fail(cause)

    def _send(self, *, again: bool = False) -> None:
        try:
            backend = self._service.backend(self._ticket.endpoint)
        except ConnectionError as error:
            self._fail(str(error))
            return
        if not again and (connection := backend.take_idle()):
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
                self._fail(describe_failure(error), unreachable=True)
        else:
            self._task = None
            if again:  # the server is alive, so the last send did it no harm
                self._sends -= 1
            self._write(backend, connection)

    def _write(self, backend: Backend, connection: Connection) -> None:
        incoming, body = self._incoming, self._body
        self.connection, self._heard = connection, monotonic()
        self._sends += 1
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
        if plain or request.target_model != request.model:  # the reply must be readable
            headers.pop("accept-encoding", None)
        if request.added_headers:
            headers.update(safe_headers(request.added_headers))
            for name in (PREFILLER, DATA_PARALLEL):  # requests to a sidecar, whose work we do
                headers.pop(name, None)
        return header_lines(headers)

    async def _prefill(self, reader: ModelServer) -> None:
        """If this fails, the decode endpoint reads the prompt itself."""
        limit = "max_output_tokens" if self._incoming.path.endswith("/responses") else "max_tokens"
        unwanted = "stream_options", "min_tokens", "max_completion_tokens"
        body = edit_body(self._body, {**_PREFILL_ONLY, limit: 1}, without=unwanted)
        try:
            status, answer = await self._service.backend(reader).fetch(
                self._incoming.target, self._header_lines(plain=True), body, timeout=self._patience
            )
            if status in _FAILED:
                raise ConnectionError(f"it answered {status}")
            reader.succeed()
            transfer = msgspec.json.decode(answer, type=_Prefilled).kv_transfer_params
            if status == 200 and transfer:
                self._body = edit_body(self._body, {"kv_transfer_params": transfer})
        except OSError as error:
            refused = isinstance(error, ConnectionRefusedError)
            reader.fail(monotonic(), describe_failure(error), unreachable=refused)
        except ValueError:
            reader.fail(monotonic(), "its reply is not JSON")
        self._task = None
        self._ticket.end_prefill()
        self._send()

    def _fail(self, cause: str, *, unreachable: bool = False) -> None:
        ticket, now = self._ticket, monotonic()
        ticket.endpoint.fail(now, cause, unreachable=unreachable)
        if not self._begun and self._choose_again(now):
            self.dispatched(ticket)
        else:
            self.give_up(Refusal(502, f"the model server failed: {cause}"))

    def _retry_after_error(self, connection: Connection, now: float) -> bool:
        """False if there is nowhere else to go, and so the server's own answer is passed on."""
        ticket = self._ticket
        ticket.endpoint.fail(now, f"it answered {connection.status}")
        ticket.open_reply(connection.status, "")
        if self._choose_again(now):
            self._hang_up()
            self.dispatched(ticket)
            return True
        return ticket.ended

    def _choose_again(self, now: float) -> bool:
        self._tried.append(self._ticket.endpoint)
        return self._sends < _MAX_SENDS and self._dispatcher.retry(self._ticket, self._tried, now)

    def _begin(self, connection: Connection) -> bytes:
        ticket, status, incoming = self._ticket, connection.status, self._incoming
        self._begun = True
        if status not in _FAILED:
            ticket.endpoint.succeed()
        known = dict(connection.headers)
        reply = ticket.open_reply(status, known.get(b"content-type", b"").decode("latin-1"))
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
        elif incoming.chunks_allowed and incoming.method != b"HEAD" and status not in (204, 304):
            self._chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        lines += self._client.closing_line(), b"\r\n"
        return b"".join(lines)

    def _hang_up(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None
        if self.connection is not None:
            self.connection.abandon()
            self.connection = None
