"""What 1.34's kube-scheduler cannot be compared with: its successors' rules, and our own."""

import json
import random

import msgspec
import pytest

from moorage.objects.pod import Pod
from moorage.objects.resource_claims import (
    CLASS_RESOURCE_PREFIX,
    EXTENDED_CLAIM,
    DeviceClass,
)
from moorage.plugins.dynamic_resources.extended import claim_for, uses_of
from moorage.queues import read_queues
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import GPU, NO_DEVICES, SERVING
from tests.plugins.storage.memory import Memory

TWO = m.devices("n1", "d0", "d1")


def running(name, device, node="n1", **spec):
    """A pod that a scheduler has bound, and the claim that it made for the pod's limit."""
    claim = m.allocated(f"of-{name}", node, device, [f"uid-{name}"])
    claim["metadata"]["annotations"] = {EXTENDED_CLAIM: "true"}
    status = {"extendedResourceClaimStatus": {"resourceClaimName": f"of-{name}"}}
    return [claim, m.pod(name, gpus=1, on=node, **spec) | {"status": status}]


def devices_of(world, name):
    grants = world.given(name, "DynamicResources")
    return [device for grant in grants for *_, device in grant.allocation.exclusive]


def with_plugin(name, gpus):
    node = m.node(name, m.ZONES[name])
    node["status"]["allocatable"] = node["status"]["allocatable"] | {m.GPU_LIMIT: str(gpus)}
    return node


def test_counters_may_be_in_a_slice_of_their_own_and_nothing_is_given_before_it_comes():
    counters, partitions = m.partitioned("g0")
    world = Memory(GPU, m.devices("n1", *partitions, slices=2), m.device_claim("a", m.part("half")))
    assert NO_DEVICES in world.put(m.pod("p", claims="a")).run().outcome("p")
    world.put(m.devices("n1", name="counters", pool="n1", slices=2, sharedCounters=counters))
    assert world.run(10).outcome("p") == "n1"


def test_a_partition_taken_through_one_node_rules_out_its_whole_on_another():
    counters, (whole, half, *_) = m.partitioned("g0")
    spread = m.devices("n1", whole | {"nodeName": "side-n1"}, half | {"nodeName": "side-n2"})
    del spread["spec"]["nodeName"]
    spread["spec"] |= {"perDeviceNodeSelection": True, "sharedCounters": counters}
    world = Memory(GPU, spread, m.device_claim("a", m.part("whole")))
    assert world.feasible(m.pod("p", claims="a")) == ["n1"]
    world.put(m.device_claim("b", m.part("half")), m.pod("q", claims="b")).run()
    assert world.feasible(m.pod("p", claims="a")) == []


def test_a_node_with_the_first_alternative_beats_one_that_is_otherwise_slightly_better():
    best = m.want(1, f"{m.attribute('model')} == 'new'")
    offered = [
        m.devices("n1", m.device("d", model="old")),
        m.devices("n2", m.device("d", model="new")),
    ]
    world = Memory(GPU, offered, m.device_claim("a", [best, m.want()]))
    scores = world.engine.view.judge(world._typed(m.pod("p", claims="a"))).scores
    assert {node: each["DynamicResources"] for node, each in scores.items()} == {
        "side-n1": 2 * 87,
        "side-n2": 2 * 100,
    }


def test_a_node_with_a_device_plugin_needs_no_claim():
    world = Memory(SERVING, TWO, m.devices("n2", "d0"), with_plugin("n1", 1))
    world.put([m.pod(name, gpus=1) for name in "pqr"]).run()
    assert [devices_of(world, name) for name in "pq"] == [[], ["d0"]]
    assert f"4 Insufficient {m.GPU_LIMIT}" in world.outcome("r")

    world.put(with_plugin("n1", 0))  # the plugin is removed, and p still has one of the two
    assert world.run(10).outcome("r") == "n1"
    assert devices_of(world, "r")


def test_a_limit_beyond_what_one_claim_holds_still_fits_a_device_plugin():
    world = Memory(SERVING, m.devices("n1", *map(str, range(40))), with_plugin("n2", 40))
    assert world.feasible(m.pod("p", gpus=40)) == ["n2"]


def test_a_class_serves_limits_under_its_own_name():
    main = m.container(gpus=1, resource=f"{CLASS_RESOURCE_PREFIX}case-gpu")
    world = Memory(GPU, m.devices("n2", "d0")).put(m.pod("p", containers=[main]))
    assert world.run().outcome("p") == "n2"


def test_of_two_classes_for_one_resource_the_newer_serves_it():
    newer = m.device_class("new", f"{m.attribute('fast')}", extendedResourceName=m.GPU_LIMIT)
    newer["metadata"]["creationTimestamp"] = "2030-01-01T00:00:00Z"
    offered = [m.devices(n, m.device("d", fast=n == "n2")) for n in ("n1", "n2")]
    world = Memory(newer, SERVING, offered)
    assert world.feasible(m.pod("p", gpus=1)) == ["n2"]
    assert world.remove(newer).feasible(m.pod("p", gpus=1)) == ["n1", "n2"]


