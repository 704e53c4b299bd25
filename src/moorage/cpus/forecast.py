"""What a node will say to a pod, from what it last published and the pods sent to it since.

A `Ledger` follows one node. Its `Outlook` is a value, so nodes that stand alike are judged once.
"""

import contextlib
import logging
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import is_
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from moorage.cpus.cpulist import Cpus
from moorage.cpus.formats import CPU_STATE, Published, decode_published, with_promise
from moorage.cpus.hints import TopologyPolicy, TopologyScope
from moorage.cpus.policy import Policy
from moorage.cpus.qos import Cores, read_qos
from moorage.cpus.request import (
    Kind,
    Nodes,
    NumaCounts,
    PodRequest,
    Refusal,
    request_of,
    runtime_uid,
    whole_cpus,
)
from moorage.cpus.scoring import Strategy
from moorage.cpus.state import Entry, State, bound_nodes, running_memory, running_milli
from moorage.cpus.take import take_packed
from moorage.cpus.zones import Demand, Zones, demand_of, memory_by_node, read_zones
from moorage.objects.pod import Pod
from moorage.objects.topology import NodeResourceTopology

log = logging.getLogger(__name__)

CANNOT_PIN = "node(s) had no agent to honour the pod's dedicated_cores, LSE, LSR or numa_binding"
TOO_FEW_SHARED = "node(s) didn't have enough shared CPUs for the requests of their services"
_CANNOT_ALIGN = "node(s) couldn't align the pod with their NUMA zones"
_REASONS = {
    Refusal.TOPOLOGY: _CANNOT_ALIGN,
    Refusal.WHOLE_CORES: "node(s) didn't have enough whole cores free",
    Refusal.SHORTAGE: TOO_FEW_SHARED,
    Refusal.OTHER: "node(s) didn't have enough CPUs to give out",
}
# The UIDs of the pod being judged, and of the entry that stands for all pods that pin nothing.
_CANDIDATE, _POOLED = "?", ""


class Verdict(NamedTuple):
    score: int = 0
    objection: str = ""
    evictable: bool = False
    needs_milli: int = 0
    """The verdict holds only where the shared CPUs have this much that nobody has requested."""


@dataclass(frozen=True)
class AgentOutlook:
    """A node that our agent runs, so that we can run its allocator.

    What pods request of the shared CPUs differs on every node, so it is left out: see `room_milli`.
    """

    policy: Policy
    taken: Cpus
    bound: tuple[tuple[Nodes, bool, int, int], ...]
    """Of each bound pod: its NUMA nodes, if it has them to itself, its millicores and bytes."""
    has_pooled_containers: bool
    state: State = field(compare=False)

    def judge(self, pod: Pod, strategy: Strategy) -> Verdict:
        request = replace(request_of(pod), uid=_CANDIDATE)
        try:
            after = self.policy.admit(self.state, request)
        except Refusal as refusal:
            try:
                self.policy.admit(State(), request)
            except Refusal as for_good:
                why = _REASONS[for_good.reason] if for_good.reason == Refusal.TOPOLOGY else ""
                return Verdict(0, why or f"node(s) would refuse the pod ({for_good.message})")
            return Verdict(0, _REASONS[refusal.reason], evictable=True)
        promise = _counts(self.policy, after, _CANDIDATE)
        nodes = sorted(self.policy.topology.numa_nodes)
        widest = max(promise.values(), key=len, default={})
        demand = tuple((Kind.APP, (("cpu", sum(each.values())),)) for each in promise.values())
        zones = self._zones(nodes)
        score = strategy.score(zones, zones.available, demand, (*map(nodes.index, widest),))
        return Verdict(score, needs_milli=self._least_room(request, after))

    def _least_room(self, request: PodRequest, after: State) -> int:
        """On a fuller node the agent may find a way that takes fewer of the shared CPUs."""
        policy, room = self.policy, _room_milli(self.policy, self.state)
        needed = room - _room_milli(policy, after)
        with contextlib.suppress(Refusal):
            while needed > 0 and after.held_by(_CANDIDATE):
                fuller = self.state.with_entries([Entry(_POOLED, "", cpu_milli=room - needed + 1)])
                after = policy.admit(fuller, request)
                needed = needed - 1 - _room_milli(policy, after)
        return needed

    def _zones(self, nodes: list[int]) -> Zones:
        topology, alignment = self.policy.topology, self.policy.alignment
        sizes = [topology.numa_nodes[node] for node in nodes]
        free = self.policy.assignable(self.state)
        return Zones(
            alignment.policy,
            alignment.scope,
            ("cpu",),
            (tuple(each.bit_count() for each in sizes),),
            (tuple((each & free).bit_count() for each in sizes),),
            tuple(tuple(topology.distance(one, other) for other in nodes) for one in nodes),
            max(Zones.max_zones, len(nodes)),
        )


