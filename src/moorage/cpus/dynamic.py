"""The dynamic policy: Katalyst's QoS levels.

Dedicated pods own CPUs, and the pools of services divide all the rest. Reclaimed pods run on some
of the pools' CPUs, at the lowest weight, so a service never has to wait to get a CPU back.
The pools are a function of the entries, so they are never stored.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from moorage.cpus.cpulist import Cpus, union
from moorage.cpus.dedicated import DedicatedSearch, exclusive_nodes
from moorage.cpus.hints import Hint
from moorage.cpus.options import SYSTEM_NAMESPACES
from moorage.cpus.policy import SHARE, Alignment, Policy, Pool, check_reservable, new_entry
from moorage.cpus.pools import DEDICATED, RECLAIM, RESERVE, TAKEN_NAMES, build_pools, take_to_lend
from moorage.cpus.qos import CPU_ENHANCEMENT, Qos, QosLevel, read_qos
from moorage.cpus.request import (
    Kind,
    Nodes,
    NumaCounts,
    PodRequest,
    Refusal,
    peak_milli,
    whole_cpus,
)
from moorage.cpus.state import (
    Entry,
    State,
    bound_nodes,
    running_memory,
    running_milli,
)
from moorage.cpus.take import take_balanced, take_packed
from moorage.cpus.topology import Topology

_POOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,63}")


def reserve_dynamic(topology: Topology, count: int, *, from_end: bool = False) -> Cpus:
    """One CPU from each NUMA node in turn, as Katalyst reserves them. Isolated CPUs come last."""
    check_reservable(topology, count)
    ordinary = topology.cpus & ~topology.isolated
    available = ordinary if count <= ordinary.bit_count() else topology.cpus
    return take_balanced(topology, available, count, cores=False, from_end=from_end)


@dataclass(frozen=True)
class Layout:
    """How the shared CPUs of one state are divided."""

    requests: Mapping[Pool, Mapping[str, int]]
    """The millicores of each pool's members, by pod UID."""
    pools: Mapping[Pool, Cpus]
    lendable: Cpus
    """Where reclaimed pods may run: on no core that has a pinned CPU, and on no reserved CPU."""
    near_devices: Collection[tuple[Pool, int]]
    """The NUMA nodes on which a pool has room for all its members that have devices there."""


