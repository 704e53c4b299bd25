import pytest

from moorage.cpus.cpulist import format_cpus, parse_cpus
from moorage.cpus.options import Option, parse_options
from moorage.cpus.request import Refusal
from moorage.cpus.state import State
from moorage.cpus.topology import Topology
from tests.support.machines import machine, native, qos, request

SHORTAGE = "OutOfcpu"
TOPOLOGY, SMT, OTHER = "TopologyAffinityError", "SMTAlignmentError", "UnexpectedAdmissionError"
FOUR_NODES = machine(2, 4, 16)
# Two cores of two threads, and three of one.
HYBRID_CORES = {int(text[0]): parse_cpus(text) for text in ("0-1", "2-3", "4", "5", "6")}
ADJACENT = Topology({0: 255}, {0: 255}, {0: 255}, {n: 3 << n for n in range(0, 8, 2)})
HYBRID = Topology({0: 127}, {0: 127}, {0: 127}, HYBRID_CORES)


def outcomes(policy, pods):
    state = State()
    for number, pod in enumerate(pods):
        try:
            state = policy.admit(
                state, request(str(number), *(pod if type(pod) is list else [pod]))
            )
            yield " ".join(format_cpus(e.cpus) or "-" for e in state.of_pod(str(number)).values())
        except Refusal as refusal:
            yield refusal.reason


CASES = {
    "cores first, then the half-used core": (native(), [3, 1], ["1-2,9", "10"]),
    "a whole NUMA node": (native(), [8], ["4-7,12-15"]),
    "packing is not alignment": (native(), [7], ["1-4,9-11"]),
    "too many": (native(), [15, 14, 1], [OTHER, "1-7,9-15", OTHER]),
    "spreading whole cores splits none on a hybrid part": (
        native(HYBRID, "full-pcpus-only", "distribute-cpus-across-numa", reserved=1),
        [3],
        ["0-1,5"],
    ),
    "nor does aligning by cache": (
        native(HYBRID, "full-pcpus-only", "prefer-align-cpus-by-uncorecache", reserved=1),
        [1],
        ["5"],
    ),
    "fractions share": (native(), [[1.5, 2]], ["- 1,9"]),
    "best effort aligns if it can": (
        native(align="best-effort"),
        [7, 7],
        ["4-7,12-14", "1-3,9-11,15"],
    ),
    "restricted judges by an empty machine": (
        native(align="restricted"),
        [7, 7],
        ["4-7,12-14", TOPOLOGY],
    ),
    "restricted spans nodes if it must": (native(align="restricted"), [10], ["1,4-7,9,12-15"]),
    "a single node or nothing": (native(align="single-numa-node"), [10], [TOPOLOGY]),
    "container scope": (native(align="single-numa-node"), [[4, 4]], ["1-2,9-10 4-5,12-13"]),
    "pod scope": (
        native(align="single-numa-node", scope="pod"),
        [[4, 4], [4, 4]],
        ["4-5,12-13 6-7,14-15", TOPOLOGY],
    ),
    "whole cores": (native(None, "full-pcpus-only"), [3, 4, 12], [SMT, "1-2,9-10", SMT]),
    "never a reserved CPU's sibling": (
        native(None, "full-pcpus-only", reserved=1),
        [14, 2],
        ["1-7,9-15", SMT],
    ),
    "whole hybrid cores": (
        native(HYBRID, "full-pcpus-only", reserved=1),
        [3, 1, 1],
        ["0-1,5", "6", SMT],
    ),
    "across NUMA": (native(None, "distribute-cpus-across-numa"), [10], ["1-6,9-10,12-13"]),
    "across cores": (native(None, "distribute-cpus-across-cores"), [3], ["2-3,8"]),
    "by cache": (
        native(machine(1, 1, 8, caches=2), "prefer-align-cpus-by-uncorecache"),
        [7],
        ["4-7,12-14"],
    ),
    "by socket": (
        native(FOUR_NODES, "align-by-socket", align="restricted"),
        [7],
        ["1-4,17-19"],
    ),
    "init CPUs are reused": (native(), [[("init", 4), 2, 4]], ["1-2,9-10 1,9 2-3,10-11"]),
    "a sidecar's are not": (native(), [[("sidecar", 2), 2]], ["1,9 2,10"]),
    "reused before any others": (native(), [[("init", 8), 2]], ["4-7,12-15 4,12"]),
    "an emptied pool": (native(None, "strict-cpu-reservation"), [14, 0.5], ["1-7,9-15", SHORTAGE]),
    "across cores whose threads have adjacent numbers": (
        native(ADJACENT, "distribute-cpus-across-cores", reserved=1),
        [2, 3],
        ["2,4", "1,3,6"],
    ),
    "no pod is pinned at the expense of shared requests": (
        native(),
        [10.5, 6, 5, 0.6, 0.5],
        ["-", SHORTAGE, "1-3,9-10", SHORTAGE, "-"],
    ),
    "an init container does not tie its app to a small NUMA node": (
        native(align="single-numa-node"),
        [[("init", 1), 8]],
        ["4 4-7,12-15"],
    ),
    "a large init container in the pool borrows its app's CPUs": (
        native(),
        [7.5, [("init", 7.5), 8]],
        ["-", "- 4-7,12-15"],
    ),
    "isolated CPUs are pinned where the pool cannot spare others": (
        native(machine(isolated="4-7,12-15")),
        [6.5, 2, 2.5],
        ["-", "4,12", SHORTAGE],
    ),
}


