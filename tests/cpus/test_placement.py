"""The NodeResourceTopologyMatch plugin, in the engine."""

import random

import msgspec
import pytest

from moorage.agent.publishing import topology_manifest
from moorage.cpus.forecast import CANNOT_PIN, TOO_FEW_SHARED, fingerprint
from moorage.cpus.formats import CPU_STATE, NUMA_HINT, decode_hint, with_promise
from moorage.cpus.qos import KOORDINATOR_CLASS, MEMORY_ENHANCEMENT
from moorage.cpus.request import Refusal, request_of
from moorage.cpus.state import State
from moorage.objects.topology import NodeResourceTopology
from tests.support import builders
from tests.support.builders import GPU, make, node
from tests.support.machines import dynamic, machine, native, qos, request
from tests.support.world import World

PLUGIN = "NodeResourceTopologyMatch"
CANNOT_ALIGN = "node(s) couldn't align the pod with their NUMA zones"
SINGLE = native(align="single-numa-node")  # 6 and 8 CPUs to give


def pod(name, *cpus, gpu=0, memory="1Gi", init=(), **keywords):
    def containers(counts, prefix):
        amounts = [{"cpu": count, "memory": memory, GPU: gpu} for count in counts]
        return [
            {"name": f"{prefix}{index}", "resources": {"requests": each, "limits": each}}
            for index, each in enumerate(amounts)
        ]

    spec = {"containers": containers(cpus, "c"), "initContainers": containers(init, "i")}
    return builders.pod(name, **spec, **keywords)


def published(name, policy=SINGLE, *pods):
    state = State()
    for each in pods:
        state = policy.admit(state, with_promise(request_of(each)))
    return msgspec.convert(topology_manifest(name, policy, state), NodeResourceTopology)


def exported(name, *zones, size=8, policies=(), **attributes):
    """Each zone is its free CPUs, or those and its free GPUs."""

    def zone(number, cpus, gpus=None):
        amounts = {"cpu": (size, cpus)} | ({} if gpus is None else {GPU: (2, gpus)})
        resources = [{"name": n, "capacity": c, "available": a} for n, (c, a) in amounts.items()]
        return {"name": f"node-{number}", "type": "Node", "resources": resources}

    defaults = {} if policies else {"topologyManagerPolicy": "single-numa-node"}
    return make(
        NodeResourceTopology,
        name,
        topologyPolicies=list(policies),
        attributes=[{"name": k, "value": v} for k, v in (defaults | attributes).items()],
        zones=[zone(n, *(z if type(z) is tuple else [z])) for n, z in enumerate(zones)],
    )


def hint(world, name):
    return decode_hint(world.pods[name].annotations[NUMA_HINT])


def scores(world, candidate):
    return {
        name: each.get(PLUGIN) for name, each in world.engine.view.judge(candidate).scores.items()
    }


def test_without_objects_it_takes_no_part():
    world = World(node("a"), node("b"), pod("p", 2)).run()
    assert NUMA_HINT not in world.pods["p"].annotations
    assert scores(world, pod("q", 1)) == {"a": None, "b": None}


def test_a_burst_is_not_promised_the_same_zone():
    world = World(node("a", 14), published("a"), *(pod(name, 4) for name in "pqr")).run()
    assert [hint(world, name) for name in "pqr"] == [{"c0": {0: 4}}, *2 * [{"c0": {1: 4}}]]
    world = World(node("a", 15), published("a"), *(pod(name, 5) for name in "pqr")).run()
    assert set(world.placed) == {"p", "q"}
    assert f"1 {CANNOT_ALIGN}" in world.why("r")


def test_a_promise_is_counted_once_until_and_after_it_is_published():
    world = World(node("a", 99), published("a"), pod("p", 6), pod("q", 4)).run()
    world.add(published("a", SINGLE, world.pods["q"]), pod("r", 5), pod("s", 4, at=1)).run()
    assert set(world.placed) == {"p", "q", "s"}
    world.finish("p").run(15)
    assert hint(world, "r") == {"c0": {0: 5}}