class DynamicPolicy(Policy):
    NAME = "dynamic"

    def __init__(
        self,
        topology: Topology,
        reserved: Cpus,
        alignment: Alignment,
        *,
        shares_reserved: bool = False,
        system_namespaces: Collection[str] = SYSTEM_NAMESPACES,
        packs_bound_pods: bool = False,
    ) -> None:
        super().__init__(topology, reserved, alignment, shares_reserved=shares_reserved)
        # Where kubelet's reserved CPUs are the only ones that the kernel does not isolate.
        self.shares_reserved |= not self.allocatable & ~topology.isolated
        if not (self.allocatable or shares_reserved):
            raise ValueError("every CPU is reserved, which leaves none for pods")
        self.system_namespaces = tuple(system_namespaces)
        self.packs_bound_pods = packs_bound_pods
        self._last: tuple[State, Layout] | None = None

    def pins(self, pod: PodRequest) -> bool:
        return read_qos(pod).pins

    def pooled(self, pod: PodRequest) -> list[Entry]:
        return self._describe(pod, read_qos(pod))

    def claims(self, entries: Mapping[str, Entry]) -> Mapping[Pool, int]:
        first = next(iter(entries.values()))
        if first.qos_level is QosLevel.RECLAIMED or self._is_system(first):
            return {}
        if first.qos_level is QosLevel.DEDICATED and first.cpus:
            own, claims = 1000 * first.cpus.bit_count(), {}
        elif first.numa_binding and (nodes := bound_nodes(entries)):
            own = running_milli(entries)
            claims = {Pool(first.pool, nodes[0]): own}
        else:
            pooled = {name: entry for name, entry in entries.items() if not entry.cpus}
            return {_pool_of(first): peak_milli(pooled.values())} if pooled else {}
        # An init container that is larger than the pod's place takes the rest from anywhere.
        excess = peak_milli(entries.values()) - own
        return claims | {Pool(SHARE): excess} if excess > 0 else claims

    def layout(self, state: State) -> Layout:
        if self._last is None or self._last[0] is not state:
            topology, shared = self.topology, self.shared(state)
            requests = self.requests_by_pool(state)
            totals = {pool: sum(members.values()) for pool, members in requests.items()}
            pools = build_pools(topology, shared, totals)
            wanted = Counter[tuple[Pool, int]]()
            for entry in state:
                if len(entry.device_nodes) == 1 and not entry.cpus:
                    wanted[_pool_of(entry), entry.device_nodes[0]] += max(1, entry.cpu_milli)
            near = {
                (pool, node)
                for (pool, node), milli in wanted.items()
                if milli <= 1000 * (pools.get(pool, 0) & topology.cpus_of_nodes([node])).bit_count()
            }
            self._last = state, Layout(requests, pools, self._lendable(state), near)
        return self._last[1]

    def lend(self, state: State, needs: Mapping[Pool, int], others_milli: int = 0) -> Cpus:
        """The CPUs beyond each pool's `needs`, in millicores, and what `others` on the host use."""
        layout = self.layout(state)
        groups: dict[Cpus, int] = {}
        overlap = sum(layout.pools.values()) != union(layout.pools.values())
        for pool, cpus in layout.pools.items():
            cpus = self.shared(state) if overlap else cpus
            groups[cpus] = groups.get(cpus, 1000 * cpus.bit_count()) - needs.get(pool, 0)
        lent = 0
        for cpus, spare_milli in sorted(groups.items(), key=lambda group: -group[1]):
            taken = min(others_milli, max(0, spare_milli))
            others_milli -= taken
            count = (spare_milli - taken) // 1000
            lent |= take_to_lend(self.topology, cpus & layout.lendable, count)
        return lent

    def pools(self, state: State, lent: Cpus | None = None) -> dict[str, Cpus]:
        layout = self.layout(state)
        if lent is None:
            lent = self.lend(state, {p: sum(each.values()) for p, each in layout.requests.items()})
        # A cpuset cannot be empty, so reclaimed pods keep one CPU, where they run when it is idle.
        reclaim = lent or take_to_lend(self.topology, layout.lendable or self.shared(state), 1)
        named = {str(pool): cpus for pool, cpus in layout.pools.items()}
        return {RESERVE: self.reserved, **named, RECLAIM: reclaim}

    def cpus_of(self, state: State, entry: Entry | None, lent: Cpus | None = None) -> Cpus:
        shared = self.shared(state)
        anywhere = shared or self.reserved & ~state.exclusive or self.topology.cpus
        if entry is None:
            return anywhere
        if entry.cpus:
            oversized = entry.kind is Kind.INIT and not entry.numa_nodes
            claims = self.claims(state.of_pod(entry.pod_uid)) if oversized else {}
            return entry.cpus | (shared if claims else 0)
        if entry.qos_level is QosLevel.RECLAIMED:
            return lent or self.pools(state, lent)[RECLAIM] or anywhere
        if self._is_system(entry):
            return self._system_cpus(state, entry, lent) or anywhere
        if entry.numa_binding and not entry.numa_nodes:
            return anywhere
        layout, pool = self.layout(state), _pool_of(entry)
        cpus = layout.pools.get(pool) or anywhere
        if len(entry.device_nodes) == 1 and (pool, entry.device_nodes[0]) in layout.near_devices:
            return cpus & self.topology.cpus_of_nodes(entry.device_nodes)
        return cpus

    def adopt(self, state: State, pod: PodRequest, name: str, cpus: Cpus) -> State:
        qos = read_qos(pod)
        entries = self._merged(state, pod, qos)
        if qos.level is QosLevel.DEDICATED and (held := state.held_by(pod.uid)):
            return state.with_entries([replace(entries[name], cpus=held)])
        if qos.level is QosLevel.DEDICATED:
            own = self._suits(state, qos, cpus, max(1, whole_cpus(_size(qos, entries)[0])))
        else:
            # One that asks for no place, and is on just its request, was pinned by kubelet.
            plain = qos.level is QosLevel.SHARED and not (qos.pool or qos.pins)
            own = plain and pod.guaranteed and 1000 * cpus.bit_count() == entries[name].cpu_milli
            own = own and cpus != self.topology.cpus
        if own and cpus and not cpus & (state.exclusive | ~self.topology.cpus):
            return state.with_entries([replace(entries[name], cpus=cpus)])
        return state

    def relieve(self, state: State) -> State:
        for uid, entries in reversed(list(state.pods.items())):
            held, count = state.held_by(uid), max(1, whole_cpus(running_milli(entries)))
            if held.bit_count() > count and self.supplies(state)[None].room_milli < 0:
                cpus = take_packed(self.topology, held, count)
                state = state.with_entries(
                    replace(entry, cpus=cpus, refused=True)
                    for entry in entries.values()
                    if entry.numa_exclusive
                )
        return state

    def hints(self, state: State, pod: PodRequest) -> list[Hint] | None:
        qos = read_qos(pod)
        entries = self._merged(state, pod, qos)
        if not qos.pins or self._waits_for_main(state, pod, qos, entries):
            return None
        if nodes := self._nodes_held(state, pod.uid):
            return [Hint(nodes, preferred=True)]
        others = state.without_pods([pod.uid])
        if qos.level is QosLevel.SHARED:
            hints = [Hint((node,), True) for node in sorted(self.topology.numa_nodes)]
        else:
            hints = self._search(others, qos, entries).hints()
        return [hint for hint in hints if self._takes(state, replace(pod, hinted_nodes=hint.nodes))]

    def _takes(self, state: State, pod: PodRequest) -> bool:
        try:
            self.admit(state, pod)
        except Refusal:
            return False
        return True

    def _placements(self, state: State, pod: PodRequest) -> Iterator[State | Refusal]:
        qos = read_qos(pod)
        entries = self._merged(state, pod, qos)
        if not qos.pins:
            yield state.with_entries(self._still_pinned(state, each) for each in entries.values())
        elif self._waits_for_main(state, pod, qos, entries):
            yield state.with_entries(entries.values())
        elif qos.level is QosLevel.SHARED:
            yield from self._bound(state, pod, qos, entries)
        else:
            yield from self._dedicated(state, pod, qos, entries)

    def _merged(self, state: State, pod: PodRequest, qos: Qos) -> dict[str, Entry]:
        """The pod's containers: those that have entries, and those in this request."""
        new = {entry.container: entry for entry in self._describe(pod, qos)}
        return {**state.of_pod(pod.uid), **new}

    def _still_pinned(self, state: State, entry: Entry) -> Entry:
        """An adopted container keeps its CPUs until it outgrows them."""
        old = state.of_pod(entry.pod_uid).get(entry.container)
        kept = old.cpus if old and old.qos_level is entry.qos_level else 0
        return replace(entry, cpus=kept if 1000 * kept.bit_count() >= entry.cpu_milli else 0)

    def _waits_for_main(
        self, state: State, pod: PodRequest, qos: Qos, entries: Mapping[str, Entry]
    ) -> bool:
        """A NUMA node that is chosen for a small first container may not hold the main one."""
        if self._nodes_held(state, pod.uid):
            return False
        if all(entry.kind is Kind.INIT for entry in entries.values()):
            return True
        return pod.partial and bool(qos.main) and qos.main not in entries and not qos.cpu_milli

    def _nodes_held(self, state: State, uid: str) -> Nodes:
        pinned = self.topology.count_by_node(state.held_by(uid))
        return tuple(pinned) or bound_nodes(state.of_pod(uid))

    def _bound(
        self, state: State, pod: PodRequest, qos: Qos, entries: Mapping[str, Entry]
    ) -> Iterator[State | Refusal]:
        others = state.without_pods([pod.uid])
        supplies, closed = self.supplies(others), exclusive_nodes(self.topology, others)
        room = {
            node: supplies[node].room_milli if node in supplies else 1000 * count
            for node, count in self.topology.count_by_node(self.shared(others)).items()
            if node not in closed
        }
        sign = 1 if self.packs_bound_pods else -1
        hints = [Hint((node,), True) for node in sorted(room, key=lambda n: sign * room[n])]
        milli, memory = _size(qos, entries)
        fitting = [hint for hint in hints if room[hint.nodes[0]] >= milli]
        if held := self._nodes_held(state, pod.uid):
            fitting = [Hint(held[:1], True)] if held[0] in room else fitting
        for hint in self._in_order(state, pod, fitting, whole_cpus(milli), self.shared(others)):
            if isinstance(hint, Refusal):
                yield hint
            else:
                placed = _placed(entries, 0, hint.nodes, milli)
                yield self._lacks_memory(others, hint.nodes, memory) or others.with_entries(placed)
        left = ", ".join(f"{max(0, room.get(n, 0)) / 1000:g}" for n in self.topology.numa_nodes)
        message = f"{milli / 1000:g} CPUs are not free on one NUMA node; they have {left} left"
        yield Refusal(Refusal.TOPOLOGY, message)

    def _dedicated(
        self, state: State, pod: PodRequest, qos: Qos, entries: Mapping[str, Entry]
    ) -> Iterator[State | Refusal]:
        others = state.without_pods([pod.uid])
        search, memory = self._search(others, qos, entries), _size(qos, entries)[1]

        def placed(cpus: Cpus) -> State | Refusal:
            nodes = tuple(self.topology.count_by_node(cpus)) if qos.numa_binding else ()
            refusal = self._lacks_memory(others, nodes, memory) if nodes else None
            return refusal or others.with_entries(
                _placed(entries, cpus, nodes, 1000 * cpus.bit_count())
            )

        held = state.held_by(pod.uid) & self.allocatable
        if held.bit_count() >= search.count and (not qos.numa_exclusive or self._is_whole(held)):
            yield placed(held)
            return
        promised = _promised(pod)
        for hint in self._in_order(state, pod, search.hints(), search.count, search.usable):
            if isinstance(hint, Refusal):
                yield hint
            elif not pod.hinted_nodes and (
                refusal := self._misaligned(hint, search.count, search.usable)
            ):
                yield refusal
            else:
                for cpus in search.takes(hint.nodes, promised):
                    yield cpus if isinstance(cpus, Refusal) else placed(cpus)
        place = "unused NUMA nodes" if qos.numa_exclusive else "one NUMA node"
        where = f" on {place}" if qos.numa_binding else ""
        message = f"{search.count} CPUs are not free{where}; {self._free(self.assignable(others))}"
        yield Refusal(Refusal.TOPOLOGY, message)

    def _in_order(
        self, state: State, pod: PodRequest, hints: list[Hint], count: int, available: Cpus
    ) -> Iterator[Hint | Refusal]:
        """The `hints` that the pod may take: first where it is, then by its devices or promise."""
        held, devices = self._nodes_held(state, pod.uid), pod.all_device_nodes
        if pod.hinted_nodes is not None and (outside := pod.hinted_nodes or held):
            within = (hint for hint in hints if set(hint.nodes) <= set(outside))
            yield from sorted(within, key=lambda hint: hint.nodes != outside)
            return

        def far(hint: Hint) -> bool:
            nodes = set(hint.nodes)
            return bool(devices) and not (nodes <= set(devices) or nodes >= set(devices))

        def rank(hint: Hint) -> tuple[bool, int, bool, bool]:
            return hint.nodes != held, len(hint.nodes), far(hint), hint.nodes != promised

        promised = tuple(sorted(_promised(pod)))
        for hint in sorted(hints, key=rank):
            refused = self.alignment.strict and far(hint) and hint.nodes != held
            yield self._far_from_devices(devices, count, available) if refused else hint

    def _search(self, others: State, qos: Qos, entries: Mapping[str, Entry]) -> DedicatedSearch:
        milli, memory = _size(qos, entries)
        count, closest = max(1, whole_cpus(milli)), self.alignment.prefer_closest
        return DedicatedSearch(
            self.topology, self.assignable(others), others, qos, count, memory, closest=closest
        )

    def _suits(self, state: State, qos: Qos, cpus: Cpus, count: int) -> bool:
        """Whether a dedicated container that is found on `cpus` was put there on purpose."""
        nodes = self.topology.count_by_node(cpus)
        if cpus & ~self.allocatable or cpus.bit_count() < count:
            return False
        if qos.numa_exclusive:
            search = DedicatedSearch(self.topology, cpus, state, qos, count, 0, closest=False)
            return (
                search.usable == cpus and self._is_whole(cpus) and len(nodes) <= search.ideal_size
            )
        return cpus.bit_count() == count and (len(nodes) == 1 or not qos.numa_binding)

    def _is_whole(self, cpus: Cpus) -> bool:
        """Whether `cpus` are all that their NUMA nodes can give, isolated CPUs aside."""
        nodes = self.topology.cpus_of_nodes(self.topology.count_by_node(cpus))
        return not nodes & self.allocatable & ~self.topology.isolated & ~cpus

    def _homeless(self, before: State, after: State, changed: list[Entry]) -> Refusal | None:
        if any(e.qos_level is QosLevel.RECLAIMED for e in changed) and not self._lendable(after):
            message = "every core is reserved, isolated or has a dedicated CPU"
            return Refusal(Refusal.SHORTAGE, message)
        if taken := self.shared(before) & ~self.shared(after):
            for entry in after:
                reach = self.topology.cpus_of_nodes(entry.numa_nodes) or self.topology.cpus
                if not entry.cpus and reach & taken and not reach & self.shared(after):
                    message = "no CPU would be left for the node's other containers"
                    return Refusal(Refusal.SHORTAGE, message)
        return super()._homeless(before, after, changed)

    def _lendable(self, state: State) -> Cpus:
        siblings = union(self.topology.cores_in(state.exclusive))
        return self.shared(state) & ~siblings & ~self.reserved

    def _is_system(self, entry: Entry) -> bool:
        return entry.qos_level is QosLevel.SYSTEM and entry.namespace in self.system_namespaces

    def _system_cpus(self, state: State, entry: Entry, lent: Cpus | None) -> Cpus:
        pools = self.pools(state, lent).items() if entry.pool else ()
        named = union(cpus for name, cpus in pools if name.startswith(entry.pool))
        unclaimed = self.shared(state) if entry.numa_binding else 0
        everywhere = self.topology.cpus & ~self.topology.isolated
        enough = (c for c in (named, unclaimed) if c and 1000 * c.bit_count() >= entry.cpu_milli)
        return next(enough, everywhere)

    def _describe(self, pod: PodRequest, qos: Qos) -> list[Entry]:
        """Entries with what the pod's annotations say, and no CPUs yet."""
        level, pool = qos.level, qos.pool
        if level is QosLevel.SYSTEM and pod.namespace not in self.system_namespaces:
            allowed = ", ".join(self.system_namespaces) or "none"
            raise Refusal(Refusal.OTHER, f"{level} is only for the system namespaces: {allowed}")
        if pool and (
            not _POOL_NAME.fullmatch(pool) or (level is QosLevel.SHARED and pool in TAKEN_NAMES)
        ):
            message = f"{pool[:70]!r} cannot be the name of a cpuset_pool"
            raise Refusal(Refusal.OTHER, f"annotation {CPU_ENHANCEMENT}: {message}")
        pools = {QosLevel.DEDICATED: DEDICATED, QosLevel.RECLAIMED: RECLAIM}
        return [
            replace(
                new_entry(pod, container),
                qos_level=level,
                pool=pools.get(level) or pool or (SHARE if level is QosLevel.SHARED else ""),
                numa_binding=qos.numa_binding,
                numa_exclusive=qos.numa_exclusive,
                device_nodes=pod.device_nodes.get(container.name, ()),
            )
            for container in pod.containers
        ]


