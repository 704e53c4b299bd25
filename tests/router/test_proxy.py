import asyncio
import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.router import (
    MARK,
    STREAM_HEAD,
    chat,
    chunk,
    hang,
    raw_post,
    read_message,
    reply,
)
from tests.support.sandbox import eventually


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_the_openai_client_streams_lists_models_and_understands_errors(dock):
    await dock.route(await dock.pretend(), await dock.pretend())
    async with openai.AsyncOpenAI(base_url=f"{dock.url}/v1", api_key="k", max_retries=0) as client:
        asked = chat("x" * 4000, max_tokens=3, stream=True, stream_options={"include_usage": True})
        for cached in (0, 960):
            events = [each async for each in await client.chat.completions.create(**asked)]
            assert "".join(e.choices[0].delta.content for e in events[:-1]) == "This reply comes"
            assert events[-1].usage.prompt_tokens_details.cached_tokens == cached
        whole = await client.completions.create(model="m", prompt="hi", max_tokens=2)
        assert whole.choices[0].text == "This reply"
        assert [model.id async for model in client.models.list()] == ["m", "a-longer-name"]
        with pytest.raises(openai.BadRequestError, match="no `model`"):
            await client.completions.create(model="", prompt="hi")
    await dock.settled()


async def test_the_body_passes_byte_for_byte_and_only_end_to_end_headers_pass(dock):
    server = await dock.scripted(reply(b"ok", 418, b"x-a: 1\r\nconnection: x-b\r\nx-b: 2\r\n"))
    await dock.route(server)
    body = b'{ "model" : "m",\n "future": [1.0, "\\u00e9"] }'
    headers = {"authorization": "Bearer k", "connection": "x-hop", "x-hop": "1", "te": "trailers"}
    headers |= {"x-llm-d-inference-objective": "o", "x-slo-ttft-ms": "5"}
    answer = await dock.post(body, "/v1/completions?api-version=1", headers=headers)
    (seen,) = server.seen
    assert (seen.line, seen.body) == ("POST /v1/completions?api-version=1 HTTP/1.1", body)
    assert seen.headers.keys() & headers.keys() == {"authorization"}
    assert (answer.status, answer.body, answer.headers["x-a"]) == (418, b"ok", "1")
    assert "x-b" not in answer.headers
    assert answer.headers["x-request-id"] == seen.headers["x-request-id"]


async def test_a_client_cannot_choose_the_destination(dock):
    ours, other = await dock.scripted(), await dock.scripted()
    await dock.route(ours)
    names = "x-gateway-destination-endpoint", "x-prefiller-host-port", "x-encoder-hosts-ports"
    headers = dict.fromkeys((*names, "host", "x-data-parallel-host-port"), other.address)
    assert (await dock.post(headers=headers)).status == 200
    reader, _ = await dock.connect(
        f"GET http://{other.address}/v1/models/m HTTP/1.1\r\n\r\n".encode()
    )
    await read_message(reader)
    assert other.seen == [] and ours.seen[1].line == "GET /v1/models/m HTTP/1.1"
    assert other.address not in ours.seen[0].headers.values()


async def test_each_event_is_passed_on_before_the_next_is_made(dock):
    got_first = asyncio.Event()

    async def two_events(reader, writer):
        writer.write(STREAM_HEAD + chunk(b"data: 1\n\n"))
        await got_first.wait()
        writer.write(chunk(b"data: 2\n\n") + b"0\r\nx-trailer: 1\r\n\r\n")

    await dock.route(await dock.scripted(two_events))
    async with dock.session.post(f"{dock.url}/v1/completions", json=chat()) as answer:
        assert await answer.content.readuntil(b"\n\n") == b"data: 1\n\n"
        got_first.set()
        assert await answer.read() == b"data: 2\n\n"


@pytest.mark.parametrize("size", [1, 7, 30, 10_000])
async def test_a_stream_is_whole_and_its_usage_read_however_it_is_cut(dock, size):
    # The second looks like a whole chunk, in the middle of one.
    events = [b'data: {"text":"word"}\n\n'] * 3 + [b"x" + chunk(b"data: 0123456789\n\n") + b"\n\n"]
    events += [b'data: {"usage":{"prompt_tokens":7}}\n\n', b"data: [DONE]\n\n"]
    reads = [chunk(each) for each in events] + [chunk(b"")]
    reads[3:4] = reads[3][:5], reads[3][5:-4], reads[3][-4:]
    reads[1:2] = [reads[1][at : at + size] for at in range(0, len(reads[1]), size)]
    await dock.route(await dock.scripted(STREAM_HEAD + reads[0]))
    async with dock.session.post(f"{dock.url}/v1/completions", json=chat()) as answer:
        (ticket,) = dock.dispatcher.in_flight
        connection = ticket.caller.connection
        for data in reads[1:]:
            connection.data_received(data)
        assert await answer.read() == b"".join(events)
    assert (ticket.tally.input_tokens.sum, ticket.reply.size) == (7, len(b"".join(events)))


