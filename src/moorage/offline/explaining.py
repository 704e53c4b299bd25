"""Judges pods against a dump as it is, then plans it and says what became of each, and why."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from moorage.engine.view import Task
from moorage.explain.answers import JOBS_SHOWN, Explanation, Scores
from moorage.explain.applying import edit_for
from moorage.explain.changes import edited
from moorage.explain.explaining import Explainer, Steps
from moorage.explain.obstacles import Obstacle, find_obstacle
from moorage.explain.remedies import Changes, Started
from moorage.explain.selecting import named_pods, with_gang
from moorage.explain.summary import Summary
from moorage.framework.profile import Profiles
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.lifetime import Lifetime
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.planning import Plan, plan_anew
from moorage.offline.policy import Setup
from moorage.offline.progress import Progress
from moorage.offline.reading.dump import Dump

T = TypeVar("T")
MAX_JOBS_REMEDIED = 50
REPLAN_BUDGET = 25_000
"""What all the plans that try remedies may cost together, where loading a node or a pod is 1."""
_SMALL_COST, _SMALL_BUDGET = 2_000, 200_000  # a small cluster can afford a plan for every remedy

_LEAST_COST = 200  # building an engine is not free
_ATTEMPT_COST = 10
_PREEMPTION_COST = 50


def select_pods(dump: Dump, pods: Sequence[str], jobs: Sequence[str]) -> list[Pod]:
    """The pods named, and those of the jobs named. With no names, all that are pending."""
    if not pods and not jobs:
        return [pod for pod in dump.pending_pods() if not is_placeholder(pod)]
    return named_pods(dump.of(Pod), pods, jobs, "in the input")


async def explain(
    lifetime: Lifetime,
    dump: Dump,
    policy: Setup,
    profiles: Profiles,
    pods: Sequence[Pod],
    progress: Progress,
    brief: bool = False,
) -> Explanation:
    """`brief` leaves out what a table of many pods does not show."""
    plan = Plan(dump, policy, profiles)
    explaining = PlanExplainer(lifetime, plan, policy, progress)
    judged = () if brief and pods[1:] else pods
    judgements = await explaining.run(Explainer(plan.view, 0).judge(judged), "judging")
    await plan.run(progress)
    return await explaining.explain(pods, judgements, JOBS_SHOWN if brief else MAX_JOBS_REMEDIED)


class PlanExplainer:
    """Explains the end of a plan. Remedies are tried in whole plans if all can be."""

    def __init__(self, lifetime: Lifetime, plan: Plan, policy: Setup, progress: Progress) -> None:
        self._lifetime = lifetime
        self._plan = plan
        self._policy = policy
        self._progress = progress

    async def explain(
        self, pods: Sequence[Pod], judgements: dict[str, Scores], most: int = MAX_JOBS_REMEDIED
    ) -> Explanation:
        plan, view = self._plan, self._plan.view
        self._outcome = outcome = plan.outcome()
        cost = _LEAST_COST + len(plan.dump.of(Node)) + len(plan.dump.of(Pod))
        cost += _ATTEMPT_COST * view.attempts.total() + _PREEMPTION_COST * view.preemption_attempts
        plans = (_SMALL_BUDGET if cost <= _SMALL_COST else REPLAN_BUDGET) // cost
        evictions = {each.pod.uid: each for each in plan.evictions.values()}
        explainer = Explainer(
            view,
            most,
            evictions,
            outcome.placed,
            plans,
            plan.victims_by_job(),
        )
        found = await self.run(explainer.explain(pods, judgements), "explaining")
        found.warnings[:0] = outcome.warnings
        return found

    async def run(self, steps: Steps[T], doing: str) -> T:
        answer = None
        for number in count():
            try:
                asked = steps.send(answer)
            except StopIteration as done:
                result: T = done.value
                break
            answer = await self._replan(*asked) if asked else None
            self._progress(f"{doing}: step {number:,}")
            await asyncio.sleep(0)  # lets a signal through
        return result

    async def _replan(self, own: Sequence[Task], changes: Changes) -> Started | Obstacle:
        dump, edit = self._plan.dump.copy(), edit_for(self._plan.view, own, changes)
        pods = [edited(dump.of(Pod)[task.pod.key], changes) for task in own]
        for obj in (*pods, *edit.objects):
            dump.put(obj)
        for pod in edit.gone:
            dump.of(Pod).pop(pod.key, None)
        policy = replace(self._policy, queues=edit.queues)
        async with self._lifetime.child("a remedy's plan") as lifetime:
            plan = await plan_anew(lifetime, dump, policy)
            tasks = plan.view.tasks
            waiting = [tasks.get(pod.uid) for pod in pods if not plan.is_placed(pod)]
            if None in waiting:
                return Obstacle(Summary("preemption", "it would start, and then be evicted"))
            if waiting:
                return find_obstacle(plan.view, with_gang(list(filter(None, waiting))))
            after, before = plan.outcome(), self._outcome
        lost = [key for key in after.pending if key in before.placed]
        lost += [key for key in after.evicted if key not in before.evicted]
        known = dump.of(Pod)
        return Started(
            "plan", {key: plan.job_of(known[key]) if key in known else key for key in lost}
        )