def _pool_of(entry: Entry) -> Pool:
    """Containers that are not where they asked to be run with the ordinary ones."""
    if entry.qos_level is not QosLevel.SHARED:
        return Pool(SHARE)
    return Pool(entry.pool or SHARE, entry.numa_nodes[0] if entry.numa_nodes else None)


def _size(qos: Qos, entries: Mapping[str, Entry]) -> tuple[int, int]:
    """The millicores and bytes of the containers that keep running."""
    milli, memory = running_milli(entries), running_memory(entries)
    return max(qos.cpu_milli, milli), max(qos.memory_bytes, memory)


def _promised(pod: PodRequest) -> NumaCounts:
    """All containers of a pod are promised the same CPUs."""
    return next(iter(pod.promised.values()), {})


def _placed(entries: Mapping[str, Entry], cpus: Cpus, nodes: Nodes, milli: int) -> Iterator[Entry]:
    """An init container that needs more than the pod's place is not bound to it."""
    sidecars = {name: each for name, each in entries.items() if each.kind is Kind.SIDECAR}
    for entry in entries.values():
        with_sidecars = {**sidecars, entry.container: replace(entry, kind=Kind.APP)}
        oversized = entry.kind is Kind.INIT and (
            running_milli(with_sidecars) > milli
            or running_memory(with_sidecars) > running_memory(entries)
        )
        yield replace(entry, cpus=cpus, numa_nodes=() if oversized else nodes, refused=False)
