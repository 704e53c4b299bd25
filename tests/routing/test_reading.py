"""Request bodies, replies and metrics pages."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from moorage.routing.bodies import Call, edit_body, read_body
from moorage.routing.gauges import ENGINES, Metric, Reading
from moorage.routing.refusal import Refusal
from moorage.routing.replies import ReplyReader
from moorage.routing.request import Request
from tests.support.routing import Rig, Sent, policy

BILLING = "x-anthropic-billing-header:"


def read(body):
    request = Request(body=body if isinstance(body, bytes) else json.dumps(body).encode())
    read_body(request, Call())
    return request


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "café"}, "café"),
        ({"prompt": ["a", "b"]}, "ab"),
        ({"messages": [{"content": "hi", "role": "user"}], "tools": [1]}, "[1]userhi"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, "userhi"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": []}]}, "assistant[]"),
        ({"input": "then", "instructions": "first "}, "first then"),
        ({"messages": [], "system": [{"type": "text", "text": "be brief"}]}, "be brief"),
        ({"system": [{"type": "text", "text": f"{BILLING} cch=1;"}, {"text": "rules"}]}, "rules"),
        ({"messages": [{"role": "system", "content": f"{BILLING} 2\nrules"}]}, "systemrules"),
        ({"messages": [{"content": [{"type": "tool_use", "input": {"a": 1}}]}]}, '{"a":1}'),
        ({"messages": 5, "prompt": [1, "a", -1], "max_tokens": "x"}, "a"),
    ],
)
def test_the_prompt_is_read_in_the_models_order(fields, prompt):
    assert read({"model": "m", **fields}).prompt == prompt.encode()


def test_token_ids_are_counted_and_pictures_stand_for_their_content():
    assert read({"model": "m", "prompt": [[5, 6], [7]]}).token_ids == [5, 6, 7]

    def picture(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return read({"model": "m", "messages": [{"content": [part]}]})

    assert picture("a" * 10**6).prompt_tokens == 256 and picture("a").has_media
    assert picture("a").prompt == picture("a").prompt != picture("b").prompt


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"{}", b'{"model": 1}', b'{"model": ""}', b'{"model": "\xff"}'),
        b'{"model": "m", "prompt": "\xff"}',
        b'{"model": "m"} {}',
        b'{"model": "m", "message\xf3": []}',
        pytest.param(b'{"model": "%b"}' % (b"m" * 2000), id="long name"),
        pytest.param(b'{"model": "m", "input": %b%b}' % (b"[" * 10**5, b"]" * 10**5), id="deep"),
    ],
)
def test_a_bad_body_is_a_bad_request(body):
    with pytest.raises(Refusal) as raised:
        read(body)
    assert raised.value.status == 400


def test_a_byte_order_mark_and_half_an_emoji_are_read_as_servers_read_them():
    body = rb'{"model": "m", "user": "\udc00", "prompt": "\ud83d\ude00 \\ud83d \uD83D"}'
    for data in (body, b"\xef\xbb\xbf" + body):
        assert read(data).prompt.decode() == "\U0001f600 \\ud83d \ufffd"
        assert json.loads(edit_body(data, {"model": "n"}))["prompt"] == read(data).prompt.decode()


@pytest.mark.parametrize("rest", ["", ', "cache_salt": null', ', "x": {"cache_salt": "}"} '])
def test_a_field_is_added_once(rest):
    rig, body = Rig(count=1), b'{"model": "m"%b}\r\n' % rest.encode()
    request = Request(body=body, headers={"x-api-key": "k"})
    ticket = rig.dispatcher.open(request, Sent(rig), 0)
    rig.dispatcher.submit(ticket, 0)
    ticket.endpoint.engine = "vllm"
    fields = json.loads(ticket.body_to_send(), object_pairs_hook=list)
    assert [value for name, value in fields if name == "cache_salt"] == [request.cache_salt] != [""]
    assert dict(fields)["model"] == "m"


def test_a_million_tiny_values_are_not_built():
    values = b"[%b[]]" % (b"[]," * 10**6)
    assert read(b'{"model": "m", "messages": %b}' % values).prompt == values


OPENAI = (
    b'data: {"model":"v2","usage":null,"text":"\\"model\\":\\"v2\\" \\"usage\\""}\n\n' * 30
    + b'data: {"model": "v2","usage":{"completion_tokens":8,"prompt_tokens":505,'
    + b'"prompt_tokens_details":{"cached_tokens":498}}}\n\ndata: [DONE]\n\n'
)
ANTHROPIC = (
    b'data: {"usage":{"input_tokens":2,"cache_read_input_tokens":498,'
    b'"cache_creation_input_tokens":5,"output_tokens":1}}\n\n'
    + b"data: {}\n\n" * 200
    + b'data: {"usage":{"output_tokens":8}}\n\n'
)
USAGE_FIRST = (
    b'{"usage":{"prompt_tokens":505,"completion_tokens":8,"cached_tokens":498},'
    b'"text":"%b","model":"v2"}' % (b"x" * 5000)
)


@pytest.mark.parametrize(
    "body", [OPENAI, ANTHROPIC, USAGE_FIRST], ids=["openai", "anthropic", "json"]
)
@given(size=st.integers(1, 3000))
def test_usage_and_the_models_name_are_found_however_the_reply_is_cut(body, size):
    reader = ReplyReader(Request(model="chat\\1", target_model="v2"), 200, "")
    passed = b"".join(reader.feed(body[at : at + size]) for at in range(0, len(body), size))
    assert passed + reader.flush() == body.replace(b'"v2"', b'"chat\\\\1"')
    usage = reader.result()
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (505, 8, 498)


def test_a_name_is_restored_in_one_long_line_of_which_little_is_held():
    body = b"[%b0]" % (b'{"model":"v2"},' * 50_000)
    reader, passed = ReplyReader(Request(model="m", target_model="v2"), 200, ""), b""
    for at in range(0, len(body), 1000):
        passed += reader.feed(body[at : at + 1000])
    rest = reader.flush()
    assert passed + rest == body.replace(b"v2", b"m") and len(rest) < 70_000


def detect(page, labels=None, config="default"):
    return policy(config).extractor.read(page.encode(), labels or {})


def test_vllms_engines_are_added_up_and_the_newest_adapters_count():
    page = """\
