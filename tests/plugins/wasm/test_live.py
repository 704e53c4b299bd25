"""Guests on a real API server."""

import json
import os
import ssl
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from moorage.framework.settings import API_VERSION, KIND
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.plugins.wasm import protobuf
from tests.plugins.wasm.guests import SCORE_BY_DIGIT, guest, profile
from tests.support.sandbox import eventually, node, pod

# Managed fields, and the conditions of a pod and of a node.
NOT_SENT = (1, 17), (3, 2), (3, 4)


def configure(path, url, **args):
    own = profile(url, timeoutSeconds=30, **args) | {"schedulerName": "moorage"}
    settings = {"apiVersion": API_VERSION, "kind": KIND, "profiles": [own]}
    path.with_suffix(".new").write_text(json.dumps(settings))
    return path.with_suffix(".new").replace(path)


def guests_mapped(moorage):
    """Each instance reserves 4 GiB of addresses."""
    return int(Path(f"/proc/{moorage.process.pid}/statm").read_text().split()[0]) >> 20


async def test_a_reload_swaps_the_guest_and_unmaps_the_old_one(cluster, url_of, tmp_path):
    await cluster.apply(node("n1"), node("n2"), pod("first"))
    config = configure(tmp_path / "config.json", url_of(guest(score=SCORE_BY_DIGIT)))
    moorage = await cluster.run_moorage("--config", config)
    assert await cluster.wait_bound("default/first") == {"default/first": "n2"}
    mapped = guests_mapped(moorage)
    assert mapped >= 1

    configure(config, url_of(guest(filter="unreachable"), "second.wat"))
    await eventually(lambda: "Reloaded --config" in moorage.process.log())
    await cluster.apply(pod("second"))
    await cluster.wait_unscheduled("default/second", "wasm: filter error")

    only_n1 = "(i32.mul (i32.const 3) (i32.ne (call $node_digit) (i32.const 1)))"
    configure(config, url_of(guest(filter=only_n1), "third.wat"))
    assert await cluster.wait_bound("default/second") == {"default/second": "n1"}
    await eventually(lambda: guests_mapped(moorage) == mapped)
    assert await moorage.stop() == 0


@pytest.mark.peers
async def test_upstreams_nodenumber_runs_unchanged(cluster, tmp_path):
    if not (checkout := os.environ.get("MOORAGE_WASM_EXTENSION")):
        pytest.skip("set MOORAGE_WASM_EXTENSION to a checkout of kube-scheduler-wasm-extension")
    url = Path(checkout, "examples/nodenumber/main.wasm").as_uri()
    await cluster.apply(*(node(f"n{n}") for n in range(4)), *(pod(f"p{n}") for n in range(4)))
    config = configure(tmp_path / "config.json", url)
    moorage = await cluster.run_moorage("--config", config)
    expected = {f"default/p{n}": f"n{n}" for n in range(4)}
    assert await cluster.wait_bound(*expected) == expected

    configure(config, url, guestConfig='{"reverse": true}')
    await eventually(lambda: "Reloaded --config" in moorage.process.log())
    await cluster.apply(*(pod(f"q{n}") for n in range(4)))
    reversed_ = await cluster.wait_bound(*(f"default/q{n}" for n in range(4)))
    assert all(key[-1] != name[-1] for key, name in reversed_.items())


def fields(data):
    return [(each.field_number, each.data) for each in UnknownFieldSet(Empty.FromString(data))]


def within(ours, theirs):
    """Whether a value is the other, or a message with only fields that the other has."""
    if ours == theirs or not (isinstance(ours, bytes) and isinstance(theirs, bytes)):
        return ours == theirs
    try:
        return all(any(n == m and within(a, b) for m, b in fields(theirs)) for n, a in fields(ours))
    except DecodeError:
        return False


def empty_fields(data, path=()):
    """Where a message, and those inside it, have a field that is false, zero or empty."""
    with suppress(DecodeError):
        for number, value in fields(data):
            if not value:
                yield (*path, number)
            elif isinstance(value, bytes) and (*path, number) not in NOT_SENT:
                yield from empty_fields(value, (*path, number))


async def test_objects_are_encoded_as_the_api_server_encodes_them(cluster):
    match = [{"key": "zone", "operator": "In", "values": ["a", "b"]}]
    selector = {"matchLabels": {"app": "web"}, "matchExpressions": match}
    term = {"labelSelector": selector, "topologyKey": "rack", "namespaces": ["x"]}
    terms = {
        "requiredDuringSchedulingIgnoredDuringExecution": [term | {"namespaceSelector": selector}],
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 7, "podAffinityTerm": term}],
    }
    by_name = [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]
    on_nodes = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": match, "matchFields": by_name}]
        },
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 3, "preference": {"matchExpressions": match}}
        ],
    }
    taint = {"key": "k", "value": "v", "effect": "NoSchedule"}
    port = {"containerPort": 80, "hostPort": 80}
    manifest = pod(
        "p",
        labels={"app": "web"},
        annotations={"note": "é"},
        resources={"nvidia.com/gpu": "2"},
        nodeSelector={"disk": "ssd"},
        nodeName="n1",
        hostNetwork=True,
        activeDeadlineSeconds=90,
        priorityClassName="system-node-critical",
        tolerations=[taint | {"operator": "Equal"}],
        initContainers=[{"name": "side", "image": "i", "restartPolicy": "Always", "ports": [port]}],
        affinity={"nodeAffinity": on_nodes, "podAffinity": terms, "podAntiAffinity": terms},
        topologySpreadConstraints=[
            {"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
            | {"labelSelector": selector, "minDomains": 3}
        ],
    )
    owner = {"apiVersion": "v1", "kind": "Service", "name": "s", "uid": "u", "controller": True}
    manifest["metadata"]["ownerReferences"] = [owner]
    machine = node("n1") | {"spec": {"unschedulable": True, "taints": [taint]}}
    machine["status"]["images"] = [{"names": ["app:1"], "sizeBytes": 2**33}]
    await cluster.apply(machine, manifest)

    for path, ours in (
        ("namespaces/default/pods/p", await cluster.client.get(Pod, "p", "default")),
        ("nodes/n1", await cluster.client.get(Node, "n1")),
    ):
        theirs = dict(fields((await as_protobuf(cluster, path)).removeprefix(b"k8s\0")))[2]
        encoded = protobuf.encode(ours)
        assert within(encoded, theirs) and len(encoded) > 200
        assert {*empty_fields(theirs)} <= {*empty_fields(encoded)}
        assert not within(protobuf.encode_list([encoded]), theirs)


async def as_protobuf(cluster, path):
    plane = cluster.plane
    headers = {
        "Accept": "application/vnd.kubernetes.protobuf",
        "Authorization": f"Bearer {plane.token}",
    }
    trust = ssl.create_default_context(cafile=plane.certificate_file)
    async with (
        aiohttp.ClientSession(headers=headers, raise_for_status=True) as session,
        session.get(f"{plane.url}/api/v1/{path}", ssl=trust) as answer,
    ):
        return await answer.read()
