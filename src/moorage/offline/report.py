"""The end of a plan as the dashboard, in one file."""

from pathlib import Path

from moorage.explain.selecting import waiting_jobs
from moorage.explain.summary import Summary
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.outputs import OutputKind
from moorage.offline.explaining import MAX_JOBS_REMEDIED, PlanExplainer
from moorage.offline.progress import Progress
from moorage.offline.whatif import Question, Result, answer
from moorage.web.dashboard.building import build_page, node_detail
from moorage.web.dashboard.model import Page, Source
from moorage.web.dashboard.page import render
from moorage.web.dashboard.recent import eviction_row
from moorage.web.pacing import at_once

_MOST_JOBS = 20_000  # a file cannot ask for more later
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
    source = Source("plan", f"{name}, with changes" if changes else name)
    page = at_once(build_page(plan.view, source, plan.view.now, most_jobs=_MOST_JOBS))
    page.preemptions = [eviction_row(each, 0) for each in plan.evictions.values()]
    page.preempted = len(page.preemptions)
    page.configuration.warnings = outcome.warnings
    details = {name: node_detail(plan.view, name) for name in page.nodes.names}
    page.node_details = {name: each for name, each in details.items() if each is not None}

    for job in page.jobs:
        if job.pod in outcome.causes:
            job.cause = Summary.of(outcome.causes[job.pod])
    shown = {job.pod: job for job in page.jobs[:MAX_JOBS_REMEDIED] if job.waiting}
    jobs = waiting_jobs(plan.view.tasks[pod.uid] for pod in plan.still_pending())
    pods = [task.pod for some in jobs if any(t.pod.key in shown for t in some) for task in some]
    policy = question.policy.with_files(changes.config, changes.queues)
    fates = (await PlanExplainer(lifetime, plan, policy, progress).explain(pods, {})).fates
    for key, job in shown.items():
        if key in fates and (why := fates[key].why):
            job.why, job.cause = why, why.cause
    return page
