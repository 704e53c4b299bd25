"""The waiting line, for people."""

from datetime import datetime

from moorage.cli._tables import counted, heading, roughly, table
from moorage.explain.forecast.model import Forecast, NodeWindow, WaitingJob

_ROWS = 40
_HEADINGS = ("#", "JOB", "QUEUE", "PODS", "EXPECTED START", "BY", "REASON")


def print_text(found: Forecast, everything: bool) -> None:
    jobs, limit = found.jobs, None if everything else _ROWS
    heading(f"{counted(len(jobs), 'waiting job')} at {_clock(found.time)} UTC")
    if jobs:
        rows: list[tuple[str, ...]] = [_HEADINGS, *(_row(job, found.time) for job in jobs)]
        if not any(job.queue for job in jobs):
            rows = [(*row[:2], *row[3:]) for row in rows]
        table(rows, len(rows), limit and limit + 1)
    if any(job.expected_start is None for job in jobs):
        print("\nA job has no time if no known end would let it start. Time limits give more.")
    if found.windows:
        print()
        heading("Windows")
        table(map(_window, found.windows), len(found.windows), limit)


def _row(job: WaitingJob, now: datetime) -> tuple[str, ...]:
    start, basis = "-", (job.basis or "-").replace("_", " ")
    if job.expected_start == now:
        start, basis = "now", "-"
    elif job.expected_start is not None:
        wait = roughly((job.expected_start - now).total_seconds())
        start = f"{_clock(job.expected_start)} (in {wait})"
    return str(job.position), job.job, job.queue or "-", str(job.pods), start, basis, job.reason


def _window(window: NodeWindow) -> tuple[str, str]:
    more = f" and {len(window.nodes) - 3:,} more" if window.nodes[3:] else ""
    said = f"kept for {window.queue}" if window.queue else "down"
    said += f" from {_clock(window.start)}" if window.start else ""
    said += f" until {_clock(window.end)}" if window.end else ""
    return ", ".join(window.nodes[:3]) + more, window.problem or said


def _clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}"