@pytest.mark.parametrize("tainted", ["d0", "d1"])
def test_a_tainted_device_costs_its_node_one_whether_or_not_a_pod_has_it(tainted):
    rule = m.taint_rule(device=tainted)
    world = Memory(SERVING, m.devices("n1", "d0", "d1", "d2"), running("old", "d0"), rule)
    free = 2 if tainted == "d0" else 1
    assert world.engine.view.nodes.free(m.GPU_LIMIT).sum() == free
    assert world.feasible(m.pod("p", gpus=free)) == ["n1"]
    world.remove(running("old", "d0"))
    assert world.engine.view.nodes.free(m.GPU_LIMIT).sum() == 2
    assert world.remove(rule).feasible(m.pod("p", gpus=3)) == ["n1"]


def test_the_least_important_pod_is_evicted_for_its_device():
    world = Memory(SERVING, TWO, running("high", "d0", priority=5), running("low", "d1"))
    world.put(m.pod("p", gpus=1, priority=9)).run()
    assert world.evicted == ["low"]
    assert world.put(m.pod("thief", gpus=1)).finish("low").run(10).outcome("p") == "n1"
    assert devices_of(world, "p") == ["d1"]
    assert "thief" not in world.placed


def test_a_limit_evicts_beside_a_claim_and_a_claim_evicts_nobody():
    world = Memory(SERVING, TWO, running("low", "d1"), m.allocated("held", "n1", "d0", "x"))
    world.put(m.device_claim("a"), m.pod("claims", claims="a", priority=9)).run()
    assert world.evicted == []
    world.put(m.pod("two", gpus=2, priority=9)).run()
    assert world.evicted == []
    assert world.put(m.pod("one", gpus=1, priority=9)).run().evicted == ["low"]


def test_a_tenant_cannot_pass_its_claim_off_as_a_leftover():
    claim, _ = running("tenant", "d0")
    pod = m.pod("tenant", claims=["of-tenant"], on="n1")
    assert Memory(SERVING, m.devices("n1", "d0"), claim, pod).feasible(m.pod("p", gpus=1)) == []


def test_a_queues_maximum_counts_limits_that_a_class_serves():
    leaf = {"name": "default", "resources": {"max": {m.GPU_LIMIT: 1}}}
    root = {"name": "root", "submitacl": "*", "queues": [leaf]}
    text = json.dumps({"partitions": [{"name": "default", "queues": [root]}]})
    world = Memory(SERVING, TWO, queues=read_queues(text.encode(), "test"))
    assert list(world.put([m.pod(name, gpus=1) for name in "pq"]).run(10).placed) == ["p"]


def test_a_task_groups_member_takes_over_its_placeholders_device():
    group = {"name": "workers", "minMember": 2, "minResource": {m.GPU_LIMIT: "1"}}
    annotations = {
        "yunikorn.apache.org/task-groups": json.dumps([group]),
        "yunikorn.apache.org/task-group-name": "workers",
    }
    metadata = {"labels": {"applicationId": "app"}, "annotations": annotations}
    world = Memory(SERVING, TWO).put(m.pod("p", gpus=1, metadata=metadata)).run(10)
    (placeholder,) = world.placeholders
    taken = devices_of(world, placeholder)
    world.put(m.pod("q", gpus=1, metadata=metadata)).run().finish(placeholder).run(10)
    assert devices_of(world, "q") == taken != devices_of(world, "p")


@pytest.mark.parametrize("seed", range(20))
def test_each_container_gets_enough_and_the_claim_is_no_larger_than_the_pod(seed):
    rng = random.Random(seed)
    inits = [
        m.container(f"i{n}", rng.randint(0, 5), restartPolicy=rng.choice(["", "Always"]))
        for n in range(3)
    ]
    mains = [m.container(f"c{n}", rng.randint(n, 2)) for n in range(2)]
    pod = msgspec.convert(m.pod("p", containers=mains, initContainers=inits), Pod)
    claim = claim_for(pod, {m.GPU_LIMIT: msgspec.convert(SERVING, DeviceClass)})
    counts = {each.name: each.exactly.count for each in claim.spec.devices.requests}
    assert sum(counts.values()) == pod.requests[m.GPU_LIMIT]
    given = {each["name"]: set() for each in inits + mains}
    for use in uses_of(pod, claim):
        given[use.container].add(use.request)
    busy = set()
    for each in inits + mains:
        own = given[each["name"]]
        assert sum(map(counts.get, own)) >= int(each["resources"]["limits"].get(m.GPU_LIMIT, 0))
        assert not own & busy
        busy |= own if each.get("restartPolicy", "Always") else set()