async def test_a_body_is_freed_once_its_reply_has_begun(dock, marked_bodies):
    router = await dock.route(await dock.scripted(STREAM_HEAD + chunk(b"data: 1\n\n")))
    room = router.service.room
    reader, _ = await dock.connect(raw_post(chat(MARK)))
    await reader.readuntil(b"data: 1")
    assert dock.dispatcher.in_flight and not marked_bodies() and router.service.room == room


async def test_but_not_if_a_users_plugin_may_read_it_at_the_end(dock, tmp_path, capsys):
    plugin = tmp_path / "policy.py"
    plugin.write_text(
        "import moorage\n"
        "class Late(moorage.RequestPlugin):\n"
        "    def post_response(self, request, *_): print(request.prompt)\n"
    )
    await dock.route(await dock.pretend(), plugin_files=(plugin,))
    await dock.post(chat(stream=True))
    await dock.settled()
    assert "userhi" in capsys.readouterr().out


async def test_a_slow_client_holds_the_server_back(dock):
    sent = 0

    async def flood(reader, writer):
        nonlocal sent
        writer.write(STREAM_HEAD)
        while sent < 64:
            writer.write(chunk(b"x" * 2**20))
            await writer.drain()
            sent += 1
        writer.write(chunk(b""))

    server = await dock.scripted(flood)
    await dock.route(server)
    async with dock.session.post(f"{dock.url}/v1/completions", json=chat()) as answer:
        scrapes = server.scrapes  # as a measure of time: the next is up to a second away
        await eventually(lambda: server.scrapes > scrapes + 1)
        assert sent < 40
        assert len(await answer.read()) == 64 * 2**20


async def test_connections_are_reused_and_pipelined_requests_answered_in_order(dock):
    used = set()

    async def echo(reader, writer):
        used.add(writer)
        writer.write(reply(server.seen[-1].body))

    server = await dock.scripted(echo)
    await dock.route(server)
    bad = raw_post({"no": "model"})
    reader, _ = await dock.connect(raw_post(chat("1")) + bad * 1500 + raw_post(chat("2")))
    answers = [await read_message(reader) for _ in range(1502)]
    assert [json.loads(answers[i].body) for i in (0, -1)] == [chat("1"), chat("2")]
    assert {each.line for each in answers[1:-1]} == {"HTTP/1.1 400 Bad Request"}
    assert len(used) == 1


