"""Model servers that fail, clients that leave, and a router that stops."""

import asyncio
import json
import signal
from itertools import count, takewhile

import aiohttp
import pytest

from moorage.router.options import RequestLimits
from tests.support.router import MARK, STREAM_HEAD, chat, chunk, hang, raw_post, read_message, reply
from tests.support.sandbox import eventually

ONE_AT_A_TIME = """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, name: full, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: full}, enableEviction: true}
"""


def then_close(data):
    async def script(reader, writer):
        writer.write(data)
        writer.close()

    return script


@pytest.mark.parametrize(
    "script",
    [
        *(then_close(b""), then_close(STREAM_HEAD), b"nonsense\r\n\r\n", reply(status=503)),
        b"HTTP/1.1 099 C\r\n\r\nHTTP/1.1 200 OK\r\n\r\n",
        reply(status=429),
    ],
    ids=["closes", "closes after the head", "garbles", "503", "no such status", "429"],
)
async def test_a_failure_before_the_first_byte_is_retried_and_the_server_ejected(dock, script):
    bad, good = await dock.scripted(script), await dock.scripted(reply(b"good"))
    health = (await dock.route(bad, good, preset="random")).service.pool.servers[0].health
    for number in takewhile(lambda _: not health.ejected_until, count()):
        assert (await dock.post(chat(f"{number}."))).body == b"good"
    assert len({each.body for each in bad.seen}) == 3
    await dock.settled()


async def test_a_request_that_breaks_servers_is_sent_to_three_at_most(dock):
    servers = [await dock.scripted(reply(b"theirs", 500)) for _ in range(5)]
    await dock.route(*servers)
    answer = await dock.post()
    assert (answer.status, answer.body) == (500, b"theirs")
    assert sorted(len(each.seen) for each in servers) == [0, 0, 1, 1, 1]
    await dock.settled()


async def test_a_request_that_kills_servers_over_pooled_connections_kills_three_at_most(dock):
    servers = [await dock.scripted() for _ in range(6)]
    await dock.route(*servers, preset="random")
    while not all(each.seen for each in servers):
        await dock.post()
    for server in servers:

        async def die(reader, writer, server=server):
            server.kill()

        server.script = die
    assert (await dock.post()).status == 502
    assert sum(each.server.is_serving() for each in servers) == 3


@pytest.mark.parametrize(
    ("body", "script"), [(chat(MARK), reply()), ([MARK], reply()), (chat(MARK), b"nonsense")]
)
async def test_a_request_is_freed_as_it_ends_though_its_connection_stays_open(
    dock, marked_bodies, body, script
):
    await dock.route(await dock.scripted(script))
    reader, _ = await dock.connect(raw_post(body))
    await read_message(reader)
    await eventually(lambda: not marked_bodies(), timeout=10)


async def test_any_number_of_dead_servers_is_passed_over_and_one_that_returns_is_used(dock):
    servers = [await dock.scripted() for _ in range(8)]
    await dock.route(*servers)
    await eventually(lambda: all(each.introduced for each in dock.router.service.pool.servers))
    for server in servers[1:]:
        server.kill()
    assert (await dock.post()).status == 200
    servers[0].kill()
    answer = await dock.post()
    assert (answer.status, json.loads(answer.body)["error"]["type"]) == (502, "server_error")
    await dock.scripted(port=servers[3].port)
    await eventually(lambda: not dock.router.service.pool.servers[3].health.unreachable)
    assert (await dock.post()).status == 200
    await dock.settled()


async def test_an_idle_connection_that_the_server_closed_is_no_failure(dock):
    used = set()

    async def once(reader, writer):
        writer.close() if writer in used else writer.write(reply())
        used.add(writer)

    await dock.route(await dock.scripted(once))
    assert [(await dock.post()).status for _ in range(5)] == [200] * 5


async def test_a_reply_that_has_begun_is_cut_short_and_never_repeated(dock):
    servers = [await dock.scripted(then_close(STREAM_HEAD + chunk(b"data: 1\n\n"))) for _ in "ab"]
    await dock.route(*servers)
    with pytest.raises(aiohttp.ClientError):
        await dock.post()
    assert sum(len(each.seen) for each in servers) == 1
    await dock.settled()


async def test_a_silent_server_times_out(dock):
    await dock.route(await dock.scripted(hang), limits=RequestLimits(server_seconds=0.1))
    assert (await dock.post()).status == 504
    await dock.settled()


async def test_but_only_after_others_have_been_tried(dock):
    silent, good = await dock.scripted(hang), await dock.scripted()
    await dock.route(silent, good, preset="random", limits=RequestLimits(server_seconds=0.5))
    for number in takewhile(lambda _: not silent.seen, count()):
        assert (await dock.post(chat(f"{number}."))).status == 200


