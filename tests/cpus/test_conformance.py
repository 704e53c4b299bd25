"""Other projects' answers: Katalyst's test table, and recordings of kubelet."""

import json
from collections import defaultdict

import pytest

from moorage.cpus.cpulist import format_cpus, parse_cpus
from moorage.cpus.request import Refusal
from moorage.cpus.state import State
from moorage.cpus.sysfs import parse_topology
from moorage.cpus.take import take_distributed, take_packed
from moorage.cpus.topology import Topology
from tests.support.machines import native, request


def topology_of(rows):
    cores, sockets, nodes = (defaultdict(int) for _ in range(3))
    for cpu, *ids in rows:
        for units, number in zip((cores, sockets, nodes), ids, strict=True):
            units[number] |= 1 << cpu
    return Topology(sockets, nodes, sockets, cores)


def test_allocation_cases(shared_data):
    data = json.loads((shared_data / "node/allocation-cases.json").read_text())
    assert data["cases"]
    for case in data["cases"]:
        topology = topology_of(data["topologies"][case["topology"]])
        args = topology, parse_cpus(case["available"]), case["request"]
        take = take_packed
        if case["options"]["allocation"] == "distributed":
            take, args = take_distributed, (*args, case["options"]["group_size"])
        if case["expected"] is None:
            with pytest.raises(ValueError, match="cannot take"):
                take(*args)
        else:
            assert format_cpus(take(*args)) == case["expected"], case["id"]


def test_kubelet_recordings(shared_data):
    """No container starts in them, so init containers' CPUs are still held, as kubelet's are."""
    runs = json.loads((shared_data / "node/kubelet-recordings.json").read_text())["runs"]
    assert runs
    for run in runs:
        files = json.loads((shared_data / f"node/sysfs/{run['sysfs']}.json").read_text())
        policy = native(
            parse_topology(files),
            *run["options"],
            align=run["topology_policy"],
            reserved=run["reserved_count"],
        )
        assert format_cpus(policy.reserved) == run["reserved"]
        state = State()
        for number, pod in enumerate(run["pods"]):
            containers = [(each["kind"], each["request"]) for each in pod["containers"]]
            try:
                state, rejected = policy.admit(state, request(str(number), *containers)), None
            except Refusal as refusal:
                rejected = refusal.reason
            given = [format_cpus(entry.cpus) for entry in state.of_pod(str(number)).values()]
            expected = [each["cpuset"] for each in pod["containers"] if each["cpuset"]]
            assert (given, rejected) == (expected, pod["rejected"]), (run["id"], number)
            assert format_cpus(policy.pools(state)["share"]) == pod["shared_after"]
