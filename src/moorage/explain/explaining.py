"""Says what becomes of some pods, and why.

The work is a generator. It yields None wherever a running engine may go on, so that no question
holds up scheduling. It yields a `Replan` only to a caller that has offered whole plans.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from moorage.engine.actions import Evict
from moorage.engine.view import Task, View
from moorage.explain.answers import Explanation, Fate, Scores
from moorage.explain.obstacles import find_obstacle
from moorage.explain.remedies import Changes, Why, search
from moorage.explain.selecting import waiting_jobs, with_gang
from moorage.explain.summary import Summary
from moorage.explain.trying import try_changes
from moorage.objects.pod import Pod

T = TypeVar("T")


class Replan(NamedTuple):
    """Plan again with these changes, and send back what came of the pods."""

    tasks: Sequence[Task]
    changes: Changes


Steps = Generator[Replan | None, Any, T]


@dataclass
class Explainer:
    view: View
    most_remedied: int
    """How many jobs get remedies."""
    evictions: Mapping[str, Evict] = field(default_factory=dict)
    """By UID, those that the caller knows of."""
    planned: Mapping[str, str] = field(default_factory=dict)
    """By key, the nodes of the pods that a plan has placed."""
    may_replan: Callable[[], bool] = lambda: False
    """Asked before each job. A whole plan can try any change, and shows whom it displaces."""

    def judge(self, pods: Iterable[Pod]) -> Steps[dict[str, Scores]]:
        found = {}
        for pod in pods:
            alone = self.view.judge(replace(pod, spec=replace(pod.spec, node_name="")))
            found[pod.key] = Scores(
                alone.feasible, alone.scores, alone.cause.message if alone.cause else ""
            )
            yield None
        return found

    def explain(self, pods: Sequence[Pod], judgements: dict[str, Scores]) -> Steps[Explanation]:
        view, found = self.view, Explanation(judgements)
        if view.profiles.settings.extenders:
            found.warnings.append(
                "extenders were not asked, so the feasible nodes and their scores leave them out"
            )
        tasks = (view.tasks.get(pod.uid) for pod in pods if pod.uid not in self.evictions)
        jobs = waiting_jobs(task for task in tasks if task and view.waits(task))
        whys: dict[str, Why] = {}
        for number, job in enumerate(jobs):
            yield None
            if why := (yield from self.why(job, remedies=number < self.most_remedied)):
                whys |= dict.fromkeys(why.pods, self._in_context(why, judgements))
        if len(jobs) > self.most_remedied:
            found.warnings.append(
                f"remedies were tried for the first {self.most_remedied} of {len(jobs):,} waiting "
                "jobs; choose others with --pod or --job"
            )
        earlier = {each.pod.key: each for each in self.evictions.values()}
        for pod in pods:
            found.fates[pod.key] = self._fate(pod, whys.get(pod.key))
            if pod.uid not in self.evictions and (eviction := earlier.get(pod.key)):
                found.warnings.append(f"an earlier pod {pod.key} was evicted. {eviction.summary}")
            yield None
        return found

    def why(self, tasks: Sequence[Task], *, remedies: bool = True) -> Steps[Why | None]:
        """Why these pods of one job wait, with the rest of their gang. None if none still does."""
        view = self.view
        if not (tasks := list(filter(view.waits, tasks))):
            return None
        tasks = with_gang(tasks)
        obstacle, whole = find_obstacle(view, tasks), self.may_replan()
        searching, found = search(obstacle), []
        try:
            changes = next(searching) if remedies else ()
            while changes:
                result = yield Replan(tasks, changes) if whole else None
                if not all(map(view.waits, tasks)):
                    break
                changes = searching.send(result or try_changes(view, tasks, changes))
        except StopIteration as done:
            found = done.value
        return Why([each.pod.key for each in tasks], obstacle.cause, obstacle.nearest, found)

    def _in_context(self, why: Why, judgements: Mapping[str, Scores]) -> Why:
        """A pod that fitted the cluster before a plan, and yet waits, lost its room to others."""
        alone = judgements.get(why.pods[0]) if len(why.pods) == 1 else None
        if why.cause.kind != "nodes" or why.nearest_miss is None or alone is None:
            return why
        feasible = set(alone.feasible)
        if not feasible or not (ahead := [k for k, n in self.planned.items() if n in feasible]):
            return why
        others = f" and {len(ahead) - 1:,} more" if len(ahead) > 1 else ""
        message = f"it fits now, but {ahead[0]}{others} will go first; then {why.cause.message}"
        return replace(why, cause=Summary("order", message))

    def _fate(self, pod: Pod, why: Why | None) -> Fate:
        if eviction := self.evictions.get(pod.uid):
            return Fate("evicted", eviction.node, eviction.summary)
        if pod.key in self.planned:
            return Fate("starts", self.planned[pod.key])
        if (task := self.view.tasks.get(pod.uid)) is None:
            return _shown_by(pod, gone=True)
        if task.pod.spec.node_name or task.leaving:
            return _shown_by(task.pod, gone=task.leaving)
        if task.placed is not None:
            return Fate("running" if task.bound else "starts", task.placed.node)
        cause = Summary("order", "it has only just come back to the queue")
        if task.profile is None:
            ours = ", ".join(self.view.profiles.by_name)
            message = (
                f"its schedulerName is {pod.spec.scheduler_name}, and this Moorage serves {ours}"
            )
            cause = Summary("placement", message)
        return Fate("waits", why=why or Why([pod.key], cause, None, []))


def _shown_by(pod: Pod, gone: bool) -> Fate:
    """Of a pod that is not pending, going by its own status."""
    disruption, node = pod.condition("DisruptionTarget"), pod.spec.node_name
    if disruption is not None and disruption.status == "True":
        return Fate("evicted", node, disruption.message or disruption.reason)
    return Fate("ended" if gone else "running", node)
