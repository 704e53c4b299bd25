"""The end of a plan as the dashboard, in one file."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from moorage.engine.actions import Evict
from moorage.engine.view import Job, Task, View
from moorage.explain.selecting import job_name, waiting_jobs
from moorage.explain.summary import Summary
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.outputs import OutputKind
from moorage.offline.effects import effects
from moorage.offline.explaining import MAX_JOBS_REMEDIED, PlanExplainer
from moorage.offline.planning import Outcome, Plan
from moorage.offline.progress import Progress
from moorage.offline.whatif import Changes, Question, Result, answer
from moorage.web.dashboard.building import build_page
from moorage.web.dashboard.evictions import Victim, eviction_rows
from moorage.web.dashboard.jobs import user_name
from moorage.web.dashboard.model import Amounts, JobRow, Page, PlanEffects, Source, Totals
from moorage.web.dashboard.nodes import node_detail
from moorage.web.dashboard.page import render
from moorage.web.pacing import at_once

_PAGE = OutputKind(
    "--html",
    "a page of Moorage's",
    rb'(?s)\A<!doctype html>.*<title>Moorage</title>.*<script type="application/json" id="view">',
    private=True,
)


async def answer_with_report(
    lifetime: Lifetime, question: Question, path: Path, progress: Progress
) -> Result:
    _check(path, question)
    result = await answer(lifetime, question, progress)
    html = render(await _page(lifetime, question, result, progress)).html
    with _PAGE.open(path) as stream:
        stream.write(html)
    return result


def _check(path: Path, question: Question) -> None:
    """Before planning, which may take a while."""
    if question.sample is not None:
        raise InputError("--html shows the plan, and --how-many fills it up; run the two apart")
    _PAGE.check(path, question.inputs)


async def _page(lifetime: Lifetime, question: Question, result: Result, progress: Progress) -> Page:
    plan, outcome, changes = result.plan, result.outcome, question.changes
    name = ", ".join(path.name for path in question.files) or "the cluster"
    source = Source("plan", " ".join([name, *_flags(changes)]))
    page = at_once(build_page(plan.view, source, plan.view.now))
    page.plan, page.evicted = _effects(result), len(plan.evictions)
    page.evictions = eviction_rows(_victim(plan, each) for each in plan.evictions.values())
    page.configuration.warnings = outcome.warnings
    details = {name: node_detail(plan.view, name) for name in page.nodes.names}
    page.node_details = {name: each for name, each in details.items() if each is not None}

    tasks = [plan.view.tasks[pod.uid] for pod in plan.still_pending()]
    waits = [wait for job in _in_line(plan.view, tasks, page.jobs) for wait in job.waits]
    for wait in (wait for wait in waits if wait.pod in outcome.causes):
        wait.cause = Summary.of(outcome.causes[wait.pod])
    shown = {wait.pod: wait for wait in waits[:MAX_JOBS_REMEDIED]}
    jobs = (some for some in waiting_jobs(tasks) if any(task.pod.key in shown for task in some))
    pods = [task.pod for some in jobs for task in some]
    policy = question.policy.with_files(changes.config, changes.queues)
    fates = (await PlanExplainer(lifetime, plan, policy, progress).explain(pods, {})).fates
    for key, wait in shown.items():
        if key in fates and (why := fates[key].why):
            wait.why, wait.cause = why, why.cause
    return page


def _flags(changes: Changes) -> Iterator[str]:
    files = {"--try-config": changes.config, "--try-queues": changes.queues}
    yield from (f"--add {path.name}" for path in changes.manifests)
    yield from (f"--drain {nodes}" for nodes in changes.drain)
    yield from (f"--add-nodes {like}:{number}" for like, number in changes.add_nodes)
    yield from (f"{flag} {path.name}" for flag, path in files.items() if path)


def _in_line(view: View, pending: Sequence[Task], rows: Sequence[JobRow]) -> list[JobRow]:
    """The rows of the jobs that wait, in the order of their turns, which they are told."""
    jobs: dict[Job, list[Task]] = {}
    for task in pending:
        jobs.setdefault(task.job, []).append(task)
    positions: dict[str, int] = {}
    for number, job in enumerate(view.in_turn(jobs), 1):
        positions.setdefault(job_name(jobs[job][0].pod, jobs[job][0]), number)
    for row in rows:
        row.position = positions.get(row.name, 0) if row.waits else 0
    return sorted((row for row in rows if row.position), key=attrgetter("position"))


def _victim(plan: Plan, eviction: Evict) -> Victim:
    pod, by = eviction.pod, plan.job_of(eviction.preemptor) if eviction.preemptor else ""
    return Victim(eviction, 0, plan.job_of(pod), plan.queue_of(pod), user_name(pod, None), by)


def _effects(result: Result) -> PlanEffects:
    def totals(of: Outcome) -> tuple[Totals, dict[str, Amounts]]:
        used = {path: use.used for path, use in of.queues.items()}
        return Totals(len(of.placed), len(of.pending), len(of.evicted)), used

    outcome, difference = result.outcome, result.difference
    if difference is not None:
        return PlanEffects(difference.jobs, *totals(outcome), *totals(difference.baseline))
    jobs = effects(result.plan, outcome, outcome.placed, outcome.pending, outcome.evicted)
    return PlanEffects(jobs, *totals(outcome))