class _Seen(NamedTuple):
    pod: Pod
    request: PodRequest
    pooled_milli: int | None
    """What it needs of the shared CPUs, or None if it pins."""


class AgentLedger:
    """A pod's promise stands in for it until the agent publishes the pod's UID.

    The requests of pods that pin nothing are added up from the pods that we know. The agent's own
    sum counts where it is larger, as the agent also knows pods that the API server does not.
    """

    _published: Published
    room_milli: int
    """What nobody has requested of the shared CPUs at the last `outlook`; -1 if there are none."""

    def __init__(self) -> None:
        self._gone: dict[str, Pod] = {}
        self._seen: dict[int, _Seen] = {}
        self._replayed: list[Pod] = []
        self._pooled: list[int] = []
        self._state: State | None = None

    def publish(self, published: Published) -> None:
        if self._seen and published.policy is not self._published.policy:
            self._seen.clear()
        self._published = published
        self._gone = {uid: pod for uid, pod in self._gone.items() if uid in published.state.pods}
        self._state = None

    def pod_added(self, pod: Pod) -> None:
        if self._gone.pop(runtime_uid(pod), None):
            self._state = None

    def pod_removed(self, pod: Pod) -> None:
        uid = runtime_uid(pod)
        counted = _POOLED in self._published.state.pods and pod.spec.node_name
        if counted or uid in self._published.state.pods:
            self._gone[uid] = pod
            self._state = None

    def promise(self, pod: PodRequest, pods: list[Pod]) -> dict[str, NumaCounts]:
        """Where each container's CPUs would be, beside `pods`. Raises Refusal."""
        policy, state = self._published.policy, self._with_pooled(self._follow(pods))
        return _counts(policy, policy.admit(state, replace(pod, uid=_CANDIDATE)), _CANDIDATE)

    def outlook(self, pods: list[Pod]) -> AgentOutlook:
        policy, state = self._published.policy, self._follow(pods)
        whole = self._with_pooled(state)
        self.room_milli = max(0, _room_milli(policy, whole)) if policy.shared(state) else -1
        if pooled := _POOLED in whole.pods:
            state = state.with_entries([Entry(_POOLED, "")])
        bound = []
        for entries in state.pods.values():
            if (nodes := bound_nodes(entries)) or any(e.numa_exclusive for e in entries.values()):
                exclusive = any(entry.numa_exclusive for entry in entries.values())
                milli = 0 if any(e.cpus for e in entries.values()) else running_milli(entries)
                bound.append((nodes, exclusive, milli, running_memory(entries)))
            pooled = pooled or not all(entry.cpus for entry in entries.values())
        return AgentOutlook(policy, state.exclusive, tuple(sorted(bound)), pooled, state)

    def _follow(self, pods: list[Pod]) -> State:
        """The entries of the pods that pin. What the others request goes into `_pooled`."""
        state, done = self._state, len(self._replayed)
        if state is None or len(pods) < done or not all(map(is_, pods, self._replayed)):
            state, done = self._published.state.without_pods([*self._gone, _POOLED]), 0
            kept = map(id, (*pods, *self._gone.values()))
            self._seen = {key: self._seen[key] for key in kept if key in self._seen}
            self._pooled = []
        pinning = []
        for seen in map(self._see, pods[done:]):
            if seen.pooled_milli is None or seen.request.uid in state.pods:
                pinning.append(seen)
            else:
                self._pooled.append(seen.pooled_milli)
        # Bound pods first: they must not lose CPUs to one that is still waiting.
        for seen in sorted(pinning, key=lambda seen: not seen.pod.spec.node_name):
            state = self._replay(state, seen.pod, seen.request)
        self._state, self._replayed = state, pods
        return state

    def _see(self, pod: Pod) -> _Seen:
        if (seen := self._seen.get(id(pod))) is None:
            policy, request = self._published.policy, request_of(pod)
            if pod.status.phase == "Running":
                running = (each for each in request.containers if each.kind is not Kind.INIT)
                request = replace(request, containers=tuple(running))
            milli: int | None = None
            with contextlib.suppress(Refusal):  # the agent will refuse it too
                if not policy.pins(request):
                    entries = {entry.container: entry for entry in policy.pooled(request)}
                    milli = sum(policy.claims(entries).values()) if entries else 0
            seen = self._seen[id(pod)] = _Seen(pod, request, milli)
        return seen

    def _with_pooled(self, state: State) -> State:
        published = self._published.state
        gone = (self._see(pod) for uid, pod in self._gone.items() if uid not in published.pods)
        left = [seen.pooled_milli for seen in gone if seen.pooled_milli is not None]
        unseen = sum(entry.cpu_milli for entry in published.of_pod(_POOLED).values()) - sum(left)
        if not (self._pooled or unseen > 0 or (_POOLED in published.pods and not left)):
            return state
        return state.with_entries([Entry(_POOLED, "", cpu_milli=max(unseen, sum(self._pooled)))])

    def _replay(self, state: State, pod: Pod, request: PodRequest) -> State:
        policy, known = self._published.policy, state.of_pod(request.uid)
        if known:  # the init containers that it leaves out have finished
            left = (c for c in request.containers if c.kind is not Kind.INIT or c.name in known)
            request = replace(request, containers=tuple(left))
            # An earlier release did not say what memory a pod has booked.
            booked = bound_nodes(known) or not any(e.numa_binding for e in known.values())
            if booked and all(each.name in known for each in request.containers):
                return state
        request, after = with_promise(request), state
        with contextlib.suppress(Refusal):  # as the agent will
            after = policy.admit(self._with_pooled(state), request).without_pods([_POOLED])
        promised = request.promised
        if pod.spec.node_name or not promised or _counts(policy, after, request.uid) == promised:
            return after
        # It is waiting for victims to leave. What is free of its promise must wait for it too.
        kept = 0
        for counts in promised.values():
            for node, count in counts.items():
                free = policy.assignable(state) & policy.topology.cpus_of_nodes([node]) & ~kept
                kept |= take_packed(policy.topology, free, min(count, free.bit_count()))
        return state.with_entries([Entry(request.uid, "", cpus=kept)])


