"""Telling the cluster what the node has left: its NodeResourceTopology, and its Node."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moorage.agent.waking import Waker
from moorage.cpus.formats import CPU_STATE, encode_published
from moorage.cpus.policy import Policy
from moorage.cpus.request import BORROWED
from moorage.cpus.state import State
from moorage.kube.client import Client, Patch
from moorage.kube.errors import KubeError, NotFound
from moorage.kube.pacing import Backoff
from moorage.kube.times import second_time
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.quantity import parse_amount
from moorage.objects.topology import NodeResourceTopology

T = TypeVar("T")
log = logging.getLogger(__name__)

PRESSURE_CONDITION = "CPUPressure"
PRESSURE_TAINT = {"key": "moorage.dev/cpu-pressure", "effect": "NoSchedule"}
# Somebody may delete or overwrite what we published.
_REFRESH_SECONDS = 60.0


class Publisher(Generic[T]):
    """Writes `describe()` whenever a wake-up finds it changed. None means "not known yet"."""

    def __init__(
        self, what: str, describe: Callable[[], T | None], write: Callable[[T], Awaitable[None]]
    ) -> None:
        self.waker = Waker()
        self.problem: str | None = None
        self._what = what
        self._describe = describe
        self._write = write

    async def run(self) -> None:
        backoff, clock = Backoff(first=0.2), asyncio.get_running_loop().time
        written, refresh_at = None, 0.0
        while True:
            try:
                value = self._describe()
                if value is not None and (value != written or clock() >= refresh_at):
                    await self._write(value)
                    self.problem, written, refresh_at = None, value, clock() + _REFRESH_SECONDS
                    backoff.reset()
            except Exception as error:
                problem = f"cannot publish the {self._what}: {error}"
                if problem != self.problem:
                    log.warning("%s", problem, exc_info=not isinstance(error, KubeError))
                self.problem, written = problem, None
                await backoff.sleep()
                continue
            await self.waker.wait(1.0 if value is None else refresh_at - clock())


def topology_manifest(node: str, policy: Policy, state: State) -> dict[str, Any]:
    """The zones are for any scheduler. Ours reads the annotation, and runs the same allocator."""
    topology, free_memory = policy.topology, policy.free_memory(state)

    def zone(number: int) -> dict[str, Any]:
        cpus = topology.numa_nodes[number]
        sets = (cpus, cpus & policy.allocatable, cpus & policy.assignable(state))
        amounts = {"cpu": [each.bit_count() for each in sets]}
        if number in topology.memory_bytes:
            amounts["memory"] = [*2 * [topology.memory_bytes[number]], max(0, free_memory[number])]
        return {
            "name": f"node-{number}",
            "type": "Node",
            "costs": [
                {"name": f"node-{other}", "value": topology.distance(number, other)}
                for other in sorted(topology.numa_nodes)
            ],
            "resources": [
                {"name": name, "capacity": str(c), "allocatable": str(a), "available": str(free)}
                for name, (c, a, free) in amounts.items()
            ],
        }

    return {
        "apiVersion": NodeResourceTopology.API_VERSION,
        "kind": NodeResourceTopology.KIND,
        "metadata": {"name": node, "annotations": {CPU_STATE: encode_published(policy, state)}},
        "attributes": [
            {"name": "topologyManagerPolicy", "value": policy.alignment.policy.value},
            {"name": "topologyManagerScope", "value": policy.alignment.scope.value},
        ],
        "zones": [zone(number) for number in sorted(topology.numa_nodes)],
    }


async def write_topology(client: Client, manifest: dict[str, Any]) -> None:
    try:
        await patch_or_create(client, NodeResourceTopology, manifest)
    except NotFound:
        raise KubeError("its CustomResourceDefinition is not installed") from None


async def patch_or_create(
    client: Client, kind: type[Object], manifest: dict[str, Any], *, subresource: str = ""
) -> None:
    """For an object that is named after the node. Raises NotFound if there is no such kind."""
    name = manifest["metadata"]["name"]
    try:
        await client.patch(kind, name, "", manifest, subresource=subresource)
    except NotFound:
        try:
            node = await client.get(Node, name)
        except NotFound as error:
            raise KubeError(str(error)) from None
        # Owned by the node, so that it goes when the node does.
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid}
        metadata = manifest["metadata"] | {"ownerReferences": [owner]}
        await client.create(kind, manifest | {"metadata": metadata})
        if subresource:  # creating an object leaves out its status
            await client.patch(kind, name, "", manifest, subresource=subresource)


@dataclass(frozen=True)
class NodeReport:
    reclaimed: Mapping[str, int]
    """Empty while reclaiming is off."""
    overloaded_pools: list[str]


async def write_node(client: Client, name: str, report: NodeReport) -> None:
    """Also takes back what an earlier run, with other flags, left on the node."""
    node = await client.get_manifest(Node, name)
    taints = node["spec"].get("taints") or []
    others = [taint for taint in taints if taint["key"] != PRESSURE_TAINT["key"]]
    if bool(report.overloaded_pools) != (len(others) < len(taints)):
        spec = {"taints": [*others, PRESSURE_TAINT] if report.overloaded_pools else others}
        # The list is replaced whole, so the version guards other people's taints.
        metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
        await client.patch(Node, name, "", {"metadata": metadata, "spec": spec})
    if status := _status_changes(node.get("status", {}), report):
        patch = {"status": status}
        await client.patch(Node, name, "", patch, subresource="status", how=Patch.STRATEGIC)


def _status_changes(status: Mapping[str, Any], report: NodeReport) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    names = [name for both in BORROWED.values() for name in both]
    capacity = status.get("capacity", {})
    found = {name: parse_amount(name, capacity[name]) for name in names if name in capacity}
    wanted = report.reclaimed
    # Koordinator's names alone were put there by Koordinator, so they are not ours to take back.
    if not wanted and any(found.get(katalyst) for katalyst, _ in BORROWED.values()):
        wanted = dict.fromkeys(found, 0)
    amounts = {name: str(amount) for name, amount in wanted.items() if amount != found.get(name)}
    if amounts:
        changes = {"capacity": amounts, "allocatable": amounts}
    pools = report.overloaded_pools
    raised = any(
        condition["type"] == PRESSURE_CONDITION and condition["status"] == "True"
        for condition in status.get("conditions") or ()
    )
    if bool(pools) != raised:
        now = second_time(time.time())
        condition = {
            "type": PRESSURE_CONDITION,
            "status": str(bool(pools)),
            "reason": "PoolOverloaded" if pools else "NoPoolOverloaded",
            "message": f"overloaded CPU pools: {', '.join(pools) or 'none'}",
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        }
        changes["conditions"] = [condition]
    return changes