def test_promises_outlast_the_scheduler():
    before = World(node("a", 99), published("a"), pod("p", 5), pod("q", 5)).run()
    after = World(node("a", 99), published("a"), *before.pods.values(), pod("r", 5)).run()
    assert "r" not in after.placed


def test_an_init_containers_leftovers_are_free_once_the_agent_says_so():
    world = World(node("a", 99), published("a"), pod("p", 2, init=[8]), pod("q", 6), pod("r", 6))
    assert set(world.run().placed) == {"p", "q"}
    started = pod("p", 2, annotations=world.pods["p"].annotations)
    assert "r" in world.add(published("a", SINGLE, started)).run(15).placed


def test_a_static_pod_is_counted_once_under_its_two_uids():
    mirror = pod("p", 6, on="a", annotations={"kubernetes.io/config.mirror": "static"})
    assert (
        "q"
        in World(node("a", 99), published("a", SINGLE, mirror), mirror, pod("q", 8)).run().placed
    )


def test_preemption_frees_one_zone_and_keeps_it_for_the_preemptor():
    running = [pod("left", 4, on="a", priority=5), pod("right", 4, on="a")]
    world = World(node("a", 99), published("a", SINGLE, *running), *running)
    world.add(pod("big", 8, priority=9)).run()
    assert world.evicted == ["right"]
    assert "small" not in world.add(pod("small", 3)).run().placed
    world.finish("right").run(15)
    assert (hint(world, "big"), world.evicted) == ({"c0": {1: 8}}, ["right"])


@pytest.mark.parametrize(
    ("policy", "hopeless", "message"),
    [
        (SINGLE, pod("p", 9, priority=9), CANNOT_ALIGN),
        (native(None, "full-pcpus-only"), pod("p", 3, priority=9), "not a whole number of cores"),
        (dynamic(), pod("p", 2, priority=9, annotations=qos("dedicated")), "numa_binding"),
    ],
)
def test_nobody_is_evicted_for_a_pod_that_the_node_would_never_take(policy, hopeless, message):
    world = World(node("a", 99), published("a", policy), pod("v", 2, on="a"), hopeless).run()
    assert (world.evicted, message in world.why("p")) == ([], True)


def test_exclusive_numa_nodes():
    pods = [pod(name, 1, annotations=qos("dedicated", exclusive=True)) for name in "pqr"]
    world = World(node("a", 99), published("a", dynamic()), *pods, pod("shared", 1)).run()
    assert set(world.placed) == {"p", "q"}
    assert TOO_FEW_SHARED in world.why("shared")


@pytest.mark.parametrize("known_by", ["its pod", "the agent", "both"])
def test_a_service_keeps_its_request_beside_exclusive_pods(known_by):
    policy, service = dynamic(machine(2, 4, 32)), builders.pod("service", 40, on="a")
    state = published("a", policy, *([] if known_by == "its pod" else [service]))
    pods = [pod(name, 2, annotations=qos("dedicated", exclusive=True)) for name in "pq"]
    world = World(
        node("a", 62), state, *([] if known_by == "the agent" else [service]), *pods
    ).run()
    assert ("p" in world.placed, TOO_FEW_SHARED in world.why("q")) == (True, True)


def test_preemption_frees_shared_cpus_and_takes_no_more_than_it_needs():
    running = [builders.pod(name, 4, on="a", priority=n) for n, name in enumerate("xyz")]
    world = World(node("a", 99), published("a", dynamic(), *running), *running)
    world.add(pod("db", 1, priority=9, annotations=qos("dedicated", exclusive=True))).run()
    assert world.evicted == ["x", "y"]
    assert "db" in world.finish("x", "y").run(15).placed


def test_a_pod_level_request_counts():
    whole = builders.pod("whole", None, on="a", resources={"requests": {"cpu": "12"}})
    world = World(node("a", 99), published("a", dynamic()), whole, builders.pod("more", 3)).run()
    assert TOO_FEW_SHARED in world.why("more")


