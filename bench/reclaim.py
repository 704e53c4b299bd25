"""The CPU that a node offers to batch, by our rule and by Katalyst's and Koordinator's defaults.

Simulated: series of five-minute use are replayed as services, and the other two rules are models.
Usage: python -m bench.reclaim [USAGE.csv.gz], with rows of job,day,resource and then percentages.
"""

import csv
import gzip
import math
import random
import statistics
import sys
from collections import deque

from moorage.cpus.reclaim import Lender, Readings, ReclaimSettings
from moorage.cpus.state import State
from tests.support.machines import dynamic, machine, request

STEP_SECONDS, STEPS_PER_INTERVAL, INTERVALS = 30, 10, 288
NODES = 20
# The CPUs of a node, and the requests from which its services' are drawn.
SHAPES = {16: (1, 2, 4), 32: (1, 2, 4, 8), 64: (2, 4, 8, 16), 128: (2, 4, 8, 16, 32)}
REQUESTED = 0.9


class Moorage:
    def __init__(self, cpus, requests):
        policy, self.state = dynamic(machine(2, 2, cpus // 2), reserved=0), State()
        for uid, size in requests.items():
            self.state = policy.admit(self.state, request(uid, size))
        self.lender = Lender(policy, ReclaimSettings(period_seconds=STEP_SECONDS))

    def offer(self, used, now):
        readings = Readings({uid: round(1000 * cpus) for uid, cpus in used.items()})
        self.lender.observe(self.state, {}, readings, now)
        return self.lender.cpus(self.state, now).bit_count()


class Katalyst:
    """The canonical policy. The trace has no load averages, which could only lower its offer."""

    def __init__(self, cpus, requests):
        self.cpus, self.pool, self.reported = cpus, min(cpus - 4, sum(requests.values())), None
        self.window = deque(maxlen=4)

    def offer(self, used, now):
        wanted = 2 * math.ceil((1.25 * sum(used.values()) + 4) / 2)
        self.pool = min(max(wanted, self.pool - 2, 4), self.pool + 60, self.cpus - 4)
        self.window.append(self.cpus - self.pool)
        mean = statistics.fmean(self.window)
        last = mean if self.reported is None else self.reported
        self.reported = last if abs(mean - last) < 0.3 else min(max(mean, last - 4), last + 4)
        return self.reported


class Koordinator:
    """60% of the node, less the mean use of the last five minutes."""

    def __init__(self, cpus, requests):
        self.cpus, self.window = cpus, deque(maxlen=300 // STEP_SECONDS)

    def offer(self, used, now):
        self.window.append(sum(used.values()))
        return max(0, 0.6 * self.cpus - statistics.fmean(self.window))


RULES = (Moorage, Katalyst, Koordinator)


def read_series(path):
    with gzip.open(path, "rt", newline="") as file:
        rows = (row[3:] for row in csv.reader(file) if row[2] == "cpu")
        return [[float(percent) / 100 for percent in row] for row in rows]


def bursty_series(rng):
    """A daily wave with noise, and about six jumps a day to the whole request."""
    level, phase, left, series = rng.uniform(0.1, 0.4), rng.uniform(0, math.tau), 0, []
    for interval in range(INTERVALS):
        left = max(0, left - 1) or (rng.random() < 0.02) * rng.randint(1, 4)
        wave = 1 + 0.4 * math.sin(phase + math.tau * interval / INTERVALS)
        series.append(1.0 if left else min(1.0, level * wave * rng.lognormvariate(0, 0.15)))
    return series


def replay(kind, cpus, services):
    """The mean offer, and the intervals whose use did not fit beside the offer made before them."""
    rule = kind(cpus, {uid: size for uid, (size, _) in services.items()})
    offers, short = [], 0
    for interval in range(INTERVALS):
        used = {uid: size * series[interval] for uid, (size, series) in services.items()}
        short += bool(offers and offers[-1] and sum(used.values()) + offers[-1] > cpus)
        for _ in range(STEPS_PER_INTERVAL):
            offers.append(rule.offer(used, STEP_SECONDS * len(offers)))
    return statistics.fmean(offers), short


def fill(rng, cpus, series):
    services, left = {}, REQUESTED * cpus
    while sizes := [size for size in SHAPES[cpus] if size <= left]:
        size = rng.choice(sizes)
        services[str(len(services))] = size, rng.choice(series)
        left -= size
    return services


def main():
    rng = random.Random(1)
    inputs = {"made up, bursty": [bursty_series(rng) for _ in range(400)]}
    if sys.argv[1:]:
        trace = read_series(sys.argv[1])
        doubled = [[min(1.0, 2 * each) for each in series] for series in trace]
        inputs = {"trace": trace, "trace, doubled": doubled} | inputs
    print(f"Simulated. Mean CPUs offered, and short intervals of {NODES * (INTERVALS - 1)}")
    print(f"{'':16} CPUs" + "".join(f"{kind.__name__:>14}" for kind in RULES))
    for name, series in inputs.items():
        for cpus in SHAPES:
            nodes = [fill(random.Random(f"{cpus} {n}"), cpus, series) for n in range(NODES)]
            row = f"{name:16} {cpus:4}"
            for kind in RULES:
                offers, short = zip(*(replay(kind, cpus, each) for each in nodes), strict=True)
                row += f"{statistics.fmean(offers):9.1f}{sum(short):5}"
            print(row, flush=True)


if __name__ == "__main__":
    main()