async def test_chunked_bodies_expectations_and_offers_to_upgrade(dock):
    server = await dock.scripted()
    await dock.route(server)
    head = b"POST /completions HTTP/1.1\r\ntransfer-encoding: Chunked\r\nexpect: 100-continue\r\n"
    reader, writer = await dock.connect(head + b"\r\n")
    assert (await read_message(reader)).line == "HTTP/1.1 100 Continue"
    writer.write(chunk(b'{"model":') + chunk(b'"m"}') + b"0\r\nauthorization: late\r\n\r\n")
    writer.write(raw_post(more=b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\n"))
    assert [(await read_message(reader)).line for _ in range(2)] == ["HTTP/1.1 200 OK"] * 2
    assert [json.loads(each.body) for each in server.seen] == [{"model": "m"}, chat()]
    assert all(
        each.headers.keys() == {"host", "x-request-id", "content-length"} for each in server.seen
    )


async def test_replies_without_a_length_and_clients_without_chunks(dock):
    async def until_close(reader, writer):
        writer.write(b"HTTP/1.1 103 Hint\r\nlink: x\r\n\r\nHTTP/1.0 200 OK\r\n\r\nwhole")
        writer.close()

    server = await dock.scripted(until_close)
    await dock.route(server)
    assert (await dock.post()).body == b"whole"
    reader, _ = await dock.connect(raw_post().replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert (await reader.read()).endswith(b"connection: close\r\n\r\nwhole")
    server.script = b"HTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\n"
    assert (await dock.request("HEAD", "/v1/models/m")).headers["content-length"] == "7"
    await dock.settled()


async def test_a_rewritten_model_is_named_as_the_client_named_it(dock, tmp_path):
    objects = tmp_path / "objects.yaml"
    rule = "{targets: [{modelRewrite: a-longer-name}]}"
    objects.write_text(f"kind: InferenceModelRewrite\nspec: {{rules: [{rule}]}}")
    await dock.route(await dock.pretend(), objects_file=objects)
    for stream in (False, True):
        body = (await dock.post(chat(stream=stream))).body
        assert b'"m"' in body and b"longer" not in body
    decisions = await dock.debug("decisions")
    assert [each["target_model"] for each in decisions] == ["a-longer-name"] * 2


async def test_metrics_are_served_under_both_names(dock):
    await dock.route(await dock.pretend(names=['a"\nb']))
    asked = chat("x" * 396, model='a"\nb', stream=True, stream_options={"include_usage": True})
    await dock.post(asked, headers={"x-llm-d-inference-fairness-id": "t"})
    await dock.post(b"{")
    page = (await dock.operators_page("/metrics")).body.decode()
    samples = {
        sample.name: sample
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.value
    }
    labels = {
        "model_name": 'a"\nb',
        "target_model_name": 'a"\nb',
        "fairness_id": "t",
        "priority": "0",
    }
    assert samples["llm_d_epp_request_total"].labels == labels
    assert samples["llm_d_epp_request_error_total"].labels["error_code"] == "BadRequest"
    expected = {
        "inference_objective_request_total": 1,
        "llm_d_epp_request_input_tokens_sum": 100,
        "inference_objective_output_tokens_sum": 11,
        "llm_d_epp_request_ttft_seconds_count": 1,
        "inference_pool_ready_pods": 1,
        "llm_d_epp_prefix_indexer_size": 2,
        "inference_extension_scheduler_attempts_total": 1,
        "llm_d_epp_plugin_duration_seconds_count": 1,
    }
    assert {name: samples[name].value for name in expected} == expected


async def test_scraped_load_steers_requests(dock):
    loaded, idle = await dock.scripted(), await dock.scripted()
    loaded.metrics = reply(b"sglang:num_queue_reqs 40\nsglang:num_running_reqs 8\n")
    router = await dock.route(loaded, idle)
    await eventually(lambda: router.service.pool.servers[0].waiting == 40)
    for i in range(5):
        await dock.post(chat(str(i)))
    assert (len(loaded.seen), len(idle.seen)) == (0, 5)
    await eventually(lambda: loaded.scrapes > idle.scrapes + 3)


async def test_a_plugins_headers_stay_headers(dock, tmp_path):
    plugin = tmp_path / "policy.py"
    plugin.write_text(
        "from moorage.routing.plugin import RequestPlugin\n"
        "class Tag(RequestPlugin):\n"
        "    def post_schedule(self, request, endpoint):\n"
        "        for headers in (request.added_headers, request.response_headers):\n"
        "            headers.update({'X-Tag': 7, 'x-m': request.model, 'content-length': 0})\n"
    )
    server = await dock.scripted()
    await dock.route(server, plugin_files=(plugin,))
    answer = await dock.post(chat(model="m\r\nx-forged: 1"))
    for headers in (answer.headers, server.seen[0].headers):
        assert headers["x-tag"] == "7" and "x-forged" not in headers
    assert answer.body == b"{}"


STAGES = """
plugins:
- {type: prefill-filter}
- {type: decode-filter}
- {type: always-disagg-pd-decider, name: always}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}]}
- {name: decode, plugins: [{pluginRef: decode-filter}]}
"""


async def route_in_stages(dock, folder, prefills, decode):
    roles = [*((each, "prefill") for each in prefills), (decode, "decode")]
    entries = [
        {"address": "127.0.0.1", "port": server.port, "labels": {"llm-d.ai/role": role}}
        for server, role in roles
    ]
    (folder / "endpoints.json").write_text(json.dumps({"endpoints": entries}))
    await dock.route(endpoints_file=folder / "endpoints.json", config_text=STAGES)


async def test_sglangs_two_servers_are_asked_at_once_to_meet_in_one_room(dock, tmp_path):
    async def once_prefilled(reader, writer):
        room = json.loads(decode.seen[-1].body)["bootstrap_room"]
        await eventually(lambda: any(b"%d" % room in each.body for each in good.seen))
        writer.write(reply(b"done"))

    good, bad = await dock.scripted(hang), await dock.scripted(reply(status=500))
    decode = await dock.scripted(once_prefilled)
    good.metrics = bad.metrics = reply(b"sglang:num_queue_reqs 0\n")
    await route_in_stages(dock, tmp_path, [good, bad], decode)
    while not bad.seen:
        assert (await dock.post()).body == b"done"
    assert good.seen[-1].body == decode.seen[-1].body
    sent = json.loads(good.seen[-1].body)
    assert (sent["bootstrap_host"], sent["bootstrap_port"]) == ("127.0.0.1", 8998)
    await dock.settled()


async def test_the_proxy_makes_both_calls_of_a_disaggregated_request(dock, tmp_path):
    prefill = await dock.scripted(reply(b'{"kv_transfer_params": {"remote_port": 7}}'))
    decode = await dock.scripted()
    await route_in_stages(dock, tmp_path, [prefill], decode)
    asked = chat(stream=True, stream_options={"include_usage": True}, max_tokens=99)
    await dock.post(asked)
    first = json.loads(prefill.seen[0].body)
    assert (first["stream"], first["max_tokens"], "stream_options" in first) == (False, 1, False)
    assert first["kv_transfer_params"]["do_remote_decode"] is True
    assert json.loads(decode.seen[0].body) == asked | {"kv_transfer_params": {"remote_port": 7}}
    assert "x-prefiller-host-port" not in decode.seen[0].headers

    prefill.script = hang
    _, writer = await dock.connect(raw_post())
    await eventually(lambda: len(prefill.seen) == 2)
    writer.close()
    await dock.settled()

    prefill.kill()
    assert (await dock.post(asked)).status == 200
    assert json.loads(decode.seen[1].body) == asked
