"""Traces, as an OpenTelemetry collector receives them."""

import json

from tests.support.router import MARK, chat, reply

TRACE, PARENT = "ab" * 16, "cd" * 8


async def test_a_request_joins_its_clients_trace_and_the_server_joins_ours(dock, monkeypatch):
    collector = await dock.scripted()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{collector.address}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = [await dock.scripted(reply(status=503)) for _ in "ab"]
    await dock.route(*servers)
    await dock.post(
        chat(MARK), headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "x-api-key": MARK}
    )
    await dock.router_lifetime.stop()
    (export,) = collector.seen
    assert export.line.startswith("POST /v1/traces ")
    (span,) = json.loads(export.body)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (span["traceId"], span["parentSpanId"]) == (TRACE, PARENT)
    assert servers[0].seen[0].headers["traceparent"] == f"00-{TRACE}-{span['spanId']}-01"
    facts = {each["key"]: each["value"] for each in span["attributes"]}
    assert facts["http.response.status_code"] == {"intValue": "503"} and len(span["events"]) == 2
    assert MARK.encode() not in export.body


async def test_a_collector_that_wants_grpc_is_named_and_routing_goes_on(dock, monkeypatch, caplog):
    collector = await dock.scripted()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{collector.address}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    await dock.route(await dock.scripted(), tracing=True)
    assert (await dock.post()).status == 200 and "HTTP port" in caplog.text
