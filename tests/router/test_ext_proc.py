import asyncio
import json
from dataclasses import replace

import grpc
import pytest
from envoy.service.ext_proc.v3 import external_processor_pb2 as pb
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.lifetime import cancel_all
from moorage.objects.errors import InputError
from moorage.router.options import Grpc, RequestLimits
from moorage.web.tls import self_signed_pem
from tests.support.router import ANY_PORT, CHAT, MARK, chat
from tests.support.sandbox import eventually

PLAIN = Grpc(ANY_PORT, ANY_PORT, secure=False)
DESTINATION = "x-gateway-destination-endpoint"
BODY = json.dumps(chat()).encode()
TWO_PICKS = """
plugins:
- {type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}
- {type: kv-cache-scorer}
- {type: destination-endpoint-served-verifier}
"""


class Exchange:
    """The gateway's side of one stream."""

    def __init__(self, channel):
        self.call = ExternalProcessorStub(channel).Process()

    async def send(self, metadata=None, **parts):
        message = pb.ProcessingRequest(**parts)
        for namespace, values in (metadata or {}).items():
            message.metadata_context.filter_metadata[namespace].update(values)
        await self.call.write(message)

    async def headers(self, side, values, end=False, **more):
        listed = [{"key": key, "raw_value": value.encode()} for key, value in values.items()]
        part = {"headers": {"headers": listed}, "end_of_stream": end}
        await self.send(**{f"{side}_headers": part}, **more)

    async def body(self, side, data, end=True):
        await self.send(**{f"{side}_body": {"body": data, "end_of_stream": end}})

    async def ask(self, body=BODY, headers=None, **more):
        await self.headers("request", {":path": CHAT, ":method": "POST", **(headers or {})}, **more)
        await self.body("request", body)
        return await self.call.read()

    async def echoed(self, side):
        pieces = []
        while not pieces or not pieces[-1].end_of_stream:
            answer = getattr(await self.call.read(), f"{side}_body")
            pieces.append(answer.response.body_mutation.streamed_response)
        return [each.body for each in pieces]


def set_headers(mutation):
    return {each.header.key: each.header.raw_value.decode() for each in mutation.set_headers}


def destination(answer):
    part = getattr(answer, answer.WhichOneof("response"))
    header = set_headers(part.response.header_mutation)[DESTINATION]
    assert header == answer.dynamic_metadata["envoy.lb"][DESTINATION]
    assert part.response.clear_route_cache
    return header


@pytest.fixture
def picker(dock):
    async def start(grpc_options=PLAIN, **options):
        servers = [await dock.scripted() for _ in range(2)]
        router = await dock.route(*servers, listen=None, grpc=grpc_options, **options)
        channel = grpc.aio.insecure_channel(str(router.ext_proc))
        dock.lifetime.defer("channel", channel.close)
        return lambda: Exchange(channel), [each.address for each in servers]

    return start


async def test_a_whole_exchange_in_full_duplex(dock, picker):
    exchange, addresses = await picker()
    stream, body = exchange(), json.dumps(chat("x" * 200_000)).encode()
    headers = {":path": CHAT, "X-Slo-Ttft-Ms": "5", DESTINATION: "elsewhere:80"}
    await stream.headers("request", headers)
    await stream.body("request", body, end=False)
    await stream.body("request", b"")
    answer = await stream.call.read()
    mutation = answer.request_headers.response.header_mutation
    assert destination(answer) in addresses and mutation.remove_headers == ["x-slo-ttft-ms"]
    assert set_headers(mutation)["content-length"] == str(len(body))
    pieces = await stream.echoed("request")
    assert b"".join(pieces) == body and max(map(len, pieces)) == 62_000

    await stream.headers("response", {":status": "200", "content-type": "text/event-stream"})
    assert (await stream.call.read()).HasField("response_headers")
    for piece in (b'data: {"usage":{"prompt_to', b'kens":9}}\n\n'):
        await stream.body("response", piece, end=False)
        echo = (await stream.call.read()).response_body.response.body_mutation.streamed_response
        assert (echo.body, echo.end_of_stream) == (piece, False)
    await stream.body("response", b"")
    assert await stream.echoed("response") == [b""]
    await dock.settled()
    (tally,) = dock.dispatcher.tally.requests.values()
    assert tally.input_tokens.sum == 9


