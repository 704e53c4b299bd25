import json

import pytest

from moorage.cpus.cpulist import format_cpus, parse_cpus
from moorage.cpus.policy import Pool
from moorage.cpus.pools import build_pools
from moorage.cpus.qos import (
    AGGREGATED_REQUESTS,
    CPU_ENHANCEMENT,
    KOORDINATOR_CLASS,
    KOORDINATOR_CPUS,
    KOORDINATOR_NUMA,
    MEMORY_ENHANCEMENT,
    QOS_LEVEL,
)
from moorage.cpus.request import Refusal
from moorage.cpus.state import State
from tests.support.machines import dynamic, machine, qos, request

BOUND, EXCLUSIVE = qos("dedicated", binding=True), qos("dedicated", exclusive=True)
SHARED_BOUND, RECLAIMED = qos("shared", binding=True), qos("reclaimed")


def pod(containers, annotations=None, **fields):
    containers = containers if type(containers) is list else [containers]
    return containers, {"annotations": annotations or {}, **fields}


def koordinator(name, cpus, **annotations):
    keys = {"cpus_": KOORDINATOR_CPUS, "numa": KOORDINATOR_NUMA}
    texts = {keys[key]: json.dumps(value) for key, value in annotations.items()}
    return pod(cpus, texts, labels={KOORDINATOR_CLASS: name})


def admitted(policy, *pods):
    state = State()
    for number, (containers, fields) in enumerate(pods):
        state = policy.admit(state, request(str(number), *containers, **fields))
    return state


def cpusets(policy, *pods):
    state = admitted(policy, *pods)
    return [format_cpus(policy.cpus_of(state, entry)) for entry in state]


# Unless a row says otherwise, CPUs 0 and 4 are reserved, which leaves 7 on each NUMA node.
CASES = {
    "no CPU idles": (dynamic(machine(1, 1, 4), reserved=0), [pod(0.1), pod(0)], 2 * ["0-7"]),
    "dedicated pods, the second of which keeps to one socket": (
        dynamic(machine(2, 4, 16), reserved=0),
        [pod(2.5, BOUND), pod(9, EXCLUSIVE), pod(1, EXCLUSIVE), pod(5, BOUND)],
        ["0-1,16", "8-15,24-31", "4-7,20-23", "2-3,17-19"],
    ),
    "all containers count, in any order": (dynamic(), [pod([0.1, 4], BOUND)], 2 * ["1-2,8-10"]),
    "and so does the aggregated request": (
        dynamic(),
        [pod(0.1, BOUND | {AGGREGATED_REQUESTS: '{"cpu": "3500m"}'})],
        ["1-2,9-10"],
    ),
    "a damaged one is passed over": (
        dynamic(),
        [pod(2, BOUND | {AGGREGATED_REQUESTS: "{"})],
        ["1,9"],
    ),
    "an init container larger than a NUMA node": (
        dynamic(),
        [pod([("init", 10), 2], BOUND), pod([("init", 1), 2], BOUND)],
        ["1,3,5-9,11-15", "1,9", "2,10", "2,10"],
    ),
    "memory decides the NUMA node": (dynamic(), 2 * [pod(2, BOUND, gib=20)], ["1,9", "5,13"]),
    "and how many": (dynamic(align="restricted"), [pod(2, EXCLUSIVE, gib=40)], ["1-3,5-15"]),
    "an exclusive pod takes the smaller node if services need the larger": (
        dynamic(reserved=3),
        [pod(7), pod(1, EXCLUSIVE)],
        ["5-7,12-15", "1-3,9-11"],
    ),
    "bound pools spread": (dynamic(), 2 * [pod(2, SHARED_BOUND)], ["1-3,8-11", "5-7,12-15"]),
    "or pack": (dynamic(packs_bound_pods=True), 2 * [pod(2, SHARED_BOUND)], 2 * ["1-3,8-11"]),
    "a dedicated pod leaves a bound one its request": (
        dynamic(),
        [pod(6, SHARED_BOUND), pod(2, BOUND)],
        ["1-3,8-11", "5,13"],
    ),
    "devices": (
        dynamic(),
        [pod(2, BOUND, device_nodes={"c0": (1,)}), pod(1, device_nodes={"c0": (1,)}), pod(1)],
        ["5,13", "6-7,12,14-15", "1-3,6-12,14-15"],
    ),
    "a shared pod too large for its device's node": (
        dynamic(),
        [pod(8, device_nodes={"c0": (1,)})],
        ["1-3,5-15"],
    ),
    "isolated CPUs are in no pool, and are pinned last": (
        dynamic(machine(isolated="2-3,10-11")),
        [pod(2, BOUND), pod(8), pod(2, BOUND), pod(0, qos("system"), namespace="kube-system")],
        ["1,9", "5-8,12-15", "2,10", "0-1,4-9,12-15"],
    ),
    "batch stays off the sibling of a dedicated CPU": (
        dynamic(machine(1, 1, 2), reserved=0),
        [pod(1, BOUND), pod(0, RECLAIMED)],
        ["0", "1,3"],
    ),
    "system_cores": (
        dynamic(),
        [
            pod(2, BOUND),
            pod(1, qos("system", cpuset_pool="res"), namespace="kube-system"),
            pod(1, qos("system", binding=True), namespace="kube-system"),
            pod(1, qos("system"), namespace="kube-system"),
        ],
        ["1,9", "0,4", "2-3,5-8,10-15", "0-15"],
    ),
    "Koordinator's classes": (
        dynamic(),
        [koordinator("LSR", 10), koordinator("LS", 1), koordinator("BE", 0)],
        ["1-3,5-6,9-11,13-14", "7-8,12,15", "7-8,15"],
    ),
    "its rules for cores": (
        dynamic(),
        [
            koordinator("LSE", 2, cpus_={"requiredCPUBindPolicy": "FullPCPUs"}),
            koordinator("LSE", 3, cpus_={"requiredCPUBindPolicy": "SpreadByPCPUs"}),
        ],
        ["1,9", "2-3,8"],
    ),
    "reclaimed resources make a pod reclaimed": (
        dynamic(),
        [pod(12), pod(0, borrows=True)],
        ["1-3,5-15", "3,11"],
    ),
}


