"""Envoy's external processing protocol: one gRPC stream for each HTTP request."""

import asyncio
import math
from contextlib import suppress
from time import monotonic
from typing import Any

import grpc
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse

from moorage.router.framing import new_request_id, safe_headers
from moorage.router.options import RouterOptions
from moorage.router.service import MemoryClaim, Service, out_of_room
from moorage.routing import apis
from moorage.routing.catalog import DESTINATION, NOT_FOR_SERVERS
from moorage.routing.pool import join_address
from moorage.routing.refusal import REASON_HEADER, Refusal
from moorage.routing.request import Request
from moorage.routing.ticket import Ticket

# Some gateways refuse a message of more than 64 KiB.
_PIECE_BYTES = 62_000
_BALANCER = "envoy.lb"
_SUBSET_HINT = "envoy.lb.subset_hint"
_OVERWRITE = 2  # HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
_DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED
_WHOLE = ProcessingMode.BUFFERED
_BUFFERED = _WHOLE, ProcessingMode.BUFFERED_PARTIAL
_CONTINUE = {
    part: ProcessingResponse(**{part: {} if "trailers" in part else {"response": {}}})
    for side in ("request", "response")
    for part in (f"{side}_headers", f"{side}_body", f"{side}_trailers")
}

Context = grpc.aio.ServicerContext[Any, Any]


