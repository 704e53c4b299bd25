"""KV events over ZeroMQ, and the call for true tokens."""

import json

import msgspec
import pytest
import zmq
import zmq.asyncio

from moorage.sandbox.control_plane import free_port
from tests.support.router import chat, reply
from tests.support.sandbox import eventually


@pytest.fixture
def sockets():
    context = zmq.asyncio.Context()
    yield context.socket
    context.destroy(linger=0)


def block(number):
    """The message that stores the tokens 2n and 2n + 1, after those before them."""
    event = ["BlockStored", [number + 1], number or None, [2 * number, 2 * number + 1], 2]
    return [number.to_bytes(8), msgspec.msgpack.encode([0, [event]])]


async def route(dock, servers, events, renderer=None):
    plugins = [{"type": "precise-prefix-cache-scorer", "parameters": {"kvEventsConfig": events}}]
    if renderer:
        tokens = {
            "modelName": "base",
            "vllm": {"url": f"http://{renderer.address}", "timeout": "1m"},
        }
        plugins.append({"type": "token-producer", "parameters": tokens})
    await dock.route(*servers, config_text=json.dumps({"plugins": plugins}))
    holder = dock.router.service.pool.servers[-1]
    return holder, lambda: dock.dispatcher.policy.prefixes.size(holder)


@pytest.mark.parametrize(("we_listen", "count"), [(True, 2), (True, 1), (False, 1)])
async def test_events_and_true_tokens_lead_to_the_server_with_the_prefix(
    dock, sockets, we_listen, count
):
    renderer = await dock.scripted(reply(b'{"token_ids": [0, 1, 2]}'))
    servers, port = [await dock.scripted() for _ in range(count)], free_port()
    address = f"tcp://127.0.0.1:{port}"
    events = {"zmqEndpoint": address} if we_listen else {"podDiscoveryConfig": {"socketPort": port}}
    holder, size = await route(dock, servers, events, renderer)
    topic = f"kv@{holder.address}@base".encode() if count > 1 else b""  # vLLM's default
    socket = sockets(zmq.PUB)
    (socket.connect if we_listen else socket.bind)(address)

    async def indexed():
        await socket.send_multipart([b"kv@malformed"])
        await socket.send_multipart([topic, *block(0)])
        return size()

    await eventually(indexed)
    await dock.post(chat(stream=True))
    assert dock.dispatcher.explain()[0]["decision"]["cached_tokens"][holder.name] == 2
    assert len(servers[-1].seen) == 1
    assert json.loads(renderer.seen[0].body) == chat(model="base")
    renderer.kill()
    assert (await dock.post()).status == 200


async def test_what_was_missed_is_replayed_at_the_start_and_after_a_gap(dock, sockets):
    live, past, starts = sockets(zmq.XPUB), sockets(zmq.ROUTER), []
    ports = {
        "socketPort": live.bind_to_random_port("tcp://127.0.0.1"),
        "replaySocketPort": past.bind_to_random_port("tcp://127.0.0.1"),
    }

    async def replay(stop):
        caller, _, start = await past.recv_multipart()
        starts.append(int.from_bytes(start))
        for frames in (*map(block, range(starts[-1], stop)), [b"\xff" * 8, b""]):
            await past.send_multipart([caller, b"", b"", *frames])

    _, size = await route(dock, [await dock.scripted()], {"podDiscoveryConfig": ports})
    await replay(3)
    await live.recv()  # the subscription
    for number in (2, 3, 6):  # one that was replayed, the next, and one after a gap
        await live.send_multipart([b"", *block(number)])
    await replay(7)
    await eventually(lambda: size() == 7)
    await live.send_multipart([b"", *block(1)])  # a restart, whose first message is lost
    await replay(2)
    await eventually(lambda: size() == 2)
    assert starts == [0, 4, 0]


@pytest.mark.parametrize("api", ["chat/completions", "completions", "messages", "responses"])
async def test_the_call_for_tokens_carries_the_clients_key(dock, api):
    renderer = await dock.scripted(reply(b'{"token_ids": [0, 1, 2]}'))
    await route(dock, [await dock.scripted()], {"discoverPods": False}, renderer)
    await dock.post(path=f"/v1/{api}", headers={"authorization": "Bearer k"})
    ((line, headers, _),) = renderer.seen
    assert (line, headers["authorization"]) == (f"POST /v1/{api}/render HTTP/1.1", "Bearer k")
    assert dock.dispatcher.explain()[0]["prompt_tokens"] == 3


async def test_a_server_that_will_not_render_is_asked_to_tokenize(dock):
    async def default_vllm(reader, writer):
        renders = "render" in renderer.seen[-1].line
        writer.write(reply(status=403) if renders else reply(b'{"tokens": [0, 1, 2]}'))

    renderer = await dock.scripted(default_vllm)
    await route(dock, [await dock.scripted()], {"discoverPods": False}, renderer)
    await dock.post()
    await dock.post()
    paths = [each.line.split()[1] for each in renderer.seen]
    assert paths == ["/v1/chat/completions/render", "/tokenize", "/tokenize"]
    assert [each["prompt_tokens"] for each in dock.dispatcher.explain()] == [3, 3]
