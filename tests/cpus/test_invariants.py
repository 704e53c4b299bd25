"""Whatever comes and goes, on any machine and under any settings."""

import contextlib
import random
from collections import defaultdict
from itertools import combinations

import msgspec
import pytest
from msgspec.structs import replace

from moorage.agent.publishing import topology_manifest
from moorage.cpus.cpulist import format_cpus, union
from moorage.cpus.formats import NUMA_HINT, decode_hint, with_promise
from moorage.cpus.hints import TopologyPolicy
from moorage.cpus.options import Option
from moorage.cpus.qos import KOORDINATOR_CLASS, QosLevel, read_qos
from moorage.cpus.request import Kind, Refusal, request_of
from moorage.cpus.state import State
from moorage.objects.topology import NodeResourceTopology
from tests.support import builders
from tests.support.machines import dynamic, machine, native, qos
from tests.support.world import World

ASKS = [
    *3 * [{}],
    {"annotations": qos("dedicated", binding=True)},
    {"annotations": qos("dedicated", exclusive=True)},
    {"annotations": qos("shared", binding=True)},
    {"annotations": qos("shared", cpuset_pool="other")},
    {"annotations": qos("reclaimed")},
    {"annotations": qos("system"), "namespace": "kube-system"},
    {"labels": {KOORDINATOR_CLASS: "LSR"}},
]


def random_policy(rng, isolating=True):
    sockets, threads = rng.choice([1, 2]), rng.choice([1, 2])
    nodes = sockets * rng.choice([1, 2])
    cores = nodes * rng.randint(3, 6)
    isolated = rng.getrandbits(cores * threads) & rng.getrandbits(cores * threads) & ~1
    isolated = format_cpus(isolated) if isolating and rng.random() < 0.2 else ""
    topology = machine(
        sockets, nodes, cores, threads, interleaved=rng.random() < 0.3, isolated=isolated
    )
    align = rng.choice(list(TopologyPolicy))
    if rng.random() < 0.65:
        options = {"shares_reserved": rng.random() < 0.3, "packs_bound_pods": rng.random() < 0.3}
        return dynamic(topology, align=align, reserved=rng.randint(0, 2), **options)
    while True:
        options, scope = (
            rng.sample(list(Option), rng.randint(0, 2)),
            rng.choice(["container", "pod"]),
        )
        with contextlib.suppress(ValueError):
            return native(topology, *options, align=align, scope=scope, reserved=rng.randint(1, 2))


def random_pod(rng, name, inits=True):
    def container(name, **fields):
        cpus = rng.choice([0, 0.1, 0.5, 1, 1, 1.5, 2, 2, 2, 3, 4, 7])
        amounts = {"cpu": str(cpus), "memory": rng.choice(["1Gi", "1Gi", "1Gi", "20Gi"])}
        resources = {"requests": amounts, "limits": amounts if guaranteed else {}}
        return {"name": name, "resources": resources, **fields}

    guaranteed, kinds = rng.random() < 0.7, ["", "Always"] if inits else ["Always"]
    first = [
        container(f"i{n}", restartPolicy=rng.choice(kinds)) for n in range(rng.choice([0, 0, 1, 2]))
    ]
    apps = [container(f"c{n}") for n in range(rng.choice([1, 1, 2]))]
    return builders.pod(name, containers=apps, initContainers=first, **rng.choice(ASKS))


def check(policy, state, requests):
    """Judged from the cpusets alone, without the policy's own sums."""
    topology, owned = policy.topology, [state.held_by(uid) for uid in state.pods]
    assert sum(owned) == state.exclusive
    assert not state.exclusive & (policy.reserved | ~topology.cpus)
    starting = policy.NAME == "native" and any(e.kind is Kind.INIT and e.cpus for e in state)
    wanted, memory, used = defaultdict(int), defaultdict(int), 0
    for entry in state:
        cpus, asks = policy.cpus_of(state, entry), read_qos(requests[entry.pod_uid])
        level = asks.level if policy.NAME == "dynamic" else QosLevel.SHARED
        assert cpus
        assert not cpus & topology.isolated & ~state.held_by(entry.pod_uid) or not policy.shared(
            state
        )
        if level is QosLevel.RECLAIMED:
            assert not cpus & (state.exclusive | topology.isolated)
        elif level is not QosLevel.SYSTEM:
            used |= cpus
            assert not cpus & state.exclusive & ~state.held_by(entry.pod_uid)
            # Until the apps start, the pool may lack the CPUs that their init containers hold.
            assert 1000 * cpus.bit_count() >= entry.cpu_milli or starting
            if entry.kind is not Kind.INIT:
                wanted[cpus] += entry.cpu_milli
        if asks.pins and entry.kind is Kind.APP:
            assert entry.cpus or level is QosLevel.SHARED
            assert tuple(topology.count_by_node(cpus)) == entry.numa_nodes or not asks.numa_binding
            assert asks.numa_exclusive or not asks.numa_binding or len(entry.numa_nodes) == 1
        if entry.kind is not Kind.INIT:
            memory[entry.numa_nodes] += entry.memory_bytes
    assert all(size <= len(nodes) << 35 for nodes, size in memory.items() if nodes)
    # Hall's condition: any containers together have as many CPUs as they request together.
    overlapping = [cpus for cpus in wanted if not cpus & state.exclusive]
    groups = (g for n in range(1, len(overlapping) + 1) for g in combinations(overlapping, n))
    for group in [] if starting else [*groups, *([cpus] for cpus in wanted)]:
        assert sum(map(wanted.get, group)) <= 1000 * union(group).bit_count()
    unbound = (
        e for e in state if not (e.cpus or e.numa_binding) and e.qos_level is QosLevel.SHARED
    )
    assert not any(unbound) or not policy.shared(state) & ~used


