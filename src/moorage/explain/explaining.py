"""Says what becomes of some pods, and why.

The work is a generator. It yields None wherever a running engine may go on, so that no question
holds up scheduling. It yields a `Replan` only to a caller that has offered whole plans.
"""

import dataclasses
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from moorage.engine.actions import Evict
from moorage.engine.view import Task, View
from moorage.explain.answers import Explanation, Fate, Scores
from moorage.explain.holders import Holder, find_holders
from moorage.explain.obstacles import find_obstacle, is_offered, want_of
from moorage.explain.remedies import Changes, Tried, Why, search
from moorage.explain.selecting import job_name, queue_name, waiting_jobs, with_gang
from moorage.explain.summary import Summary
from moorage.explain.trying import try_changes
from moorage.objects.pod import Pod

T = TypeVar("T")
_PLANS_PER_JOB = 6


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
    plans_left: int = 0
    """A whole plan can try any change, and shows whom it displaces. A trial costs far less."""
    victims: Mapping[str, list[str]] = field(default_factory=dict)
    """By job, those that a plan has evicted for it."""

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
        by_plans = self.plans_left >= _PLANS_PER_JOB * min(len(jobs), self.most_remedied)
        never: list[list[Task]] = []
        for job in jobs if len(jobs) > self.most_remedied else ():
            yield None
            if why := (yield from self.why(job, remedies=False)):
                whys |= dict.fromkeys(why.pods, why)
                never += [job] if why.cause.outlook == "never" else []
        # Somebody has to act on the jobs that can never start, so those come first.
        for job in list({id(job): job for job in (*never, *jobs)}.values())[: self.most_remedied]:
            yield None
            if why := (yield from self.why(job, by_plans=by_plans)):
                whys |= dict.fromkeys(why.pods, why)
        if len(jobs) > self.most_remedied:
            found.warnings.append(
                f"holders and remedies are given for {self.most_remedied} of "
                f"{len(jobs):,} waiting jobs; choose others with --pod or --job"
            )
        earlier = {each.pod.key: each for each in self.evictions.values()}
        for pod in pods:
            fate, task = self._fate(pod, whys.get(pod.key)), view.tasks.get(pod.uid)
            name = fate.why.job_name if fate.why and fate.why.job_name else job_name(pod, task)
            found.fates[pod.key] = dataclasses.replace(fate, job_name=name)
            if fate.state == "starts" and name in self.victims:
                found.evicts[name] = self.victims[name]
            if pod.uid not in self.evictions and (eviction := earlier.get(pod.key)):
                found.warnings.append(f"an earlier pod {pod.key} was evicted. {eviction.summary}")
            yield None
        return found

    def why(
        self, tasks: Sequence[Task], remedies: bool = True, by_plans: bool = False
    ) -> Steps[Why | None]:
        """Why these pods of one job wait, with the rest of their gang. None if none still does."""
        view = self.view
        if not (tasks := list(filter(view.waits, tasks))):
            return None
        tasks = with_gang(tasks)
        lead, obstacle = tasks[0], find_obstacle(view, tasks, closely=remedies)
        why = Why(
            [each.pod.key for each in tasks],
            obstacle.cause,
            obstacle.nearest,
            job_name=job_name(lead.pod, lead),
            queue=queue_name(lead),
            in_use=obstacle.in_use,
        )
        if remedies and is_offered(lead):
            yield None
            if not all(map(view.waits, tasks)):
                return why
            why = replace(why, holders=self._holders(lead))
        searching = search(obstacle)
        try:
            changes = next(searching)
            while True:
                yield None
                if not all(map(view.waits, tasks)):
                    return why
                changes = searching.send((yield from self._try(tasks, changes, by_plans)))
        except StopIteration as done:
            return replace(why, remedies=done.value[0], first_steps=done.value[1])

    def _try(self, tasks: Sequence[Task], changes: Changes, by_plans: bool) -> Steps[Tried]:
        result = None if by_plans and self.plans_left else try_changes(self.view, tasks, changes)
        if result is None and self.plans_left:
            self.plans_left -= 1
            result = yield Replan(tasks, changes)
        return result

    def _holders(self, task: Task) -> list[Holder]:
        holders = find_holders(self.view, want_of([task]))
        return [
            replace(each, why="; ".join(filter(None, ("goes first, in this plan", each.why))))
            if each.pods and each.pods[0] in self.planned
            else each
            for each in holders
        ]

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
        cause = Summary("order", "it has only just come back to the queue", "not_its_turn")
        if task.profile is None:
            cause = of_another_scheduler(self.view, pod)
        return Fate("waits", why=why or Why([pod.key], cause))


def of_another_scheduler(view: View, pod: Pod) -> Summary:
    named, ours = pod.spec.scheduler_name, ", ".join(view.profiles.by_name)
    message = f"its schedulerName is {named}, and this Moorage serves {ours}"
    return Summary("placement", message, "never")


def _shown_by(pod: Pod, gone: bool) -> Fate:
    """Of a pod that is not pending, going by its own status."""
    disruption, node = pod.condition("DisruptionTarget"), pod.spec.node_name
    if disruption is not None and disruption.status == "True":
        return Fate("evicted", node, disruption.message or disruption.reason)
    return Fate("ended" if gone else "running", node)
