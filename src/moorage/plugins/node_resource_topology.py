import contextlib
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.cluster.columns import Ints
from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.cpus.forecast import (
    CANNOT_PIN,
    TOO_FEW_SHARED,
    AgentLedger,
    ExporterLedger,
    ExporterOutlook,
    Ledger,
    Outlook,
    Verdict,
    follow,
)
from moorage.cpus.formats import NUMA_HINT, encode_hint
from moorage.cpus.qos import Qos, QosLevel, may_pin, read_qos
from moorage.cpus.request import PodRequest, Refusal, peak_milli, request_of
from moorage.cpus.scoring import Strategy, StrategyName
from moorage.cpus.zones import demand_of
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Allocation, PodPlugin, Reads, Reject
from moorage.objects.conversion import convert
from moorage.objects.pod import Pod
from moorage.objects.topology import NodeResourceTopology
from moorage.plugins._resources import ResourceSpec

_NO_OBJECT, _STALE = 0, -1
_UNJUDGED = -1
_UNPINNED = 1
_NO_LIMIT = 2**40
_MAX_SHAPES = 256
_MAX_REMEMBERED = 4096


class ScoringStrategy(Strict, frozen=True):
    type: StrategyName = "LeastNUMANodes"
    resources: tuple[ResourceSpec, ...] = ()


class Args(Strict, frozen=True):
    scoring_strategy: ScoringStrategy = ScoringStrategy()
    # These tune upstream's remedy for stale objects. Ours is always on, and has no settings.
    cache_resync_period_seconds: int = 0
    discard_reserved_nodes: bool = False
    cache: dict[str, Any] = {}