@pytest.mark.parametrize(("policy", "pods", "expected"), CASES.values(), ids=CASES)
def test_allocation(policy, pods, expected):
    assert cpusets(policy, *pods) == expected


def test_exclusive_pods_cannot_starve_a_service():
    policy = dynamic(machine(2, 2, 32))
    with pytest.raises(Refusal, match="leave the node with 31 shared CPUs for requests of 48"):
        admitted(policy, pod(48), pod(2, EXCLUSIVE))
    with pytest.raises(Refusal, match="leave the node with 31 shared CPUs for requests of 48"):
        admitted(policy, pod(2, EXCLUSIVE), pod(48))


def test_requests_are_added_before_they_are_rounded():
    policy = dynamic(machine(2, 2, 32))
    state = admitted(policy, *100 * [pod(0.05)], pod(40, qos("shared", cpuset_pool="big")))
    sizes = {name: cpus.bit_count() for name, cpus in policy.pools(state).items()}
    assert sizes == {"reserve": 2, "big": 54, "share": 8, "reclaim": 17}


def test_an_init_container_that_runs_again_is_not_refused():
    policy, first = dynamic(), request("0", ("init", 12), 1)
    state = policy.admit(State(), first).without_containers("0", ["c0"])
    state = policy.admit(state, request("1", 13))
    assert len(policy.admit(state, first).of_pod("0")) == 2


def memory(**settings):
    return qos("dedicated") | {MEMORY_ENHANCEMENT: json.dumps(settings)}


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        ([pod(2, qos("dedicated"))], "needs .numa_binding"),
        ([pod(9, BOUND)], "do not fit one NUMA node"),
        ([pod(6, BOUND), pod(6, BOUND), pod(2, BOUND)], "2 CPUs are not free on one NUMA node"),
        ([pod(6, BOUND), pod(6, BOUND), pod(1, EXCLUSIVE)], "not free on unused NUMA nodes"),
        ([pod(1, SHARED_BOUND), pod(1, SHARED_BOUND), pod(1, EXCLUSIVE)], "unused NUMA nodes"),
        ([pod(7.5, SHARED_BOUND)], "7.5 CPUs are not free on one NUMA node; they have 7, 7 left"),
        ([pod(1, SHARED_BOUND, gib=33)], "32Gi of memory left, and it requests 33Gi"),
        ([pod(0), pod(14, EXCLUSIVE)], "no CPU would be left"),
        ([pod(14, EXCLUSIVE), pod(0)], "no CPUs left"),
        (
            [pod(7, BOUND), pod(5, BOUND), pod(1, BOUND), pod(0, RECLAIMED)],
            "every core is reserved, isolated or",
        ),
        ([pod(1, qos("system"), namespace="team")], "only for the system namespaces"),
        ([pod(1, qos("shared", cpuset_pool="reclaim"))], "cannot be the name of a cpuset_pool"),
        ([pod(1, {MEMORY_ENHANCEMENT: '{"numa_binding": true}'})], "memory_enhancement must be"),
        ([pod(1, {CPU_ENHANCEMENT: "[" * 4000})], "cpu_enhancement must be"),
        ([pod(1, memory(numa_binding="true", numa_exlusive="true"))], "mean numa_exclusive"),
        ([pod(1, memory(numa_binding="true", numa_exclusive="True"))], "numa_exclusive is 'True'"),
        ([pod(1, qos("shared", exclusive=True))], "needs numa_binding and dedicated_cores"),
        ([pod(1, qos("shared", numa_binding="true"))], "no setting 'numa_binding'"),
        ([pod(1, qos("reclaimed", binding=True))], "not supported for reclaimed_cores"),
        ([pod(1, qos("shared", align_by_socket="true"))], "align_by_socket is not supported"),
        ([pod(1, {"katalyst.kubewharf.io/qos-level": "x"})], f"did you mean {QOS_LEVEL}"),
        ([pod(3, qos("dedicated", binding=True, full_pcpus_pairing="true"))], "SMTAlignment"),
        ([koordinator("lsr", 1)], "qosClass is 'lsr'"),
        ([pod(1, RECLAIMED, labels={KOORDINATOR_CLASS: "LSR"})], "contradicts"),
        ([koordinator("LSR", 9, numa={"numaTopologyPolicy": "SingleNUMANode"})], "one NUMA node"),
    ],
)
def test_refusals(pods, cause):
    policy = dynamic()
    admitted(policy, *pods[:-1])
    with pytest.raises(Refusal, match=cause):
        admitted(policy, *pods)


@pytest.mark.parametrize(
    ("requests", "sizes"),
    [
        ({}, {"share": 16}),
        ({"a": 2, "b": 4}, {"a": 6, "b": 10}),
        ({"a": 0, "b": 14}, {"a": 2, "b": 14}),
        ({"a": 7.5, "b": 7.5, "c": 1}, {"a": 16, "b": 16, "c": 16}),
    ],
    ids=["empty", "a surplus", "room to burst", "fractions that fit only together"],
)
def test_pool_sizes(requests, sizes):
    milli = {Pool(name): int(1000 * cpus) for name, cpus in requests.items()}
    pools = build_pools(machine(), parse_cpus("0-15"), milli)
    assert {pool.name: cpus.bit_count() for pool, cpus in pools.items()} == sizes
