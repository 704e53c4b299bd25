"""Whatever comes and goes, under any settings."""

import contextlib

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from moorage.cpus.dynamic import end_ramp_ups
from moorage.cpus.forecast import AgentOutlook
from moorage.cpus.hints import TopologyPolicy
from moorage.cpus.options import Option
from moorage.cpus.request import Kind, QosLevel, Refusal
from moorage.cpus.state import State
from tests.support.machines import dynamic, machine, native, qos, request

MACHINES = [machine(), machine(2, 4, 16, caches=8, interleaved=True), machine(4, 2, 12, 1)]
LEVELS = [
    *(qos("dedicated", binding=True), qos("dedicated", exclusive=True)),
    *({}, qos("shared", cpuset_pool="batch"), qos("reclaimed"), qos("system")),
]
sizes = st.sampled_from([0, 0.5, 1, 2, 2, 3, 4, 4, 6, 10])
pods = st.builds(
    lambda uid, first, apps, annotations: request(str(uid), *first, *apps, annotations=annotations),
    st.integers(0, 7),
    st.lists(st.tuples(st.sampled_from(["init", "sidecar"]), sizes), max_size=2),
    st.lists(sizes, min_size=1, max_size=2),
    st.sampled_from(LEVELS),
)


@st.composite
def policies(draw):
    topology, align = draw(st.sampled_from(MACHINES)), draw(st.sampled_from(list(TopologyPolicy)))
    if draw(st.integers(0, 3)) == 3:
        reserved, reclaiming = draw(st.integers(0, 2)), draw(st.booleans())
        return dynamic(topology, align=align, reserved=reserved, reclaiming=reclaiming)
    options = draw(st.sets(st.sampled_from(list(Option)), max_size=2))
    scope, reserved = draw(st.sampled_from(["container", "pod"])), draw(st.integers(1, 3))
    try:
        return native(topology, *options, align=align, scope=scope, reserved=reserved)
    except ValueError:
        return assume(False)


@settings(max_examples=200)
@given(policies(), st.lists(pods, min_size=5, max_size=16))
def test_no_cpu_is_owned_twice(policy, arrivals):
    state = State()
    for now, pod in enumerate(arrivals):
        before = state = end_ramp_ups(state.without_pods([pod.uid]), 10 * now)
        with contextlib.suppress(Refusal):
            state = policy.admit(state, pod, 10 * now)
        assert all(state.held_by(uid) == before.held_by(uid) for uid in before.pods)
        owned = [state.held_by(uid) for uid in state.pods]
        assert sum(owned) == state.exclusive
        assert not state.exclusive & (policy.reserved | ~policy.topology.cpus)
        for entry in state:
            cpus = policy.cpus_of(state, entry)
            assert cpus
            if not entry.cpus and entry.qos_level is not QosLevel.SYSTEM:
                assert not cpus & state.exclusive
            elif policy.NAME == "native":
                assert cpus.bit_count() * 1000 == entry.cpu_milli
        if policy.NAME == "native":
            running = [entry.cpus for entry in state if entry.kind is not Kind.INIT]
            assert sum(running).bit_count() == sum(cpus.bit_count() for cpus in running)


@settings(max_examples=200)
@given(policies(), st.lists(pods, min_size=4, max_size=12), st.randoms(use_true_random=False))
def test_promises_hold_in_whatever_order_the_pods_arrive(policy, arrivals, random):
    expected, promised = State(), []
    for number, pod in enumerate(arrivals):
        pod = replace(pod, uid=str(number))
        # Containers in pools are promised nothing.
        if policy.wants_exclusive(pod) and all(
            c.cpu_milli % 1000 == 0 < c.cpu_milli for c in pod.containers
        ):
            with contextlib.suppress(Refusal):
                promise = AgentOutlook(policy, 0, False, expected).promise(pod)
                promised.append(replace(pod, promised=promise))
                expected = policy.admit(expected, promised[-1])
    random.shuffle(promised)
    state = State()
    for pod in promised:
        state = policy.admit(state, pod)
        entries = state.of_pod(pod.uid).items()
        assert {name: policy.topology.count_by_node(e.cpus) for name, e in entries} == pod.promised
