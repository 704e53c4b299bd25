"""The native policy: kubelet's static policy, with its topology manager.

Where kubelet admits a pod, this gives it kubelet's CPUs, but for the differences that docs/cpus.md
lists. Where kubelet would fail a pod that can fit, further ways are tried.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.cpus.cpulist import Cpus, union
from moorage.cpus.hints import Hint, HintSearch, TopologyPolicy, TopologyScope, admits
from moorage.cpus.options import Option, check_options
from moorage.cpus.policy import SHARE, Alignment, Policy, Pool, check_reservable, new_entry
from moorage.cpus.qos import Cores, Qos, QosLevel, read_qos
from moorage.cpus.request import ContainerRequest, Kind, Nodes, PodRequest, Refusal, peak_milli
from moorage.cpus.state import Entry, State, bound_nodes, running_memory, running_milli
from moorage.cpus.take import take_distributed, take_packed
from moorage.cpus.topology import Topology


class _Way(NamedTuple):
    """One way of choosing a pod's CPUs. The default is kubelet's."""

    promised: bool = False
    apps_first: bool = False
    """Init containers then borrow the apps' CPUs, and cannot tie them to a small NUMA node."""
    among: Cpus = -1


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
        strict = Option.STRICT_RESERVATION in options
        super().__init__(topology, reserved, alignment, shares_reserved=not strict)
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

    def pins(self, pod: PodRequest) -> bool:
        return read_qos(pod).pins or any(map(pod.exclusive_count, pod.containers))

    def pooled(self, pod: PodRequest) -> list[Entry]:
        return [new_entry(pod, container) for container in pod.containers]

    def claims(self, entries: Mapping[str, Entry]) -> Mapping[Pool, int]:
        pooled = {name: entry for name, entry in entries.items() if not entry.cpus}
        if len(pooled) == len(entries):
            return {Pool(SHARE): peak_milli(entries.values())}
        if not pooled:
            return {}
        # While a pod starts, its init containers can use the CPUs of its apps. When it has
        # started, what only they held goes back to the pool.
        held = union(entry.cpus for entry in entries.values())
        kept = union(entry.cpus for entry in entries.values() if entry.kind is not Kind.INIT)
        starting = peak_milli(entries.values()) - 1000 * held.bit_count()
        running = running_milli(pooled) - 1000 * (held & ~kept).bit_count()
        return {Pool(SHARE): max(0, starting, running)}

    def pools(self, state: State, lent: Cpus | None = None) -> dict[str, Cpus]:
        return {SHARE: self.shared(state)}

    def cpus_of(self, state: State, entry: Entry | None, lent: Cpus | None = None) -> Cpus:
        if entry and entry.cpus:
            return entry.cpus
        # A cpuset cannot be empty, so if strict reservation leaves no pool, reservation gives way.
        shared = self.shared(state) or self.reserved
        if entry and entry.kind is Kind.INIT:
            return shared | self._reusable(state, entry.pod_uid, Kind.INIT)
        return shared

    def adopt(self, state: State, pod: PodRequest, name: str, cpus: Cpus) -> State:
        container = next(each for each in pod.containers if each.name == name)
        free = self.assignable(state) | self._reusable(state, pod.uid, container.kind)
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
        reusable = self._reusable(state, pod.uid, container.kind)
        usable = self._usable(state, reusable)
        hints = list(self._search(usable, count, reusable).every())
        if any(admits(self.alignment.policy, hint) and hint.preferred for hint in hints):
            return hints
        return list(self._search(usable, count, 0).every())  # not tied to its init containers

    def _placements(self, state: State, pod: PodRequest) -> Iterator[State | Refusal]:
        qos = read_qos(pod)
        if qos.pins:
            self._check_honoured(pod, qos)
        for nodes in self._bindings(state, pod) if qos.pins and qos.numa_binding else [None]:
            bound = pod if nodes is None else replace(pod, hinted_nodes=nodes)
            among = -1 if nodes is None else self.topology.cpus_of_nodes(nodes)
            for way in self._ways(bound, among):
                try:
                    after = self._admit(state, bound, way)
                except Refusal as refusal:
                    if not way.promised:  # the node has changed since, so it decides afresh
                        yield refusal
                else:
                    yield after if nodes is None else self._bind(after, pod.uid, nodes)

    def _check_honoured(self, pod: PodRequest, qos: Qos) -> None:
        """This policy serves another's annotation only where it would pin the pod anyway."""
        apps = [each for each in pod.containers if each.kind is Kind.APP]
        option = {Cores.WHOLE: Option.WHOLE_CORES, Cores.SPREAD: Option.ACROSS_CORES}.get(qos.cores)
        if qos.numa_exclusive:
            problem = "cannot honour numa_exclusive"
        elif not all(map(pod.exclusive_count, apps)):
            asked = "numa_binding" if qos.level is QosLevel.SHARED else qos.level
            problem = f"honours {asked} only for Guaranteed pods with whole CPUs"
        elif option and option not in self.options:
            problem = f"needs the option {option} for {qos.cores}"
        else:
            return
        raise Refusal(Refusal.OTHER, f"the native policy {problem}")

    def _bindings(self, state: State, pod: PodRequest) -> list[Nodes]:
        if held := bound_nodes(state.of_pod(pod.uid)):
            return [held]
        pinned, devices = self.topology.count_by_node(state.held_by(pod.uid)), pod.all_device_nodes
        promised = {node for counts in pod.promised.values() for node in counts}
        nodes = [n for n in self.topology.numa_nodes if n in (pod.hinted_nodes or [n])]
        if self.alignment.strict:
            nodes = [node for node in nodes if node in devices] or nodes
        nodes.sort(key=lambda n: (n not in pinned, n not in devices, n not in promised, n))
        return [(node,) for node in nodes] or [()]

    def _bind(self, state: State, uid: str, nodes: Nodes) -> State | Refusal:
        entries = state.of_pod(uid)
        bound = (replace(e, numa_binding=True, numa_nodes=nodes) for e in entries.values())
        others = state.without_pods([uid])
        refusal = self._lacks_memory(others, nodes, running_memory(entries))
        return refusal or state.with_entries(bound)

    def _ways(self, pod: PodRequest, among: Cpus) -> Iterator[_Way]:
        if pod.promised and pod.hinted_nodes is None and self._allows_promise(pod):
            yield _Way(promised=True)
        yield _Way(among=among)
        if any(each.kind is Kind.INIT for each in pod.containers):
            yield _Way(apps_first=True, among=among)
        if self.topology.isolated:  # taking those costs the shared pool nothing
            yield _Way(apps_first=True, among=among & self.topology.isolated)

    def _admit(self, state: State, pod: PodRequest, way: _Way) -> State:
        nodes, containers = pod.hinted_nodes, pod.containers
        if way.apps_first:
            containers = tuple(sorted(containers, key=lambda each: each.kind is Kind.INIT))
        for container in containers:
            count = pod.exclusive_count(container)
            held = state.of_pod(pod.uid).get(container.name)
            cpus = held.cpus & self.allocatable & way.among if held and count else 0
            if cpus.bit_count() < count:
                if held:
                    state = state.without_containers(pod.uid, [container.name])
                if nodes is None and not way.promised and self.alignment.scope is TopologyScope.POD:
                    nodes = self._choose_for_pod(state, pod, way)
                cpus = self._allocate(state, pod, container, nodes, way)
            state = state.with_entries([new_entry(pod, container, cpus)])
        if way.apps_first:  # entries are kept in starting order
            entries, names = state.of_pod(pod.uid), [each.name for each in pod.containers]
            state = state.without_containers(pod.uid, names).with_entries(
                map(entries.__getitem__, names)
            )
        return state

    def _allocate(
        self,
        state: State,
        pod: PodRequest,
        container: ContainerRequest,
        nodes: Nodes | None,
        way: _Way,
    ) -> Cpus:
        count = container.whole_cpus
        reusable = self._reusable(state, pod.uid, container.kind)
        usable = self._usable(state, reusable) & way.among
        if nodes is None and not way.promised:
            devices = pod.device_nodes.get(container.name, ())
            if way.apps_first:
                within = self._search(reusable & usable, count, 0).best()
                fits = within and not devices and admits(self.alignment.policy, within)
                nodes = within.nodes if within and fits else self._choose(usable, count, 0, devices)
            else:
                nodes = self._choose(usable, count, reusable, devices)
        self._check_supply(usable, count)
        if way.promised:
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
        if pod.device_nodes:  # the scheduler could not know which devices kubelet would choose
            return False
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

    def _reusable(self, state: State, uid: str, kind: Kind) -> Cpus:
        """The pod's CPUs that nothing uses while a container of this kind runs."""
        starting = kind is Kind.INIT
        idle, busy = 0, 0
        for entry in state.of_pod(uid).values():
            if entry.kind is Kind.INIT or (starting and entry.kind is Kind.APP):
                idle |= entry.cpus
            else:
                busy |= entry.cpus
        return idle & ~busy & self.allocatable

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

    def _choose(self, usable: Cpus, count: int, included: Cpus, devices: Nodes) -> Nodes:
        if near := usable & self.topology.cpus_of_nodes(devices):
            hint = self._search(near, count, 0).best()
            if hint and admits(self.alignment.policy, hint):
                return hint.nodes
        if devices and count > self.topology.cpus_of_nodes(devices).bit_count():
            included |= near  # too large for the devices' nodes, so it takes those and more
        elif devices and self.alignment.strict:
            raise self._far_from_devices(devices, count, usable)
        elif devices:
            return devices
        if self.alignment.policy is TopologyPolicy.NONE:
            return devices
        hint = self._search(usable, count, included).best()
        if refusal := self._misaligned(hint, count, usable):
            raise refusal
        return hint.nodes if hint else ()

    def _choose_for_pod(self, state: State, pod: PodRequest, way: _Way) -> Nodes:
        entries = state.of_pod(pod.uid).values()
        held = state.held_by(pod.uid) & self.allocatable
        listed = {container.name for container in pod.containers}
        beside = union(e.cpus for e in entries if e.container not in listed and e.kind != Kind.INIT)
        count = self._peak(pod) + beside.bit_count()
        usable = self._usable(state, held) & way.among
        return self._choose(usable, count, held, () if held else pod.all_device_nodes)

    @staticmethod
    def _peak(pod: PodRequest) -> int:
        counts = (replace(c, cpu_milli=1000 * pod.exclusive_count(c)) for c in pod.containers)
        return peak_milli(counts) // 1000
