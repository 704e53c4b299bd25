"""Pool membership on a real API server."""

import asyncio

import pytest

from moorage.objects import inference
from moorage.objects.errors import InputError
from moorage.router.options import ClusterPool
from tests.support.router import chat, reply
from tests.support.sandbox import eventually, pod


def definition(kind):
    group, version = kind.API_VERSION.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.PLURAL}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind.KIND, "plural": kind.PLURAL},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def manifest(kind, name, **spec):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": kind.API_VERSION, "kind": kind.KIND, "metadata": metadata, "spec": spec}


def server_pod(name, app="llm", ready=True, **more):
    conditions = [{"type": "Ready", "status": str(ready)}]
    status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": conditions}
    return pod(name, labels={"app": app}, **more) | {"status": status}


def only_port(server):
    return {"annotations": {"llm-d.ai/active-ports": str(server.port)}}


async def members_become(dock, *names):
    pool = dock.router.service.pool
    await eventually(lambda: sorted(each.name for each in pool.servers) == list(names))


@pytest.fixture(params=["ours", "published"])
def definitions(request):
    if request.param == "published":
        files = request.getfixturevalue("shared_data").glob("routing/crds/*.yaml")
        return [each.read_text() for each in files]
    kinds = [each for each in vars(inference).values() if hasattr(each, "PLURAL")]
    return list(map(definition, kinds))


async def test_the_pool_and_its_rules_follow_the_cluster(cluster, dock, definitions):
    first, second = await dock.scripted(reply(b"1")), await dock.scripted(reply(b"2"))
    await cluster.apply(*definitions, server_pod("a", **only_port(first)))
    await dock.route(kubeconfig=cluster.kubeconfig, cluster=ClusterPool(name="pool"))
    assert (await dock.request("GET", "/readyz")).status == 503

    ours, others = {"poolRef": {"name": "pool"}}, {"poolRef": {"name": "another"}}
    await cluster.apply(
        manifest(inference.InferenceObjective, "o", priority=7, **ours),
        manifest(inference.OldInferenceObjective, "o", priority=1, **ours),
        manifest(
            inference.InferenceModelRewrite,
            "a",
            rules=[{"targets": [{"modelRewrite": "x"}]}],
            **others,
        ),
        manifest(
            inference.InferenceModelRewrite,
            "b",
            rules=[{"targets": [{"modelRewrite": "v2"}]}],
            **ours,
        ),
        manifest(
            inference.InferencePool,
            "pool",
            selector={"matchLabels": {"app": "llm"}},
            targetPorts=[{"number": first.port}, {"number": second.port}],
            endpointPickerRef={"name": "picker", "port": {"number": 9002}},
        ),
        server_pod("b", ready=False, **only_port(second)),
        server_pod("c", app="other"),
    )
    await members_become(dock, "a-rank-0")
    assert (await dock.request("GET", "/readyz")).status == 200

    async def rules_apply():
        answer = await dock.post(chat(), headers={"x-llm-d-inference-objective": "o"})
        record = dock.dispatcher.explain()[-1]
        return (answer.body, record["priority"], record["target_model"]) == (b"1", 7, "v2")

    await eventually(rules_apply)
    await cluster.apply(server_pod("b", **only_port(second)))
    await members_become(dock, "a-rank-0", "b-rank-1")
    await cluster.delete_pod("default/a")
    await members_become(dock, "b-rank-1")
    assert (await dock.post()).body == b"2"
    await cluster.client.delete(inference.InferencePool, "pool", "default")
    await members_become(dock)
    assert (await dock.post()).status == 503


async def test_the_older_pool(cluster, dock):
    server, kind = await dock.scripted(), inference.OldInferencePool
    pool = manifest(kind, "pool", selector={"app": "llm"}, targetPortNumber=server.port)
    await cluster.apply(definition(kind), pool, server_pod("a"))
    group = "inference.networking.x-k8s.io"
    await dock.route(kubeconfig=cluster.kubeconfig, cluster=ClusterPool(name="pool", group=group))
    await members_become(dock, "a-rank-0")


async def test_a_selector_needs_no_definitions_and_one_router_leads(cluster, dock):
    server = await dock.scripted()
    await cluster.apply(server_pod("a"), server_pod("b", app="other"))
    pool = ClusterPool(selector="app in (llm)", ports=(server.port,), leader_election=True)
    leader, its_lifetime = (
        (await dock.route(kubeconfig=cluster.kubeconfig, cluster=pool)).service,
        dock.router_lifetime,
    )
    await eventually(lambda: leader.ready)
    standby = (await dock.route(kubeconfig=cluster.kubeconfig, cluster=pool)).service
    await members_become(dock, "a-rank-0")
    assert not standby.ready
    await its_lifetime.stop()
    await eventually(lambda: standby.ready, timeout=12)  # sooner than the lease would expire


async def test_a_malformed_selector_stops_the_router(cluster, dock):
    await dock.route(
        kubeconfig=cluster.kubeconfig, cluster=ClusterPool(selector="app in (", ports=(1,))
    )
    with pytest.raises(InputError, match="--endpoint-selector"):
        await asyncio.wait_for(dock.router_lifetime.wait(), 60)
