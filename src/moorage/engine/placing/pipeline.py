"""Filtering and scoring the nodes for one pod."""

import random
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.engine.placing.diagnosis import Diagnosis, Rejection
from moorage.engine.placing.shapes import build_tiers, shape_function, weighted
from moorage.engine.state.windows import Closure, Windows
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.framework.profile import Profile
from moorage.framework.step import PluginError, Step
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod

_NO_ROWS: Ints = np.zeros(0, np.int64)
_NOISE_BITS = 12
_MAX_MASKS = 4096


class _NodeWindows(PodPlugin):
    """Windows go by a pod's queue and the time, which no plugin sees. This names their refusals."""

    name = "NodeWindows"
    reads = Reads(node=["unschedulable"], node_local=True)


_WINDOWS = Step(_NodeWindows(), 0, trusted=True)


class TieBreaker:
    """Seeded noise, smaller than any difference in score, that picks among equal nodes."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._noise = _NO_ROWS
        self.draws = 0
        """Set it back after a question or a failed attempt, and those change no later choice."""

    def draw(self, length: int) -> Ints:
        if len(self._noise) < length + 2**_NOISE_BITS:  # a longer run begins with the shorter
            raw = random.Random(self._seed).randbytes(4 * (length + 2**_NOISE_BITS))
            self._noise = np.frombuffer(raw, "<u2").astype(np.int64) >> (16 - _NOISE_BITS)
        self.draws += 1
        start = (self.draws * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - _NOISE_BITS)
        return self._noise[start : start + length]


class _Stages(NamedTuple):
    """Some of a profile's plugins, in its order at each extension point."""

    pre_filter: list[Step]
    filter: list[Step]
    filter_node: list[Step]
    score: list[Step]
    per_node: bool


def _stages(profile: Profile, steps: tuple[Step, ...]) -> _Stages:
    points = profile.pre_filter, profile.filter, profile.filter_node, profile.score
    pre_filter, filter_, filter_node, score = ([s for s in each if s in steps] for each in points)
    return _Stages(pre_filter, filter_, filter_node, score, any(step.per_node for step in steps))


@lru_cache(maxsize=1)
def _all_rows(count: int) -> Ints:
    rows = np.arange(count)
    rows.flags.writeable = False
    return rows


