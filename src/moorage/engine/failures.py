"""Explaining an attempt that found no node."""

from collections.abc import Hashable

from moorage.engine.diagnosis import Diagnosis
from moorage.engine.ledger import Ledger
from moorage.engine.planner import Planner
from moorage.engine.tasks import Task
from moorage.framework.pod_plugin import Amend, Preempt

_CLAIMS = "DynamicResources"


class Failures:
    """Pods of one shape fail alike, so a diagnosis is kept until anything changes."""

    def __init__(self, ledger: Ledger, planner: Planner, cached: bool) -> None:
        self._cluster = ledger.cluster
        self._planner = planner
        self._cached = cached
        self._known: dict[Hashable, Diagnosis] = {}
        self._version = -1

    def forget(self) -> None:
        self._known.clear()

    def diagnose(self, task: Task) -> Diagnosis:
        pipeline = self._planner.pipeline(task)
        shape = pipeline.shape(task.pod) if self._cached else None
        if shape is None:
            return pipeline.diagnose(task.pod)
        if self._version != self._cluster.version or len(self._known) > 256:
            self._version = self._cluster.version
            self._known.clear()
        key = pipeline, shape
        if key not in self._known:
            self._known[key] = pipeline.diagnose(task.pod)
        return self._known[key]

    def post_filter(
        self, task: Task, diagnosis: Diagnosis
    ) -> tuple[list[str], Preempt | Amend | None]:
        """What the PostFilter plugins add to the message, and what one of them asks for."""
        profile = task.profile
        notes: list[str] = []
        if profile is None or not diagnosis.node_count:
            return [], None
        preempt: Preempt | None = None
        whole, order = diagnosis.whole, list(profile.steps)
        for step in profile.post_filter:
            # kube-scheduler's plugin for claims fails like this if its PreFilter was not reached.
            cut_short = whole and not whole.evictable.any() and step.name == _CLAIMS
            if whole and cut_short and order.index(whole.step.name) < order.index(_CLAIMS):
                return ["not found"], None
            result = step.post_filter(task.pod) if step.post_filter else None
            if isinstance(result, Preempt):
                preempt = result  # the last wins, so a user's plugin beats the default
            elif isinstance(result, Amend):
                return [*notes, result.message], result
            elif result:
                notes.append(result)
        return notes, preempt
