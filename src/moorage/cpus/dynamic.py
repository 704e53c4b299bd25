"""The dynamic policy: Katalyst's QoS levels.

Dedicated pods own CPUs. The pools are a function of the entries, so they are never stored.
"""

import re
from collections import Counter

from msgspec.structs import replace

from moorage.cpus.cpulist import Cpus, union
from moorage.cpus.hints import Hint, HintSearch, admits
from moorage.cpus.policy import Alignment, Policy, check_reservable, new_entry
from moorage.cpus.pools import DEDICATED, RECLAIM, RESERVE, SHARE, TAKEN_NAMES, build_pools
from moorage.cpus.request import (
    CPU_ENHANCEMENT,
    MEMORY_ENHANCEMENT,
    QOS_LEVEL,
    ContainerRequest,
    Kind,
    PodRequest,
    QosLevel,
    Refusal,
    enhancement,
    qos_level,
)
from moorage.cpus.state import Entry, State
from moorage.cpus.take import take_balanced, take_packed
from moorage.cpus.topology import Topology

RAMP_UP_SECONDS = 30.0
_POOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,63}")


def reserve_dynamic(topology: Topology, count: int) -> Cpus:
    check_reservable(topology, count)
    return take_balanced(topology, topology.cpus, count, cores=False)


def end_ramp_ups(state: State, now: float) -> State:
    """Move the containers whose ramp-up is over into their pools."""
    # An end too far ahead means that the clock was set back.
    over = [
        e for e in state if e.ramp_up_until and not 0 < e.ramp_up_until - now <= RAMP_UP_SECONDS
    ]
    return state.with_entries(replace(entry, ramp_up_until=0) for entry in over)


