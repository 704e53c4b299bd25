"""One pod against the cluster as it is, for `explain` and for shadowing."""

from dataclasses import dataclass, field

from moorage.engine.diagnosis import Diagnosis
from moorage.engine.failures import Failures
from moorage.engine.ledger import Ledger
from moorage.engine.planner import Planner
from moorage.engine.preemption import Preemption
from moorage.engine.rules import ByPriority
from moorage.engine.tasks import Task
from moorage.framework.pod_plugin import Preempt
from moorage.framework.step import PluginError


@dataclass(frozen=True)
class Judgement:
    feasible: list[str] = field(default_factory=list)
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """By feasible node and plugin, the weighted score."""
    message: str = ""
    """Why no node is feasible."""
    diagnosis: Diagnosis | None = None
    """None if a plugin failed."""


def judge(
    task: Task, ledger: Ledger, planner: Planner, failures: Failures, preemption: Preemption
) -> Judgement:
    pod, pipeline = task.pod, planner.pipeline(task)
    ledger.see_as(pod.priority)
    try:
        with ledger.undo.trial():
            # The pod may be known already: nominated, or in a shadow even bound.
            if known := ledger.tasks.get(pod.uid):
                ledger.set_hold(known, None)
                ledger.lift(known)
            diagnosis = pipeline.diagnose(pod, sample=False)
            if not len(diagnosis.feasible):
                message = _message(task, diagnosis, ledger, failures, preemption)
                return Judgement(message=message, diagnosis=diagnosis)
            by_plugin = {n: s.tolist() for n, s in pipeline.scores(pod, diagnosis.feasible).items()}
    except (PluginError, ValueError) as error:
        return Judgement(message=str(error))
    names = [ledger.cluster.table.names[row] for row in diagnosis.feasible.tolist()]
    scores = {
        name: {plugin: each[index] for plugin, each in by_plugin.items()}
        for index, name in enumerate(names)
    }
    return Judgement(names, scores, "", diagnosis)


def _message(
    task: Task, diagnosis: Diagnosis, ledger: Ledger, failures: Failures, preemption: Preemption
) -> str:
    notes, preempt = failures.post_filter(task, diagnosis)
    if isinstance(preempt, Preempt) and ledger.tree is None:
        rules = ByPriority(preempt.below_priority)
        found = preemption.for_pod(task, rules, diagnosis, departing=False)
        notes = [*notes, f"preemption: {found}"] if isinstance(found, str) else []
    return diagnosis.message(notes)
