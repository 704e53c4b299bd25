"""The actions decided since the driver last took them."""

from collections import Counter, deque
from collections.abc import Iterable

from moorage.engine.actions import Action, Record, SetCondition
from moorage.engine.tasks import Task, Waiting
from moorage.framework.plugin import describe
from moorage.objects.meta import Object

NO_QUEUE = "ApplicationRejected"
# Autoscalers add nodes for "Unschedulable" alone.
_REASONS = {
    "nodes": "Unschedulable",
    "quota": "QuotaExceeded",
    "gang": "WaitingForGang",
    "rejected": NO_QUEUE,
    "error": "SchedulerError",
}


class Outbox:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.attempts: Counter[tuple[str, str]] = Counter()
        """By result (scheduled, unschedulable or error) and profile."""
        self.preemption_attempts = 0
        self.defects: deque[Exception] = deque(maxlen=16)
        """Errors of our own, for the driver to log. A note on each names the object."""

    def take(self) -> list[Action]:
        actions, self.actions = self.actions, []
        return actions

    def tell(self, tasks: Iterable[Task], waiting: Waiting) -> None:
        """Note why these pods wait, and write it to those that do not already say so."""
        reason = _REASONS.get("quota" if waiting.blocked else waiting.kind)
        for task in tasks:
            task.waiting = waiting
            if reason is None:
                continue
            pod, nominated = task.pod, task.nominated
            if task.told is None and (shown := pod.condition("PodScheduled")):
                task.told = shown.reason, shown.message, pod.status.nominated_node_name
            if task.told != (reason, waiting.message, nominated):
                task.told = reason, waiting.message, nominated
                self.actions.append(SetCondition(pod, *task.told))

    def count(self, result: str, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.attempts[result, task.profile.name if task.profile else ""] += 1

    def warn(self, regarding: Object, reason: str, note: str) -> None:
        self.actions.append(Record(regarding, "Warning", reason, "Scheduling", note))

    def defect(self, regarding: Object, error: Exception) -> str:
        """Keep an error of our own for the log, and return what to tell the object's owner."""
        error.add_note(f"regarding {regarding.KIND} {regarding.key}")
        self.defects.append(error)
        return f"internal error: {describe(error)}"