async def test_trailers_end_a_body_and_a_rewritten_name_is_restored(dock, picker):
    stream = (await picker())[0]()
    await stream.headers("request", {":path": CHAT, "x-gateway-model-name-rewrite": "v2"})
    await stream.body("request", BODY, end=False)
    await stream.send(request_trailers={})
    _, body, trailers = [await stream.call.read() for _ in range(3)]
    sent = body.request_body.response.body_mutation.streamed_response
    assert (json.loads(sent.body)["model"], sent.end_of_stream) == ("v2", False)
    assert trailers.HasField("request_trailers")
    await stream.headers("response", {":status": "200", "content-length": "14"})
    await stream.body("response", b'{"model":"v2"}', end=False)
    await stream.send(response_trailers={})
    headers, body, trailers = [await stream.call.read() for _ in range(3)]
    assert headers.response_headers.response.header_mutation.remove_headers == ["content-length"]
    assert body.response_body.response.body_mutation.streamed_response.body == b'{"model":"m"}'
    assert trailers.HasField("response_trailers")
    await dock.settled()


async def test_buffered_and_absent_bodies(picker):
    exchange, addresses = await picker()
    stream = exchange()
    first = await stream.ask(protocol_config={"request_body_mode": "BUFFERED"})
    assert first.HasField("request_headers") and not first.HasField("dynamic_metadata")
    assert destination(await stream.call.read()) in addresses
    for more in ({"end": True}, {"protocol_config": {"request_body_mode": "NONE"}}):
        stream = exchange()
        await stream.headers("request", {":path": CHAT}, **more)
        assert destination(await stream.call.read()) in addresses


async def test_the_subset_hint_narrows_the_pool(picker):
    exchange, addresses = await picker()

    async def ask(subset):
        hint = {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": subset}}
        return await exchange().ask(metadata=hint)

    for address in addresses:
        assert destination(await ask([address])) == address
        assert destination(await ask([f"10.0.0.1:80, {address}"])) == address
    assert destination(await ask(["127.0.0.1"])) in addresses
    refusal = (await ask([])).immediate_response
    assert refusal.status.code == 503
    assert refusal.body.startswith(b"inference error: ServiceUnavailable - ")
    assert set_headers(refusal.headers) == {
        "x-llm-d-request-dropped-reason": "rejected-no-endpoints"
    }


async def test_load_moves_to_the_fallback_that_served(dock, picker):
    exchange, addresses = await picker(replace(PLAIN, emit_scores=True), config_text=TWO_PICKS)
    stream = exchange()
    answer = await stream.ask()
    scores = answer.dynamic_metadata["envoy.lb"][f"{DESTINATION}-scores"]
    assert dict(scores) == dict.fromkeys(addresses, 1)
    first, fallback = destination(answer).split(",")
    await stream.echoed("request")
    served = {"envoy.lb": {f"{DESTINATION}-served": fallback}}
    await stream.headers("response", {":status": "200"}, metadata=served)
    mutation = (await stream.call.read()).response_headers.response.header_mutation
    assert set_headers(mutation) == {"x-conformance-test-served-endpoint": fallback}
    pool = dock.router.service.pool
    assert (pool.find(first).in_flight, pool.find(fallback).in_flight) == (0, 1)


async def test_bad_large_and_stalled_requests_are_refused(picker):
    exchange, _ = await picker(limits=RequestLimits(body_bytes=100, client_seconds=1))
    assert (await exchange().ask(b"{")).immediate_response.status.code == 400
    assert (await exchange().ask(b" " * 101)).immediate_response.status.code == 413
    stream = exchange()
    await stream.headers("request", {":path": CHAT})
    assert (await stream.call.read()).immediate_response.status.code == 408


async def test_a_servers_controls_are_refused_under_any_prefix(picker):
    exchange, addresses = await picker(allowed_paths=("/wake_up",))
    for path in ("/sleep?level=2", "/team/%73leep", "/v1/load_lora_adapter", "/update_weights/"):
        answer = await exchange().ask(headers={":path": path})
        assert answer.immediate_response.status.code == 404
    for path in ("/team/v1/completions", "/wake_up", "/"):
        assert destination(await exchange().ask(headers={":path": path})) in addresses


async def test_all_streams_together_can_have_only_so_much_held(dock, picker, marked_bodies):
    exchange, _ = await picker(limits=RequestLimits(body_bytes=10_000, held_bytes=0))
    service, body = dock.router.service, json.dumps(chat(MARK + "x" * 9000)).encode()
    room, streams = service.room, [exchange() for _ in range(4)]
    for count, stream in enumerate(streams, 1):
        await stream.headers("request", {":path": CHAT})
        await stream.body("request", body, end=False)
        await eventually(lambda count=count: len(service.arriving) == count)
    assert destination(await exchange().ask(body))
    assert (await streams[0].call.read()).immediate_response.status.code == 503
    for stream in streams[1:]:
        await stream.body("request", b"")
        assert destination(await stream.call.read())
    await eventually(lambda: service.room == room and not marked_bodies())
    assert len(dock.dispatcher.in_flight) == 4


async def test_a_silent_server_is_given_up_on(dock, picker):
    stream = (await picker(limits=RequestLimits(server_seconds=0.1)))[0]()
    await stream.ask()
    await stream.echoed("request")
    assert (await stream.call.read()).immediate_response.status.code == 504
    await dock.settled()


async def test_a_gateway_that_stops_reading_is_dropped(dock, picker):
    stream = (await picker(limits=RequestLimits(client_seconds=1)))[0]()
    await stream.ask()
    await stream.headers("response", {":status": "200"})

    async def flood():
        for _ in range(200):
            await stream.body("response", b"x" * 2**20, end=False)

    flooding = asyncio.create_task(flood())
    await dock.settled()
    await cancel_all([flooding])


@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "BUFFERED"])
async def test_a_keys_salt_reaches_the_server(dock, picker, mode):
    stream = (await picker())[0]()
    for server in dock.router.service.pool.servers:
        server.engine = "vllm"
    await stream.ask(headers={"authorization": "k"}, protocol_config={"request_body_mode": mode})
    changed = (await stream.call.read()).request_body.response.body_mutation
    assert json.loads(changed.body or changed.streamed_response.body)["cache_salt"]


