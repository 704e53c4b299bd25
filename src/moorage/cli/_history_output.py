"""Jobs' stories, for people and for spreadsheets."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from moorage.cli._history import rfc3339
from moorage.cli._tables import counted, heading, roughly, table
from moorage.history.stories import Story
from moorage.objects.size import accelerators

_HEADINGS = ("SUBMITTED (UTC)", "JOB", "QUEUE", "USER", "PODS", "GPUS", "WAITED", "RAN", "STATE")
_COLUMNS = (
    "job,queue,user,state,pods,gpus,submitted,start,end,wait_seconds,run_seconds,runs,evictions,"
    "displaced_by,nodes"
)
_NODES_NAMED = 4


def print_jobs(jobs: Sequence[Story], in_full: bool, cut_short: bool) -> None:
    if not jobs:
        print("No such job is recorded.")
    elif in_full:
        for job in jobs:
            size = counted(job.pods, "pod") + (f", {_gpus(job)} GPUs" if _gpus(job) != "0" else "")
            heading(f"{job.job}: {job.state}; {size}; queue {job.queue or '-'}, user {job.user}")
            table((_clock(time), text) for time, _, text in sorted(_events(job)))
    else:
        table([_HEADINGS, *map(_row, jobs)])
    if cut_short:
        print("  and earlier ones; --all or -o json shows them")


def _row(job: Story) -> tuple[str, ...]:
    state = job.state
    if job.evictions:
        by = job.evictions[-1].displaced_by
        state += f" ({counted(len(job.evictions), 'eviction')}{f', last by {by}' if by else ''})"
    return (
        *(_clock(job.submitted), job.job, job.queue or "-", job.user, str(job.pods), _gpus(job)),
        *(roughly(job.wait_seconds), roughly(job.run_seconds) if job.runs else "-", state),
    )


def _events(job: Story) -> Iterator[tuple[datetime, float, str]]:
    """Each has a number that orders the events of one second."""
    yield job.submitted, -1, "submitted"
    for number, run in enumerate(job.runs):
        more = len(run.nodes) - _NODES_NAMED
        nodes = ", ".join(run.nodes[:_NODES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
        yield run.start, number, f"started on {nodes}, after waiting {roughly(run.wait_seconds)}"
        if run.end is not None:
            outcome = "stopped" if run.outcome == "evicted" else run.outcome
            ran = roughly((run.end - run.start).total_seconds())
            yield run.end, number + 0.5, f"{outcome}, after running {ran}"
    for eviction in job.evictions:
        number = sum(run.start < eviction.time for run in job.runs[1:])
        by = f" for {eviction.displaced_by}" if eviction.displaced_by else ""
        pods = counted(len(eviction.pods), "pod")
        yield eviction.time, number + 0.25, f"{pods} evicted{by}. {eviction.reason}"


def csv_rows(jobs: Sequence[Story]) -> Iterator[Sequence[str]]:
    """`start`, `end` and `nodes` are those of the last run."""
    yield _COLUMNS.split(",")
    for job in jobs:
        last = job.runs[-1] if job.runs else None
        yield (
            *(job.job, job.queue, job.user, job.state, str(job.pods), _gpus(job)),
            *map(
                rfc3339, (job.submitted, last.start if last else None, last.end if last else None)
            ),
            *map(str, (job.wait_seconds, job.run_seconds, len(job.runs), len(job.evictions))),
            " ".join(dict.fromkeys(e.displaced_by for e in job.evictions if e.displaced_by)),
            " ".join(last.nodes if last else ()),
        )


def _gpus(job: Story) -> str:
    return f"{accelerators(job.requests):g}"


def _clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"