async def test_a_frozen_server_loses_its_requests_to_another_and_is_used_when_it_thaws(dock):
    frozen, url = await dock.command("--pretend", 1, "--listen", "127.0.0.1:0")
    other = await dock.pretend(names=["pretend"])
    router = await dock.route(endpoints=(url, other.address), preset="random")
    health, numbers = router.service.pool.servers[0].health, count()

    async def wave():
        asked = [chat(f"{next(numbers)}.", model="pretend", stream=True) for _ in range(16)]
        assert {each.status for each in await asyncio.gather(*map(dock.post, asked))} == {200}

    await wave()
    frozen.send_signal(signal.SIGSTOP)
    while not health.ejected_until:
        await wave()
    thawed = health.answered_at
    frozen.send_signal(signal.SIGCONT)
    while health.answered_at == thawed:
        await wave()
    await dock.settled()


@pytest.mark.parametrize("first", [b"", STREAM_HEAD + chunk(b"data: 1\n\n")], ids=["early", "late"])
async def test_the_server_is_hung_up_on_when_the_client_leaves(dock, first):
    hung_up = asyncio.Event()

    async def script(reader, writer):
        writer.write(first)
        try:
            await reader.read()
        finally:
            hung_up.set()

    server = await dock.scripted(script)
    await dock.route(server, config_text=ONE_AT_A_TIME)
    _, running = await dock.connect(raw_post())
    await eventually(lambda: server.seen)
    _, queued = await dock.connect(raw_post())
    await eventually(lambda: dock.dispatcher.queue)
    queued.close()
    await eventually(lambda: not dock.dispatcher.queue)
    running.close()
    await hung_up.wait()
    await dock.settled()
    assert len(server.seen) == 1


async def test_a_sheddable_request_is_evicted_for_a_waiting_one(dock, tmp_path):
    objects = tmp_path / "objects.yaml"
    objects.write_text("{kind: InferenceObjective, metadata: {name: low}, spec: {priority: -1}}")
    server = await dock.scripted(hang)
    await dock.route(server, config_text=ONE_AT_A_TIME, objects_file=objects)
    low = asyncio.create_task(dock.post(headers={"x-llm-d-inference-objective": "low"}))
    await eventually(lambda: server.seen)
    server.script = reply()
    assert (await dock.post()).status == 200
    answer = await low
    assert (answer.status, answer.headers["x-llm-d-request-dropped-reason"]) == (429, "evicted")
    await dock.settled()


async def test_killing_a_server_under_load_loses_only_replies_that_had_begun(dock):
    doomed, url = await dock.command("--pretend", 1, "--listen", "127.0.0.1:0")
    router = await dock.route(
        endpoints=(url, (await dock.pretend(names=["pretend"])).address), preset="random"
    )
    victim, outcomes = router.service.pool.servers[0], []

    async def client(number):
        while len(outcomes) < 200 or doomed.exit_code is None:
            asked = chat(
                f"{number} {len(outcomes)}", stream=number % 2 == 0, max_tokens=8, model="pretend"
            )
            async with dock.session.post(f"{dock.url}/v1/completions", json=asked) as answer:
                assert answer.status == 200
                try:
                    whole = b"pretend" in await answer.read()
                except aiohttp.ClientError:
                    whole = False
                assert whole or asked["stream"]
                outcomes.append(whole)

    async def kill():
        await eventually(lambda: len(outcomes) > 50)
        doomed.send_signal(signal.SIGSTOP)  # so that requests gather there
        await eventually(lambda: victim.in_flight == 20)
        doomed.send_signal(signal.SIGKILL)

    await asyncio.gather(kill(), *map(client, range(20)))
    assert outcomes.count(False) <= 10 and dock.dispatcher.tally.retries > 0
    await dock.settled()


async def test_sigterm_lets_requests_finish_and_then_closes_plugins(dock, tmp_path):
    plugin, release = tmp_path / "policy.py", asyncio.Event()
    plugin.write_text(
        "from moorage.routing.plugin import RequestPlugin\n"
        "class Noisy(RequestPlugin):\n"
        "    def post_response(self, *args): print('<ended>', flush=True)\n"
        "    async def close(self): print('<closed>', flush=True)\n"
    )

    async def slow(reader, writer):
        await release.wait()
        writer.write(reply(b"done"))

    server = await dock.scripted(slow)
    flags = "--endpoint", server.address, "--listen", "127.0.0.1:0", "--plugin", plugin
    process, dock.url = await dock.command(*flags)
    running = asyncio.create_task(dock.post())
    await eventually(lambda: server.seen)
    process.send_signal(signal.SIGTERM)

    async def refuses_newcomers():
        try:
            await dock.request("GET", "/healthz")
        except aiohttp.ClientError:
            return True

    await eventually(refuses_newcomers)
    release.set()
    assert (await running).body == b"done"
    assert await process.wait() == 0
    assert "<ended>\n<closed>" in process.log() and "Traceback" not in process.log()


async def test_what_outlasts_the_drain_is_told_why(dock):
    server = await dock.scripted(hang)
    await dock.route(server, config_text=ONE_AT_A_TIME, drain_seconds=0.05)
    readers = [(await dock.connect(raw_post()))[0] for _ in range(2)]
    await eventually(lambda: server.seen and dock.dispatcher.queue)
    assert await dock.router_lifetime.stop() == []
    for reader in readers:
        answer = await read_message(reader)
        assert answer.headers["x-llm-d-request-dropped-reason"] == "rejected-shutting-down"
    await dock.settled()
