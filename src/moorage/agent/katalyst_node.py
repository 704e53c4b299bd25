"""Katalyst's CustomNodeResource, from which its scheduler and controllers learn what a node has."""

import time
from collections.abc import Mapping
from typing import Any

from moorage.agent.publishing import patch_or_create
from moorage.cpus.cpulist import Cpus
from moorage.cpus.hints import TopologyPolicy
from moorage.cpus.policy import Policy
from moorage.cpus.request import RECLAIMED_MEMORY, RECLAIMED_MILLICPU
from moorage.cpus.state import State, bound_nodes, running_memory, running_milli
from moorage.kube.client import Client
from moorage.kube.errors import NotFound
from moorage.objects.meta import Object
from moorage.objects.quantity import format_amount

_POLICY_NAMES = {
    TopologyPolicy.BEST_EFFORT: "BestEffort",
    TopologyPolicy.RESTRICTED: "Restricted",
    TopologyPolicy.SINGLE_NUMA_NODE: "SingleNUMANode",
}
_LOOK_AGAIN_SECONDS = 50.0


class CustomNodeResource(Object, frozen=True):
    API_VERSION = "node.katalyst.kubewharf.io/v1alpha1"
    KIND = "CustomNodeResource"
    PLURAL = "customnoderesources"
    NAMESPACED = False


def status_of(policy: Policy, state: State, advertised: Mapping[str, int]) -> dict[str, Any]:
    topology, alignment = policy.topology, policy.alignment
    sockets: dict[int, list[dict[str, Any]]] = {socket: [] for socket in sorted(topology.sockets)}
    for node, cpus in sorted(topology.numa_nodes.items()):
        socket = next(socket for socket in sockets if topology.sockets[socket] & cpus)
        sockets[socket].append(_numa_zone(policy, state, node, cpus))
    amounts = {
        name: str(advertised.get(name, 0)) for name in (RECLAIMED_MILLICPU, RECLAIMED_MEMORY)
    }
    name = _POLICY_NAMES.get(alignment.policy)
    return {
        "resources": {"capacity": amounts, "allocatable": amounts},
        "topologyPolicy": f"{name}{alignment.scope.title()}Level" if name else "None",
        "topologyZone": [
            {"type": "Socket", "name": str(socket), "resources": {}, "children": children}
            for socket, children in sockets.items()
        ],
    }


def _numa_zone(policy: Policy, state: State, node: int, cpus: Cpus) -> dict[str, Any]:
    def amounts(cpu_milli: int, memory_bytes: int) -> dict[str, str]:
        return {"cpu": format_amount("cpu", cpu_milli), "memory": str(memory_bytes)}

    memory, allocations = policy.topology.memory_bytes.get(node, 0), []
    for uid, entries in state.pods.items():
        first, bound = next(iter(entries.values())), node in bound_nodes(entries)
        if (pinned := (state.held_by(uid) & cpus).bit_count()) or bound:
            booked = memory if first.numa_exclusive else bound * running_memory(entries)
            requests = amounts(1000 * pinned or running_milli(entries), booked)
            consumer = f"{first.namespace}/{first.pod_name}/{uid}"
            allocations.append({"consumer": consumer, "requests": requests})
    resources = {
        "capacity": amounts(1000 * cpus.bit_count(), memory),
        "allocatable": amounts(1000 * (cpus & policy.allocatable).bit_count(), memory),
    }
    return {"type": "Numa", "name": str(node), "resources": resources, "allocations": allocations}


class KatalystNode:
    """Writes nothing in a cluster that has no such kind."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._name = name
        self._absent_until = 0.0

    async def write(self, status: dict[str, Any]) -> None:
        if time.monotonic() < self._absent_until:
            return
        try:
            # Asking for the group needs no rights, so a role that predates this kind still works.
            await self._client.request("GET", f"/apis/{CustomNodeResource.API_VERSION}")
            patch = {"metadata": {"name": self._name}, "status": status}
            await patch_or_create(self._client, CustomNodeResource, patch, subresource="status")
        except NotFound:
            self._absent_until = time.monotonic() + _LOOK_AGAIN_SECONDS
