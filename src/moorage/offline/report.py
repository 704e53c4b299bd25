"""The end of a plan as the dashboard, in one file."""

from pathlib import Path

from moorage.engine.why_pods import waiting_jobs
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.outputs import OutputKind
from moorage.offline.explaining import MAX_JOBS_REMEDIED, explain_jobs
from moorage.offline.progress import Progress
from moorage.offline.whatif import Question, Result, answer
from moorage.web.dashboard.model import Source, View
from moorage.web.dashboard.page import render
from moorage.web.dashboard.recent import preemption_of
from moorage.web.dashboard.view import build_view, node_detail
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
    html = render(await _view(lifetime, question, result, progress)).html
    with _PAGE.open(path) as stream:
        stream.write(html)
    return result


def _check(path: Path, question: Question) -> None:
    """Before planning, which may take a while."""
    if question.sample is not None:
        raise InputError("--html shows the plan, and --how-many fills it up; run the two apart")
    _PAGE.check(path, question.inputs)


async def _view(lifetime: Lifetime, question: Question, result: Result, progress: Progress) -> View:
    plan, outcome, changes = result.plan, result.outcome, question.changes
    engine = plan.engine
    name = ", ".join(path.name for path in question.files) or "the cluster"
    source = Source("plan", f"{name}, with changes" if changes else name)
    view = at_once(build_view(engine, source, engine.now, most_jobs=_MOST_JOBS))
    view.preemptions = [preemption_of(key, note, 0) for key, note in outcome.evicted.items()]
    view.preempted = len(view.preemptions)
    view.configuration.warnings = outcome.warnings
    details = {name: node_detail(engine, name) for name in view.nodes.names}
    view.node_details = {name: each for name, each in details.items() if each is not None}

    shown = {job.pod: job for job in view.jobs[:MAX_JOBS_REMEDIED] if job.waiting}
    pending = (engine.ledger.tasks[pod.uid] for pod in plan.still_pending())
    jobs = [some for some in waiting_jobs(pending) if any(task.pod.key in shown for task in some)]
    policy = question.policy.with_files(changes.config, changes.queues)
    whys = await explain_jobs(lifetime, plan, policy, outcome, jobs, {}, progress)
    for key, job in shown.items():
        if why := whys.get(key):
            job.why, job.cause = why, why.cause
    return view
