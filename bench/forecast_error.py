"""The error of expected starts on the Helios trace, beside plain guesses. `forecast.py` runs it.

No job has a limit. Every job is replayed, and one in so many gets a forecast as it arrives. A guess
may use only the waits of the jobs that had started by then. Where the forecast gives no time, it is
charged the error of the first guess.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from bench import traces
from moorage.lifetime import Lifetime, run
from moorage.offline.progress import silent
from moorage.offline.simulation.comparing import JOBS
from moorage.offline.simulation.placement import Placement

RECENT = 100


class Job(NamedTuple):
    gpus: float
    arrival: float
    start: float
    expected: float | None


def replay(source: Path, nodes: int, every: int) -> list[Job]:
    async def rows(lifetime: Lifetime) -> Iterable[Sequence[str]]:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(str(each)) for each in traces.helios(Path(folder), source, nodes)[1::2]]
            experiment = Placement(*paths, None, True, 1.0, print, every)
            result = await experiment.contender("pack", None, [])(lifetime, 1, silent)
        return result.tables[JOBS]

    return [
        Job(float(gpus), float(arrival), float(start), float(expected) if expected else None)
        for _, _, gpus, arrival, start, _, _, expected in run(rows)
    ]


def recent_median(jobs: Iterable[Job], asking: Sequence[Job]) -> list[float]:
    """For each job that asks, the median wait of the last of `jobs` to start before it came."""
    started = sorted(jobs, key=lambda job: job.start)
    starts, waits = [job.start for job in started], [job.start - job.arrival for job in started]
    ends = (bisect_left(starts, job.arrival) for job in asking)
    return [median(waits[max(end - RECENT, 0) : end] or [0.0]) for end in ends]


def report(jobs: Sequence[Job], every: int) -> None:
    """Only jobs that wait are judged, since the forecast of one that starts at once is exact."""
    sample = jobs[::every]
    asking = [job for job in sample if job.start > job.arrival]
    waited = [job for job in jobs if job.start > job.arrival]
    by_size = {
        job: recent_median((each for each in waited if each.gpus == job.gpus), [job])[0]
        for job in asking
    }
    guesses = {
        f"median wait of the last {RECENT} jobs": recent_median(jobs, asking),
        "the same, of jobs that waited": recent_median(waited, asking),
        "the same, of those of its size": [by_size[job] for job in asking],
    }
    ours = [
        guess if job.expected is None else job.expected - job.arrival
        for job, guess in zip(asking, next(iter(guesses.values())), strict=True)
    ]
    waits = np.array([job.start - job.arrival for job in asking])
    timed = sum(job.expected is not None for job in asking)
    print(f"{len(sample):,} jobs sampled, {len(asking):,} waited, {timed:,} of those got a time")
    print(f"their simulated waits: median {np.median(waits):,.0f} s, mean {waits.mean():,.0f} s")
    print(f"{'error, in seconds':<36}{'median':>10}{'mean':>10}{'p90':>10}{'within 2x':>11}")
    for name, said in {"forecast": ours, **guesses}.items():
        errors = np.abs(said - waits)
        near = np.mean((said >= waits / 2) & (said <= waits * 2))
        figures = np.median(errors), errors.mean(), np.percentile(errors, 90)
        print(f"{name:<36}{''.join(f'{each:>10,.0f}' for each in figures)}{near:>11.0%}")


def measure(source: Path, nodes: int, every: int) -> None:
    print(f"Helios on {nodes} nodes")
    report(replay(source, nodes, every), every)
