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
from moorage.cpus.policy import Policy
from moorage.cpus.request import Kind, NumaCounts, PodRequest, Refusal, request_of, runtime_uid
from moorage.cpus.scoring import Strategy
from moorage.cpus.state import Entry, State
from moorage.cpus.take import take_packed
from moorage.cpus.zones import Demand, Zones, demand_of, read_zones
from moorage.objects.pod import Pod
from moorage.objects.topology import NodeResourceTopology

log = logging.getLogger(__name__)

_CANNOT_ALIGN = "node(s) couldn't align the pod with their NUMA zones"
_REASONS = {
    Refusal.TOPOLOGY: _CANNOT_ALIGN,
    Refusal.WHOLE_CORES: "node(s) didn't have enough whole cores free",
    Refusal.OTHER: "node(s) didn't have enough CPUs to give out",
}


class Verdict(NamedTuple):
    score: int = 0
    objection: str = ""
    evictable: bool = False


@dataclass(frozen=True)
class AgentOutlook:
    """A node that our agent runs, so that we can run its allocator."""

    policy: Policy
    taken: Cpus
    has_pooled_containers: bool
    state: State = field(compare=False)

    def promise(self, pod: PodRequest) -> dict[str, NumaCounts]:
        """Where each container's CPUs would be. Raises Refusal."""
        return self._admit(self.state, pod)

    def judge(self, pod: Pod, strategy: Strategy) -> Verdict:
        request = request_of(pod)
        try:
            promise = self._admit(self.state, request)
        except Refusal as refusal:
            try:
                self._admit(State(), request)
            except Refusal as for_good:
                why = _REASONS[for_good.reason] if for_good.reason == Refusal.TOPOLOGY else ""
                return Verdict(0, why or f"node(s) would refuse the pod ({for_good.message})")
            return Verdict(0, _REASONS[refusal.reason], evictable=True)
        nodes = sorted(self.policy.topology.numa_nodes)
        widest = max(promise.values(), key=len, default={})
        demand = tuple((Kind.APP, (("cpu", sum(each.values())),)) for each in promise.values())
        zones = self._zones(nodes)
        return Verdict(strategy.score(zones, zones.available, demand, (*map(nodes.index, widest),)))

    def _admit(self, state: State, request: PodRequest) -> dict[str, NumaCounts]:
        return _counts(self.policy, self.policy.admit(state, replace(request, uid="?")), "?")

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


class AgentLedger:
    """A pod's promise stands in for it until the agent publishes the pod's UID."""

    def __init__(self) -> None:
        self._gone: set[str] = set()
        self._replayed: list[Pod] = []
        self._state: State | None = None

    def publish(self, published: Published) -> None:
        self._published = published
        self._gone &= set(published.state.pods)
        self._state = None

    def pod_added(self, pod: Pod) -> None:
        if (uid := runtime_uid(pod)) in self._gone:
            self._gone.remove(uid)
            self._state = None

    def pod_removed(self, pod: Pod) -> None:
        if (uid := runtime_uid(pod)) in self._published.state.pods:
            self._gone.add(uid)
            self._state = None

    def outlook(self, pods: list[Pod]) -> AgentOutlook:
        policy, state, done = self._published.policy, self._state, len(self._replayed)
        if state is None or len(pods) < done or not all(map(is_, pods, self._replayed)):
            state, done = self._published.state.without_pods(self._gone), 0
        # Bound pods first: they must not lose CPUs to one that is still waiting.
        for pod in sorted(pods[done:], key=lambda pod: not pod.spec.node_name):
            state = self._replay(state, pod)
        self._state, self._replayed = state, pods
        return AgentOutlook(policy, state.exclusive, "" in state.pods, state)

    def _replay(self, state: State, pod: Pod) -> State:
        request = request_of(pod)
        policy, known = self._published.policy, state.of_pod(request.uid)
        if known:  # the init containers that it leaves out have finished
            left = (c for c in request.containers if c.kind is not Kind.INIT or c.name in known)
            request = replace(request, containers=tuple(left))
        if not policy.wants_exclusive(request) or all(c.name in known for c in request.containers):
            return state
        request, after = with_promise(request), state
        with contextlib.suppress(Refusal):  # as the agent will
            after = policy.admit(state, request)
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


def _counts(policy: Policy, state: State, uid: str) -> dict[str, NumaCounts]:
    entries = state.of_pod(uid).values()
    return {e.container: policy.topology.count_by_node(e.cpus) for e in entries if e.cpus}


@dataclass(frozen=True)
class ExporterOutlook:
    """A node whose kubelet chooses, and tells us only the totals."""

    zones: Zones
    uncounted: tuple[Demand, ...]

    def judge(self, pod: Pod, strategy: Strategy) -> Verdict:
        zones = self.zones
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
            state = decode_published(published.annotations[CPU_STATE])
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
