import json

import pytest

from moorage.cpus.cpulist import format_cpus
from moorage.cpus.sysfs import parse_topology
from tests.support.machines import CPU, NODE, machine, sysfs


def lists(units):
    return {number: format_cpus(cpus) for number, cpus in units.items()}


def without(files, *parts):
    return {path: text for path, text in files.items() if not any(part in path for part in parts)}


def test_interleaved_ids():
    topology = machine(2, 4, 8, interleaved=True)
    assert lists(topology.numa_nodes)[1] == "1,5,9,13"
    assert lists(topology.sockets)[0] == "0-1,4-5,8-9,12-13"
    assert (topology.distance(0, 1), topology.distance(0, 2)) == (12, 21)


def test_a_memory_only_node_has_memory_but_does_not_count():
    files = without(sysfs(), "distance")
    files |= {f"{NODE}/node2/cpulist": "\n", f"{NODE}/node2/meminfo": "Node 2 MemTotal: 1 kB"}
    topology = parse_topology(files)
    assert (list(topology.numa_nodes), topology.memory_bytes[2]) == ([0, 1], 1024)


@pytest.mark.parametrize("has_online_list", [True, False])
def test_offline_cpus_are_left_out(has_online_list):
    files = sysfs() | {f"{CPU}/online": "0-14\n", f"{CPU}/cpu15/online": "0\n"}
    topology = parse_topology(files if has_online_list else without(files, "cpu/online"))
    assert (lists(topology.numa_nodes)[1], lists(topology.cores)[7]) == ("4-7,12-14", "7")


def test_without_nodes_or_caches_each_socket_is_one():
    topology = parse_topology(without(sysfs(2, 4, caches=4), "/node", "/cache"))
    assert topology.numa_nodes == topology.caches == topology.sockets


def test_an_unknown_socket_is_socket_0():
    files = {p: "-1\n" if "package" in p else text for p, text in sysfs().items()}
    assert lists(parse_topology(files).sockets) == {0: "0-15"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "there are no CPUs"),
        (sysfs() | {f"{CPU}/online": "\n"}, "cpu/online is empty"),
        (sysfs() | {f"{CPU}/online": "0-x"}, "cpu/online: '0-x' is not a CPU list"),
        (without(sysfs(), "cpu3/"), "cpu3/topology/thread_siblings_list is missing"),
        (sysfs() | {f"{CPU}/cpu3/topology/physical_package_id": ""}, "cpu3.* is not a number"),
        (sysfs() | {f"{CPU}/cpu3/topology/physical_package_id": "1"}, "CPU 11 lies in two sockets"),
        (sysfs() | {f"{CPU}/cpu3/topology/thread_siblings_list": "2-3"}, "cpu3.*differ"),
        (without(sysfs(), "node1/cpulist"), "node1/cpulist is missing"),
        (without(sysfs(), "node1", "distance"), "CPUs 4-7,12-15 are in no NUMA node"),
        (sysfs() | {f"{NODE}/node1/cpulist": "0-15"}, "are in two NUMA nodes"),
        (sysfs() | {f"{NODE}/node1/distance": "10"}, "node1/distance: has 1 distances for 2"),
        (sysfs() | {f"{NODE}/node1/meminfo": ""}, "node1/meminfo: has no MemTotal"),
    ],
)
def test_damage_is_named(files, cause):
    with pytest.raises(ValueError, match=cause):
        parse_topology(files)


@pytest.mark.parametrize(
    ("name", "sockets", "nodes", "cores", "cpus"),
    [
        ("1s-1numa-16cpu", 1, 1, 12, 16),
        ("2s-4numa-80cpu", 2, 4, 40, 80),
        ("2s-6numa-112cpu", 2, 4, 56, 112),
        ("4s-4numa-144cpu", 4, 4, 72, 144),
        ("cpuonly-xeon4214-2s", 2, 2, 24, 48),
        ("cpuonly-xeon5218-2s-nosmt", 2, 2, 32, 32),
    ],
)
def test_real_machines(shared_data, name, sockets, nodes, cores, cpus):
    found = parse_topology(json.loads((shared_data / f"node/sysfs/{name}.json").read_text()))
    counts = len(found.sockets), len(found.numa_nodes), len(found.cores), found.cpus.bit_count()
    assert counts == (sockets, nodes, cores, cpus)
