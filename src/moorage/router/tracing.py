"""OpenTelemetry traces: a span for each request, with an event for each server that it went to.

A span names the model and the servers. It never holds a prompt, a key or a tenant.

Spans go as JSON. The protobuf exporters need `opentelemetry.proto`, and xds-protos, which ext_proc
needs, installs an older copy over it.
"""

import asyncio
import logging
import os
from time import monotonic, time_ns
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.json.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from moorage.lifetime import Lifetime
from moorage.routing.dispatcher import Dispatcher
from moorage.routing.pool import ModelServer
from moorage.routing.request import Response
from moorage.routing.ticket import Ticket

log = logging.getLogger("moorage.route")

_SHARE_SAMPLED = 0.1  # the endpoint picker's default
_EXPORT_SECONDS = 2


def export_traces(lifetime: Lifetime, dispatcher: Dispatcher, collector: str) -> None:
    """OpenTelemetry's own environment variables say where to, and how many."""
    if not collector:
        log.warning("no traces are exported: OTEL_EXPORTER_OTLP_ENDPOINT names no collector")
        return
    if _wants_grpc(collector):
        log.warning("no traces are exported by gRPC: name the collector's HTTP port, usually 4318")
        return
    sampler = None
    if "OTEL_TRACES_SAMPLER" not in os.environ:
        share = os.environ.get("OTEL_TRACES_SAMPLER_ARG", "")
        valid = share.replace(".", "", 1).isdecimal() and float(share) <= 1
        sampler = ParentBasedTraceIdRatio(float(share) if valid else _SHARE_SAMPLED)
    name = os.environ.get("OTEL_SERVICE_NAME") or "moorage-router"
    resource = Resource.create({"service.name": name})
    provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=_EXPORT_SECONDS)))
    lifetime.defer("traces", lambda: asyncio.to_thread(provider.shutdown))
    dispatcher.observers.append(_Spans(provider.get_tracer("moorage.route")))


def _wants_grpc(collector: str) -> bool:
    """The endpoint picker always speaks gRPC, so its users' settings name only the port."""
    names = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = next(filter(None, map(os.environ.get, names)), "")
    return protocol == "grpc" or (not protocol and urlsplit(collector).netloc.endswith(":4317"))


class _Spans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        self._open: dict[Ticket, trace.Span] = {}

    def picked(self, ticket: Ticket) -> None:
        span, request = self._span(ticket), ticket.request
        cached = request.cached_tokens.get(ticket.endpoint, 0)
        span.add_event(
            "picked", {"server.address": ticket.endpoint.address, "cached_tokens": cached}
        )
        propagate.inject(request.added_headers, trace.set_span_in_context(span))

    def stored(self, stored_id: str, server: ModelServer) -> None:
        """An id gives access to what is stored, so it stays out of traces."""

    def ended(self, ticket: Ticket, error: str) -> None:
        span = self._span(ticket)
        del self._open[ticket]
        if span.is_recording():
            request, response = (
                ticket.request,
                ticket.reply.response if ticket.reply else Response(),
            )
            facts = {
                "url.path": None if ticket.call.refers_to else request.path,
                "gen_ai.request.model": request.model or None,
                "http.response.status_code": response.status or None,
                "gen_ai.usage.input_tokens": response.prompt_tokens,
                "gen_ai.usage.output_tokens": response.completion_tokens,
                "gen_ai.response.time_to_first_chunk": response.first_token_seconds,
                "error.type": error or None,
            }
            span.set_attributes({name: value for name, value in facts.items() if value is not None})
            if error:
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    def _span(self, ticket: Ticket) -> trace.Span:
        if ticket not in self._open:
            self._open[ticket] = self._tracer.start_span(
                "route",
                propagate.extract(ticket.request.headers),
                trace.SpanKind.SERVER,
                start_time=time_ns() - int((monotonic() - ticket.arrived) * 1e9),
            )
        return self._open[ticket]