@pytest.mark.parametrize("config", ["", "plugins: [{type: prefill-filter}]"])
async def test_a_request_is_freed_as_its_stream_ends(picker, marked_bodies, config):
    exchange, _ = await picker(config_text=config)
    for body in (chat(MARK), [MARK]):
        stream = exchange()
        await stream.ask(json.dumps(body).encode())
        stream.call.cancel()
    await eventually(lambda: not marked_bodies(), timeout=10)


async def test_every_ending_releases_the_endpoint(dock, picker):
    config = "featureGates: [flowControl]\nsaturationDetector: {queueDepthThreshold: 1}"
    exchange, _ = await picker(config_text=config)
    closed, cancelled, queued = exchange(), exchange(), exchange()
    await closed.ask()
    await cancelled.ask()
    waiting = asyncio.create_task(queued.ask())
    await eventually(lambda: dock.dispatcher.queue)
    waiting.cancel()
    queued.call.cancel()
    await eventually(lambda: not dock.dispatcher.queue)
    await closed.call.done_writing()
    cancelled.call.cancel()
    await dock.settled()


async def test_a_draining_picker_is_alive_but_not_ready_and_then_says_why_it_ends(dock, picker):
    exchange, _ = await picker(drain_seconds=1)
    stream = exchange()
    await stream.ask()
    await stream.echoed("request")
    async with grpc.aio.insecure_channel(str(dock.router.health)) as channel:
        health, serving = (
            health_pb2_grpc.HealthStub(channel),
            health_pb2.HealthCheckResponse.SERVING,
        )
        watch = health.Watch(health_pb2.HealthCheckRequest(service="readiness"))
        assert (await watch.read()).status == serving
        stopping = asyncio.create_task(dock.router_lifetime.stop())
        assert (await watch.read()).status != serving
        alive = await health.Check(health_pb2.HealthCheckRequest(service="liveness"))
        assert alive.status == serving
    assert (await stream.call.read()).immediate_response.status.code == 503
    assert await stopping == []


def write_certificate(folder):
    pem = self_signed_pem()
    at = pem.index(b"-----BEGIN PRIVATE")
    (folder / "tls.crt").write_bytes(pem[:at])
    (folder / "tls.key").write_bytes(pem[at:])
    return grpc.ssl_channel_credentials(pem[:at])


async def test_tls_is_on_by_default_and_follows_a_renewed_certificate(dock, picker, tmp_path):
    exchange, _ = await picker(Grpc(ANY_PORT, ANY_PORT))
    with pytest.raises((grpc.RpcError, asyncio.InvalidStateError)):
        await exchange().ask()
    write_certificate(tmp_path)
    await picker(Grpc(ANY_PORT, ANY_PORT, cert_path=tmp_path, cert_reload=True))
    async with grpc.aio.secure_channel(
        str(dock.router.ext_proc), write_certificate(tmp_path)
    ) as tls:
        assert destination(await Exchange(tls).ask())
    (tmp_path / "tls.key").write_text("nonsense")
    with pytest.raises(InputError, match="cannot use"):
        await picker(Grpc(ANY_PORT, ANY_PORT, cert_path=tmp_path))
