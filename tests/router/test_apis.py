"""The Responses and Messages APIs, and which requests are safe to send twice."""

import json

import pytest

from tests.support.router import STREAM_HEAD, chat, chunk, reply

RESPONSES = "/v1/responses"


async def keeper(dock):
    """A server that knows only the responses that it made."""
    made = set()

    async def script(reader, writer):
        line, _, body = server.seen[-1]
        asked = json.loads(body or "{}")
        named = asked.get("previous_response_id") or line.split()[1].partition(f"{RESPONSES}/")[2]
        if named and named not in made:
            writer.write(reply(status=404))
            return
        made.add(name := f"resp_{server.port}_{len(made)}")
        answer = json.dumps({"id": name, "port": server.port}).encode()
        writer.write(reply(answer))

    server = await dock.scripted(script)
    return server


async def test_a_next_turn_goes_to_the_server_that_keeps_the_last_even_after_a_restart(dock):
    servers = [await keeper(dock) for _ in range(6)]
    await dock.route(*servers, preset="random")
    first = last = json.loads((await dock.post({"model": "m", "input": "0"}, RESPONSES)).body)
    for turn in range(1, 21):
        if turn == 11:
            assert sum(len(each.seen) for each in servers) == 11
            await dock.route(*servers, preset="random")
        asked = {"model": "m", "input": str(turn), "previous_response_id": last["id"]}
        last = json.loads((await dock.post(asked, RESPONSES)).body)
        assert last["port"] == first["port"]
    assert (await dock.get_json(f"{RESPONSES}/{first['id']}"))["port"] == first["port"]
    for _ in range(5):
        assert (await dock.request("GET", f"{RESPONSES}/resp_none")).status == 404
    assert not any(each.health.doubts for each in dock.router.service.pool.servers)


@pytest.mark.parametrize(
    ("path", "opening", "token"),
    [
        (
            RESPONSES,
            b'event: response.created\ndata: {"error":null}',
            b"event: response.output_text.delta",
        ),
        ("/v1/messages", b"event: message_start\ndata: {}", b"event: content_block_delta"),
        ("/v1/completions", b": keep-alive", b"data: {}"),
    ],
)
async def test_a_streams_opening_is_passed_on_but_is_not_its_first_token(
    dock, path, opening, token
):
    writers = []

    async def script(reader, writer):
        writers.append(writer)
        writer.write(STREAM_HEAD + chunk(opening + b"\n\n"))

    (server,) = (await dock.route(await dock.scripted(script))).service.pool.servers
    async with dock.session.post(dock.url + path, json=chat("x" * 396)) as answer:
        await answer.content.readuntil(b"\n\n")
        assert server.in_flight_tokens == 100
        writers[0].write(chunk(token + b"\n\n"))
        await answer.content.readuntil(b"\n\n")
        assert server.in_flight_tokens == 0


@pytest.mark.parametrize(
    ("path", "fields", "status", "sends"),
    [
        ("/v1/batches", {}, 504, 1),
        ("/v1/batches", {}, 429, 2),
        ("/v1/files", {}, 500, 1),
        (RESPONSES, {}, 504, 1),
        (RESPONSES, {}, 503, 2),
        (RESPONSES, {"store": False}, 504, 2),
        (RESPONSES, {"store": False, "tools": [{"type": "mcp"}]}, 503, 1),
        (RESPONSES, {"background": True}, 503, 1),
        ("/v1/embeddings", {}, 504, 2),
        ("/v1/completions", {}, 400, 1),
        ("/other", {}, 502, 1),
    ],
)
async def test_only_what_is_safe_to_repeat_is_sent_again(dock, path, fields, status, sends):
    servers = [await dock.scripted(reply(status=status)) for _ in "ab"]
    await dock.route(*servers, allowed_paths=("/other",))
    assert (await dock.post(chat(**fields), path)).status == status
    assert sum(len(each.seen) for each in servers) == sends


async def test_nor_is_it_when_a_used_connection_closes(dock):
    server = await dock.scripted()
    await dock.route(server)
    await dock.post()

    async def hang_up(reader, writer):
        writer.close()

    server.script = hang_up
    assert (await dock.post({}, "/v1/batches")).status == 502 and len(server.seen) == 2


async def test_a_coding_agents_changing_preamble_moves_no_turn(dock):
    servers, messages = [await dock.scripted() for _ in range(4)], []
    await dock.route(*servers)
    for turn in range(12):
        messages.append({"role": "user", "content": f"step {turn} " * 200})
        texts = f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn:05x};", "rules. " * 4000
        system = [{"type": "text", "text": each} for each in texts]
        await dock.post({"model": "m", "system": system, "messages": messages}, "/v1/messages")
    assert sorted(len(each.seen) for each in servers) == [0, 0, 0, 12]