def _room_milli(policy: Policy, state: State) -> int:
    return policy.supplies(state)[None].room_milli


def _counts(policy: Policy, state: State, uid: str) -> dict[str, NumaCounts]:
    """A container that is bound but not pinned counts what it requests."""
    return {
        entry.container: policy.topology.count_by_node(entry.cpus)
        or {entry.numa_nodes[0]: max(1, whole_cpus(entry.cpu_milli))}
        for entry in state.of_pod(uid).values()
        if entry.cpus or entry.numa_nodes
    }


@dataclass(frozen=True)
class ExporterOutlook:
    """A node whose kubelet chooses, and tells us only the totals."""

    zones: Zones
    uncounted: tuple[Demand, ...]

    def judge(self, pod: Pod, strategy: Strategy) -> Verdict:
        zones = self.zones
        if not self._honours(request_of(pod)):
            return Verdict(0, CANNOT_PIN)
        demand = zones.listed(demand_of(pod))
        if demand and zones.strict and not zones.fits_in_any_order([*self.uncounted, demand]):
            # Not evictable: nothing says which zone a victim would free.
            return Verdict(0, _CANNOT_ALIGN)
        free = zones.available
        for earlier in self.uncounted:
            placement = zones.place(free, earlier)
            free = placement.free if placement else free
        placement = zones.place(free, demand)
        return Verdict(strategy.score(zones, free, demand, placement.widest) if placement else 0)

    def _honours(self, pod: PodRequest) -> bool:
        """kubelet reads no such annotation, but may happen to do what the pod's one asks."""
        qos, zones = read_qos(pod), self.zones
        if not qos.pins:
            return True
        apps = [each for each in pod.containers if each.kind is Kind.APP]
        pinned = "cpu" in zones.resources and all(map(pod.exclusive_count, apps))
        together = zones.scope is TopologyScope.POD or len(apps) == 1
        bound = together and zones.policy is TopologyPolicy.SINGLE_NUMA_NODE
        beyond_kubelet = qos.numa_exclusive or qos.cores is not Cores.ANY
        return pinned and (bound or not qos.numa_binding) and not beyond_kubelet