@pytest.mark.parametrize(("policy", "pods", "expected"), CASES.values(), ids=CASES)
def test_allocation(policy, pods, expected):
    assert list(outcomes(policy, pods)) == expected


@pytest.mark.parametrize(
    ("align", "taken", "count", "expected"),
    [
        ("none", 0, 2, "4,12"),
        ("single-numa-node", 0, 2, "4,12"),
        ("best-effort", 7, 2, "1,15"),
        ("restricted", 7, 2, "2 CPUs do not fit beside its devices, on NUMA nodes [1]"),
        ("restricted", 0, 10, "1,4-7,9,12-15"),
    ],
)
def test_cpus_go_beside_devices_whatever_was_promised(align, taken, count, expected):
    policy = native(align=align)
    state = policy.admit(State(), request("first", taken, hinted_nodes=(1,)))
    pod = request("p", count, device_nodes={"c0": (1,)}, promised={"c0": {0: count}})
    try:
        assert format_cpus(policy.admit(state, pod).held_by("p")) == expected
    except Refusal as refusal:
        assert refusal.message.startswith(expected)


def test_numa_binding_is_honoured_where_kubelet_would_pin_the_pod():
    pod = request("p", 4, 4, gib=1, annotations=qos("dedicated", binding=True))
    entries = [(format_cpus(each.cpus), each.numa_nodes) for each in native().admit(State(), pod)]
    assert entries == [("4-5,12-13", (1,)), ("6-7,14-15", (1,))]


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (request("p", 1.5, annotations=qos("dedicated", binding=True)), "with whole CPUs"),
        (request("p", 2, annotations=qos("dedicated", exclusive=True)), "numa_exclusive"),
        (
            request("p", 2, guaranteed=False, labels={"koordinator.sh/qosClass": "LSR"}),
            "Guaranteed",
        ),
        (request("p", 9, annotations=qos("shared", binding=True)), "not enough CPUs"),
        (request("p", 2, gib=33, annotations=qos("shared", binding=True)), "32Gi of memory left"),
    ],
)
def test_a_request_for_pinning_is_never_dropped(pod, cause):
    with pytest.raises(Refusal, match=cause):
        native().admit(State(), pod)


def test_only_guaranteed_pods_are_pinned():
    assert not native().admit(State(), request("p", 2, guaranteed=False)).exclusive


def test_a_repeated_request_changes_nothing():
    policy, pod = native(align="restricted", scope="pod"), request("p", ("init", 4), 2)
    state = policy.admit(State(), pod)
    assert policy.admit(state, pod) == state
    assert policy.admit(state, request("p", ("init", 4), 1)).exclusive == state.exclusive


def test_an_init_container_that_runs_again_borrows_its_apps_cpus():
    policy, pod = native(), request("p", ("init", 10), 12)
    running = policy.admit(State(), pod).without_containers("p", ["c0"])
    assert policy.admit(running, pod).exclusive == running.exclusive


def test_shared_containers_never_fall_onto_exclusive_cpus():
    policy = native(None, "strict-cpu-reservation")
    assert format_cpus(policy.cpus_of(State(), None)) == "1-7,9-15"
    assert format_cpus(policy.cpus_of(policy.admit(State(), request("p", 14)), None)) == "0,8"


def test_options_are_read_as_kubelet_takes_them():
    texts = ["full-pcpus-only=true,align-by-socket", "align-by-socket=False"]
    assert parse_options(texts) == {Option.WHOLE_CORES}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: native(reserved=0), "at least one reserved CPU"),
        (lambda: native(reserved=17), "cannot reserve 17 of 16"),
        (lambda: native(None, "full-pcpu-only"), "did you mean full-pcpus-only"),
        (lambda: native(None, "full-pcpus-only=yes"), "write true or false"),
        (lambda: native(None, "full-pcpus-only,distribute-cpus-across-cores"), "together"),
        (lambda: native(None, "align-by-socket", align="single-numa-node"), "cannot be used"),
        (lambda: native(machine(2, 1), "align-by-socket"), "no more sockets than NUMA nodes"),
    ],
)
def test_bad_settings(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
