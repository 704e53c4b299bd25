"""Judges pods against a dump as it is, then plans it and says what became of each, and why."""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from moorage.engine.judging import Judgement
from moorage.engine.tasks import Task
from moorage.engine.why import Cause, Obstacle, find_obstacle
from moorage.engine.why_pods import (
    Explanation,
    Fate,
    caveats,
    fate_shown_by,
    named_pods,
    too_many_jobs,
    waiting_jobs,
)
from moorage.engine.why_remedies import Changes, Remedy, Started, Why, search
from moorage.engine.why_trial import try_changes, with_gang
from moorage.framework.profile import Profiles
from moorage.lifetime import Lifetime
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.dump import Dump
from moorage.offline.planning import Outcome, Plan, plan_anew
from moorage.offline.policy import Policy
from moorage.offline.progress import Progress
from moorage.offline.remedying import apply_changes
from moorage.queues import is_placeholder

MAX_JOBS_REMEDIED = 50
REPLAN_BUDGET = 200_000
"""What all the plans that try remedies may cost together, where loading a node or a pod is 1."""

_LEAST_COST = 200  # building an engine is not free
_ATTEMPT_COST = 10
_PREEMPTION_COST = 50
_PLANS_PER_JOB = 8


def select_pods(dump: Dump, pods: Sequence[str], jobs: Sequence[str]) -> list[Pod]:
    """The pods named, and those of the jobs named. With no names, all that are pending."""
    if not pods and not jobs:
        return [pod for pod in dump.pending_pods() if not is_placeholder(pod)]
    return named_pods(dump.of(Pod), pods, jobs, "in the input")


async def explain(
    lifetime: Lifetime,
    dump: Dump,
    policy: Policy,
    profiles: Profiles,
    pods: Sequence[Pod],
    progress: Progress,
) -> Explanation:
    plan, found = Plan(dump, policy, profiles), Explanation()
    for number, pod in enumerate(pods):
        found.judgements[pod.key] = plan.engine.judge(
            replace(pod, spec=replace(pod.spec, node_name=""))
        )
        progress(f"judged {number:,} of {len(pods):,} pods")
        await asyncio.sleep(0)  # lets a signal through
    await plan.run(progress)
    outcome = plan.outcome()
    found.warnings = [*outcome.warnings, *caveats(plan.engine)]
    waiting = [pod for pod in pods if pod.key in outcome.pending]
    jobs = waiting_jobs(plan.engine.ledger.tasks[pod.uid] for pod in waiting)
    whys = await explain_jobs(lifetime, plan, policy, outcome, jobs, found.judgements, progress)
    if len(jobs) > MAX_JOBS_REMEDIED:
        found.warnings.append(too_many_jobs(MAX_JOBS_REMEDIED, len(jobs)))
    found.fates = {pod.key: _fate(pod, outcome, whys.get(pod.key)) for pod in pods}
    return found


async def explain_jobs(
    lifetime: Lifetime,
    plan: Plan,
    policy: Policy,
    outcome: Outcome,
    jobs: Sequence[Sequence[Task]],
    judgements: Mapping[str, Judgement],
    progress: Progress,
) -> dict[str, Why]:
    """By pod, why it waits at the end of the plan. `judgements` are from before the plan."""
    remedies = _Remedies(lifetime, plan, policy, outcome)
    whys: dict[str, Why] = {}
    for number, tasks in enumerate(jobs):
        progress(f"explained {number:,} of {len(jobs):,} waiting jobs")
        await asyncio.sleep(0)
        obstacle = find_obstacle(plan.engine, tasks)
        keys = [task.pod.key for task in tasks]
        tried = await remedies.find(tasks, obstacle) if number < MAX_JOBS_REMEDIED else []
        alone = judgements.get(keys[0]) if len(keys) == 1 else None
        cause = _in_context(obstacle, alone, outcome)
        whys |= dict.fromkeys(keys, Why(keys, cause, obstacle.nearest, tried))
    return whys


def _in_context(obstacle: Obstacle, alone: Judgement | None, outcome: Outcome) -> Cause:
    """A pod that fits the cluster as it is, and yet waits, lost its room to others."""
    cause = obstacle.cause
    if cause.kind != "nodes" or obstacle.nearest is None or alone is None or not alone.feasible:
        return cause
    feasible = set(alone.feasible)
    ahead = [key for key, node in outcome.placed.items() if node in feasible]
    if not ahead:
        return cause
    others = f" and {len(ahead) - 1:,} more" if len(ahead) > 1 else ""
    return Cause(
        "order", f"it fits now, but {ahead[0]}{others} will go first; then {cause.message}"
    )


def _fate(pod: Pod, outcome: Outcome, why: Why | None) -> Fate:
    key, node = pod.key, pod.spec.node_name
    if key in outcome.evicted:
        return Fate("evicted", node, outcome.evicted[key])
    if key in outcome.placed:
        return Fate("starts", outcome.placed[key])
    if key in outcome.pending:
        return Fate("waits", why=why)
    return fate_shown_by(pod)


class _Remedies:
    """Tries changes in whole plans while the budget lasts, then in trials on the final state."""

    def __init__(self, lifetime: Lifetime, plan: Plan, policy: Policy, outcome: Outcome) -> None:
        self._lifetime = lifetime
        self._plan = plan
        self._policy = policy
        self._outcome = outcome
        cost = _LEAST_COST + len(plan.dump.of(Node)) + len(plan.dump.of(Pod))
        done = plan.engine.outbox
        cost += _ATTEMPT_COST * done.attempts.total() + _PREEMPTION_COST * done.preemption_attempts
        self._plans_left = REPLAN_BUDGET // cost

    async def find(self, tasks: Sequence[Task], obstacle: Obstacle) -> list[Remedy]:
        whole = self._plans_left >= _PLANS_PER_JOB
        searching = search(obstacle)
        try:
            changes = next(searching)
            while True:
                if whole:
                    result = await self._replan([task.pod for task in tasks], changes)
                else:
                    result = try_changes(self._plan.engine, tasks, changes)
                changes = searching.send(result)
        except StopIteration as done:
            remedies: list[Remedy] = done.value
            return remedies

    async def _replan(self, pods: Sequence[Pod], changes: Changes) -> Started | Obstacle:
        self._plans_left -= 1
        dump, policy = apply_changes(self._plan, self._policy, [pod.key for pod in pods], changes)
        async with self._lifetime.child("a remedy's plan") as own:
            plan = await plan_anew(own, dump, policy)
            tasks = plan.engine.ledger.tasks
            waiting = [tasks.get(pod.uid) for pod in pods if not plan.is_placed(pod)]
            if None in waiting:
                return Obstacle(Cause("preemption", "it would start, and then be evicted"))
            if waiting:
                return find_obstacle(plan.engine, with_gang(list(filter(None, waiting))))
            after, before = plan.outcome(), self._outcome
        lost = [key for key in after.pending if key in before.placed]
        return Started("plan", lost + [key for key in after.evicted if key not in before.evicted])