class Stream:
    """The conversation about one request. The `_on_` methods return the answers to one message."""

    def __init__(self, service: Service, options: RouterOptions, context: Context) -> None:
        assert options.grpc is not None
        self._service = service
        self._options = options.grpc
        self._allowed_paths = options.allowed_paths
        self._limits = service.limits
        self._claim = MemoryClaim(service)
        self._deadline: asyncio.Timeout | None = None
        self._context = context
        self._request_mode = self._response_mode = _DUPLEX
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._subset: frozenset[str] | None = None
        self._ticket: Ticket | None = None
        self._decided: asyncio.Future[None] | None = None
        self._refusal: Refusal | None = None
        self._listening = self._replied = False
        self._interruption: asyncio.Task[None] | None = None
        self._since = self._heard = monotonic()
        self._writing_since = math.inf

    async def run(self) -> None:
        with suppress(TimeoutError):
            try:
                async with asyncio.timeout(None) as self._deadline:
                    await self._converse()
            finally:
                self._deadline = None

    async def _converse(self) -> None:
        context, error = self._context, "Cancelled"
        try:
            # Once the reply has ended, the gateway's goodbye is not worth a read.
            while self._refusal is None and not self._replied:
                self._listening = True
                message = await context.read()
                self._listening = False
                if message is grpc.aio.EOF or self._refusal is not None:
                    # A gateway that shows us no reply's body says goodbye after its headers.
                    unseen = self._response_mode == ProcessingMode.NONE
                    error = "" if unseen and self._ticket and self._ticket.reply else error
                    break
                self._heard = monotonic()
                answers, message = await self._handle(message), None
                await self._write(answers)
                del answers  # they may be large, and the next read long
                self._free_body()
            if self._refusal is not None:
                await (self._interruption or self._send_refusal(self._refusal))
        finally:
            self._listening = False
            self._claim.shrink_to(0)
            if self._ticket is not None:
                self._service.dispatcher.end(self._ticket, monotonic(), error=error)
            self._ticket, self._body = None, bytearray()  # gRPC leaves this frame in a cycle

    def check_time(self, now: float) -> None:
        limits, ticket, silent = self._limits, self._ticket, now - self._heard
        if now - self._writing_since > limits.client_seconds:
            self._drop()  # the gateway has stopped reading, so there is no telling it why
        elif self._refusal is not None or (ticket is not None and ticket.ended):
            if silent > limits.client_seconds:
                self._drop()  # the gateway has yet to say goodbye
        elif ticket is None:
            if limits.too_slow(silent, now - self._since, len(self._body)):
                stalled = f"the request stalled; the limit is {limits.client_seconds:g} s"
                self.give_up(Refusal(408, stalled))
        elif ticket.shares and min(silent, now - ticket.picked) > limits.server_seconds:
            cause = f"it was silent for {limits.server_seconds:g} s"
            self._service.dispatcher.fail(ticket, cause, now, status=504)

    def give_up(self, refusal: Refusal) -> None:
        if self._ticket is not None:
            self._service.dispatcher.refuse(self._ticket, refusal, monotonic())
        elif self._refusal is None:
            self._service.dispatcher.count_refusal(refusal)
            self.refused(refusal)

    def dispatched(self, ticket: Ticket) -> None:
        self._wake()

    def refused(self, refusal: Refusal) -> None:
        self._refusal, self._body = refusal.bare(), bytearray()
        self._claim.shrink_to(0)
        self._heard = monotonic()
        self._wake()
        if self._listening:  # the gateway may have nothing to say for a long time
            self._interruption = self._service.in_background(self._send_refusal(self._refusal))

    def _drop(self) -> None:
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)

    def _wake(self) -> None:
        if self._decided is not None and not self._decided.done():
            self._decided.set_result(None)

    async def _send_refusal(self, refusal: Refusal) -> None:
        answer = ProcessingResponse()
        immediate = answer.immediate_response
        immediate.status.code, immediate.body = refusal.status, refusal.as_text()
        if refusal.reason:
            _set_headers(immediate.headers, {REASON_HEADER: refusal.reason})
        await self._write([answer])

    async def _write(self, answers: list[Any]) -> None:
        for answer in answers:
            self._writing_since = monotonic()
            await self._context.write(answer)
        self._writing_since = math.inf

    def _free_body(self) -> None:
        """The gateway has the body back, and any resending is its own affair."""
        ticket = self._ticket
        if self._claim.size and ticket is not None and ticket.shares and ticket.free_body():
            self._claim.shrink_to(0)

    async def _handle(self, message: Any) -> list[Any]:
        part = message.WhichOneof("request")
        if part == "response_body":
            body = message.response_body
            self._replied = body.end_of_stream
            return self._on_response_body(body.body, end=self._replied)
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode
        if part == "response_headers":
            return self._on_response_headers(message)
        if part == "response_trailers":
            return [*self._on_response_trailers(), _CONTINUE[part]]
        if part is None:
            self.give_up(Refusal(500, "the gateway sent a message of an unknown kind"))
            return []
        if self._ticket is not None:  # the rest of a request that is already on its way
            return [_CONTINUE[part]]
        hint = _metadata(message, _SUBSET_HINT, f"{DESTINATION}-subset")
        if hint is not None and self._options.use_subset:
            listed = [each.string_value for each in hint.list_value.values]
            self._subset = frozenset(
                map(str.strip, ",".join([*listed, hint.string_value]).split(","))
            )
        if part == "request_headers":
            return await self._on_request_headers(message.request_headers)
        return await self._on_request_body(
            message.request_body, trailers=part == "request_trailers"
        )

    async def _on_request_headers(self, part: Any) -> list[Any]:
        self._headers = _read_headers(part)
        path = self._headers.get(":path", "/").partition("?")[0]
        if apis.is_administrative(path) and not apis.is_allowed(path, self._allowed_paths):
            self.give_up(
                Refusal(404, "this is not an inference API; see the router's --allow-path")
            )
            return []
        if not part.end_of_stream and self._request_mode == _DUPLEX:
            return []
        if not part.end_of_stream and self._request_mode in _BUFFERED:
            return [_CONTINUE["request_headers"]]
        ticket = await self._decide("GET" if part.end_of_stream else "POST", read=False)
        return [self._destination(ticket, "request_headers")] if ticket else []

    async def _on_request_body(self, part: Any, *, trailers: bool) -> list[Any]:
        self._body += part.body
        if len(self._body) > (limit := self._limits.body_bytes):
            self.give_up(Refusal(413, f"the body is larger than the limit of {limit:,} bytes"))
            return []
        if not self._claim.grow(len(part.body)):
            self.give_up(out_of_room())
            return []
        if self._request_mode == _DUPLEX and not (part.end_of_stream or trailers):
            self._claim.awaits_more(lambda: self.give_up(out_of_room()))
            return []
        self._claim.has_arrived()
        ticket = await self._decide("POST", read=True)
        if ticket is None:
            return []
        body = ticket.body_to_send()
        length = {"content-length": str(len(body))}
        if self._request_mode != _DUPLEX:
            answer = self._destination(ticket, "request_body", length)
            if (
                body is not ticket.request.body
                or ticket.request.target_model != ticket.request.model
            ):
                answer.request_body.response.body_mutation.body = body
            return [answer]
        answers = [self._destination(ticket, "request_headers", length)]
        answers += _echo("request_body", body, end=not trailers)
        return [*answers, _CONTINUE["request_trailers"]] if trailers else answers

    async def _decide(self, likely_method: str, *, read: bool) -> Ticket | None:
        """None if the request is refused."""
        method = self._headers.get(":method", likely_method)
        headers, body, self._body = self._headers, bytes(self._body), bytearray()
        path, request_id = (
            headers.get(":path", "/"),
            headers.get("x-request-id") or new_request_id(),
        )
        request = Request(id=request_id, path=path.partition("?")[0], headers=headers, body=body)
        try:
            ticket = self._service.dispatcher.open(request, self, monotonic(), method, read=read)
        except Refusal as refusal:
            self.refused(refusal)
            return None
        self._ticket, ticket.subset = ticket, self._subset
        self._decided = asyncio.get_running_loop().create_future()
        self._service.submit(ticket)
        await self._decided
        return None if self._refusal else ticket

    def _destination(self, ticket: Ticket, part: str, more: dict[str, str] | None = None) -> Any:
        request, decision = ticket.request, ticket.decision
        destination = ",".join([each.address for each in decision.picked])
        if decision.port:
            destination = join_address(ticket.endpoint.location.host, decision.port)
        headers = {**safe_headers(request.added_headers), **(more or {}), DESTINATION: destination}
        if not request.headers.get("x-request-id"):
            headers["x-request-id"] = request.id
        answer = ProcessingResponse()
        common = getattr(answer, part).response
        common.clear_route_cache = True
        _set_headers(common.header_mutation, headers)
        unwanted = NOT_FOR_SERVERS.intersection(request.headers).difference(headers)
        common.header_mutation.remove_headers.extend(sorted(unwanted))
        if ticket.reads_reply:
            common.header_mutation.remove_headers.append("accept-encoding")
        balancer = answer.dynamic_metadata.fields[_BALANCER].struct_value
        balancer.fields[DESTINATION].string_value = destination
        if self._options.emit_scores and (run := decision.primary) is not None:
            addresses = [each.address for each in run.survivors]
            balancer[f"{DESTINATION}-scores"] = dict(zip(addresses, run.totals, strict=True))
        return answer

    def _on_response_headers(self, message: Any) -> list[Any]:
        ticket, dispatcher, now = self._ticket, self._service.dispatcher, monotonic()
        if ticket is None:
            return [_CONTINUE["response_headers"]]
        served = _metadata(message, _BALANCER, f"{DESTINATION}-served")
        if served is not None:
            dispatcher.move(ticket, served.string_value, now)
        headers = _read_headers(message.response_headers)
        given = headers.get(":status", "")
        status = int(given) if given.isascii() and given.isdigit() and len(given) == 3 else 0
        dispatcher.answered(ticket, status, headers.get("content-type", ""), now)
        reply = ticket.reply
        assert reply is not None
        added = safe_headers(ticket.request.response_headers)
        if ticket.policy.reports_served:
            report = served.string_value if served else "fail: the gateway made no served report"
            added["x-conformance-test-served-endpoint"] = report
        if message.response_headers.end_of_stream:
            dispatcher.end(ticket, now)
        if not added and not reply.rewrites:
            return [_CONTINUE["response_headers"]]
        answer = ProcessingResponse()
        mutation = answer.response_headers.response.header_mutation
        _set_headers(mutation, added)
        if reply.rewrites:
            mutation.remove_headers.append("content-length")
        return [answer]

    def _on_response_body(self, piece: bytes, *, end: bool) -> list[Any]:
        ticket, changed = self._ticket, False
        if ticket is not None and not ticket.ended:
            reply, now = ticket.reply or ticket.open_reply(200, ""), monotonic()
            piece = self._service.dispatcher.see(ticket, piece, now) if piece else b""
            changed = reply.rewrites
            if end or self._response_mode == _WHOLE:
                piece += reply.flush()
                self._service.dispatcher.end(ticket, now)
        if self._response_mode == _DUPLEX:
            return _echo("response_body", piece, end=end)
        if not changed:
            return [_CONTINUE["response_body"]]
        answer = ProcessingResponse()
        answer.response_body.response.body_mutation.body = piece
        return [answer]

    def _on_response_trailers(self) -> list[Any]:
        ticket = self._ticket
        if ticket is None:
            return []
        rest = ticket.reply.flush() if ticket.reply else b""
        self._service.dispatcher.end(ticket, monotonic())
        return _echo("response_body", rest, end=False) if self._response_mode == _DUPLEX else []


def _read_headers(part: Any) -> dict[str, str]:
    return {
        each.key.lower(): each.raw_value.decode("latin-1") or each.value
        for each in part.headers.headers
    }


def _set_headers(mutation: Any, headers: dict[str, str]) -> None:
    for name, value in headers.items():
        header = mutation.set_headers.add(append_action=_OVERWRITE).header
        header.key, header.raw_value = name, value.encode("latin-1", errors="replace")


def _metadata(message: Any, namespace: str, key: str) -> Any:
    if not message.HasField("metadata_context"):
        return None
    section = message.metadata_context.filter_metadata.get(namespace)
    return None if section is None else section.fields.get(key)


def _echo(part: str, body: bytes, *, end: bool) -> list[Any]:
    """In full-duplex mode the gateway keeps no copy, so every byte goes back."""
    answers = []
    for start in range(0, len(body) or end, _PIECE_BYTES):
        answer = ProcessingResponse()
        streamed = getattr(answer, part).response.body_mutation.streamed_response
        streamed.body = body[start : start + _PIECE_BYTES]
        streamed.end_of_stream = end and start + _PIECE_BYTES >= len(body)
        answers.append(answer)
    return answers
