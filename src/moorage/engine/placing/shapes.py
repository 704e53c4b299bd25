"""The shape cache: answers of node-local plugins, shared by pods that look alike to them."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.framework.pod_plugin import Reject
from moorage.framework.profile import Profile
from moorage.framework.step import Step
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec

# A node's total is one integer: weighted scores in multiples of UNIT, a tie-break below that,
# and REJECTED added if it is ruled out. One argmax then filters and ranks.
UNIT = 2**18
REJECTED = -(2**60)
_MAX_TIERS = 6  # so that a sum of REJECTED cannot wrap round
_MAX_SHAPES = 512
_MAX_ROW_WISE = 20  # from about this many changed rows, arrays are the faster way
_FROM_SPEC = ("spec", "host_ports", "images", "node_affinity", "priority")


def _plain(value: Any) -> Any:
    return dict(value) if hasattr(value, "items") else repr(value)


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def shape_function(steps: Iterable[Step]) -> Callable[[Pod], bytes]:
    """A function that is equal for two pods if all that these plugins read of them is."""
    fields = {name for step in steps if step.reads for name in step.reads.pod}
    of_spec = {name for name in fields if name.partition(".")[0] in _FROM_SPEC}
    others = fields - of_spec
    spec_part, other_part = _encoder(of_spec), _encoder(others)
    # Copies of one template often share their spec. Holding it keeps its id from being reused.
    seen: dict[int, tuple[PodSpec, bytes]] = {}

    def shape(pod: Pod) -> bytes:
        known = seen.get(id(pod.spec))
        if known is None:
            if len(seen) >= _MAX_SHAPES:
                seen.clear()
            known = seen[id(pod.spec)] = pod.spec, spec_part(pod)
        return known[1] + other_part(pod) if others else known[1]

    return shape if of_spec else other_part


def _encoder(fields: set[str]) -> Callable[[Pod], bytes]:
    if not fields:
        return lambda pod: b""
    if fields == {"requests"}:
        return attrgetter("size.key")
    read = attrgetter(*sorted("size.key" if name == "requests" else name for name in fields))

    def shape(pod: Pod) -> bytes:
        try:
            return _encode(read(pod))
        except OverflowError:
            return repr(read(pod)).encode()

    return shape


def weighted(step: Step) -> int:
    return round(step.weight * UNIT)


class Entry:
    __slots__ = ("raw", "row_total", "steps", "total", "version")

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.version = 0
        self.total: Ints | None = None
        """None if it makes no difference between nodes."""
        self.raw: list[tuple[Step, Ints]] = []
        """Scores that still need normalising over the feasible nodes."""
        self.row_total: Callable[[int], int] | None = None


class Tier:
    """Plugins whose answers go stale together."""

    def __init__(self, cluster: Cluster, profile: Profile, steps: Sequence[Step]) -> None:
        self._cluster = cluster
        self.steps = steps
        self._pre_filters = set(profile.pre_filter)
        self._filters = set(profile.filter)
        self._weights = {step: weighted(step) for step in profile.score}
        self._reads_pods = steps[0].reads_pods
        self._kinds = {kind for step in steps for kind in step.kinds}
        # Such as a plugin for a custom resource that most clusters do not have.
        self.optional = all(step.applies_to for step in steps)
        self._shape = shape_function(steps)
        self._entries: dict[bytes, Entry] = {}
        self._layout = cluster.table.layout

    def applies(self, pod: Pod) -> bool:
        for step in self.steps:  # noqa: SIM110 - runs for every pod
            if step.applies(pod):
                return True
        return False

    def changed(self, kind: type[Object]) -> None:
        moved = self._layout != self._cluster.table.layout
        if moved or kind in self._kinds or (kind is Node and not self._reads_pods):
            self._entries.clear()
            self._layout = self._cluster.table.layout

    def get(self, pod: Pod) -> Entry:
        cluster, shape = self._cluster, self._shape(pod)
        entry = self._entries.get(shape)
        if entry is None:
            entry = Entry([step for step in self.steps if step.applies(pod)])
            self._fill(entry, pod)
            if len(self._entries) >= _MAX_SHAPES:
                del self._entries[next(iter(self._entries))]
            self._entries[shape] = entry
        elif self._reads_pods and entry.version != cluster.version:
            self._refresh(entry, pod)
        return entry

    def _refresh(self, entry: Entry, pod: Pod) -> None:
        cluster, total = self._cluster, entry.total
        changed = cluster.changed_since(entry.version)
        if changed is None or total is None or len(changed) > len(total) // 2:
            self._fill(entry, pod)
            return
        if len(changed) <= _MAX_ROW_WISE and (
            total_of := entry.row_total or self._row_wise(entry, pod)
        ):
            for row in changed:
                total[row] = total_of(row)
        else:
            rows = np.array(changed)
            total[rows] = self._evaluate(entry, pod, Nodes(cluster, rows))
        entry.version = cluster.version

    def _row_wise(self, entry: Entry, pod: Pod) -> Callable[[int], int] | None:
        """`_evaluate` for one row, if every plugin concerned offers that."""
        if not all(step.one_node for step in entry.steps):
            return None
        filters, scorers = [], []
        for step in entry.steps:
            assert step.one_node is not None
            rejects, score = step.one_node(pod, self._cluster.table.cells) or (None, None)
            if step.filter and step in self._filters:
                if rejects is None:
                    return None
                filters.append(rejects)
            if step.score and step in self._weights:
                if score is None:
                    return None
                scorers.append((score, self._weights[step]))

        def row_total(row: int) -> int:
            for rejects in filters:
                if rejects(row):
                    return REJECTED
            total = 0
            for score, weight in scorers:
                total += score(row) * weight
            return total

        entry.row_total = row_total
        return row_total

    def _fill(self, entry: Entry, pod: Pod) -> None:
        nodes = Nodes(self._cluster)
        total = self._evaluate(entry, pod, nodes)
        if not self._reads_pods and np.min(total) == np.max(total) >= 0:
            entry.total = None
        else:
            entry.total = total if np.ndim(total) else np.full(len(nodes), total)
        entry.version = self._cluster.version

    def _evaluate(self, entry: Entry, pod: Pod, nodes: Nodes) -> Any:
        total: Any = None
        rejected: Any = None
        for step in entry.steps:
            rejects = step.filter(pod, nodes) if step.filter and step in self._filters else None
            rejects = [rejects] if type(rejects) is Reject else rejects or []
            if step in self._pre_filters and step.pre_filter:
                only = step.pre_filter(pod)
                if only is not None:
                    rejects.append(
                        only if type(only) is Reject else Reject(~nodes.has_name(only), "")
                    )
            for each in rejects:
                rejected = each.mask if rejected is None else rejected | each.mask
            if step.score and step in self._weights:
                scores = step.score(pod, nodes)
                if scores is None:
                    continue
                if step.normalize_score is None:
                    part = (
                        scores if step.trusted else step.checked_scores(scores)
                    ) * self._weights[step]
                    total = part if total is None else total + part
                elif not step.trusted or scores.min() != scores.max():
                    entry.raw.append((step, np.broadcast_to(scores, len(nodes))))
        total = 0 if total is None else total
        if rejected is not None and np.count_nonzero(rejected):
            return np.where(rejected, REJECTED, total)
        return total


def build_tiers(cluster: Cluster, profile: Profile, steps: Sequence[Step]) -> list[Tier]:
    groups: dict[object, list[Step]] = {}
    for step in steps:
        if step.cacheable and not (step.reads_pods and step.normalize_score):
            groups.setdefault((step.reads_pods, frozenset(step.kinds) - {Node}), []).append(step)
    return [Tier(cluster, profile, each) for each in list(groups.values())[:_MAX_TIERS]]
