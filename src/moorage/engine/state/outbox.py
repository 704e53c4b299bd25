"""The actions decided since the driver last took them."""

from collections import Counter, deque
from collections.abc import Iterable

from moorage.engine.actions import Action, Record, SetCondition
from moorage.engine.causes import Assessed, Cause
from moorage.engine.state.tasks import Task
from moorage.framework.plugin import describe
from moorage.objects.meta import Object


class Outbox:
    """Collects actions, and counts attempts for the metrics."""

    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.attempts: Counter[tuple[str, str]] = Counter()
        """By result (scheduled, unschedulable or error) and profile."""
        self.explaining = True
        """False while a forecast plays, since nobody will read why its jobs wait."""
        self.preemption_attempts = 0
        self.defects: deque[Exception] = deque(maxlen=16)
        """Errors of our own, for the driver to log. A note on each names the object."""
        self.problems: deque[tuple[Object, str, str]] = deque(maxlen=1000)
        """Warnings that came with an event. They wait here, since a standby takes no actions."""

    def take(self) -> list[Action]:
        while self.problems:
            self.warn(*self.problems.popleft())
        actions, self.actions = self.actions, []
        return actions

    def tell(self, tasks: Iterable[Task], cause: Cause) -> None:
        """Note why these pods wait, and write it to those that do not already say so."""
        shown_on_pods = cause.reason and (self.explaining or not isinstance(cause, Assessed))
        gist = cause.gist if shown_on_pods else ""
        for task in tasks:
            task.cause = cause
            if not shown_on_pods:
                continue
            pod, nominated = task.pod, task.nominated
            if task.told is None and (shown := pod.condition("PodScheduled")):
                said = gist if shown.message == cause.message else shown.message
                task.told = shown.reason, said, pod.status.nominated_node_name
            if task.told != (cause.reason, gist, nominated):
                task.told = cause.reason, gist, nominated
                self.actions.append(SetCondition(pod, cause, nominated))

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
