"""Sizing the dynamic policy's pools from what their members request."""

from collections.abc import Mapping

from moorage.cpus.cpulist import Cpus
from moorage.cpus.take import take_balanced
from moorage.cpus.topology import Topology

RESERVE = "reserve"
RECLAIM = "reclaim"
SHARE = "share"
DEDICATED = "dedicated"
TAKEN_NAMES = (RESERVE, RECLAIM, DEDICATED, "fallback", "isolation")

_SMALLEST_RECLAIM = 4


def build_pools(
    topology: Topology, available: Cpus, demands: Mapping[str, int], *, reclaiming: bool
) -> dict[str, Cpus]:
    """Divide `available` between the pools that have a demand, and `reclaim`."""
    demands = {name: demands[name] for name in sorted(demands) if demands[name]}
    left = available
    pools = {}
    if len(demands) > available.bit_count():
        pools, left = dict.fromkeys(demands, available), 0
    else:
        for name, size in _sizes(demands, available.bit_count()).items():
            pools[name] = take_balanced(topology, left, size)
            left &= ~pools[name]
    if pools and not reclaiming:
        surplus = left.bit_count() - _SMALLEST_RECLAIM
        total = sum(pool.bit_count() for pool in pools.values())
        for name, pool in pools.items():
            spare = left.bit_count() - _SMALLEST_RECLAIM
            if spare > 0:
                share = min(spare, max(1, surplus * pool.bit_count() // total))
                pools[name] |= take_balanced(topology, left, share)
                left &= ~pools[name]
    elif not reclaiming:
        left = 0
    smallest = min(_SMALLEST_RECLAIM, available.bit_count())
    pools[RECLAIM] = left or take_balanced(topology, available, smallest)
    return pools


def _sizes(demands: dict[str, int], room: int) -> dict[str, int]:
    total = sum(demands.values())
    if total <= room:
        return demands
    sizes = {name: max(1, room * demand // total) for name, demand in demands.items()}
    excess = sum(sizes.values()) - room
    while excess > 0:
        for name in [name for name, size in sizes.items() if size > 1][:excess]:
            sizes[name] -= 1
            excess -= 1
    return sizes
