from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.cluster.columns import Ints
from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.cpus.forecast import AgentLedger, ExporterLedger, Ledger, Outlook, follow
from moorage.cpus.formats import NUMA_HINT, encode_hint
from moorage.cpus.request import (
    CPU_ENHANCEMENT,
    MEMORY_ENHANCEMENT,
    QOS_LEVEL,
    QosLevel,
    Refusal,
    is_guaranteed,
    request_of,
)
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
    """Keeps pods off nodes that would refuse to align them, and prefers those that align best.

    Each node has the number of its outlook, and each kind of pod a verdict for each number. So an
    allocator runs only where a node is in a new state or a pod is of a new kind.
    """

    reads = Reads(
        pod=["spec.containers", "spec.init_containers", "spec.resources", "annotations"],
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
        self._forget()

    def applies_to(self, pod: Pod) -> bool:
        return bool(self._ledgers)

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        objections = self._verdicts(pod, nodes)[1]
        known = list(self._objections)
        present = np.flatnonzero(np.bincount(objections)).tolist()
        return [Reject(objections == number, *known[number]) for number in present if number]

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int:
        if not _wants_alignment(pod):
            return 100
        scores: Ints = self._verdicts(pod, nodes)[0]
        return scores

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation | None:
        ledger = self._ledgers.get(node.name)
        if not isinstance(ledger, AgentLedger) or not _wants_alignment(pod):
            return None
        try:
            promise = ledger.outlook(node.pods).promise(request_of(pod))
        except Refusal:  # its victims are still there, or this profile does not filter
            return None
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

    def _forget(self) -> None:
        self._outlooks: list[Outlook] = []
        self._outlook_numbers: dict[Outlook, int] = {}
        self._objections = {("", False): 0}
        self._tables: dict[Hashable, NDArray[np.int16]] = {}
        for node in self._ledgers:
            self._number(node, _STALE)

    def _verdicts(self, pod: Pod, nodes: Nodes) -> Ints:
        """Two rows: each node's score, and the number of its objection."""
        outdated = len(self._outlooks) - 2 * len(self._ledgers)
        if max(outdated, len(self._objections)) > _MAX_REMEMBERED:
            self._forget()
        numbers = self._refreshed(nodes)
        shape = self._shape(pod)
        table = self._tables.pop(shape, np.zeros((2, 1), np.int16))
        if table.shape[1] <= len(self._outlooks):
            table = np.hstack([table, np.full((2, len(self._outlooks)), _UNJUDGED, np.int16)])
        if len(self._tables) >= _MAX_SHAPES:
            del self._tables[next(iter(self._tables))]
        self._tables[shape] = table
        for number in set(numbers[table[0, numbers] == _UNJUDGED].tolist()):
            score, reason, evictable = self._outlooks[number - 1].judge(pod, self._strategy)
            objection = self._objections.setdefault((reason, evictable), len(self._objections))
            table[:, number] = score, objection
        return table[:, numbers].astype(np.int64)

    def _refreshed(self, nodes: Nodes) -> Ints:
        for index in np.flatnonzero(nodes.counts(self._numbers) == _STALE).tolist():
            node = nodes[index]
            outlook = self._ledgers[node.name].outlook(node.pods)
            if outlook not in self._outlook_numbers:
                self._outlooks.append(outlook)
                self._outlook_numbers[outlook] = len(self._outlooks)
            self._number(node.name, self._outlook_numbers[outlook])
        return nodes.counts(self._numbers)

    def _shape(self, pod: Pod) -> Hashable:
        """All that a verdict depends on, which is far less than `reads` can express."""
        containers = request_of(pod).containers if _wants_alignment(pod) else ()
        return (
            is_guaranteed(pod),
            tuple((each.kind, each.cpu_milli) for each in containers),
            tuple(map(pod.annotations.get, (QOS_LEVEL, MEMORY_ENHANCEMENT, CPU_ENHANCEMENT))),
            demand_of(pod) if self._exporters else (),
        )


def _wants_alignment(pod: Pod) -> bool:
    return is_guaranteed(pod) or pod.annotations.get(QOS_LEVEL) == QosLevel.DEDICATED