class ExporterLedger:
    """The zones count a pod if their fingerprint says so, or are newer than its admission."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._counted: set[str] = set()

    def publish(self, zones: Zones, fingerprint: str) -> None:
        self._zones, self._fingerprint = zones, fingerprint
        self._recent.clear()

    def pod_added(self, pod: Pod) -> None:
        if not _admitted(pod):
            self._recent.add(pod.uid)

    def pod_removed(self, pod: Pod) -> None:
        pass  # its room shows in the next object

    def outlook(self, pods: list[Pod]) -> ExporterOutlook:
        demands = {pod.uid: self._zones.listed(demand_of(pod)) for pod in pods}
        # The exporter lists either all pods or those with exclusive resources.
        exclusive = [pod for pod in pods if demands[pod.uid]]
        if self._fingerprint and self._fingerprint in map(fingerprint, (pods, exclusive)):
            self._counted = set(demands)
        uncounted = (
            demands[pod.uid]
            for pod in exclusive
            if pod.uid not in self._counted and (pod.uid in self._recent or not _admitted(pod))
        )
        return ExporterOutlook(self._zones, tuple(sorted(uncounted)))


Ledger = AgentLedger | ExporterLedger
Outlook = AgentOutlook | ExporterOutlook


def follow(ledger: Ledger | None, published: NodeResourceTopology) -> Ledger | None:
    """The node's ledger after a new object. One that cannot be read leaves it as it was."""
    if CPU_STATE in published.annotations:
        try:
            state = decode_published(published.annotations[CPU_STATE], memory_by_node(published))
        except ValueError as error:
            log.warning("node %s: using its zones, not %s: %s", published.name, CPU_STATE, error)
        else:
            ledger = ledger if isinstance(ledger, AgentLedger) else AgentLedger()
            ledger.publish(state)
            return ledger
    try:
        zones = read_zones(published)
    except ValueError as error:
        log.warning("node %s: ignoring its %s: %s", published.name, published.KIND, error)
        return ledger
    ledger = ledger if isinstance(ledger, ExporterLedger) else ExporterLedger()
    ledger.publish(zones, published.attribute("nodeTopologyPodsFingerprint"))
    return ledger


def fingerprint(pods: Iterable[Pod]) -> str:
    """The podfingerprint format, by which exporters say which pods they counted."""
    digest = xxhash.xxh64_intdigest
    hashes = sorted(digest(pod.name.encode(), digest(pod.namespace.encode())) for pod in pods)
    return f"pfp0v001{digest(struct.pack(f'<{len(hashes)}Q', *hashes)):016x}"


def _admitted(pod: Pod) -> bool:
    """kubelet sets the start time when it admits a pod, long before the phase changes."""
    return bool(pod.spec.node_name and (pod.status.start_time or pod.status.phase != "Pending"))