class Pipeline:
    """Runs one profile's filters and scorers, each over all the nodes at once."""

    def __init__(
        self, profile: Profile, cluster: Cluster, ties: TieBreaker, windows: Windows, cached: bool
    ) -> None:
        self._closed_to = windows.closed_to
        self.profile = profile
        self._cluster = cluster
        self._ties = ties
        deciding = [*profile.pre_filter, *profile.filter, *profile.filter_node]
        self._steps = [s for s in profile.steps.values() if s in deciding or s in profile.score]
        self._tiers = build_tiers(cluster, profile, self._steps) if cached else []
        in_tiers = {step for tier in self._tiers for step in tier.steps}
        self._fresh = [step for step in self._steps if step not in in_tiers]
        self._shapes = {step: shape_function([step]) for step in deciding}
        self._static = [
            step
            for step in self._shapes
            if step.cacheable and not step.reads_pods and set(step.kinds) <= {Node}
        ]
        self._by_room = [step for step in profile.filter if step.room_needed]
        self._static_shape = shape_function(self._static)
        self._room_shape = shape_function(self._by_room)
        self._masks: dict[bytes, Mask] = {}
        self._stages = lru_cache(maxsize=256)(partial(_stages, profile))

    def shape(self, pod: Pod) -> Hashable | None:
        """Equal for pods that the filters cannot tell apart, or None if one does not say."""
        steps = [step for step in self._shapes if step.applies(pod)]
        if not all(step.reads for step in steps):
            return None
        return self._closed_to(pod), *[(step, self._shapes[step](pod)) for step in steps]

    def changed(self, kind: type[Object]) -> None:
        for tier in self._tiers:
            tier.changed(kind)
        if kind is Node:
            self._masks = {}

    def outline(self, pod: Pod) -> tuple[bytes, object, Closure | None]:
        """Equal for pods that need the same room, and that the same empty nodes would take."""
        declared = all(step.reads for step in self._by_room)
        room = self._room_shape(pod) if declared else pod.uid
        return self._static_shape(pod), room, self._closed_to(pod)

    def static_nodes(self, pod: Pod, shape: bytes, windows: bool = True) -> Mask:
        """Those passed by the filters that read no other pods. `shape` is from `outline`."""
        if (mask := self._masks.get(shape)) is None:
            if len(self._masks) >= _MAX_MASKS:
                self._masks = {}
            mask = self._masks[shape] = np.zeros(len(self._cluster.table.names), bool)
            try:
                steps = [step for step in self._static if step.applies(pod)]
                mask[self._run_filters(pod, np.arange(len(mask)), steps, None)] = True
            except PluginError:  # it is for the attempt to report
                mask[:] = True
        return mask & closure.open if windows and (closure := self._closed_to(pod)) else mask

    def is_plain(self, pod: Pod) -> bool:
        """Whether `static_nodes` and `needs` are all that the filters have to say of it."""
        return all(
            step in self._static or (step.room_needed and step.trusted) or not step.applies(pod)
            for step in self._shapes
        )

    def needs(self, pod: Pod) -> dict[str, int]:
        """What the filters want free on a node for this pod."""
        needs: dict[str, int] = {}
        for step in self._by_room:
            if step.room_needed and step.applies(pod):
                for name, amount in (step.room_needed(pod) or {}).items():
                    needs[name] = max(amount, needs.get(name, 0))
        return {name: amount for name, amount in needs.items() if amount}

    def is_local(self, pod: Pod) -> bool:
        """Whether only node-local filters concern this pod."""
        return all(
            step.reads and step.reads.node_local
            for step in self.profile.filter + self.profile.filter_node
            if step.applies(pod)
        )

    def choose(self, pod: Pod, within: Mask | None = None, bonus: Ints | None = None) -> int | None:
        """The row of the best node, if any is feasible. `bonus` is added to the nodes' totals."""
        count = len(self._cluster.table.names)
        if not count:
            return None
        if closure := self._closed_to(pod):
            within = closure.open if within is None else within & closure.open
        total = base = self._ties.draw(count) if bonus is None else self._ties.draw(count) + bonus
        raw: list[tuple[Step, Ints]] = []
        steps = self._fresh
        try:
            for tier in self._tiers:
                if not tier.optional or tier.applies(pod):
                    entry = tier.get(pod)
                    total = total if entry.total is None else total + entry.total
                    raw += entry.raw
        except PluginError as error:
            if isinstance(error.__cause__, TimeoutError):
                raise
            # The cache shows plugins nodes that others have rejected. Judge on the rest alone.
            total, raw, steps = base, [], self._steps
        steps = [step for step in steps if step.applies_to is None or step.applies_to(pod)]
        if not steps and not raw and within is None:
            best = int(total.argmax())
            return best if total[best] >= 0 else None
        feasible = total >= 0 if within is None else (total >= 0) & within
        rows = _all_rows(count) if np.count_nonzero(feasible) == count else feasible.nonzero()[0]
        if steps:
            rows = self._run_filters(pod, rows, steps, None)
        if len(rows) < 2:
            return int(rows[0]) if len(rows) else None
        everywhere = len(rows) == count
        total = total.copy() if everywhere else total[rows]
        for step, scores in raw:
            total += self._final(
                step, pod, scores.copy() if everywhere else scores[rows]
            ) * weighted(step)
        for step, scores in self._score(pod, rows, steps):
            total += scores * weighted(step)
        return int(rows[total.argmax()])

    def diagnose(self, pod: Pod, rows: Ints | None = None, *, sample: bool = True) -> Diagnosis:
        """Filter without the cache, keeping the reasons."""
        count = len(self._cluster.table.names)
        diagnosis = Diagnosis(count, _NO_ROWS)
        steps = [step for step in self._steps if step.applies(pod)]
        rows = np.arange(count) if rows is None else rows
        diagnosis.feasible = self._filter(pod, rows, steps, diagnosis, sample)
        return diagnosis

    def shortlist(self, pod: Pod, sample: bool, local: bool) -> Ints:
        """The feasible nodes to show the extenders; as a `sample`, only the best of them.

        With `local`, filters that depend on other nodes are left out.
        """
        steps = [
            s for s in self._steps if s.plugin is not self.profile.extenders and s.applies(pod)
        ]
        filters = [step for step in steps if step.cacheable or not local]
        rows = self._filter(pod, np.arange(len(self._cluster.table.names)), filters, None, sample)
        if not sample or len(rows) <= self.sample_size():
            return rows
        total = self._ties.draw(len(rows)).copy()
        for step, scores in self._score(pod, rows, steps):
            total += scores * weighted(step)
        return np.sort(rows[np.argsort(-total, kind="stable")[: self.sample_size()]])

    def fits(self, pod: Pod, row: int) -> bool:
        steps = [step for step in self._steps if step.applies(pod)]
        return bool(len(self._filter(pod, np.array([row]), steps, None)))

    def fits_locally(self, pod: Pod, row: int) -> bool:
        """Ignoring the rules that later placements elsewhere may rightly have unbalanced."""
        steps = [step for step in self._steps if step.cacheable and step.applies(pod)]
        return bool(len(self._filter(pod, np.array([row]), steps, None)))

    def objections(self, pod: Pod) -> list[Rejection]:
        """What each filter has against each node, not just the first to object."""
        count = len(self._cluster.table.names)
        diagnosis = Diagnosis(count, _NO_ROWS)
        self._filter(pod, np.arange(count), [], diagnosis)  # windows alone
        for step in self._steps:
            if step.applies(pod):
                self._run_filters(pod, np.arange(count), [step], diagnosis, sample=False)
        return diagnosis.rejections

    def scores(self, pod: Pod, rows: Ints) -> dict[str, Any]:
        """Each plugin's weighted scores for these feasible nodes."""
        steps = [step for step in self._steps if step.applies(pod)]
        return {
            step.name: np.broadcast_to(scores * step.weight, len(rows))
            for step, scores in self._score(pod, rows, steps)
        }

    def _view(self, rows: Ints, held: bool = True) -> Nodes:
        cluster = self._cluster
        return Nodes(cluster, None if len(rows) == len(cluster.table.names) else rows, held)

    def _filter(
        self,
        pod: Pod,
        rows: Ints,
        steps: Collection[Step],
        diagnosis: Diagnosis | None,
        sample: bool = True,
    ) -> Ints:
        """The rows that windows leave open, and that these steps pass."""
        if closure := self._closed_to(pod):
            rejects = [Reject(mask[rows], reason) for reason, mask in closure.reasons.items()]
            rows = _apply(_WINDOWS, rejects, rows, diagnosis)
        return self._run_filters(pod, rows, steps, diagnosis, sample)

    def _run_filters(
        self,
        pod: Pod,
        rows: Ints,
        steps: Collection[Step],
        diagnosis: Diagnosis | None,
        sample: bool = True,
    ) -> Ints:
        stages = self._stages(tuple(steps))
        if stages.pre_filter:
            rows = self._pre_filter(pod, rows, stages.pre_filter, diagnosis)
        for step in stages.filter:
            if len(rows) and step.filter:
                rows = _apply(step, step.filter(pod, self._view(rows)), rows, diagnosis)
        # A held pod may never arrive, so a rule that looks at other pods must also hold without.
        for step in stages.filter if self._cluster.held else ():
            if len(rows) and step.filter and step.reads_pods and not step.cacheable:
                rows = _apply(step, step.filter(pod, self._view(rows, False)), rows, diagnosis)
        if len(rows) and stages.per_node:
            rows = self._filter_each(pod, rows, stages.filter_node, diagnosis, sample)
        return rows

    def _pre_filter(
        self, pod: Pod, rows: Ints, steps: Sequence[Step], diagnosis: Diagnosis | None
    ) -> Ints:
        names: set[str] | None = None
        narrowing: list[Step] = []
        verdict: tuple[Step, Reject] | None = None
        for step in steps:
            result = step.pre_filter(pod) if step.pre_filter else None
            if isinstance(result, Reject):
                verdict = step, result
                if not result.evictable:
                    break
            elif result is not None:
                names = set(result) if names is None else names.intersection(result)
                narrowing.append(step)
                if not names:
                    who = (
                        f"(s) {_listed(narrowing)} simultaneously"
                        if narrowing[1:]
                        else f" {step.name}"
                    )
                    verdict = step, Reject(True, f"node(s) didn't satisfy plugin{who}")
                    break
        if verdict is not None and len(rows):
            _apply(*verdict, rows, diagnosis)
            if diagnosis is not None:
                diagnosis.whole = diagnosis.rejections[-1]
            return _NO_ROWS
        if names is None:
            return rows
        reason = f"node(s) didn't satisfy plugin(s) {_listed(narrowing)}"
        return _apply(
            narrowing[-1], Reject(~self._view(rows).has_name(names), reason), rows, diagnosis
        )

    def _filter_each(
        self, pod: Pod, rows: Ints, steps: Sequence[Step], diagnosis: Diagnosis | None, sample: bool
    ) -> Ints:
        """Ask per-node plugins, from a random start, until enough nodes have passed."""
        wanted = self.sample_size() if sample else len(rows)
        if len(rows) > wanted:
            rows = np.roll(rows, -int(self._ties.draw(len(rows)).argmax()))
        passed: list[int] = []
        refused: dict[tuple[Step, str, bool], list[int]] = {}
        for row, node in zip(rows.tolist(), Nodes(self._cluster, rows), strict=True):
            for step in steps:
                if step.filter_node and (reject := step.filter_node(pod, node)):
                    refused.setdefault((step, reject.reason, reject.evictable), []).append(row)
                    break
            else:
                passed.append(row)
                if len(passed) == wanted:
                    break
        for (step, reason, evictable), each in refused.items():
            _apply(step, Reject(True, reason, evictable), np.array(each), diagnosis)
        return np.array(sorted(passed), np.int64)

    def sample_size(self) -> int:
        """How many feasible nodes the slow kinds of plugin see, by percentageOfNodesToScore."""
        count = len(self._cluster.table.names)
        percentage = self.profile.percentage_of_nodes_to_score or max(5, 50 - count // 125)
        return max(100, count * percentage // 100)

    def _score(self, pod: Pod, rows: Ints, steps: Collection[Step]) -> Iterator[tuple[Step, Ints]]:
        nodes = self._view(rows)
        for step in self._stages(tuple(steps)).score:
            if step.pre_score and step in self.profile.pre_score and not step.pre_score(pod, nodes):
                continue
            scores: Any = None
            if step.score:
                scores = step.score(pod, nodes)
            elif step.score_node:
                scores = np.array([step.score_node(pod, node) or 0 for node in nodes])
            if scores is not None:
                if step.normalize_score:
                    scores = np.broadcast_to(scores, len(rows)).copy()
                yield step, self._final(step, pod, scores)

    def _final(self, step: Step, pod: Pod, scores: Any) -> Ints:
        if step.normalize_score is None:
            return step.checked_scores(scores)
        normalized = step.normalize_score(pod, scores)
        return step.checked_scores(scores if normalized is None else normalized, "normalize_score")


def _listed(steps: Sequence[Step]) -> str:
    return f"[{' '.join(sorted(step.name for step in steps))}]"


def _apply(step: Step, result: Any, rows: Ints, diagnosis: Diagnosis | None) -> Ints:
    """The rows that a filter's result leaves."""
    rejected = None
    for each in [result] if isinstance(result, Reject) else result or ():
        if np.count_nonzero(each.mask):
            mask = each.mask if np.ndim(each.mask) else np.ones(len(rows), bool)
            rejected = mask if rejected is None else rejected | mask
            if diagnosis is not None:
                evictable = np.broadcast_to(each.evictable, len(rows))[mask]
                diagnosis.rejections.append(Rejection(step, each.reason, rows[mask], evictable))
    if rejected is None:
        return rows
    return rows[(~rejected).nonzero()[0]]  # faster than indexing by the mask
