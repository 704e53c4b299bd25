"""Sums up a plan's pods by job."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, get_args

from moorage.explain.effects import Effect, JobEffect
from moorage.explain.selecting import requests_of
from moorage.explain.summary import Summary
from moorage.jobs.dependents import depends_on, known_as
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.pod import Pod
from moorage.offline.planning import Outcome, Plan

_ORDER = {effect: number for number, effect in enumerate(get_args(Effect))}


def effects(
    plan: Plan,
    outcome: Outcome,
    starts: Collection[str],
    waits: Collection[str],
    evicted: Collection[str],
    spared: Collection[str] = (),
    drained: Sequence[Pod] = (),
) -> list[JobEffect]:
    """Of the pods with these keys, the gravest effects first. `drained` are as they ran."""
    if not (starts or waits or evicted or spared or drained):
        return []
    jobs = _Jobs(plan, outcome, drained)
    hit = dict.fromkeys([*evicted, *(pod.key for pod in drained)])
    found = [jobs.loss(name, pods) for name, pods in jobs.split(hit).items()]
    for name, pods in jobs.split(key for key in starts if key not in hit).items():
        found.append(jobs.row(name, "starts", pods, evicts=jobs.victims.get(name, [])))
    found += [jobs.row(name, "spared", pods) for name, pods in jobs.split(spared).items()]
    for name, pods in jobs.split(key for key in waits if key not in hit).items():
        by_cause: dict[Summary, list[Pod]] = {}
        for pod in pods:
            by_cause.setdefault(jobs.cause(pod), []).append(pod)
        found += [jobs.row(name, "waits", own, cause=cause) for cause, own in by_cause.items()]
    return sorted(found, key=lambda each: _ORDER[each.effect])


class _Jobs:
    def __init__(self, plan: Plan, outcome: Outcome, drained: Sequence[Pod]) -> None:
        self._plan, self._outcome = plan, outcome
        self._drained = {pod.key: pod.spec.node_name for pod in drained}
        self._pods = {pod.key: pod for pod in drained} | plan.dump.of(Pod)
        self._names: dict[str, str] = {}
        self._members: dict[str, list[Pod]] = {}
        for key, pod in self._pods.items():
            if not (pod.finished or is_placeholder(pod)):
                name = self._names[key] = plan.job_of(pod)
                self._members.setdefault(name, []).append(pod)
        self._summaries: dict[int, Summary] = {}
        self.victims = plan.victims_by_job()

    def split(self, keys: Iterable[str]) -> dict[str, list[Pod]]:
        jobs: dict[str, list[Pod]] = {}
        for key in keys:
            if key in self._names:
                jobs.setdefault(self._names[key], []).append(self._pods[key])
        return jobs

    def cause(self, pod: Pod) -> Summary:
        cause = self._outcome.causes[pod.key]
        if id(cause) not in self._summaries:
            self._summaries[id(cause)] = Summary.of(cause)
        return self._summaries[id(cause)]

    def row(
        self, name: str, effect: Effect, pods: Sequence[Pod], ran: Sequence[Pod] = (), **more: Any
    ) -> JobEffect:
        members, placed = self._members[name], self._outcome.placed
        return JobEffect(
            name,
            effect,
            next(filter(None, map(self._plan.queue_of, (*pods[:1], *members[:1]))), ""),
            [pod.key for pod in pods],
            len(members),
            requests_of(ran or pods),
            list(dict.fromkeys(placed[pod.key] for pod in pods if pod.key in placed)),
            **more,
        )

    def loss(self, name: str, pods: Sequence[Pod]) -> JobEffect:
        """Of a job whose pods were evicted or drained."""
        plan, outcome = self._plan, self._outcome
        evictions = [plan.evictions[pod.key] for pod in pods if pod.key in plan.evictions]
        left = [self._drained[pod.key] for pod in pods if pod.key in self._drained]
        waiting = [pod for pod in pods if pod.key in outcome.pending]
        gone = [pod for pod in pods if pod.key not in outcome.placed]
        effect = self._effect(name, gone, bool(waiting)) if gone else "restarts"
        own = {pod.key for pod in pods}
        ran = [pod for pod in self._members[name] if pod.spec.node_name or pod.key in own]
        recreated = all(pod.key not in outcome.evicted for pod in pods)
        drain = "drained" if recreated else "drained, and no controller recreates it"
        return self.row(
            name,
            effect,
            pods,
            ran if effect == "breaks" else (),
            left=list(dict.fromkeys(left + [each.node for each in evictions])),
            cause=self.cause(waiting[0]) if waiting else None,
            reason=evictions[0].why if evictions else drain,
            evicted_by=list(
                dict.fromkeys(plan.job_of(e.preemptor) for e in evictions if e.preemptor)
            ),
            evicts=self.victims.get(name, []),
        )

    def _effect(self, name: str, gone: Sequence[Pod], comes_back: bool) -> Effect:
        tasks = self._plan.view.tasks
        live = [task for pod in self._members[name] if (task := tasks.get(pod.uid)) and task.live]
        if not live:
            return "breaks" if comes_back else "evicted"
        missed = {each for pod in gone for each in known_as(pod)}
        orphaned = any(missed.intersection(depends_on(task.pod)) for task in live)
        gangs = {task.gang for task in live if task.gang}
        return "breaks" if orphaned or any(gang.incomplete for gang in gangs) else "shrinks"
