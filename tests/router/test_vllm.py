"""The router before two servers of the official vLLM, which lack only the model's forward pass."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from moorage.sandbox.control_plane import free_port
from tests.support import routing_peers
from tests.support.router import chat
from tests.support.sandbox import eventually

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]
LAUNCHER = Path(routing_peers.__file__).with_name("vllm_launcher.py")
KEY = {"authorization": "Bearer one", "content-type": "application/json"}
# The router asks every server for a replay on one port, so each has an address of its own.
HOSTS = "127.0.0.2", "127.0.0.3"


def start(stack, folder, host, events, flags):
    port, hang, log = free_port(), folder / f"hang-{host}", folder / f"{host}.log"
    publishing = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": events.address,
        "topic": f"kv@{host}:{port}@m",
        "replay_endpoint": f"tcp://{host}:{events.replay_port}",
    }
    flags += (
        f" --served-model-name m --host {host} --port {port} --api-key one two --enforce-eager"
        " --block-size 16 --max-model-len 8192 --enable-prompt-tokens-details"
    )
    command = [routing_peers.vllm_python(), "-P", LAUNCHER, "serve", routing_peers.SMALL_MODEL]
    settings = {"HANG_WHILE": str(hang), "VLLM_PORT": str(free_port())}
    settings["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    process = subprocess.Popen(
        [*command, *flags.split(), "--kv-events-config", json.dumps(publishing)],
        env=os.environ | settings,
        stdout=stack.enter_context(log.open("w")),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    stack.callback(process.wait)
    stack.callback(stop, process)
    return SimpleNamespace(address=f"{host}:{port}", process=process, hang=hang, log=log)


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def is_healthy(server):
    assert server.process.poll() is None, server.log.read_text()[-4000:]
    with suppress(OSError), urllib.request.urlopen(f"http://{server.address}/health"):
        return True
    return False


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """The first server renders prompts. The second, like a default `vllm serve`, does not."""
    events = SimpleNamespace(address=f"tcp://127.0.0.1:{free_port()}", replay_port=free_port())
    folder = tmp_path_factory.mktemp("vllm")
    with ExitStack() as stack:
        servers = [
            start(stack, folder, host, events, flags)
            for host, flags in zip(HOSTS, ("--enable-scale-out", ""), strict=True)
        ]
        while not all(map(is_healthy, servers)):
            time.sleep(0.5)
        yield SimpleNamespace(servers=servers, events=events)


async def route_precisely(dock, vllm, renderer, *, replay=True):
    ports = {"replaySocketPort": vllm.events.replay_port} if replay else {}
    events = {"zmqEndpoint": vllm.events.address, "podDiscoveryConfig": ports}
    plugins = [
        {"type": "token-producer", "parameters": {"vllm": {"url": renderer, "timeout": "1m"}}},
        {
            "type": "precise-prefix-cache-producer",
            "parameters": {"kvEventsConfig": events},
        },
        {"type": "time-to-first-token-scorer"},
    ]
    await dock.route(*vllm.servers, config_text=json.dumps({"plugins": plugins}))


def about(topic, question="Hello."):
    return chat(f"You know all about {topic}. " * 60 + question, max_tokens=4)


def indexed(dock):
    return sum(map(dock.dispatcher.policy.prefixes.size, dock.router.service.pool.servers))


async def replayed(dock):
    """Wait until the index has had each server's events, and has stopped growing."""
    sizes = [0]

    def steady():
        sizes.append(indexed(dock))
        servers = dock.router.service.pool.servers
        return all(map(dock.dispatcher.policy.prefixes.size, servers)) and sizes[-1] == sizes[-2]

    await eventually(steady, pause=0.5)


async def ask(dock, body, path="/v1/chat/completions", headers=KEY):
    """The answer, the server that gave it, and the tokens that we expected it to have cached."""
    answer = await dock.post(body, path, headers=headers)
    assert answer.status == 200, answer.body
    decision = dock.dispatcher.explain()[-1]["decision"]
    server = decision["endpoint"]
    return json.loads(answer.body), server, decision["cached_tokens"].get(server, 0)


def cached(answer):
    return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@pytest.mark.parametrize("renderer", [0, 1])
