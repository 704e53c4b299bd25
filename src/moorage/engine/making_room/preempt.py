"""kube-scheduler's PostFilter stage, in which a plugin may ask to evict pods of lower priority."""

from moorage.engine.actions import SetStatus
from moorage.engine.causes import Note, Tally
from moorage.engine.making_room.room import Room
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import ByPriority
from moorage.engine.placing.assessment import Assessment
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.state.tasks import Gang, Task
from moorage.framework.pod_plugin import Amend, Preempt


def post_filter(task: Task, diagnosis: Diagnosis) -> tuple[list[Note], Preempt | Amend | None]:
    if task.profile is None or not diagnosis.node_count:
        return [], None
    whole = diagnosis.whole
    stopped_at = whole.step if whole and not whole.evictable.any() else None
    notes, request = task.profile.run_post_filter(task.pod, stopped_at)
    return [Note(text, step.trusted) for step, text in notes], request


class PreemptByPriority(Strategy):
    def find(self, assessment: Assessment) -> Room | None:
        job, want, diagnosis = assessment.job, assessment.want, assessment.diagnosis
        if assessment.stuck is None or diagnosis is None:
            return None
        assessment.notes, request = post_filter(assessment.stuck, diagnosis)
        if isinstance(request, Amend):
            self._outbox.actions.append(SetStatus(request.target, request.status, guarded=True))
        if not isinstance(request, Preempt) or self._ledger.tree is not None:
            return None
        if any(task.pod.spec.preemption_policy == "Never" for task in want.tasks):
            return None
        own = [task.pod.priority for task in want.tasks] if isinstance(job, Gang) else []
        rules, first = ByPriority(min([request.below_priority, *own])), None
        self._outbox.preemption_attempts += 1
        with self._holds.trial(job, want):
            if isinstance(job, Task) and job.gang is None:
                first = self._clearing.for_pod(job, rules, diagnosis)
            if isinstance(first, Tally):
                assessment.notes.append(Note(f"preemption: {first}"))
                return None
            return self._clearing.plan(want, rules, first)