vllm:num_requests_waiting{engine="0",model_name="a} 9"} 2.0
# HELP vllm:num_requests_waiting 77
vllm:num_requests_waiting_by_reason{reason="x"} 50
vllm:num_requests_waiting{engine="1"} 3e0 1700000000000
vllm:num_requests_running NaN
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:cache_config_info{mamba_block_size="9",block_size="16",num_gpu_blocks="100"} 1.0
vllm:lora_requests_info{max_lora="4",running_lora_adapters="b, c,",waiting_lora_adapters=""} 2e9
vllm:lora_requests_info{max_lora="4",running_lora_adapters="a",waiting_lora_adapters="d"} 1e9"""
    adapters = frozenset("bc"), frozenset(), 4
    assert detect(page) == ("vllm", Reading(5, None, 0.5, 16, 100, adapters, takes_adapters=True))


@pytest.mark.parametrize(
    ("engine", "page"),
    [
        ("vllm", "vllm_num_requests_waiting 3\r\nvllm:gpu_cache_usage_perc 0.5\r\n"),
        ("sglang", 'sglang:num_queue_reqs{tp_rank="0"} 3\nsglang:token_usage 0.5'),
        ("trtllm-serve", "trtllm_num_requests_waiting 3\ntrtllm_kv_cache_utilization 0.5"),
        ("llama.cpp", "llamacpp:requests_deferred 3\nllamacpp:kv_cache_usage_ratio 0.5"),
        (
            "triton-tensorrt-llm",
            (
                'nv_trt_llm_request_metrics{model="m",request_type="max"} 64\n'
                'nv_trt_llm_request_metrics{model="m",request_type="waiting"} 3\n'
                'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5\n'
                "nv_inference_pending_request_count 9"
            ),
        ),
    ],
)
def test_the_engine_is_known_by_its_names(engine, page):
    assert detect(page) == (engine, Reading(waiting=3, kv_usage=0.5))


def sglang_page(**labels):
    """Two data-parallel groups of four ranks."""
    values = {"num_queue_reqs": 3, "num_running_reqs": 4, "token_usage": 0.2}
    values |= {"page_size": 64, "num_pages": 100}
    more = "".join(f',{name}="{value}"' for name, value in labels.items())
    return "".join(
        f'sglang:{name}{{dp_rank="{rank // 4}",tp_rank="{rank}"{more}}} {value}\n'
        for name, value in values.items()
        for rank in range(8)
    )


def test_sglangs_ranks_and_priorities_repeat_one_load():
    parts = 'sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority="%d"} %d\n'
    for page in (sglang_page(), parts % (1, 1) + sglang_page(priority="") + parts % (2, 2)):
        assert detect(page) == ("sglang", Reading(6, 8, 0.2, 64, 200))


def test_a_label_or_the_configuration_can_name_the_engine():
    page = "vllm:num_requests_waiting 1\nnv_inference_pending_request_count 9\nq 4\nt{a='1'} 0.5"
    assert detect(page, {"llm-d.ai/engine-type": "triton"}) == ("triton", Reading(waiting=9))
    custom = [{"attributeKey": "heat", "metricSpec": "t"}]
    engine = {"name": "vllm", "queuedRequestsSpec": "q", "customMetrics": custom}
    config = [("core-metrics-extractor", {"engineConfigs": [engine]})]
    assert detect(page, config=config)[1] == Reading(waiting=4, attributes={"heat": 0.5})
    assert detect("<html>") is None


def test_recorded_pages_and_streams(shared_data):
    folder = shared_data / "routing/metrics"
    assert detect((folder / "llamacpp-b9222.prom").read_text()) == ("llama.cpp", Reading(0, 0))
    assert detect((folder / "vllm-2024-excerpt.prom").read_text())[1] == Reading(0, 0, 0, 16, 7281)
    reader = ReplyReader(Request(), 200, "text/event-stream")
    reader.feed((folder / "llamacpp-b9222-chat-stream.sse").read_bytes())
    assert reader.result().cached_tokens == 498


@given(st.dictionaries(st.text(st.characters(codec="utf-8")), st.integers(0, 999), max_size=5))
def test_label_values_cannot_confuse_the_search(series):
    registry = CollectorRegistry()
    gauge = Gauge("load", "load 5", ["a", "kind"], registry=registry)
    for label, value in series.items():
        gauge.labels(label, "wanted").set(value)
        gauge.labels(label + ',kind="wanted"} 1\nload 1', "other").set(1000)
    found = Metric("load{kind=wanted}").series(b"\n" + generate_latest(registry))
    assert sorted(value for _, value in found) == sorted(series.values())


PIECES = (
    *(b"\nvllm:num_requests_waiting", b"\nvllm:cache_config_info", b"\nvllm:lora_requests_info"),
    *(b"\nvllm:kv_cache_usage_perc", b"{", b"}", b" ", b'"', b"\\", b"1", b"-", b"e99", b"inf"),
    *(b'block_size="', b'max_lora="', b'running_lora_adapters="', b"\xff", b"\xc2\xb2"),
)


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join))
@example(b"\nvllm:cache_config_info{" + b"a" * 16000 + b"} 1")
def test_no_page_gives_an_error_or_an_absurd_load(page):
    reading = ENGINES["vllm"].read(page) or Reading()
    assert (reading.waiting or 0) >= 0 and 0 <= (reading.kv_usage or 0) <= 1
