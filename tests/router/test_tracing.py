"""Traces, as an OpenTelemetry collector receives them."""

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from tests.support.router import MARK, chat, reply

TRACE, PARENT = "ab" * 16, "cd" * 8


async def over_http(dock):
    collector = await dock.scripted(reply(b""))
    return collector.address, lambda: [
        pb.ExportTraceServiceRequest.FromString(each.body) for each in collector.seen
    ]


async def over_grpc(dock):
    exports, server = [], grpc.aio.server()

    class Collector(stubs.TraceServiceServicer):
        async def Export(self, request, context):  # noqa: N802
            exports.append(request)
            return pb.ExportTraceServiceResponse()

    stubs.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    dock.lifetime.defer("collector", lambda: server.stop(None))
    return f"127.0.0.1:{port}", lambda: exports


@pytest.mark.parametrize(("protocol", "start"), [("", over_http), ("grpc", over_grpc)])
async def test_a_request_joins_its_clients_trace_and_the_server_joins_ours(
    dock, monkeypatch, protocol, start
):
    address, exports = await start(dock)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = [await dock.scripted(reply(status=503)) for _ in "ab"]
    await dock.route(*servers)
    await dock.post(
        chat(MARK), headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "x-api-key": MARK}
    )
    await dock.router_lifetime.stop()
    (export,) = exports()
    (span,) = export.resource_spans[0].scope_spans[0].spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert servers[0].seen[0].headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    facts = {each.key: each.value for each in span.attributes}
    assert facts["http.response.status_code"].int_value == 503 and len(span.events) == 2
    assert MARK not in str(export)
