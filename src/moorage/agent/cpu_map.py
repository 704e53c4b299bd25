"""Who has which CPUs, as data: what an agent serves, and what `moorage cpus` draws."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.policy import SHARE, Policy, Pool
from moorage.cpus.pools import DEDICATED, RESERVE
from moorage.cpus.qos import QosLevel
from moorage.cpus.state import Entry, State

PATH = "/cpus"


class _Part(Struct, rename="camel", frozen=True):
    """CPUs and NUMA nodes are lists as the kernel writes them."""


class NumaNode(_Part, frozen=True):
    id: int
    socket: int
    cores: list[str]


class PoolRow(_Part, frozen=True):
    name: str
    cpuset: str
    requested_milli: int


class PodRow(_Part, frozen=True):
    """Those of a pod's containers that run on the same CPUs."""

    pod: str
    containers: list[str]
    pool: str | None
    """None for CPUs that are the pod's own."""
    cpuset: str
    requested_milli: int
    memory_nodes: str
    refused: bool


class CpuMap(_Part, frozen=True):
    policy: str
    numa_nodes: list[NumaNode]
    reserved: str
    isolated: str
    shared: str
    pools: list[PoolRow]
    pods: list[PodRow]


def describe(
    policy: Policy, state: State, lent: Cpus | None = None, borrowed: Mapping[str, int] = {}
) -> CpuMap:
    """`borrowed` gives reclaimed millicores by pod UID, which the state leaves out."""
    topology = policy.topology
    requested = {str(p): sum(each.values()) for p, each in policy.requests_by_pool(state).items()}
    groups = defaultdict(list)
    for entry in state:
        groups[entry.pod_uid, policy.cpus_of(state, entry, lent)].append(entry)
    pods = [
        PodRow(
            "/".join(filter(None, (first.namespace, first.pod_name))) or uid,
            [entry.container for entry in entries],
            _pool_name(first),
            format_cpus(cpus),
            sum(entry.cpu_milli for entry in entries) or borrowed.get(uid, 0),
            ",".join(map(str, first.numa_nodes)),
            any(entry.refused for entry in entries),
        )
        for (uid, cpus), entries in groups.items()
        for first in entries[:1]
    ]
    return CpuMap(
        policy.NAME,
        [
            NumaNode(node, socket, [format_cpus(core) for core in cores])
            for socket, of_socket in sorted(topology.sockets.items())
            for node, of_node in sorted(topology.numa_nodes.items())
            if (cores := topology.cores_in(of_socket & of_node))
        ],
        format_cpus(policy.reserved),
        format_cpus(topology.isolated),
        format_cpus(policy.shared(state)),
        [
            PoolRow(name, format_cpus(cpus), requested.get(name, 0))
            for name, cpus in policy.pools(state, lent).items()
            if name != RESERVE
        ],
        pods,
    )


def _pool_name(entry: Entry) -> str | None:
    if entry.cpus:
        return None
    if entry.qos_level is QosLevel.SYSTEM:
        return "system"
    if entry.pool in ("", DEDICATED):
        return SHARE
    return str(Pool(entry.pool, *entry.numa_nodes[:1]))
