"""What a replay came to. Every figure is recounted from the placements, not asked of the engine."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from moorage.offline.simulation.comparing import Curve
from moorage.offline.simulation.replay import Attempt, Replay
from moorage.offline.simulation.trace import Machine
from moorage.plugins.gpu_packing.cards import Room
from moorage.plugins.gpu_packing.mix import CARD, Mix, simplified
from moorage.plugins.gpu_packing.strategies import weigh

_SAMPLES = 200
_SHORTEST_JOB_SECONDS = 10.0  # or the slowdown of a job of a millisecond would swamp the rest


class Occupancy:
    """What is free on each node and card."""

    def __init__(self, machines: Sequence[Machine], mix: Mix) -> None:
        self._rows = {each.name: row for row, each in enumerate(machines)}
        models, self._model = np.unique([each.model for each in machines], return_inverse=True)
        self._free = np.array([(each.cpu_milli, each.memory) for each in machines])
        counts = np.array([each.cards for each in machines])
        self._cards = CARD * (np.arange(counts.max()) < counts[:, None])
        self.cpu_milli = max(sum(each.cpu_milli for each in machines), 1)
        self.gpu_milli = max(int(self._cards.sum()), 1)
        self.largest_node_gpu_milli = int(counts.max()) * CARD
        mix = simplified(mix)
        pods = sum(mix.values())
        self._fits, self._weights = weigh({s: n / pods for s, n in mix.items()}, models.tolist())

    def change(self, attempt: Attempt, sign: int) -> None:
        for index, (node, cards) in attempt.places.items():
            row, demand = self._rows[node], attempt.job.members[index].shape.demand
            self._free[row] -= sign * demand.cpu_milli, sign * demand.memory
            self._cards[row, cards] -= sign * (demand.share or CARD)

    def fragmentation(self) -> float:
        """The share of all GPU that is free, but of no use to a GPU pod drawn from the mix."""
        whole = self._cards == CARD
        cpu, memory = self._free.T
        room = Room(self._model, cpu, memory, whole.sum(axis=1), self._cards * ~whole)
        fits = self._fits
        hosted = (cpu[:, None] >= fits.cpu_milli) & (memory[:, None] >= fits.memory)
        usable = (fits.on(room)[1] * hosted * self._weights[self._model]).sum(dtype=float)
        unusable = self._cards.sum() - usable if fits.demands else 0.0
        return max(round(float(unusable) / self.gpu_milli, 6), 0.0)


def measure_fill(replay: Replay, occupancy: Occupancy) -> tuple[dict[str, Any], Curve]:
    attempts, capacity = replay.attempts, occupancy.gpu_milli
    placed = [each for each in attempts if each.start is not None]
    for attempt in placed:
        occupancy.change(attempt, 1)
    asked = accumulate((each.job.gpu_milli for each in attempts), initial=0)
    got = accumulate(
        (each.job.gpu_milli * (each.start is not None) for each in attempts), initial=0
    )
    curve = [(x / capacity, y / capacity) for x, y in zip(asked, got, strict=True)]
    queues = {
        name: _counts(own) | {"gpu_allocation": _gpu_placed(own) / capacity}
        for name, own in _by_queue(attempts)
    }
    served = [
        _gpu_placed(own) / wanted
        for _, own in _by_queue(attempts)
        if (wanted := sum(each.job.gpu_milli for each in own))
    ]
    return {
        "gpu_allocation": curve[-1][1],
        "gpu_demand": curve[-1][0],
        "cpu_allocation": sum(map(_cpu_milli, placed)) / occupancy.cpu_milli,
        "fragmentation": occupancy.fragmentation(),
        **_counts(attempts),
        "fairness": _jain(served),
        "preemptions": 0,
        "queues": queues,
    }, curve[:: len(curve) // (2 * _SAMPLES) + 1] + curve[-1:]


def measure_timed(
    replay: Replay, occupancy: Occupancy, speed: float
) -> tuple[dict[str, Any], Curve]:
    attempts, first = replay.attempts, replay.attempts[0].job.arrival
    stays = [
        (each.start, each.end, each)
        for each in dict.fromkeys([*attempts, *replay.evicted])
        if each.start is not None
    ]
    span = max((end for _, end, _ in stays), default=0.0)

    def allocation(jobs: Sequence[Attempt]) -> float:
        own = {each.job for each in jobs}
        held = sum((end - start) * a.job.gpu_milli for start, end, a in stays if a.job in own)
        return held / (span or 1) / occupancy.gpu_milli

    def waits(jobs: Sequence[Attempt]) -> list[tuple[float, float]]:
        """Of each job that finished: all the time not spent on its last run, and that run."""
        return [
            (max(each.start - (each.job.arrival - first) / speed, 0.0), each.job.run_time)
            for each in jobs
            if each.start is not None and not each.evicted
        ]

    def speedup(jobs: Sequence[Attempt]) -> float:
        slowdowns = [1 + wait / max(run, _SHORTEST_JOB_SECONDS) for wait, run in waits(jobs)]
        return len(slowdowns) / (sum(slowdowns) or 1)

    def gpu_hours(runs: Iterable[tuple[float, float, Attempt]]) -> float:
        return sum((end - start) * run.job.gpu_milli for start, end, run in runs) / CARD / 3600

    large = [each for each in attempts if each.job.gpu_milli > occupancy.largest_node_gpu_milli]
    samples = list(_samples(stays, span, occupancy))
    cpu_seconds = sum((end - start) * _cpu_milli(each) for start, end, each in stays)
    return {
        "gpu_allocation": allocation(attempts),
        "cpu_allocation": cpu_seconds / (span or 1) / occupancy.cpu_milli,
        "fragmentation": float(np.mean([each[2] for each in samples])),
        **_counts(attempts),
        **_spread(waits(attempts)),
        "large_jobs": len(large),
        **(_percentiles("large_wait", [wait for wait, _ in waits(large)]) if large else {}),
        "over_limit": sum(
            each.finished and each.job.duration > each.job.limit for each in attempts
        ),
        "makespan": span,
        "fairness": _jain([speedup(own) for _, own in _by_queue(attempts)]),
        "preemptions": len(replay.evicted),
        "gpu_hours": gpu_hours(stays),
        "lost_gpu_hours": gpu_hours(stay for stay in stays if stay[2].evicted),
        "queues": {
            name: _counts(own) | _spread(waits(own)) | {"gpu_allocation": allocation(own)}
            for name, own in _by_queue(attempts)
        },
    }, [each[:2] for each in samples]


def _samples(
    stays: Sequence[tuple[float, float, Attempt]], span: float, occupancy: Occupancy
) -> Iterator[tuple[float, float, float]]:
    """The time, allocation and fragmentation at evenly spaced moments."""
    events = [(start, 1, each) for start, _, each in stays]
    events += [(end, -1, each) for _, end, each in stays]
    events.sort(key=lambda event: -event[0])
    held = 0
    for index in range(_SAMPLES):
        moment = span * (index + 0.5) / _SAMPLES
        while events and events[-1][0] <= moment:
            _, sign, attempt = events.pop()
            occupancy.change(attempt, sign)
            held += sign * attempt.job.gpu_milli
        yield moment, held / occupancy.gpu_milli, occupancy.fragmentation()


def _by_queue(attempts: Sequence[Attempt]) -> list[tuple[str, list[Attempt]]]:
    groups = defaultdict(list)
    for each in attempts:
        groups[each.job.queue or "default"].append(each)
    return sorted(groups.items())


def _counts(attempts: Sequence[Attempt]) -> dict[str, Any]:
    unplaced = [each for each in attempts if not each.finished]
    return {
        "pods": sum(len(each.pods) for each in attempts),
        "unplaced": sum(len(each.pods) for each in unplaced),
    }


def _gpu_placed(attempts: Sequence[Attempt]) -> int:
    return sum(each.job.gpu_milli for each in attempts if each.start is not None)


def _cpu_milli(attempt: Attempt) -> int:
    return sum(each.shape.demand.cpu_milli for each in attempt.job.members)


def _spread(waits: Sequence[tuple[float, float]]) -> dict[str, Any]:
    completions = _percentiles("completion", [wait + run for wait, run in waits])
    return _percentiles("wait", [wait for wait, _ in waits]) | completions


def _percentiles(of: str, seconds: Sequence[float]) -> dict[str, float]:
    figures = np.mean(seconds or [0.0]), *np.percentile(seconds or [0.0], (50, 95, 99, 100))
    named = zip(("mean", "p50", "p95", "p99", "max"), figures, strict=True)
    return {f"{of}_{name}": round(float(figure), 3) for name, figure in named}


def _jain(values: Sequence[float]) -> float:
    """1 if all are equal, and 1/n if one of n has everything."""
    squares = sum(each * each for each in values)
    return sum(values) ** 2 / (len(values) * squares) if squares else 1.0
