"""The router beside a real Envoy and real llama.cpp servers."""

import json

import aiohttp
import openai
import pytest

from moorage.router.options import Grpc
from moorage.sandbox.control_plane import free_port
from tests.support import routing_peers
from tests.support.router import ANY_PORT, chat
from tests.support.sandbox import eventually

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]
DESTINATION = "x-gateway-destination-endpoint"


def typed(name, **fields):
    return {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}


def socket_address(address):
    host, port = str(address).split(":")
    return {"socket_address": {"address": host, "port_value": int(port)}}


def cluster_of(name, *addresses, **fields):
    members = [{"endpoint": {"address": socket_address(each)}} for each in addresses]
    assignment = {"cluster_name": name, "endpoints": [{"lb_endpoints": members}]}
    return {"name": name, "load_assignment": assignment, **fields}


def balancing(name, **fields):
    config = typed(f"load_balancing_policies.{name}", **fields)
    return {"policies": [{"typed_extension_config": {"name": name, "typed_config": config}}]}


def envoy_config(listen, picker, servers, request_mode, response_mode):
    namespaces = {"untyped": ["envoy.lb"]}
    ext_proc = typed(
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        message_timeout="100s",
        metadata_options={"receiving_namespaces": namespaces, "forwarding_namespaces": namespaces},
        processing_mode={
            "request_body_mode": request_mode,
            "response_body_mode": response_mode,
            **dict.fromkeys(("request_trailer_mode", "response_trailer_mode"), "SEND"),
        },
    )
    route = {"cluster": "pool", "retry_policy": {"retry_on": "connect-failure", "num_retries": 2}}
    host = {"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": route}]}
    manager = typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="in",
        route_config={"virtual_hosts": [host]},
        http_filters=[
            {"name": "envoy.filters.http.ext_proc", "typed_config": ext_proc},
            {"name": "router", "typed_config": typed("filters.http.router.v3.Router")},
        ],
    )
    by_metadata = balancing(
        "override_host.v3.OverrideHost",
        override_host_sources=[{"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}],
        selected_host_key={"key": "envoy.lb", "path": [{"key": f"{DESTINATION}-served"}]},
        fallback_policy=balancing("round_robin.v3.RoundRobin"),
    )
    http = "upstreams.http.v3.HttpProtocolOptions"
    http2 = typed(http, explicit_http_config={"http2_protocol_options": {}})
    tls = typed(
        "transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context={"alpn_protocols": ["h2"]}
    )
    clusters = [
        cluster_of("pool", *servers, load_balancing_policy=by_metadata),
        cluster_of(
            "picker",
            picker,
            typed_extension_protocol_options={f"envoy.extensions.{http}": http2},
            transport_socket={"name": "tls", "typed_config": tls},
        ),
    ]
    chains = [{"filters": [{"name": "http", "typed_config": manager}]}]
    listener = {"address": socket_address(listen), "filter_chains": chains}
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}


async def wait_for_health(dock, process, address):
    async def healthy():
        process.check()
        try:
            async with dock.session.get(f"http://{address}/health") as answer:
                return answer.status == 200
        except aiohttp.ClientError:
            return False

    await eventually(healthy)


async def start_envoy(dock, servers, modes=("FULL_DUPLEX_STREAMED",) * 2, **options):
    program, listen = routing_peers.envoy(), f"127.0.0.1:{free_port()}"
    router = await dock.route(
        listen=None, grpc=Grpc(ANY_PORT, ANY_PORT), endpoints=servers, **options
    )
    config = json.dumps(envoy_config(listen, router.ext_proc, servers, *modes))
    flags = "--config-yaml", config, "--concurrency", 1, "--disable-hot-restart", "-l", "warn"
    await wait_for_health(dock, dock.process("envoy", program, *flags), listen)
    dock.url = f"http://{listen}"


@pytest.mark.parametrize(
    "modes", [("FULL_DUPLEX_STREAMED",) * 2, ("BUFFERED", "STREAMED"), ("BUFFERED", "NONE")]
)
async def test_envoy_sends_each_request_where_its_prefix_is(dock, modes):
    await start_envoy(dock, [(await dock.pretend()).address for _ in range(3)], modes)
    rewrite = {} if "NONE" in modes else {"x-llm-d-model-name-rewrite": "a-longer-name"}
    asked = chat("x" * 200_000, stream=True, stream_options={"include_usage": True})
    async with openai.AsyncOpenAI(base_url=f"{dock.url}/v1", api_key="k", max_retries=0) as client:
        for cached in (0, 49_984, 49_984, 49_984):
            stream = await client.chat.completions.create(**asked, extra_headers=rewrite)
            events = [each async for each in stream]
            assert events[-1].usage.prompt_tokens_details.cached_tokens == cached
            assert {each.model for each in events} == {"m"}
    assert json.loads((await dock.post(headers=rewrite)).body)["model"] == "m"
    answer = await dock.post(b"{")
    assert answer.status == 400 and answer.body.startswith(b"inference error: BadRequest")
    async with dock.session.post(
        f"{dock.url}/v1/completions", json=asked | {"max_tokens": 99_999}
    ) as left:
        await left.content.readline()
        left.close()
    await dock.settled()


async def test_envoy_falls_back_and_says_who_served(dock):
    dead, alive = f"127.0.0.1:{free_port()}", (await dock.pretend()).address
    config = """
    plugins:
    - {type: random-picker, parameters: {maxNumOfEndpoints: 2}}
    - {type: destination-endpoint-served-verifier}
    dataLayer: {injectDefaults: false}
    """
    await start_envoy(dock, [dead, alive], config_text=config)
    for _ in range(16):
        answer = await dock.post()
        assert (answer.status, answer.headers["x-conformance-test-served-endpoint"]) == (200, alive)
    assert dead in {each["decision"]["endpoint"] for each in dock.dispatcher.explain()}
    await dock.settled()


async def test_two_llama_servers_show_prefix_hits(dock, monkeypatch):
    program, model = await routing_peers.llama_server(), routing_peers.small_model()
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    ports = free_port(), free_port()
    for port in ports:
        flags = (
            f"-a smol --host 127.0.0.1 --port {port} --metrics --offline --no-ui -c 2048 -np 1 -t 1"
        )
        process = dock.process("llama", program, "-m", model, "-cram", 0, *flags.split())
        await wait_for_health(dock, process, f"127.0.0.1:{port}")
    await dock.route(endpoints=[f"http://127.0.0.1:{port}" for port in ports])

    async def ask(guide, question):
        system = {"role": "system", "content": f"You are guide {guide}. Be brief. " * 30}
        messages = [system, {"role": "user", "content": question}]
        usage = {"include_usage": True}
        stream = await client.chat.completions.create(
            model="smol",
            messages=messages,
            max_tokens=12,
            temperature=0,
            stream=True,
            stream_options=usage,
        )
        *events, last = [each async for each in stream]
        text = "".join(each.choices[0].delta.content or "" for each in events)
        return text, last.usage.prompt_tokens_details.cached_tokens / last.usage.prompt_tokens

    async with openai.AsyncOpenAI(base_url=f"{dock.url}/v1", api_key="k", max_retries=0) as client:
        # A new prompt's server follows from a hash of the ports, which differ from run to run.
        latest = {}
        for guide in range(30):
            assert (await ask(guide, "Hello."))[1] < 0.1
            latest[dock.dispatcher.explain()[-1]["decision"]["endpoint"]] = guide
            if len(latest) == 2:
                break
        first, second = latest.values()
        # Each server has one slot, so a request sent to the wrong one would miss.
        capitals = {"Italy": "Rome", "France": "Paris", "Spain": "Madrid"}
        for guide, (country, capital) in zip((second, first, first), capitals.items(), strict=True):
            text, hit_ratio = await ask(guide, f"What is the capital of {country}?")
            assert capital in text and hit_ratio > 0.9
    endpoints = await dock.debug("endpoints")
    assert not any(each["stale"] for each in endpoints)
