"""Keeping a pod to the nodes of the flavours that it is charged under."""

from collections.abc import Collection

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.placing.diagnosis import Diagnosis, Rejection
from moorage.engine.placing.pipeline import Pipeline
from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.framework.step import Step
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.selectors import NodeSelectorTerm
from moorage.queues.flavors import Choice


class QueueFlavor(PodPlugin):
    """Stands for the confinement in a diagnosis. No configuration can turn it off."""

    reads = Reads(node=["labels"], node_local=True)


_STEP = Step(QueueFlavor(), 0, trusted=True)


class ConfinedPipeline(Pipeline):
    """Another pipeline, with its caches, behind one more filter."""

    def __init__(self, whole: Pipeline, choice: Choice) -> None:
        self.__dict__.update(whole.__dict__)
        self._whole = whole
        self._choice = choice
        self._nodes: Mask | None = None
        self.title = " and ".join(each.title for each in choice)
        self.reason = f"node(s) were not of {self.title}"

    def changed(self, kind: type[Object]) -> None:
        if kind is Node:
            self._nodes = None

    def nodes(self) -> Mask:
        if self._nodes is None:
            nodes = Nodes(self._cluster)
            self._nodes = np.ones(len(nodes), bool)
            for flavor in self._choice:
                self._nodes &= not flavor.nodes or nodes.matches(NodeSelectorTerm(flavor.nodes))
        return self._nodes

    def _open_to(self, pod: Pod) -> Mask:
        return self.nodes() & all(flavor.is_tolerated_by(pod) for flavor in self._choice)

    def static_nodes(self, pod: Pod, shape: bytes, windows: bool = True) -> Mask:
        return self._whole.static_nodes(pod, shape, windows) & self._open_to(pod)

    def choose(self, pod: Pod, within: Mask | None = None, bonus: Ints | None = None) -> int | None:
        own = self._open_to(pod)
        return super().choose(pod, own if within is None else own & within, bonus)

    def _filter(
        self,
        pod: Pod,
        rows: Ints,
        steps: Collection[Step],
        diagnosis: Diagnosis | None,
        sample: bool = True,
    ) -> Ints:
        inside = self._open_to(pod)[rows]
        if diagnosis is not None and len(outside := rows[~inside]):
            hopeless = np.zeros(len(outside), bool)
            diagnosis.rejections.append(Rejection(_STEP, self.reason, outside, hopeless))
        return super()._filter(pod, rows[inside], steps, diagnosis, sample)
