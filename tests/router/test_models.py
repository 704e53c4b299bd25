"""A request goes only to a server that has its model."""

import io
import json

import aiohttp
import pytest

from moorage.routing.models import read_model_list
from tests.support.router import chat, listing, reply
from tests.support.sandbox import eventually

LORA = reply(b"vllm:num_requests_waiting 0\n# TYPE vllm:lora_requests_info gauge\n")


async def serving(dock, *names, **adapters):
    server = await dock.scripted()
    server.models = listing(*names, **adapters)
    return server


async def reached(dock, servers, model, count=40, **more):
    """The places in `servers` of those that requests for the model reach."""
    for server in servers:
        server.seen.clear()
    for number in range(count):
        assert (await dock.post(chat(f"{number}.", model=model), **more)).status == 200
    return [place for place, server in enumerate(servers) if server.seen]


async def test_each_model_and_adapter_goes_to_its_servers_from_the_first_request(dock):
    servers = [
        await serving(dock, "a"),
        await serving(dock, "b"),
        await serving(dock, "a", sql="a"),
    ]
    await dock.route(*servers, preset="random")
    assert await reached(dock, servers, "b") == [1]
    assert await reached(dock, servers, "a") == [0, 2]
    assert await reached(dock, servers, "sql") == await reached(dock, servers, "a:sql") == [2]
    assert await reached(dock, servers, "b", path="/v1/rerank") == [1]
    for _ in range(9):
        form = aiohttp.FormData({"file": io.BytesIO(b"sound"), "model": "b"})
        await dock.request("POST", "/v1/audio/transcriptions", data=form)
    assert [len(each.seen) for each in servers] == [0, 49, 0]


@pytest.mark.parametrize("config", ["", "featureGates: [flowControl]"])
async def test_an_unknown_model_gets_404_until_a_server_loads_it(dock, config):
    server = await serving(dock, "a")
    await dock.route(server, config_text=config)
    answer = await dock.post(chat(model="new"))
    assert (answer.status, server.seen) == (404, [])
    assert "no server has the model 'new'" in json.loads(answer.body)["error"]["message"]
    server.models = listing("a", new="a")

    async def served():
        return (await dock.post(chat(model="new"))).status == 200

    await eventually(served)


async def test_it_is_the_rewritten_model_that_counts(dock):
    servers = [await serving(dock, "a"), await serving(dock, "b")]
    await dock.route(*servers, preset="random")
    assert await reached(dock, servers, "a", headers={"x-llm-d-model-name-rewrite": "b"}) == [1]


async def test_a_server_with_no_list_may_have_any_model_until_it_says_otherwise(dock):
    servers = [await serving(dock, "a"), await dock.scripted()]
    await dock.route(*servers, preset="random")
    assert await reached(dock, servers, "a") == [0, 1]
    servers[1].script = reply(status=404)
    await reached(dock, servers, "a")
    assert len(servers[1].seen) == 1
    servers[1].script = reply()
    assert await reached(dock, servers, "other") == [1]


async def test_an_adapter_loaded_on_demand_may_go_to_any_server_of_its_base_model(dock):
    servers = [await serving(dock, name) for name in "aaab"]
    for server in servers[:2]:
        server.metrics = LORA
    router = await dock.route(*servers, preset="random")
    assert await reached(dock, servers, "sql") == [0, 1]
    servers[0].models, servers[3].metrics = listing("a", sql="a"), LORA
    first, *_, last = router.service.pool.servers
    first.restarted()  # so that its list is read now
    await eventually(lambda: first.lists("sql") and last.takes_adapters)
    assert await reached(dock, servers, "sql") == [0, 1]


async def test_servers_that_want_a_key_are_asked_with_the_clients(dock):
    servers, key = [await dock.scripted() for _ in "ab"], {"authorization": "Bearer k"}
    for server, name in zip(servers, "ab", strict=True):
        server.models = lambda asked, name=name: (
            listing(name) if key.items() <= asked.headers.items() else reply(status=401)
        )
    await dock.route(*servers, preset="random")
    assert await reached(dock, servers, "b", headers=key) == [1]
    assert (await dock.request("GET", "/v1/models")).status == 401


async def test_lists_are_merged_from_the_servers_that_answer(dock):
    servers = [await serving(dock, *"ab"), await serving(dock, *"bc"), await dock.scripted()]
    servers[2].models = reply(b"<html>")
    await dock.route(*servers)
    assert [each["id"] for each in (await dock.get_json("/v1/models"))["data"]] == list("abc")


@pytest.mark.parametrize(
    ("page", "names"),
    [
        (b'{"data": [{"id": "llama3:latest"}]}', ["llama3:latest", "llama3"]),
        (
            b'{"data": [{"id": "a.gguf", "aliases": ["a"], "parent": 5}, {"id": 7}]}',
            ["a.gguf", "a"],
        ),
        *((page, None) for page in (b"", b"{}", b'{"data": []}', b'{"data": [1]}', b"\xff")),
    ],
)
def test_the_names_in_a_list(page, names):
    found = read_model_list(page)
    assert (found and list(found)) == names
