"""Dividing the shared CPUs between pools, and choosing those that a pool lends."""

import heapq
from collections import Counter
from collections.abc import Mapping

from moorage.cpus.cpulist import Cpus, members, union
from moorage.cpus.policy import SHARE, Pool
from moorage.cpus.request import whole_cpus
from moorage.cpus.take import take_balanced
from moorage.cpus.topology import Topology

RESERVE = "reserve"
RECLAIM = "reclaim"
DEDICATED = "dedicated"
TAKEN_NAMES = (RESERVE, RECLAIM, DEDICATED, "fallback", "isolation")

# Counted beside a pool's request when the surplus is divided, so that small pools can burst too.
_BURST_CPUS = 4


def build_pools(topology: Topology, shared: Cpus, requests: Mapping[Pool, int]) -> dict[Pool, Cpus]:
    """Each pool gets the millicores in `requests`, and a part of the surplus. No CPU idles."""

    def reach(pool: Pool) -> Cpus:
        return shared if pool.node is None else shared & topology.cpus_of_nodes([pool.node])

    # Bound pools choose first, as the others can go anywhere.
    order = sorted(requests, key=lambda pool: (pool.node is None, str(pool)))
    needs = {pool: max(1, whole_cpus(requests[pool])) for pool in order}
    room = Counter({pool.node: reach(pool).bit_count() for pool in order})
    room[None] = shared.bit_count()
    for pool, need in needs.items():
        room.subtract(dict.fromkeys((pool.node, None), need))
    if min(room.values()) < 0 or len(order) == 1:
        # Fractions of a CPU can fit together and not apart. The kernel then shares by request.
        pools = {pool: reach(pool) for pool in order}
    else:
        pools = {}
        for pool, size in _with_surplus(needs, room).items():
            pools[pool] = take_balanced(topology, reach(pool) & ~union(pools.values()), size)
    if unused := shared & ~union(pools.values()):
        pools[Pool(SHARE)] = unused
    return pools


def _with_surplus(needs: dict[Pool, int], room: Counter[int | None]) -> dict[Pool, int]:
    """Deal out the `room` of each NUMA node and of the machine, in proportion to the needs."""
    sizes, pools = dict(needs), list(needs)
    turns = [(0.0, index) for index in range(len(pools))]
    while turns and room[None]:
        turn, index = heapq.heappop(turns)
        pool = pools[index]
        if room[pool.node]:
            sizes[pool] += 1
            room.subtract({pool.node, None})
            heapq.heappush(turns, (turn + 1 / (needs[pool] + _BURST_CPUS), index))
    return sizes


def take_to_lend(topology: Topology, available: Cpus, count: int) -> Cpus:
    """Core by core, from the end of each NUMA node in turn.

    The order is fixed, so a larger loan holds a smaller one, and batch moves as little as it can.
    """
    ranked = []
    for node, cpus in topology.numa_nodes.items():
        cores = topology.cores_in(cpus & available)[::-1]
        ranked += [(bool(core & ~available), turn, node, core) for turn, core in enumerate(cores)]
    order = [cpu for *_, core in sorted(ranked) for cpu in members(core & available)]
    return union(1 << cpu for cpu in order[: max(0, count)])
