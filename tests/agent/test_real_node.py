"""Beside real containerd and kubelet, each test inside namespaces of its own."""

import asyncio
import json
import random

import pytest

from moorage.cpus.cpulist import format_cpus
from moorage.cpus.request import Refusal
from moorage.cpus.state import State
from moorage.cpus.sysfs import parse_topology
from moorage.sandbox.programs import find_programs
from tests.agent.real_node.outside import install_programs, run_inside
from tests.support.machines import native, request, sysfs

pytestmark = pytest.mark.peers

SETTINGS = [
    ("none", "container", [], 1),
    ("restricted", "container", [], 2),
    ("single-numa-node", "pod", ["full-pcpus-only"], 2),
    ("best-effort", "pod", ["distribute-cpus-across-numa"], 5),
    ("none", "container", ["distribute-cpus-across-numa", "full-pcpus-only"], 2),
    ("none", "container", ["full-pcpus-only"], 3),
    ("best-effort", "container", ["distribute-cpus-across-cores"], 2),
    ("restricted", "container", ["align-by-socket", "strict-cpu-reservation"], 2),
    ("best-effort", "container", ["prefer-align-cpus-by-uncorecache"], 3),
]


@pytest.fixture(scope="module")
def programs():
    return install_programs()


def test_cpus_are_exclusive_through_crashes_and_come_back(programs, tmp_path):
    run_inside(programs, tmp_path, "exclusive_cpus")


def test_repairs_do_not_hang_a_busy_runtime(programs, tmp_path):
    run_inside(programs, tmp_path, "repairs_while_pods_come_and_go")


def test_with_an_api_server_and_the_scheduler(programs, tmp_path):
    asyncio.run(find_programs(["kube-apiserver"], use_path=False))  # there is no network inside
    run_inside(programs, tmp_path, "with_a_cluster")


def test_busy_batch_has_its_limits_and_yields_to_a_service(programs, tmp_path):
    asyncio.run(find_programs(["kube-apiserver"], use_path=False))
    run_inside(programs, tmp_path, "reclaimed_beside_a_service")


def test_refuses_to_start_beside_the_static_policy(programs, tmp_path):
    run_inside(programs, tmp_path, "beside_static_kubelet")


@pytest.mark.parametrize(
    "files",
    [sysfs(2, 4, 48, caches=8, interleaved=True), sysfs(4, 4, 72), sysfs(2, 8, 64, 1, caches=16)],
    ids=["interleaved", "four sockets", "eight nodes without SMT"],
)
def test_gives_the_cpus_that_kubelet_gives(programs, tmp_path, files):
    topology = parse_topology(files)
    rng = random.Random(topology.cpus.bit_count())
    runs = [
        {"align": align, "scope": scope, "options": options, "reserved": reserved}
        | {"pods": _sizes(rng, topology, reserved)}
        for align, scope, options, reserved in SETTINGS
    ]
    (tmp_path / "runs.json").write_text(json.dumps({"sysfs": files, "runs": runs}))
    run_inside(programs, tmp_path, "record_kubelet")
    for run in json.loads((tmp_path / "runs.json").read_text())["runs"]:
        settings = {key: run[key] for key in ("align", "scope", "reserved")}
        policy = native(topology, *run["options"], **settings)
        assert list(_answers(policy, run["pods"])) == run["answers"], run


def _sizes(rng, topology, reserved):
    """Containers' CPUs, pod by pod, within what kubelet's own check of the node's total allows."""
    left, node = topology.cpus.bit_count() - reserved, topology.numa_nodes[0].bit_count()
    pods = []
    while left > 1:
        count = min(left, rng.randint(1, rng.choice([4, node, node, 2 * node])))
        first = rng.randint(1, count) if rng.random() < 0.25 else count
        pods.append([first, count - first] if first < count else [count])
        left -= count
    return pods


def _answers(policy, pods):
    state = State()
    for number, counts in enumerate(pods):
        try:
            state = policy.admit(state, request(str(number), *counts))
            yield [format_cpus(entry.cpus) for entry in state.of_pod(str(number)).values()]
        except Refusal as refusal:
            yield refusal.reason