class NodeResourceTopologyMatch(PodPlugin):
    """Keeps pods off nodes that would refuse them their CPUs, and prefers those that align best.

    Each node has the number of its outlook, and each kind of pod a verdict for each number. So an
    allocator runs only where a node is in a new state or a pod is of a new kind. Whether the
    shared CPUs have room is one comparison, for all nodes at once.
    """

    reads = Reads(
        pod=[
            *("spec.containers", "spec.init_containers", "spec.resources"),
            *("namespace", "annotations", "labels"),
        ],
        node=["pods"],
        kinds=[NodeResourceTopology],
        node_local=True,
    )

    def __init__(self, **args: Any) -> None:
        strategy = convert(args, Args).scoring_strategy
        self._strategy = Strategy(strategy.type, {r.name: r.weight for r in strategy.resources})
        self._ledgers: dict[str, Ledger] = {}
        self._exporters = 0
        self._numbers = NodeCounter()
        self._rooms = NodeCounter()
        """Millicores, counted down from `_NO_LIMIT`, which a node without our agent has."""
        self._last: _Candidate | None = None
        self._forget()

    def applies_to(self, pod: Pod) -> bool:
        return bool(self._ledgers) or may_pin(pod.metadata.annotations, pod.metadata.labels)

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        try:
            candidate = self._candidate(pod)
        except Refusal as refusal:
            return [Reject(True, f"node(s) would refuse the pod ({refusal.message})")]
        _, objections, needs = self._verdicts(candidate, nodes)
        known = list(self._objections)
        present = np.flatnonzero(np.bincount(objections)).tolist()
        rejects = [Reject(objections == number, *known[number]) for number in present if number]
        rooms = nodes.counts(self._rooms) + _NO_LIMIT
        if candidate.plain:
            short = rooms < min(candidate.request_milli, _NO_LIMIT)
        else:
            short = np.maximum(rooms, 0) < needs
        return [*rejects, Reject(short, TOO_FEW_SHARED, evictable=True)] if short.any() else rejects

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int:
        with contextlib.suppress(Refusal):
            if (candidate := self._candidate(pod)).aligned:
                scores: Ints = self._verdicts(candidate, nodes)[0]
                return scores
        return 100

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation | None:
        ledger, promise = self._ledgers.get(node.name), {}
        # It is refused while its victims are still there, or if this profile does not filter.
        with contextlib.suppress(Refusal):
            candidate = self._candidate(pod)
            if isinstance(ledger, AgentLedger) and not candidate.plain:
                promise = ledger.promise(candidate.request, node.pods)
        return Allocation({NUMA_HINT: encode_hint(promise)}) if promise else None

    def pod_added(self, pod: Pod, node: str) -> None:
        if ledger := self._ledgers.get(node):
            ledger.pod_added(pod)
            self._number(node, _STALE)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if ledger := self._ledgers.get(node):
            ledger.pod_removed(pod)
            self._number(node, _STALE)

    def object_changed(self, old: Any, new: Any) -> None:
        name = (new or old).name
        before = self._ledgers.pop(name, None)
        after = follow(before, new) if new else None
        if after:
            self._ledgers[name] = after
        self._exporters += isinstance(after, ExporterLedger) - isinstance(before, ExporterLedger)
        self._number(name, _STALE if after else _NO_OBJECT)

    def _number(self, node: str, number: int) -> None:
        self._numbers.add(node, number - self._numbers[node])
        self._rooms.add(node, -self._rooms[node])

    def _forget(self) -> None:
        self._outlooks: list[Outlook] = []
        self._outlook_numbers: dict[Outlook, int] = {}
        self._objections = {("", False): 0, (CANNOT_PIN, False): _UNPINNED}
        self._tables: dict[Hashable, NDArray[np.int32]] = {}
        for node in self._ledgers:
            self._number(node, _STALE)

    def _candidate(self, pod: Pod) -> "_Candidate":
        """Raises Refusal."""
        if self._last is None or self._last.pod is not pod:
            request = request_of(pod)
            self._last = _Candidate(pod, request, read_qos(request))
        return self._last

    def _verdicts(self, candidate: "_Candidate", nodes: Nodes) -> Ints:
        """Three rows: each node's score, the number of its objection, and the room needed."""
        outdated = len(self._outlooks) - 2 * len(self._ledgers)
        if max(outdated, len(self._objections)) > _MAX_REMEMBERED:
            self._forget()
        numbers = self._refreshed(nodes)
        if candidate.plain and not self._exporters:
            return np.outer([100, 0, 0], numbers != _NO_OBJECT)
        shape = candidate.shape, demand_of(candidate.pod) if self._exporters else ()
        table = self._tables.pop(shape, None)
        if table is None:
            table = np.array([[0], [_UNPINNED if candidate.qos.pins else 0], [0]], np.int32)
        if table.shape[1] <= len(self._outlooks):
            table = np.hstack([table, np.full((3, len(self._outlooks)), _UNJUDGED, np.int32)])
        if len(self._tables) >= _MAX_SHAPES:
            del self._tables[next(iter(self._tables))]
        self._tables[shape] = table
        for number in set(numbers[table[0, numbers] == _UNJUDGED].tolist()):
            outlook = self._outlooks[number - 1]
            judged = isinstance(outlook, ExporterOutlook) or not candidate.plain
            verdict = outlook.judge(candidate.pod, self._strategy) if judged else Verdict(100)
            cause = verdict.objection, verdict.evictable
            objection = self._objections.setdefault(cause, len(self._objections))
            table[:, number] = verdict.score, objection, verdict.needs_milli
        return table[:, numbers].astype(np.int64)

    def _refreshed(self, nodes: Nodes) -> Ints:
        for index in np.flatnonzero(nodes.counts(self._numbers) == _STALE).tolist():
            node = nodes[index]
            ledger = self._ledgers[node.name]
            outlook = ledger.outlook(node.pods)
            if outlook not in self._outlook_numbers:
                self._outlooks.append(outlook)
                self._outlook_numbers[outlook] = len(self._outlooks)
            self._number(node.name, self._outlook_numbers[outlook])
            if isinstance(ledger, AgentLedger):
                self._rooms.add(node.name, ledger.room_milli - _NO_LIMIT)
        return nodes.counts(self._numbers)


class _Candidate:
    """The pod that is being placed."""

    def __init__(self, pod: Pod, request: PodRequest, qos: Qos) -> None:
        self.pod, self.request, self.qos = pod, request, qos
        self.aligned = request.guaranteed or qos.pins
        pinned = qos.pins or any(map(request.exclusive_count, request.containers))
        self.plain = qos.level is QosLevel.SHARED and not (pinned or qos.pool)
        """Whether either policy would put it in the shared pool, and so needs no asking."""
        self.request_milli = peak_milli(request.containers) if self.plain else 0
        sizes = tuple(
            (each.kind, each.cpu_milli, each.memory_bytes if qos.numa_binding else 0)
            for each in (() if self.plain else request.containers)
        )
        namespace = request.namespace if qos.level is QosLevel.SYSTEM else ""
        self.shape = request.guaranteed, qos, sizes, namespace
        """All that an agent's verdict depends on, which is far less than `reads` can express."""
