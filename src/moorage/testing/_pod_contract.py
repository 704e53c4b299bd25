"""The contract of a PodPlugin: pure, in range, undone exactly, and true to its `reads`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, product
from typing import Any

import msgspec
import numpy as np

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.framework.pod_plugin import PodPlugin, Reject
from moorage.framework.step import Step
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod, with_allocations
from moorage.testing._blame import broken
from moorage.testing._trying import Args, settled
from moorage.testing._watching import WatchedCluster, WatchedNodes, WatchedPod

_MAX_TRIALS = 64
_NEVER_CACHED = ("allocate", "pre_enqueue", "sort_key", "post_filter", "normalize_score")
_PURE = (
    *_NEVER_CACHED,
    *("applies_to", "pre_filter", "filter", "filter_node", "pre_score", "score", "score_node"),
)
_NOT_LOCAL = "; reads.node_local must be False"
_NOT_UNDONE = "; pod_removed must undo pod_added exactly"

Answers = dict[tuple[str, str, str], Any]
"""By hook, pod and node. The node is empty for hooks that are shown none."""


async def check_pod_plugin(
    plugin: type[PodPlugin], objects: Sequence[Object], args: Args, lifetime: Lifetime
) -> None:
    pending = [each for each in objects if isinstance(each, Pod) and not each.spec.node_name]
    if not pending or not any(isinstance(each, Node) for each in objects):
        raise ValueError("check_plugin needs at least one node and one pending pod")

    async def subject() -> _Subject:
        engine = await settled(lifetime, plugin, objects, args)
        return _Subject(engine.profiles.default.steps[plugin.name], engine.view.cluster, pending)

    first = await subject()
    if not any(map(first.step.applies, pending)):
        raise ValueError(
            f"{plugin.name} applies to none of the pending pods, so nothing is checked"
        )
    with first.untouched(objects):
        expected = first.answers()
    first.expect(expected, first.answers(backwards=True), "when asked again; keep hooks pure")
    second = await subject()
    second.expect(expected, second.answers(), "after a restart; use no clock or shared randomness")
    second.check_reads(expected)
    first.check_trials(expected)


class _Subject:
    def __init__(self, step: Step, cluster: Cluster, pending: Sequence[Pod]) -> None:
        self.step, self._cluster, self._pending = step, cluster, pending
        # The engine only notes errors in these hooks, but here they fail the check.
        cluster.on_pod_added = [step.pod_added] if step.pod_added else []
        cluster.on_pod_removed = [step.pod_removed] if step.pod_removed else []

    @contextmanager
    def untouched(self, objects: Sequence[Object]) -> Iterator[None]:
        """Meanwhile, a hook that changes one of the objects fails the check."""
        step, given = self.step, msgspec.json.encode(objects)
        hooks = {name: hook for name in _PURE if (hook := getattr(step, name))}

        def watched(name: str, *args: Any) -> Any:
            answer = hooks[name](*args)
            if msgspec.json.encode(objects) != given:
                raise broken(step.plugin, name, "changed a pod or node; copy it first")
            return answer

        vars(step).update({name: partial(watched, name) for name in hooks})
        yield
        vars(step).update(hooks)

    def answers(self, *, backwards: bool = False, row: int | None = None) -> Answers:
        nodes = Nodes(self._cluster, None if row is None else np.array([row]))
        found: Answers = {}
        for pod in self._pending[::-1] if backwards else self._pending:
            answers = [*self._deciding(pod, nodes), *self._others(pod, nodes)]
            found |= {(hook, pod.name, node): answer for hook, node, answer in answers}
        return found

    def _deciding(self, pod: Any, nodes: Any) -> Iterator[tuple[str, str, Any]]:
        """The answers that `reads` must account for."""
        step, names = self.step, nodes.names
        yield "applies_to", "", (applies := step.applies(pod))
        if not applies:
            return
        if step.pre_filter:
            only = step.pre_filter(pod)
            yield "pre_filter", "", _reason(only) if isinstance(only, Reject) else only
        rejects = (step.filter and step.filter(pod, nodes)) or ()
        for index, node in enumerate(nodes):
            own = [_reason(each, index) for each in rejects if _at(each.mask, index)]
            yield "filter", names[index], own
            if step.filter_node:
                reject = step.filter_node(pod, node)
                yield "filter_node", names[index], reject and _reason(reject)
        if step.pre_score and not step.pre_score(pod, nodes):
            return
        hook = "score" if step.score else "score_node"
        scores = step.score(pod, nodes) if step.score else None
        if step.score_node:
            scores = np.array([step.score_node(pod, node) or 0 for node in nodes])
        if scores is not None:
            scores = np.broadcast_to(scores, len(names))
            yield from ((hook, *pair) for pair in zip(names, scores.tolist(), strict=True))
            final = step.normalize_score(pod, scores.copy()) if step.normalize_score else None
            final = scores if final is None else final
            if not (np.min(final) >= 0 and np.max(final) < 101):
                problem = f"gave {pod.name} {final.tolist()}; scores go from 0 to 100"
                raise broken(
                    step.plugin, "normalize_score" if step.normalize_score else hook, problem
                )
            if step.normalize_score and len(names) == len(self._cluster.table.names):
                yield "normalize_score", "", final.tolist()

    def _others(self, pod: Pod, nodes: Nodes) -> Iterator[tuple[str, str, Any]]:
        step = self.step
        for name in ("pre_enqueue", "sort_key", "post_filter"):
            if hook := getattr(step, name):
                yield name, "", hook(pod)
        for node in nodes:
            if step.allocate and self._admits(pod, node):
                yield "allocate", node.name, getattr(step.allocate(pod, node), "annotations", None)

    def _admits(self, pod: Pod, node: NodeInfo) -> bool:
        """The engine asks for an allocation only where the plugin lets the pod go."""
        nodes = Nodes(self._cluster, np.array([self._cluster.table.rows[node.name]]))
        step = self.step
        if not step.applies(pod) or (step.filter_node and step.filter_node(pod, node)):
            return False
        return not any(
            np.any(each.mask) for each in (step.filter and step.filter(pod, nodes)) or ()
        )

    def expect(self, expected: Answers, found: Answers, when: str, partly: bool = False) -> None:
        # An answer that is missing is an abstention, except where only some were asked for.
        for key in sorted(found if partly else expected | found):
            if (before := expected.get(key)) != (after := found.get(key)):
                hook, pod, node = key
                where = f"{pod} on {node}" if node else pod
                problem = f"answered {before!r} for {where}, but {after!r} {when}"
                raise broken(self.step.plugin, hook, problem)

    def check_reads(self, expected: Answers) -> None:
        step, reads = self.step, self.step.reads
        if reads is None:
            return
        step.plugin.cluster = WatchedCluster(step.plugin.cluster, reads)  # type: ignore[assignment]
        for pod in self._pending:
            list(self._deciding(WatchedPod(pod, reads), WatchedNodes(Nodes(self._cluster), reads)))
        for row in range(len(self._cluster.table.names)) if reads.node_local else ():
            self.expect(
                expected, self.answers(row=row), "when shown that node alone" + _NOT_LOCAL, True
            )

    def check_trials(self, expected: Answers) -> None:
        """Add each pending pod to each node, and take each running pod away, as planning does."""
        cluster, step = self._cluster, self.step
        for pod, node in islice(product(self._pending, Nodes(cluster)), _MAX_TRIALS):
            if step.applies(pod) and not self._admits(pod, node):
                continue
            if got := step.allocate and step.applies(pod) and step.allocate(pod, node):
                pod = with_allocations(pod, got.annotations, {step.name: got.detail})
            with cluster.undo.trial():
                cluster.add(Placed(pod, node.name))
                self._check_meanwhile(expected, node.name, f"with {pod.name} on {node.name}")
            self.expect(expected, self.answers(), f"after {pod.name} came and went" + _NOT_UNDONE)
        for placed in list(cluster.pods.values())[:_MAX_TRIALS]:
            name = placed.pod.name
            with cluster.undo.trial():
                cluster.remove(placed)
                self._check_meanwhile(expected, placed.node, f"without {name}")
            self.expect(expected, self.answers(), f"after {name} went and came back" + _NOT_UNDONE)

    def _check_meanwhile(self, expected: Answers, changed: str, when: str) -> None:
        reads, answers = self.step.reads, self.answers()
        found = {key: each for key, each in answers.items() if key[0] not in _NEVER_CACHED}
        if not self.step.reads_pods:
            self.expect(expected, found, f"{when}; add 'pods' to reads.node", True)
        elif reads is not None and reads.node_local:
            elsewhere = {key: each for key, each in found.items() if key[2] != changed}
            self.expect(expected, elsewhere, when + _NOT_LOCAL, True)


def _at(mask: Any, index: int) -> bool:
    return bool(mask[index] if np.ndim(mask) else mask)


def _reason(reject: Reject, index: int = 0) -> str:
    return f"{reject.reason} (evictable)" if _at(reject.evictable, index) else reject.reason
