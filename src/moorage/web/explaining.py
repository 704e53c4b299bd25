"""Explains pods on a running engine, in the form in which `explain` explains a dump."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.engine.tasks import Task
from moorage.engine.why import Cause
from moorage.engine.why_pods import (
    Explanation,
    Fate,
    caveats,
    fate_shown_by,
    is_of_job,
    named_pods,
    pod_key,
    too_many_jobs,
    wait_of,
)
from moorage.engine.why_remedies import Why
from moorage.engine.why_trial import waits, why_in_steps
from moorage.objects.pod import Pod
from moorage.queues import is_placeholder
from moorage.web.dashboard.recent import Eviction
from moorage.web.pacing import Work

MOST_PODS = 2000
MOST_JOBS_REMEDIED = 20
_MOST_NODES_JUDGED = 50_000
"""Over all the pods, since the scores of each are in the answer."""


def explain(
    engine: Engine, evictions: Sequence[Eviction], pods: Sequence[str], jobs: Sequence[str]
) -> Work[Explanation]:
    """With no names, all our pending pods. Raises InputError for a name that nothing has."""
    evicted = {each.pod.uid: each for each in evictions}
    chosen = yield from _select(engine, [each.pod for each in evicted.values()], pods, jobs)
    found = Explanation(warnings=caveats(engine))
    if len(chosen) > MOST_PODS:
        found.warnings.append(
            f"only {MOST_PODS:,} of {len(chosen):,} pods are explained; choose with --pod or --job"
        )
        del chosen[MOST_PODS:]
    whys = yield from _whys(engine, chosen, found)
    earlier = {each.pod.key: each for each in evicted.values()}
    for pod in chosen:
        found.fates[pod.key] = _fate(engine, pod, evicted.get(pod.uid), whys.get(pod.key))
        if pod.uid not in evicted and (eviction := earlier.get(pod.key)):
            found.warnings.append(f"an earlier pod {pod.key} was evicted. {eviction.note}")
        yield
    most = max(_MOST_NODES_JUDGED // max(len(engine.ledger.cluster.table.names), 1), 1)
    present = [pod for pod in chosen if pod.uid not in evicted]
    for pod in present[:most]:
        found.judgements[pod.key] = engine.judge(replace(pod, spec=replace(pod.spec, node_name="")))
        yield
    if len(present) > most:
        found.warnings.append(f"only the first {most:,} pods were scored against the nodes")
    return found


def explain_with_fellows(engine: Engine, key: str) -> Work[Why | None]:
    """Why a pod waits, along with all that wait like it. None if it does not."""
    namespace, alike, wanted = key.partition("/")[0], dict[Hashable, list[Task]](), None
    for task in list(engine.ledger.tasks.values()):
        if task.placed is None and task.pod.namespace == namespace and not is_placeholder(task.pod):
            fellows = alike.setdefault(wait_of(task), [])
            fellows.append(task)
            wanted = fellows if task.pod.key == key else wanted
        yield
    return (yield from why_in_steps(engine, wanted or []))


def _select(
    engine: Engine, gone: list[Pod], pods: Sequence[str], jobs: Sequence[str]
) -> Work[list[Pod]]:
    names = {pod_key(each).partition("/")[2] for each in pods}
    known = {}  # a pod that is there hides an evicted one of its name
    everyone: list[Pod | Task] = [*gone, *engine.ledger.tasks.values()]
    for each in everyone:
        pod = each.pod if isinstance(each, Task) else each
        if pods or jobs:
            wanted = pod.metadata.name in names or any(is_of_job(pod, job) for job in jobs)
        else:
            wanted = isinstance(each, Task) and waits(engine, each) and not is_placeholder(pod)
        if wanted:
            known[pod.key] = pod
        yield
    if not (pods or jobs):
        return list(known.values())
    return named_pods(known, pods, jobs, "that is pending, running or lately evicted")


def _whys(engine: Engine, pods: Sequence[Pod], found: Explanation) -> Work[dict[str, Why]]:
    jobs: dict[Hashable, list[Task]] = {}
    for pod in pods:
        if (task := engine.ledger.tasks.get(pod.uid)) and waits(engine, task):
            jobs.setdefault(wait_of(task), []).append(task)
    whys: dict[str, Why] = {}
    for number, tasks in enumerate(jobs.values()):
        yield
        if why := (yield from why_in_steps(engine, tasks, remedies=number < MOST_JOBS_REMEDIED)):
            whys |= dict.fromkeys(why.pods, why)
    if len(jobs) > MOST_JOBS_REMEDIED:
        found.warnings.append(too_many_jobs(MOST_JOBS_REMEDIED, len(jobs)))
    return whys


def _fate(engine: Engine, pod: Pod, eviction: Eviction | None, why: Why | None) -> Fate:
    if eviction is not None:
        return Fate("evicted", eviction.node, eviction.note)
    task = engine.ledger.tasks.get(pod.uid)
    if task is None:
        return Fate("ended", pod.spec.node_name)
    if task.pod.spec.node_name or task.leaving:
        return fate_shown_by(task.pod)
    if task.placed is not None:
        return Fate("running" if task.bound else "starts", task.placed.node)
    if task.profile is None:
        message = (
            f"its schedulerName is {pod.spec.scheduler_name}, and this Moorage serves "
            f"{', '.join(engine.profiles.by_name)}"
        )
        return Fate("waits", why=Why([pod.key], Cause("placement", message), None, []))
    returned = Cause("order", "it has only just come back to the queue")
    return Fate("waits", why=why or Why([pod.key], returned, None, []))
