"""Made-up machines, as sysfs files and as topologies, and pods to put on them."""

import json

import msgspec

from moorage.cpus.cpulist import format_cpus, union
from moorage.cpus.dynamic import DynamicPolicy, reserve_dynamic
from moorage.cpus.hints import TopologyPolicy, TopologyScope
from moorage.cpus.native import NativePolicy, reserve_native
from moorage.cpus.options import parse_options
from moorage.cpus.policy import Alignment
from moorage.cpus.qos import CPU_ENHANCEMENT, MEMORY_ENHANCEMENT, QOS_LEVEL
from moorage.cpus.request import ContainerRequest, Kind, PodRequest
from moorage.cpus.sysfs import parse_topology
from moorage.objects.pod import Pod

CPU = "devices/system/cpu"
NODE = "devices/system/node"


def sysfs(sockets=2, nodes=2, cores=8, threads=2, *, caches=None, interleaved=False, isolated=""):
    """Counts are for the whole machine. Thread t of core c is CPU c + t * cores."""
    caches = caches or sockets
    files = {f"{CPU}/online": f"0-{cores * threads - 1}\n", f"{CPU}/isolated": f"{isolated}\n"}
    of_node = [0] * nodes
    for core in range(cores):
        place = core % nodes * (cores // nodes) + core // nodes if interleaved else core
        cpus = range(core, cores * threads, cores)
        siblings = union(1 << cpu for cpu in cpus)
        of_node[place * nodes // cores] |= siblings
        for cpu in cpus:
            files[f"{CPU}/cpu{cpu}/topology/core_id"] = f"{place % (cores // sockets)}\n"
            files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = f"{place * sockets // cores}\n"
            files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = format_cpus(siblings) + "\n"
            files[f"{CPU}/cpu{cpu}/cache/index3/id"] = f"{place * caches // cores}\n"
    for node, cpus in enumerate(of_node):
        near = [other * sockets // nodes == node * sockets // nodes for other in range(nodes)]
        distances = [10 if other == node else 12 if near[other] else 21 for other in range(nodes)]
        files[f"{NODE}/node{node}/cpulist"] = format_cpus(cpus) + "\n"
        files[f"{NODE}/node{node}/distance"] = " ".join(map(str, distances)) + "\n"
        files[f"{NODE}/node{node}/meminfo"] = f"Node {node} MemTotal:  {32 << 20} kB\n"
    return files


def write_files(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def machine(*args, **kwargs):
    """By default, NUMA node 0 has CPUs 0-3,8-11 and node 1 has 4-7,12-15."""
    return parse_topology(sysfs(*args, **kwargs))


def native(topology=None, *options, align="none", scope="container", reserved=2):
    topology, options = topology or machine(), parse_options(options)
    alignment = Alignment(TopologyPolicy(align), TopologyScope(scope))
    return NativePolicy(topology, reserve_native(topology, reserved, options), alignment, options)


def dynamic(topology=None, *, align="none", reserved=2, **options):
    topology = topology or machine()
    kept = reserve_dynamic(topology, reserved)
    return DynamicPolicy(topology, kept, Alignment(TopologyPolicy(align)), **options)


def request(uid, *containers, gib=0, **fields):
    """Each container is a number of CPUs or `(kind, number)`. They are named c0, c1 and so on."""
    pairs = [each if isinstance(each, tuple) else ("app", each) for each in containers]
    made = [
        ContainerRequest(f"c{index}", round(cpus * 1000), Kind(kind), gib << 30)
        for index, (kind, cpus) in enumerate(pairs)
    ]
    return PodRequest(uid, tuple(made), **fields)


def qos(level, *, binding=False, exclusive=False, **cpu):
    """Katalyst's annotations."""
    memory = {"numa_binding": binding or exclusive, "numa_exclusive": exclusive}
    return {
        QOS_LEVEL: f"{level}_cores",
        MEMORY_ENHANCEMENT: json.dumps({key: "true" for key, on in memory.items() if on}),
        CPU_ENHANCEMENT: json.dumps(cpu),
    }


def api_pod(name, *containers, init=(), phase="Pending", **metadata):
    """Each container is a name, and its CPUs or all of its limits."""

    def described(container, limits, **more):
        limits = limits if isinstance(limits, dict) else {"cpu": limits, "memory": "1Gi"}
        return {"name": container, "resources": {"limits": limits, "requests": limits}, **more}

    spec = {
        "containers": [described(*each) for each in containers],
        "initContainers": [described(n, c, restartPolicy=policy) for n, c, policy in init],
    }
    metadata = {"name": name, "namespace": "default", "uid": name, **metadata}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, Pod)
