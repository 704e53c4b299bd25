"""Routers joined by a real Valkey."""

import signal
from functools import partial

import pytest

from moorage.objects.errors import InputError
from moorage.sandbox.control_plane import free_port
from tests.support.router import chat, hang, raw_post, reply
from tests.support.routing_peers import valkey_server
from tests.support.sandbox import eventually


async def start_valkey(dock, port):
    flags = "--bind", "127.0.0.1", "--port", port, "--save", ""
    process = dock.process("valkey", await valkey_server(), *flags)
    await eventually(lambda: process.check() or "Ready to accept" in process.log())
    return process


def indexed(router):
    return sum(map(router.service.dispatcher.policy.prefixes.size, router.service.pool.servers))


async def test_prefixes_load_and_stored_responses_are_shared_and_outlast_a_router(dock):
    port = free_port()
    await start_valkey(dock, port)
    servers = [await dock.scripted(reply(b'{"id": "resp_1"}')) for _ in range(4)]
    other = await dock.route(*servers, state_url=f"redis://127.0.0.1:{port}")
    await dock.route(*servers, state_url=f"valkey://127.0.0.1:{port}", preset="random")
    await dock.post(chat("x" * 2556), "/v1/responses")
    (used,) = [each for each in servers if each.seen]
    await eventually(lambda: other.service.pool.keeper_of("resp_1"))
    assert other.service.pool.keeper_of("resp_1").address == used.address and indexed(other) == 10

    for server in servers:
        server.script = hang
    _, writer = await dock.connect(raw_post(chat("")))
    await eventually(lambda: sum(each.in_flight for each in other.service.pool.servers) == 1)
    writer.close()
    await eventually(lambda: not any(each.in_flight for each in other.service.pool.servers))

    late = await dock.route(*servers, state_url=f"redis://127.0.0.1:{port}")
    await eventually(lambda: indexed(late) >= 10)
    used.script = reply()
    await dock.post(chat("x" * 2556))
    assert dock.dispatcher.explain()[0]["decision"]["endpoint"] == used.address


async def test_no_request_waits_for_it_and_sharing_resumes_when_it_returns(dock, caplog):
    port, server = free_port(), await dock.scripted()
    url = f"redis://default:hunter2@127.0.0.1:{port}"
    other = await dock.route(server, state_url=url)
    await dock.route(server, state_url=url)

    async def shared(before):
        await dock.post(chat(str(len(server.seen))))
        return indexed(other) > before

    assert (await dock.post()).status == 200
    await eventually(lambda: "routing alone" in caplog.text)
    valkey = await start_valkey(dock, port)
    await eventually(partial(shared, 0))
    caplog.clear()
    valkey.send_signal(signal.SIGSTOP)
    assert [(await dock.post()).status for _ in range(50)] == [200] * 50
    await valkey.kill()
    await eventually(lambda: "routing alone" in caplog.text)
    await start_valkey(dock, port)
    await eventually(partial(shared, indexed(other)))
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "redis://u:hunter2@127.0.0.1:x", "redis://127.0.0.1?a=b"]
)
async def test_a_wrong_url_is_refused_without_showing_it(dock, url):
    with pytest.raises(InputError, match=r"^--state is not a Redis URL; write one like [^@]*$"):
        await dock.route(await dock.scripted(), state_url=url)