@pytest.mark.parametrize("seed", range(4))
def test_no_admitted_service_has_fewer_cpus_than_it_requested(seed):
    rng, outcomes = random.Random(seed), defaultdict(int)
    for _ in range(100):
        policy, state, requests = random_policy(rng), State(), {}
        for _ in range(20):
            pod = request_of(random_pod(rng, f"p{rng.randrange(10)}"))
            before, requests[pod.uid] = state.without_pods([pod.uid]), pod
            try:
                state = policy.admit(before, pod)
                outcomes["admitted"] += 1
            except Refusal as refusal:
                state = before
                outcomes[refusal.reason] += 1
            assert all(state.held_by(uid) == before.held_by(uid) for uid in before.pods)
            check(policy, state, requests)
            started = rng.choice([*state.pods, ""])
            inits = [e.container for e in state.of_pod(started).values() if e.kind is Kind.INIT]
            state = state.without_containers(started, inits)
            check(policy, state, requests)
    assert min(outcomes[each] for each in ("admitted", Refusal.SHORTAGE, Refusal.TOPOLOGY)) > 50


def published(policy, state):
    return msgspec.convert(topology_manifest("n", policy, state), NodeResourceTopology)


@pytest.mark.parametrize("seed", range(4))
def test_the_scheduler_binds_a_pod_exactly_when_the_agent_admits_it(seed):
    rng, outcomes = random.Random(seed), defaultdict(int)
    for _ in range(25):
        policy, state = random_policy(rng), State()
        world = World(builders.node("n", 9999, "99Ti"), published(policy, state))
        for number in range(14):
            pod = random_pod(rng, f"p{number}")
            try:
                alone = policy.admit(state, request_of(pod))
            except Refusal:
                alone = None
            placed = pod.name in world.add(pod).run().placed
            assert placed == (alone is not None)
            outcomes[placed] += 1
            if placed:
                state = policy.admit(state, with_promise(request_of(world.pods[pod.name])))
                assert counts(policy, state, pod.uid) == counts(policy, alone, pod.uid)
                assert counts(policy, state, pod.uid).items() <= promise(world, pod).items()
            else:
                world.finish(pod.name)
            if world.placed and rng.random() < 0.25:
                leaving = world.pods[rng.choice(sorted(world.placed))]
                state = state.without_pods([leaving.uid])
                world.finish(leaving.name).add(published(policy, state))
            elif rng.random() < 0.5:  # otherwise the scheduler must go by its own promises
                world.add(published(policy, state))
    assert min(outcomes.values()) > 50


def counts(policy, state, uid):
    entries = state.of_pod(uid).items()
    return {name: policy.topology.count_by_node(e.cpus) for name, e in entries if e.cpus}


def promise(world, pod):
    hint = world.pods[pod.name].annotations.get(NUMA_HINT)
    return decode_hint(hint) if hint else {}


@pytest.mark.parametrize("seed", range(2))
def test_promises_hold_in_whatever_order_the_pods_arrive(seed):
    rng = random.Random(seed)
    for _ in range(40):
        policy = random_policy(rng, isolating=False)
        pods = [random_pod(rng, f"p{number}") for number in range(12)]
        world = World(builders.node("n", 9999, "99Ti"), published(policy, State()), *pods).run()
        state = State()
        for name in rng.sample(sorted(world.placed), len(world.placed)):
            pod = with_promise(request_of(world.pods[name]))
            if read_qos(pod).level is not QosLevel.RECLAIMED:  # those are promised nothing
                state = policy.admit(state, replace(pod, uid=name))
                assert counts(policy, state, name).items() <= pod.promised.items()