class DynamicPolicy(Policy):
    NAME = "dynamic"

    def __init__(
        self, topology: Topology, reserved: Cpus, alignment: Alignment, *, reclaiming: bool = False
    ) -> None:
        super().__init__(topology, reserved, alignment)
        if not self.allocatable:
            raise ValueError("every CPU is reserved, which leaves none for pods")
        self.reclaiming = reclaiming
        self._last_pools: tuple[State | None, dict[str, Cpus]] = (None, {})

    def wants_exclusive(self, pod: PodRequest) -> bool:
        return pod.annotations.get(QOS_LEVEL) == QosLevel.DEDICATED

    def pools(self, state: State) -> dict[str, Cpus]:
        if self._last_pools[0] is not state:
            demands: Counter[str] = Counter()
            for entry in filter(in_shared_pool, state):
                demands[entry.pool] += -(-entry.cpu_milli // 1000)
            available = self.assignable(state)
            pools = build_pools(self.topology, available, demands, reclaiming=self.reclaiming)
            self._last_pools = state, {RESERVE: self.reserved, **pools}
        return self._last_pools[1]

    def cpus_of(self, state: State, entry: Entry | None) -> Cpus:
        unclaimed = self.assignable(state) or self.reserved or self.topology.cpus
        if entry is None or entry.ramp_up_until:
            return unclaimed
        if entry.qos_level is not QosLevel.SYSTEM:
            return entry.cpus or self.pools(state).get(entry.pool) or unclaimed
        pools = self.pools(state).items()
        named = union(cpus for name, cpus in pools if entry.pool and name.startswith(entry.pool))
        return named or (unclaimed if entry.numa_binding else self.topology.cpus)

    def admit(self, state: State, pod: PodRequest, now: float = 0.0) -> State:
        entries = [_describe(pod, container) for container in pod.containers]
        if self.wants_exclusive(pod):
            return self._admit_dedicated(state, pod, entries)
        held = state.of_pod(pod.uid)
        for index, entry in enumerate(entries):
            if entry.container in held:
                entries[index] = replace(entry, ramp_up_until=held[entry.container].ramp_up_until)
            elif entry.qos_level is not QosLevel.SYSTEM and not self.assignable(state):
                raise Refusal(Refusal.OTHER, "every CPU is reserved or dedicated")
            elif entry.qos_level is QosLevel.SHARED:
                entries[index] = replace(entry, ramp_up_until=now + RAMP_UP_SECONDS)
        return state.with_entries(entries)

    def adopt(self, state: State, pod: PodRequest, cpus: Cpus) -> State:
        (container,) = pod.containers
        entry = _describe(pod, container)
        if not self.wants_exclusive(pod):
            return state.with_entries([entry])  # it has been running, so it needs no ramp-up
        if held := state.held_by(pod.uid):
            return state.with_entries([replace(entry, cpus=held)])
        nodes = self.topology.count_by_node(cpus)
        if entry.numa_exclusive:
            search = HintSearch(self.topology, cpus, container.whole_cpus)
            whole = cpus == self.topology.cpus_of_nodes(nodes) & self.allocatable
            right = whole and len(nodes) <= search.ideal_size
        else:
            right = len(nodes) == 1 and cpus.bit_count() == container.whole_cpus
        if cpus and right and not cpus & ~self._usable(state, entry):
            return state.with_entries([replace(entry, cpus=cpus)])
        return state

    def hints(self, state: State, pod: PodRequest) -> list[Hint] | None:
        (container,) = pod.containers
        entry = _describe(pod, container)
        if not self.wants_exclusive(pod) or container.name != pod.main:
            return None
        if (held := state.held_by(pod.uid)).bit_count() >= _count(entry):
            return [Hint(tuple(self.topology.count_by_node(held)), preferred=True)]
        search = self._search(state.without_pods([pod.uid]), entry)
        return [hint for hint in search.every() if self._allows(search, entry, hint)]

    def _admit_dedicated(self, state: State, pod: PodRequest, entries: list[Entry]) -> State:
        cpus = state.held_by(pod.uid)
        main = next((entry for entry in entries if entry.container == pod.main), None)
        if main is None and not cpus:
            main = next((entry for entry in entries if entry.kind is Kind.APP), None)
        others = state.without_pods([pod.uid])
        if main is not None and cpus.bit_count() < _count(main):
            cpus = self._allocate(others, pod, main)
            if cpus == self.assignable(others) | self.reserved and any(not e.cpus for e in others):
                raise Refusal(Refusal.OTHER, "no CPU would be left for the node's other containers")
        everyone = [*state.of_pod(pod.uid).values(), *entries]
        return others.with_entries(replace(entry, cpus=cpus) for entry in everyone)

    def _allocate(self, state: State, pod: PodRequest, main: Entry) -> Cpus:
        search = self._search(state, main)
        usable = self._usable(state, main)
        nodes = pod.hinted_nodes or self._choose(search, pod, main, usable).nodes
        available = usable & self.topology.cpus_of_nodes(nodes)
        if available.bit_count() < _count(main):
            message = f"NUMA nodes {list(nodes)} have fewer than {_count(main)} CPUs free"
            raise Refusal(Refusal.TOPOLOGY, message)
        if main.numa_exclusive:
            return available
        return take_packed(self.topology, available, _count(main))

    def _choose(self, search: HintSearch, pod: PodRequest, main: Entry, usable: Cpus) -> Hint:
        best = search.best()
        if best and not self._allows(search, main, best):
            nodes = search.best_within_ideal_sockets() if main.numa_exclusive else None
            best = search.judge(nodes) if nodes else None
        if best is None:
            place = "unused NUMA nodes" if main.numa_exclusive else "one NUMA node"
            raise Refusal(Refusal.TOPOLOGY, f"{_count(main)} CPUs are not free on {place}")
        self._require(best, _count(main), usable)
        promised = search.judge(tuple(pod.promised.get(main.container, ())))
        follows = (
            len(promised.nodes) == len(best.nodes)
            and search.holds(promised.nodes)
            and self._allows(search, main, promised)
            and admits(self.alignment.policy, promised)
        )
        return promised if follows else best

    def _allows(self, search: HintSearch, main: Entry, hint: Hint) -> bool:
        if not main.numa_exclusive:
            return len(hint.nodes) == 1
        per_socket = len(self.topology.numa_nodes) // len(self.topology.sockets)
        fits_one_socket = 1 < len(hint.nodes) <= per_socket
        return not fits_one_socket or search.sockets_spanned(hint.nodes) == 1

    def _search(self, state: State, main: Entry) -> HintSearch:
        usable = self._usable(state, main)
        closest = self.alignment.prefer_closest
        search = HintSearch(self.topology, usable, _count(main), closest=closest)
        if search.ideal_size > 1 and not main.numa_exclusive:
            message = f"{_count(main)} CPUs do not fit one NUMA node; set numa_exclusive too"
            raise Refusal(Refusal.TOPOLOGY, message)
        return search

    def _usable(self, state: State, main: Entry) -> Cpus:
        """An exclusive pod shares its NUMA nodes with no other dedicated pod."""
        if not main.numa_exclusive:
            return self.assignable(state)
        in_use = self.topology.count_by_node(state.exclusive)
        return self.allocatable & ~self.topology.cpus_of_nodes(in_use)


def in_shared_pool(entry: Entry) -> bool:
    return entry.qos_level is QosLevel.SHARED and not entry.ramp_up_until and not entry.cpus


def _count(main: Entry) -> int:
    return max(1, -(-main.cpu_milli // 1000))


def _describe(pod: PodRequest, container: ContainerRequest) -> Entry:
    """An entry with what the pod's annotations say, and no CPUs yet."""
    level = qos_level(pod.annotations)
    memory = enhancement(pod.annotations, MEMORY_ENHANCEMENT)
    pool = enhancement(pod.annotations, CPU_ENHANCEMENT).get("cpuset_pool", "")
    binding = memory.get("numa_binding") == "true"
    if level is QosLevel.DEDICATED and not binding:
        message = f'{level} needs "numa_binding": "true" in annotation {MEMORY_ENHANCEMENT}'
        raise Refusal(Refusal.OTHER, message)
    if pool and (
        not _POOL_NAME.fullmatch(pool) or (level is QosLevel.SHARED and pool in TAKEN_NAMES)
    ):
        message = f"annotation {CPU_ENHANCEMENT}: {pool[:70]!r} cannot be the name of a cpuset_pool"
        raise Refusal(Refusal.OTHER, message)
    pools = {QosLevel.DEDICATED: DEDICATED, QosLevel.RECLAIMED: RECLAIM}
    return replace(
        new_entry(pod, container),
        qos_level=level,
        pool=pools.get(level) or pool or (SHARE if level is QosLevel.SHARED else ""),
        numa_binding=binding,
        numa_exclusive=binding and memory.get("numa_exclusive") == "true",
    )
