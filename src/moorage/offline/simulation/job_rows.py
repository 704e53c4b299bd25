"""A timed run, job by job."""

from collections import Counter
from collections.abc import Iterator

from moorage.offline.simulation.replay import Replay
from moorage.plugins.gpu_packing.mix import CARD


def job_rows(replay: Replay, speed: float) -> Iterator[tuple[str, ...]]:
    """Times are on the trace's own clock. A job that never ran to its end has no start or end."""
    first = replay.attempts[0].job.arrival
    evictions = Counter(attempt.job for attempt in replay.evicted)

    def moment(seconds: float | None) -> str:
        return "" if seconds is None else _number(first + seconds)

    for attempt in replay.attempts:
        job, finished = attempt.job, attempt.finished
        yield (
            job.name,
            job.queue,
            _number(job.gpu_milli / CARD),
            moment((job.arrival - first) / speed),
            moment(attempt.start if finished else None),
            moment(attempt.end if finished else None),
            str(evictions[job]),
            moment(replay.expected_starts.get(job)),
        )


def _number(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".")