async def test_precise_hits_survive_a_restart_of_the_router(dock, vllm, renderer):
    url = f"http://{vllm.servers[renderer].address}"
    topics = [f"harbour {renderer}{number}" for number in range(6)]
    # Placed in turn, so that neither a router's memory nor a prompt's home could find them.
    for number, topic in enumerate(topics):
        await dock.route(vllm.servers[number % 2])
        await ask(dock, about(topic))
        await dock.router_lifetime.stop()
    for question in ("Why?", "When?"):
        await route_precisely(dock, vllm, url)
        await replayed(dock)
        for number, topic in enumerate(topics):
            answer, server, expected = await ask(dock, about(topic, question))
            assert server == vllm.servers[number % 2].address
            assert expected == cached(answer) > 0.9 * answer["usage"]["prompt_tokens"]
        await dock.router_lifetime.stop()


async def test_with_no_replay_the_index_fills_behind_a_prefix_cached_before_it(dock, vllm):
    await dock.route(vllm.servers[0])
    await ask(dock, about("tides"))
    await dock.router_lifetime.stop()
    one = SimpleNamespace(servers=vllm.servers[:1], events=vllm.events)
    await route_precisely(dock, one, f"http://{vllm.servers[0].address}", replay=False)
    questions = (f"Question {number}? " * 30 for number in range(100))

    async def learnt():  # events are missed until the subscription stands
        return await ask(dock, about("tides", next(questions))) and indexed(dock)

    await eventually(learnt)
    answer, _, expected = await ask(dock, about("tides", "Well?"))
    assert expected == cached(answer) > 0


async def test_a_coding_agents_turns_hit_and_are_counted(dock, vllm):
    await route_precisely(dock, vllm, f"http://{vllm.servers[0].address}")

    def turn(stamp):
        texts = f"x-anthropic-billing-header: cch={stamp};", "Mind the moorings. " * 100
        return chat(max_tokens=4, system=[{"type": "text", "text": text} for text in texts])

    _, first, _ = await ask(dock, turn(0), "/v1/messages")
    stamps = iter(range(1, 100))

    async def hit():
        answer, server, expected = await ask(dock, turn(next(stamps)), "/v1/messages")
        return expected and (answer, server, expected)

    answer, server, expected = await eventually(hit)
    assert (server, answer["usage"]["cache_read_input_tokens"]) == (first, expected)


async def test_keys_models_and_controls_are_kept_apart(dock, vllm):
    await dock.route(*vllm.servers)
    other = KEY | {"authorization": "Bearer two"}
    hits = [cached((await ask(dock, about("knots"), headers=h))[0]) for h in (KEY, KEY, other)]
    assert hits[2] == 0 and hits[0] < hits[1]  # the first key may have the chat template cached
    unknown = await dock.post(chat(model="n"), headers=KEY)
    assert unknown.status == 404 and b"no server has" in unknown.body
    assert (await dock.post({"level": 1}, "/sleep", headers=KEY)).status == 404
    for _ in range(8):
        assert (await dock.post(headers=KEY | {"authorization": "Bearer no"})).status == 401
        assert (await dock.post(chat(max_tokens=10**6), headers=KEY)).status == 400
    assert not any(each["ejected"] for each in await dock.debug("endpoints"))


async def test_a_response_is_continued_where_it_is_stored(dock, vllm):
    await dock.route(*vllm.servers, preset="random")
    previous = openai.omit
    for turn in range(12):
        if turn == 6:
            await dock.router_lifetime.stop()
            await dock.route(*vllm.servers, preset="random")
        async with openai.AsyncOpenAI(base_url=f"{dock.url}/v1", api_key="one") as client:
            stream = await client.with_options(max_retries=0).responses.create(
                model="m",
                input="Go on.",
                max_output_tokens=4,
                previous_response_id=previous,
                stream=True,
            )
            *_, last = [event async for event in stream]
        previous = last.response.id
    assert last.response.usage.input_tokens > 11 * 4


async def test_a_conversation_leaves_an_engine_that_hangs_behind_a_healthy_server(dock, vllm):
    await dock.route(*vllm.servers)
    homes = [(await ask(dock, about(f"buoy {number}")))[1] for number in range(12)]
    assert len(set(homes)) == 2
    (hung,) = [each for each in vllm.servers if each.address == homes[0]]
    hung.hang.touch()
    try:
        assert (await ask(dock, about("buoy 0", "And then?")))[1] != hung.address
        assert is_healthy(hung)
        ejected = [each["address"] for each in await dock.debug("endpoints") if each["ejected"]]
        assert ejected == [hung.address]
    finally:
        hung.hang.unlink()