def test_bound_pods_must_fit_one_numa_node_in_cpus_and_memory():
    bound = {"annotations": qos("shared", binding=True)}
    pods = [pod(name, 2, memory="20Gi", **bound) for name in "pqr"] + [pod("wide", 7.5, **bound)]
    world = World(node("a", 99, "1Ti"), published("a", dynamic()), *pods).run()
    assert set(world.placed) == {"p", "q"}
    assert [hint(world, name) for name in "pq"] == [{"c0": {0: 2}}, {"c0": {1: 2}}]


PINNING = {
    "Katalyst's": {"annotations": qos("dedicated", binding=True)},
    "a bound shared pod": {"annotations": qos("shared", binding=True)},
    "Koordinator's": {"labels": {KOORDINATOR_CLASS: "LSR"}},
}


@pytest.mark.parametrize("asks", PINNING.values(), ids=PINNING)
def test_a_pod_that_asks_for_pinning_goes_only_where_it_gets_it(asks):
    world = World(node("bare", 99), pod("p", 1.5, **asks), pod("plain", 1.5)).run()
    assert (list(world.placed), CANNOT_PIN in world.why("p")) == (["plain"], True)
    world.add(node("kubelet", 99), exported("kubelet", 8, 8), pod("whole", 2, **asks)).run(15)
    assert (world.placed["whole"], "p" in world.placed) == ("kubelet", False)
    assert world.add(node("a", 4), published("a", dynamic())).run(15).placed["p"] == "a"


def test_a_misspelt_annotation_keeps_the_pod_waiting_on_any_cluster():
    memory = '{"numa_binding": "true", "numa_exlusive": "true"}'
    misspelt = pod("p", 2, annotations=qos("dedicated") | {MEMORY_ENHANCEMENT: memory})
    assert "did you mean numa_exclusive?" in World(node("a"), misspelt).run().why("p")


def test_system_cores_are_for_system_namespaces():
    pods = [
        pod(name, 1, namespace=name, annotations=qos("system")) for name in ("kube-system", "b")
    ]
    world = World(node("a"), published("a", dynamic()), *pods).run()
    assert (list(world.placed), "system namespaces" in world.why("b")) == (["kube-system"], True)


def test_an_unreadable_state_falls_back_on_the_zones(caplog):
    topology = published("a")
    topology.annotations[CPU_STATE] = '{"version": 2}'
    world = World(node("a", 99), topology, pod("p", 9), pod("q", 8)).run()
    assert (set(world.placed), "version 2" in caplog.text) == ({"q"}, True)


@pytest.mark.parametrize("align", ["single-numa-node", "restricted"])
@pytest.mark.parametrize("plugin_on", [True, False])
def test_agents_accept_a_burst_in_any_order_thanks_to_the_plugin(align, plugin_on):
    rng, policy = random.Random(1), native(machine(2, 4, 24), align=align)
    pods = [pod(f"p{n}", rng.choice([1, 2, 5, 7, 9, 14]), at=n / 100) for n in range(60)]
    profile = {} if plugin_on else {"plugins": {"multiPoint": {"disabled": [{"name": PLUGIN}]}}}
    nodes = [each for name in "abcde" for each in (node(name, 46, "1Ti"), published(name, policy))]
    world = World(*nodes, *pods, profile=profile).run()
    states, refused = dict.fromkeys("abcde", State()), 0
    for name, where in rng.sample(list(world.placed.items()), len(world.placed)):
        try:
            states[where] = policy.admit(states[where], with_promise(request_of(world.pods[name])))
        except Refusal:
            refused += 1
    assert (refused == 0) == plugin_on
    assert not plugin_on or sum(state.exclusive.bit_count() for state in states.values()) > 200


