"""Choosing a node for one pod, and putting it there."""

from collections.abc import Hashable
from itertools import islice

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.engine.placing.confinement import ConfinedPipeline
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.pipeline import Pipeline, TieBreaker
from moorage.engine.placing.shapes import UNIT
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Task
from moorage.framework.profile import Profiles
from moorage.objects.meta import Object
from moorage.objects.pod import Pod, with_allocations
from moorage.queues.flavors import Choice

_MAX_DIAGNOSES = 256


class Placer(EnginePart):
    """Has each profile's pipeline, and keeps pods out of room that is reserved for others."""

    def __init__(self, state: SharedState, seed: int, cached: bool) -> None:
        super().__init__(state)
        self._cached = cached
        self.ties = TieBreaker(seed)
        self._pipelines: dict[str, Pipeline] = {}
        self._confined: dict[tuple[Pipeline, Choice], ConfinedPipeline] = {}
        self._diagnoses: dict[Hashable, Diagnosis] = {}
        self._diagnosed_at = -1

    def configure(self, profiles: Profiles) -> None:
        self._diagnoses.clear()
        self._confined.clear()
        self._pipelines = {
            name: Pipeline(
                profile, self._ledger.cluster, self.ties, self._state.windows, self._cached
            )
            for name, profile in profiles.by_name.items()
        }

    def changed(self, kind: type[Object]) -> None:
        """An object of this kind came, changed or went."""
        self._diagnoses.clear()
        for pipeline in (*self._pipelines.values(), *self._confined.values()):
            pipeline.changed(kind)

    def pipeline(self, task: Task) -> Pipeline:
        assert task.profile is not None
        whole, ask = self._pipelines[task.profile.name], task.ask
        return self.confined(whole, ask.flavors) if ask and ask.confined else whole

    def whole_pipeline(self, task: Task) -> Pipeline:
        """Whatever flavours the pod is being tried as."""
        assert task.profile is not None
        return self._pipelines[task.profile.name]

    def confined(self, whole: Pipeline, choice: Choice) -> ConfinedPipeline:
        if (found := self._confined.get((whole, choice))) is None:
            found = self._confined[whole, choice] = ConfinedPipeline(whole, choice)
        return found

    def shape(self, task: Task) -> Hashable:
        """Equal for pods that the filters cannot tell apart."""
        pipeline = self.pipeline(task)
        shape = pipeline.shape(task.pod)
        return task if shape is None else (pipeline, shape)

    def diagnose(self, task: Task) -> Diagnosis:
        """Pods of one shape fail alike, so a diagnosis is kept until anything changes."""
        key, version = self.shape(task), self._ledger.cluster.version
        if key is task or not self._cached:
            return self.pipeline(task).diagnose(task.pod)
        if self._diagnosed_at != version or len(self._diagnoses) > _MAX_DIAGNOSES:
            self._diagnosed_at = version
            self._diagnoses.clear()
        if key not in self._diagnoses:
            self._diagnoses[key] = self.pipeline(task).diagnose(task.pod)
        return self._diagnoses[key]

    def find(
        self, task: Task, within: Mask | None = None, promised: str = "", snug: bool = False
    ) -> int | None:
        """The row of its best node. A `promised` one comes first, whoever has reserved it."""
        pipeline, pod = self.pipeline(task), task.pod
        row = self._ledger.cluster.table.rows.get(promised)
        if row is not None and (within is None or within[row]) and pipeline.fits(pod, row):
            return row
        if self._reservations.respected:
            unclaimed = self._reservations.unclaimed(pipeline.needs(pod))
            within = (
                within if unclaimed is None else unclaimed if within is None else within & unclaimed
            )
        return pipeline.choose(pod, within, self._snugness(pod) if snug else None)

    def put(self, task: Task, row: int, fallback: int = 0) -> bool:
        """Place a pod on a node that it fits, with whatever the plugins allocate to it there.

        With `fallback`, it takes that later choice of theirs; False if they have none.
        """
        cluster, pod = self._ledger.cluster, task.pod
        assert task.profile is not None
        annotations: dict[str, str] = {}
        details, found = {}, not fallback
        for step in task.profile.allocate:
            if (
                step.allocate
                and step.applies(pod)
                and (got := step.allocate(pod, NodeInfo(cluster, row)))
            ):
                if fallback and (other := next(islice(got.fallbacks, fallback - 1, None), None)):
                    got, found = other, True
                annotations |= got.annotations
                details[step.name] = got.detail
        if found:
            pod = with_allocations(pod, annotations, details) if details else pod
            self._ledger.place(task, cluster.table.names[row], pod)
        return found

    def _snugness(self, pod: Pod) -> Ints:
        """A bonus that outweighs the scorers, for nodes that the pod would leave least room on."""
        nodes = Nodes(self._ledger.cluster)
        share = np.zeros(len(nodes))
        for name, amount in pod.requests.items():
            share = np.maximum(share, amount / np.maximum(nodes.free(name), amount))
        return (share * 2**20).astype(np.int64) * UNIT
