"""The native policy: kubelet's static policy, with its topology manager.

Two things differ from kubelet. A container takes its pod's reusable init-container CPUs before any
others, so a pod holds no more than it must. And whole-core requests see only wholly free cores.
"""

from msgspec.structs import replace

from moorage.cpus.cpulist import Cpus, union
from moorage.cpus.hints import Hint, HintSearch, Nodes, TopologyPolicy, TopologyScope, admits
from moorage.cpus.options import Option, check_options
from moorage.cpus.policy import Alignment, Policy, check_reservable, new_entry
from moorage.cpus.request import ContainerRequest, Kind, PodRequest, Refusal
from moorage.cpus.state import Entry, State
from moorage.cpus.take import take_distributed, take_packed
from moorage.cpus.topology import Topology
from moorage.objects.container import peak

SHARED_POOL = "share"


def reserve_native(topology: Topology, count: int, options: frozenset[Option]) -> Cpus:
    """The CPUs that kubelet would reserve, given only their number."""
    check_reservable(topology, count)
    return _take(topology, options, topology.cpus, count)


def _take(topology: Topology, options: frozenset[Option], available: Cpus, count: int) -> Cpus:
    if not count:
        return 0
    whole_cores = Option.WHOLE_CORES in options
    if Option.ACROSS_NUMA in options:
        group = topology.threads_per_core if whole_cores else 1
        cpus = take_distributed(topology, available, count, group)
        if not whole_cores or topology.whole_cores(cpus) == cpus:
            return cpus
        # On a hybrid part, spreading may use up the small cores and then split a large one.
    return take_packed(
        topology,
        available,
        count,
        by_cache=Option.BY_CACHE in options,
        across_cores=Option.ACROSS_CORES in options,
        large_cores_first=whole_cores,
    )


