"""What a client can reach, and what it can learn of other clients."""

import json
import ssl

import pytest

from moorage.router.options import ClusterPool
from moorage.web import guard
from moorage.web.guard import is_loopback
from moorage.web.tls import self_signed_pem
from tests.support.router import chat, read_message, reply
from tests.support.sandbox import eventually

ADMINISTRATIVE = (
    *("POST /sleep", "POST /reset_prefix_cache", "POST /v1/load_lora_adapter", "GET /flush_cache"),
    *("POST /update_weights_from_disk", "GET /server_info", "POST /collective_rpc", "GET /slots"),
    *(
        "POST /sleep?/v1/completions",
        "POST /v1/completions/../../sleep",
        "POST /dumper/completions",
    ),
    *("POST /v1/responses/..%2f..%2fsleep", "GET /v1/models/../../server_info", "POST /metrics"),
    *("DELETE /v1/models/m", "GET /v1/files", "GET /v1/batches", "GET /v1/responses"),
    *("POST /v2/repository/models/m/unload", "POST /extra/%2e%2e/sleep"),
)
INFERENCE = (
    *("POST /v1/chat/completions/", "POST /v1/messages?beta=true", "POST /v1/embeddings"),
    *("POST /generate", "POST /v2/rerank", "POST /tokenize", "POST /v2/models/m/generate_stream"),
    *("GET /v1/responses/resp_1", "GET /v1/models/org%2Fm", "OPTIONS /v1/completions"),
    "POST /extra/path",
)


async def test_only_inference_is_forwarded(dock):
    server = await dock.scripted()
    await dock.route(server, allowed_paths=("/extra/*",))
    reader, writer = await dock.connect()
    for lines, status in ((ADMINISTRATIVE, "404"), (INFERENCE, "200")):
        for line in lines:
            writer.write(b'%b HTTP/1.1\r\ncontent-length: 13\r\n\r\n{"model":"m"}' % line.encode())
            assert (await read_message(reader)).line.split()[1] == status, line
    assert len(server.seen) == len(INFERENCE)


@pytest.mark.parametrize("metrics_port", [True, False])
async def test_the_clients_port_names_no_tenant(dock, metrics_port):
    await dock.route(await dock.scripted(), **({} if metrics_port else {"metrics": None}))
    for tenant in ("secret-a", "secret-b"):
        headers = {"x-llm-d-inference-fairness-id": tenant, "x-request-id": "a b"}
        headers["x-llm-d-model-name-rewrite"] = f"{tenant}-adapter"
        await dock.post(chat(model=tenant), headers=headers)
    page = (await dock.request("GET", "/metrics")).body
    assert b"secret" not in page and b'llm_d_epp_request_total{priority="0"} 2.0' in page
    for path in ("decisions", "decisions/a%20b", "endpoints"):
        assert (await dock.request("GET", f"/debug/{path}")).status == 404
    if metrics_port:
        assert b'fairness_id="secret-a"' in (await dock.operators_page("/metrics")).body
        assert len(await dock.debug("decisions/a%20b")) == 2


@pytest.mark.parametrize(("isolate", "shown"), [(True, 0), (False, 960)])
async def test_a_guess_at_another_keys_prompt_is_not_confirmed(dock, isolate, shown):
    await dock.route(await dock.pretend(), isolate_keys=isolate)

    async def cached(key):
        answer = await dock.post(chat("x" * 4000), headers=key)
        return json.loads(answer.body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [await cached({"authorization": "Bearer a"}), await cached({"x-api-key": "a"})] == [
        0,
        960,
    ]
    guess = await dock.post(chat("x" * 4000), headers={"x-api-key": "b", "prefer": "if-available"})
    assert guess.status == (412 if isolate else 200)
    assert await cached({"authorization": "Bearer b"}) == await cached({}) == shown


async def test_a_clients_own_salt_stands_and_an_unknown_engine_gets_none(dock):
    vllm, other = await dock.scripted(), await dock.scripted()
    vllm.metrics = reply(b"vllm:num_requests_waiting 0\n")
    for server, asked in ((vllm, chat(cache_salt="ours")), (other, chat())):
        await dock.route(server)
        await dock.post(asked, headers={"authorization": "Bearer a"})
        assert json.loads(server.seen[0].body) == asked


@pytest.mark.parametrize(("auth", "status"), [(None, 404), (False, 200)])
async def test_with_nobody_to_vouch_for_it_another_machine_is_no_operator(
    dock, monkeypatch, auth, status
):
    assert is_loopback("::ffff:127.0.0.1") and not is_loopback("10.0.0.1") and not is_loopback("")
    monkeypatch.setattr(guard, "is_loopback", lambda _: False)
    await dock.route(await dock.scripted(), metrics_auth=auth)
    assert (await dock.operators_page("/debug/decisions")).status == status


async def test_nor_is_a_web_page_that_points_its_name_at_this_machine(dock):
    await dock.route(await dock.scripted())
    for host, status in (("site.example", 404), ("localhost:9090", 200), ("[::1]:9090", 200)):
        page = await dock.operators_page("/debug/decisions", headers={"host": host})
        assert page.status == status


async def test_a_client_certificate_can_be_required(dock, tmp_path):
    pem = tmp_path / "reader.pem"
    pem.write_bytes(self_signed_pem())
    router = await dock.route(await dock.scripted(), metrics_client_ca=pem)
    reader = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    reader.check_hostname, reader.verify_mode = False, ssl.CERT_NONE
    reader.load_cert_chain(pem)
    for path, tls, status in (
        ("metrics", False, 401),
        ("metrics", reader, 200),
        ("livez", False, 200),
    ):
        answer = await dock.request("GET", f"https://{router.metrics}/{path}", ssl=tls)
        assert answer.status == status


READER = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: reader, namespace: default}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: router-metrics}
rules: [{nonResourceURLs: [/metrics], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: router-metrics}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: router-metrics}
subjects: [{kind: ServiceAccount, name: reader, namespace: default}]
"""


async def test_in_a_cluster_kubernetes_says_who_may_read_the_metrics_port(cluster, dock):
    await cluster.apply(READER)
    await dock.route(kubeconfig=cluster.kubeconfig, cluster=ClusterPool(selector="a=b", ports=(1,)))

    async def status(path, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return (await dock.operators_page(path, headers=headers)).status

    token = await cluster.token("default", "reader")

    async def admitted():
        return await status("/metrics", token) == 200

    await eventually(admitted)
    assert [await status("/metrics"), await status("/metrics", "invented")] == [401, 401]
    assert [await status("/debug/decisions", token), await status("/healthz")] == [403, 200]