RESTRICTED = {"topologyManagerPolicy": "restricted"}
EXPORTED = {
    "one zone fits": (exported("a", 3, 4), [pod("p", 4)], "p"),
    "no zone fits": (exported("a", 3, 3), [pod("p", 4)], ""),
    "fractions are not aligned": (exported("a", 3, 3), [pod("p", 4.5)], "p"),
    "nor are Burstable pods": (exported("a", 3, 3), [builders.pod("p", 4)], "p"),
    "best effort admits": (
        exported("a", 3, 3, topologyManagerPolicy="best-effort"),
        [pod("p", 4)],
        "p",
    ),
    "containers apart": (exported("a", 3, 3), [pod("p", 3, 3, init=[3])], "p"),
    "an init container ties the app to its zone": (
        exported("a", 3, 8),
        [pod("p", 6, init=[1])],
        "",
    ),
    "unless that zone is full": (exported("a", 0, 8), [pod("p", 6, init=[1])], "p"),
    "its leftovers stay taken": (exported("a", 8, 0), [pod("p", 1, init=[8]), pod("q", 4)], "p"),
    "containers together": (exported("a", 3, 3, topologyManagerScope="pod"), [pod("p", 3, 3)], ""),
    "the older form": (
        exported("a", 3, 3, policies=["SingleNUMANodePodLevel"]),
        [pod("p", 2, 2)],
        "",
    ),
    "a GPU in another zone": (exported("a", (4, 0), (1, 2)), [pod("p", 2, gpu=1)], ""),
    "a GPU that no zone lists": (exported("a", 4, 1), [pod("p", 2, gpu=1)], "p"),
    "restricted, too scattered": (exported("a", 5, 5, **RESTRICTED), [pod("p", 6)], ""),
    "restricted, too large for one": (exported("a", 5, 5, **RESTRICTED), [pod("p", 10)], "p"),
    "a burst": (exported("a", 6, 6), [pod(name, 4) for name in "pqr"], "pq"),
    "a burst that fills": (exported("a", 8, 8), [pod(name, 4) for name in "pqrst"], "pqrs"),
    "safe in one order only": (exported("a", 4, 2), [pod("p", 4), pod("q", 2)], "p"),
    "a bad quantity": (exported("a", "many"), [pod("p", 4)], "p"),
}


@pytest.mark.parametrize(("topology", "pods", "placed"), EXPORTED.values(), ids=EXPORTED)
def test_other_exporters(topology, pods, placed):
    assert "".join(World(node("a", 99, gpu=4), topology, *pods).run().placed) == placed


@pytest.mark.parametrize("proof", ["fingerprint", "running"])
def test_a_deduction_ends_when_the_exporter_has_counted_the_pod(proof):
    world = World(node("a", 99), exported("a", 4, 4), pod("p", 4)).run()
    world.edit("p", status={"phase": "Pending", "startTime": None})
    world.add(exported("a", 0, 4), pod("q", 4)).run()
    assert "q" not in world.placed
    if proof == "running":
        world.edit("p", status={"phase": "Running"})
    counted = fingerprint([world.pods["p"]] if proof == "fingerprint" else [])
    world.add(exported("a", 0, 4, nodeTopologyPodsFingerprint=counted))
    assert "q" in world.run(15).placed


def test_the_fingerprint_of_no_pods_is_xxh64_of_nothing():
    assert fingerprint([]) == "pfp0v001ef46db3751d8e999"


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("LeastNUMANodes", [94, 82, 94, 0]),
        ("LeastAllocated", [33, 0, 50, 0]),
        ("MostAllocated", [50, 0, 50, 0]),
        ("BalancedAllocation", [100, 0, 100, 0]),
    ],
)
def test_scores(strategy, expected):
    policy = native(align="best-effort")
    scattered = policy.admit(State(), request("x", 3, 5))
    config = [{"name": PLUGIN, "args": {"scoringStrategy": {"type": strategy}}}]
    world = World(
        *(node(name, 99) for name in "abcd"),
        published("a", policy),
        msgspec.convert(topology_manifest("b", policy, scattered), NodeResourceTopology),
        exported("c", 8, 3),
        profile={"pluginConfig": config},
    )
    assert list(scores(world, pod("p", 4)).values()) == expected
    assert set(scores(world, builders.pod("burstable")).values()) == {100}
