"""The waiting line, for people."""

from datetime import datetime

from moorage.cli._tables import counted, heading, listed, roughly, table
from moorage.explain.forecast.model import Forecast, NodeWindow, WaitingJob

_ROWS = 40
_HEADINGS = ("#", "JOB", "QUEUE", "PODS", "EXPECTED START", "BY", "REASON")


def print_text(found: Forecast, everything: bool) -> None:
    jobs, limit = found.jobs, None if everything else _ROWS
    never = f", of which {count:,} can never start" if (count := sum(map(_never, jobs))) else ""
    heading(f"{counted(len(jobs), 'waiting job')} at {_clock(found.time)} UTC{never}")
    if jobs:
        rows: list[tuple[str, ...]] = [
            _HEADINGS,
            *(_row(job, found.time, everything) for job in jobs),
        ]
        if not any(job.queue for job in jobs):
            rows = [(*row[:2], *row[3:]) for row in rows]
        table(rows, len(rows), limit and limit + 1)
    if any(job.expected_start is None and not _never(job) for job in jobs):
        print("\nA job has no time if no known end would let it start. Time limits give more.")
    if found.windows:
        print()
        heading("Windows")
        table(map(_window, found.windows), len(found.windows), limit)


def _never(job: WaitingJob) -> bool:
    return job.cause is not None and job.cause.outlook == "never"


def _row(job: WaitingJob, now: datetime, everything: bool) -> tuple[str, ...]:
    start, basis = "-", (job.basis or "-").replace("_", " ")
    if _never(job):
        start = "never"
    elif job.expected_start == now:
        start, basis = "now", "-"
    elif job.expected_start is not None:
        wait = roughly((job.expected_start - now).total_seconds())
        start = f"{_clock(job.expected_start)} (in {wait})"
    reason = job.reason.removeprefix(f"gang {job.job} ")
    if job.cause and job.evicts:
        reason = (
            f"{reason.removesuffix('.')}. It is expected to evict {listed(job.evicts, everything)}."
        )
    return str(job.position), job.job, job.queue or "-", str(job.pods), start, basis, reason


def _window(window: NodeWindow) -> tuple[str, str]:
    more = f" and {len(window.nodes) - 3:,} more" if window.nodes[3:] else ""
    said = f"kept for {window.queue}" if window.queue else "down"
    said += f" from {_clock(window.start)}" if window.start else ""
    said += f" until {_clock(window.end)}" if window.end else ""
    return ", ".join(window.nodes[:3]) + more, window.problem or said


def _clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}"