class NativePolicy(Policy):
    NAME = "native"

    def __init__(
        self,
        topology: Topology,
        reserved: Cpus,
        alignment: Alignment,
        options: frozenset[Option] = frozenset(),
    ) -> None:
        super().__init__(topology, reserved, alignment)
        check_options(options)
        if not reserved:
            raise ValueError(
                "the native policy needs at least one reserved CPU, or the shared pool could empty"
            )
        if Option.BY_SOCKET in options:
            if alignment.policy is TopologyPolicy.SINGLE_NUMA_NODE:
                raise ValueError(f"{Option.BY_SOCKET} cannot be used with {alignment.policy}")
            if len(topology.sockets) > len(topology.numa_nodes):
                raise ValueError(f"{Option.BY_SOCKET} needs no more sockets than NUMA nodes")
        self.options = options

    def wants_exclusive(self, pod: PodRequest) -> bool:
        return any(map(pod.exclusive_count, pod.containers))

    def pools(self, state: State) -> dict[str, Cpus]:
        strict = Option.STRICT_RESERVATION in self.options
        return {SHARED_POOL: self.assignable(state) | (0 if strict else self.reserved)}

    def cpus_of(self, state: State, entry: Entry | None) -> Cpus:
        # A cpuset cannot be empty, so if strict reservation leaves no pool, reservation gives way.
        return (entry and entry.cpus) or self.pools(state)[SHARED_POOL] or self.reserved

    def admit(self, state: State, pod: PodRequest, now: float = 0.0) -> State:
        if pod.promised and pod.hinted_nodes is None and self._allows_promise(pod):
            try:
                return self._admit(state, pod)
            except Refusal:
                pass  # the node has changed since the promise, so decide afresh
        return self._admit(state, replace(pod, promised={}))

    def adopt(self, state: State, pod: PodRequest, cpus: Cpus) -> State:
        (container,) = pod.containers
        free = self.assignable(state) | self._reusable(state, pod.uid, container)
        if cpus and cpus.bit_count() == pod.exclusive_count(container) and not cpus & ~free:
            return state.with_entries([new_entry(pod, container, cpus)])
        return state

    def hints(self, state: State, pod: PodRequest) -> list[Hint] | None:
        (container,) = pod.containers
        count = pod.exclusive_count(container)
        if not count:
            return None
        held = state.of_pod(pod.uid).get(container.name)
        if held and held.cpus.bit_count() >= count:
            return [Hint(tuple(self.topology.count_by_node(held.cpus)), preferred=True)]
        state = state.without_containers(pod.uid, [container.name])
        reusable = self._reusable(state, pod.uid, container)
        return list(self._search(self._usable(state, reusable), count, reusable).every())

    def _admit(self, state: State, pod: PodRequest) -> State:
        nodes = pod.hinted_nodes
        for container in pod.containers:
            count = pod.exclusive_count(container)
            held = state.of_pod(pod.uid).get(container.name)
            cpus = held.cpus if held and count else 0
            if not count and not held and not self.pools(state)[SHARED_POOL]:
                raise Refusal(Refusal.OTHER, "the shared pool has no CPUs left")
            if cpus.bit_count() < count:
                if held:
                    state = state.without_containers(pod.uid, [container.name])
                if nodes is None and not pod.promised and self.alignment.scope is TopologyScope.POD:
                    nodes = self._choose_for_pod(state, pod)
                cpus = self._allocate(state, pod, container, nodes)
            state = state.with_entries([new_entry(pod, container, cpus)])
        return state

    def _allocate(
        self, state: State, pod: PodRequest, container: ContainerRequest, nodes: Nodes | None
    ) -> Cpus:
        count = container.whole_cpus
        reusable = self._reusable(state, pod.uid, container)
        usable = self._usable(state, reusable)
        if nodes is None and not pod.promised:
            nodes = self._choose(usable, count, reusable)
        self._check_supply(usable, count)
        if pod.promised:
            cpus = self._take_promised(usable, reusable, pod, container)
        else:
            aligned = self.topology.cpus_of_nodes(nodes or ())
            if Option.BY_SOCKET in self.options:
                aligned = union(self.topology.sockets_of(aligned))
            cpus = self._take_in_order(usable, count, reusable, aligned)
        if Option.WHOLE_CORES in self.options and self.topology.whole_cores(cpus) != cpus:
            raise Refusal(Refusal.WHOLE_CORES, f"no free cores add up to exactly {count} CPUs")
        return cpus

    def _take_in_order(self, usable: Cpus, count: int, reusable: Cpus, aligned: Cpus) -> Cpus:
        taken = 0
        for source in (reusable & (aligned or usable), aligned, usable):
            available = source & usable & ~taken
            share = min(count - taken.bit_count(), available.bit_count())
            taken |= _take(self.topology, self.options, available, share)
        return taken

    def _take_promised(
        self, usable: Cpus, reusable: Cpus, pod: PodRequest, container: ContainerRequest
    ) -> Cpus:
        taken = 0
        for node, count in pod.promised[container.name].items():
            on_node = usable & self.topology.numa_nodes[node]
            self._check_supply(on_node, count)
            taken |= self._take_in_order(on_node, count, reusable, 0)
        return taken

    def _allows_promise(self, pod: PodRequest) -> bool:
        """Anyone can write an annotation, so it gets nothing that the policy would not give."""
        promised = pod.promised
        for container in pod.containers:
            count = pod.exclusive_count(container)
            if count and sum(promised.get(container.name, {}).values()) != count:
                return False
        demands = [(tuple(counts), sum(counts.values())) for counts in promised.values()]
        if self.alignment.scope is TopologyScope.POD:
            everywhere = tuple({node for nodes, _ in demands for node in nodes})
            demands = [(everywhere, self._peak(pod))]
        return all(
            set(nodes) <= set(self.topology.numa_nodes)
            and admits(self.alignment.policy, self._search(0, count, 0).judge(nodes))
            for nodes, count in demands
        )

    def _reusable(self, state: State, uid: str, container: ContainerRequest) -> Cpus:
        """The pod's CPUs that nothing uses while `container` runs."""
        starting = container.kind is Kind.INIT
        idle, busy = 0, 0
        for entry in state.of_pod(uid).values():
            if entry.kind is Kind.INIT or (starting and entry.kind is Kind.APP):
                idle |= entry.cpus
            else:
                busy |= entry.cpus
        return idle & ~busy

    def _usable(self, state: State, reusable: Cpus) -> Cpus:
        usable = self.assignable(state) | reusable
        return self.topology.whole_cores(usable) if Option.WHOLE_CORES in self.options else usable

    def _check_supply(self, usable: Cpus, count: int) -> None:
        threads = self.topology.threads_per_core
        whole_cores = Option.WHOLE_CORES in self.options
        if whole_cores and count % threads:
            message = f"a request of {count} is not a whole number of cores of {threads} CPUs"
            raise Refusal(Refusal.WHOLE_CORES, message)
        if count > usable.bit_count():
            reason = Refusal.WHOLE_CORES if whole_cores else Refusal.OTHER
            raise Refusal(reason, f"not enough CPUs: {count} requested, {usable.bit_count()} free")

    def _search(self, usable: Cpus, count: int, included: Cpus) -> HintSearch:
        return HintSearch(
            self.topology,
            usable,
            count,
            required=self.topology.count_by_node(included),
            by_socket=Option.BY_SOCKET in self.options,
            closest=self.alignment.prefer_closest,
        )

    def _choose(self, usable: Cpus, count: int, included: Cpus) -> Nodes:
        if self.alignment.policy is TopologyPolicy.NONE:
            return ()
        hint = self._search(usable, count, included).best()
        self._require(hint, count, usable)
        return hint.nodes if hint else ()

    def _choose_for_pod(self, state: State, pod: PodRequest) -> Nodes:
        entries = state.of_pod(pod.uid).values()
        held = state.held_by(pod.uid)
        listed = {container.name for container in pod.containers}
        beside = union(e.cpus for e in entries if e.container not in listed and e.kind != Kind.INIT)
        return self._choose(self._usable(state, held), self._peak(pod) + beside.bit_count(), held)

    @staticmethod
    def _peak(pod: PodRequest) -> int:
        counts = [({"cpu": pod.exclusive_count(each)}, each.kind) for each in pod.containers]
        return peak(
            (count for count, kind in counts if kind is Kind.APP),
            ((count, kind is Kind.SIDECAR) for count, kind in counts if kind is not Kind.APP),
        ).get("cpu", 0)
