import pytest

from moorage.cpus.cpulist import format_cpus
from moorage.cpus.dynamic import end_ramp_ups
from moorage.cpus.pools import build_pools
from moorage.cpus.reclaim import ReclaimSettings, reclaimed_capacity
from moorage.cpus.request import CPU_ENHANCEMENT, MEMORY_ENHANCEMENT, Refusal
from moorage.cpus.state import State
from tests.support.machines import dynamic, machine, qos, request

BOUND, EXCLUSIVE = qos("dedicated", binding=True), qos("dedicated", exclusive=True)


def admitted(policy, *pods):
    state = State()
    for number, (cpus, annotations) in enumerate(pods):
        state = policy.admit(state, request(str(number), cpus, annotations=annotations), 100)
    return state


def cpusets(policy, state):
    return [format_cpus(policy.cpus_of(state, entry)) for entry in state]


def test_the_first_pools():
    pools = dynamic().pools(State())
    assert {name: format_cpus(cpus) for name, cpus in pools.items()} == {
        "reserve": "0,4",
        "reclaim": "1,5,9,13",
    }


def test_dedicated_pods():
    policy = dynamic(machine(2, 4, 16), reserved=0)
    state = admitted(policy, (2.5, BOUND), (9, EXCLUSIVE), (1, EXCLUSIVE), (5, BOUND))
    # The second would be on nodes 1 and 2, but those are in different sockets.
    assert cpusets(policy, state) == ["0-1,16", "8-15,24-31", "4-7,20-23", "2-3,17-19"]


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        ([(2, qos("dedicated"))], "needs .numa_binding"),
        ([(9, BOUND)], "do not fit one NUMA node"),
        ([(6, BOUND), (6, BOUND), (2, BOUND)], "2 CPUs are not free on one NUMA node"),
        ([(6, BOUND), (6, BOUND), (1, EXCLUSIVE)], "not free on unused NUMA nodes"),
        ([(1, {}), (16, EXCLUSIVE)], "no CPU would be left"),
        ([(16, EXCLUSIVE), (1, {})], "every CPU is reserved or dedicated"),
        ([(1, qos("shared", cpuset_pool="reclaim"))], "cannot be the name of a cpuset_pool"),
        ([(1, {MEMORY_ENHANCEMENT: '{"numa_binding": true}'})], "memory_enhancement must be"),
        ([(1, {CPU_ENHANCEMENT: "[" * 4000})], "cpu_enhancement must be"),
    ],
)
def test_refusals(pods, cause):
    policy = dynamic(reserved=0 if (16, EXCLUSIVE) in pods else 2)
    with pytest.raises(Refusal, match=cause):
        admitted(policy, *pods)


def test_a_shared_container_ramps_up_and_then_joins_its_pool():
    policy = dynamic(reclaiming=True)
    state = admitted(
        policy, (2, qos("shared", cpuset_pool="batch")), (1.5, {}), (0, qos("reclaimed"))
    )
    assert cpusets(policy, end_ramp_ups(state, 129)) == 3 * ["1-3,5-15"]
    assert cpusets(policy, end_ramp_ups(state, 130)) == ["1,9", "2,10", "3,5-8,11-15"]
    assert end_ramp_ups(state, 0) == end_ramp_ups(state, 130)  # the clock was set back


def test_system_cores():
    policy = dynamic()
    levels = [qos("system", cpuset_pool="res"), qos("system", binding=True), qos("system")]
    state = admitted(policy, (2, BOUND), *((1, each) for each in levels))
    assert cpusets(policy, state) == ["1,9", "0,4", "2-3,5-8,10-15", "0-15"]


@pytest.mark.parametrize(
    ("demands", "reclaiming", "sizes", "overlap"),
    [
        ({"a": 2, "b": 4, "idle": 0}, True, {"a": 2, "b": 4, "reclaim": 10}, 0),
        ({"a": 2, "b": 4}, False, {"a": 4, "b": 8, "reclaim": 4}, 0),
        ({"a": 10, "b": 30}, True, {"a": 4, "b": 12, "reclaim": 4}, 4),
        ({"a": 1, "b": 1, "c": 98}, True, {"a": 1, "b": 1, "c": 14, "reclaim": 4}, 4),
        (dict.fromkeys("abcdefghijklmnopq", 1), True, None, 16 * 16 + 4),
    ],
)
def test_pool_sizes(demands, reclaiming, sizes, overlap):
    topology = machine()
    pools = build_pools(topology, topology.cpus, demands, reclaiming=reclaiming)
    found = {name: cpus.bit_count() for name, cpus in pools.items()}
    assert found == (sizes or {**dict.fromkeys(demands, 16), "reclaim": 4})
    assert sum(found.values()) == 16 + overlap


@pytest.mark.parametrize(("requested", "cpu_milli", "gib"), [(2, 7000, 58), (60, 4000, 5)])
def test_reclaimed_capacity(requested, cpu_milli, gib):
    floor = {"cpu": 4000, "memory": 5 << 30}
    settings = ReclaimSettings({"cpu": 4000, "memory": 4 << 30}, {"cpu": 1000}, floor)
    policy = dynamic(reclaiming=True)
    state = end_ramp_ups(admitted(policy, (requested, {})), 200)
    capacity = reclaimed_capacity(settings, policy, state, requested << 30)
    assert list(capacity.values()) == [cpu_milli, gib << 30]
