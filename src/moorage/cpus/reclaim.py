"""How much a node offers to reclaimed pods."""

from collections.abc import Mapping
from dataclasses import dataclass

from moorage.cpus.cpulist import union
from moorage.cpus.policy import Policy
from moorage.cpus.pools import RECLAIM
from moorage.cpus.request import RECLAIMED_MEMORY, RECLAIMED_MILLICPU
from moorage.cpus.state import State


@dataclass(frozen=True)
class ReclaimSettings:
    """Each maps `cpu` to millicores and `memory` to bytes."""

    held_from_allocation: Mapping[str, int]
    held_from_report: Mapping[str, int]
    least_reported: Mapping[str, int]


def reclaimed_capacity(
    settings: ReclaimSettings, policy: Policy, state: State, requested_memory: int
) -> dict[str, int]:
    """What nobody else has requested, by the name of its extended resource."""

    def reported(resource: str, unused: int, total: int) -> int:
        for held in (settings.held_from_allocation, settings.held_from_report):
            unused -= held.get(resource, 0)
        return min(total, max(unused, settings.least_reported.get(resource, 0)))

    pools = policy.pools(state)
    idle = pools[RECLAIM] & ~union(cpus for name, cpus in pools.items() if name != RECLAIM)
    memory = sum(policy.topology.memory_bytes.values())
    cpu_milli = 1000 * policy.assignable(state).bit_count()
    return {
        RECLAIMED_MILLICPU: reported("cpu", 1000 * idle.bit_count(), cpu_milli),
        RECLAIMED_MEMORY: reported("memory", memory - requested_memory, memory),
    }
