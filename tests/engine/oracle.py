"""Small full clusters, and the cheapest way to start a gang on each, found by trying every way.

It shares no code with the engine. `python -m tests.engine.oracle 1 1000` compares the two.
"""

import random
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np

from moorage.objects.kinds import PodDisruptionBudget
from tests.support import builders as make
from tests.support.world import World

PRIORITIES = (50, 10, 0)
MOST_PODS = 17


class Job(NamedTuple):
    name: str
    queue: str
    priority: int
    size: tuple[int, int]
    """The GPUs and CPUs of each pod."""
    nodes: list[int]
    minimum: int
    """Below this it goes whole. 0 for a lone pod, and for a gang that may lose any member."""


class Case:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.nodes = [
            (rng.choice([4, 8, 8]), rng.choice([16, 32])) for _ in range(rng.randint(3, 6))
        ]
        self.racks = [rng.choice("xy") for _ in self.nodes]
        self.jobs = list(self._fill())
        self.pods = [(job, node) for job in self.jobs for node in job.nodes]
        self.priority = rng.choice([20, 100, 100])
        sizes = [(rng.choice([1, 2, 4, 8]), rng.choice([1, 4, 8]))] * rng.randint(1, 4)
        self.members = sizes + [(rng.choice([0, 1, 2]), 4)] * (rng.random() < 0.3)
        self.in_one_rack = rng.random() < 0.3
        self.guarantees = None
        if rng.random() < 0.5:
            self.guarantees = {"asker": 64, "a": rng.choice([0, 2, 8]), "b": rng.choice([0, 4, 12])}
        self.budget = rng.choice([0, 1]) if rng.random() < 0.2 else None
        """How many pods of queue `a` may go."""

    def _fill(self):
        rng, free, count = self.rng, [list(each) for each in self.nodes], 0
        for number in range(40):
            size = rng.choice([0, 1, 1, 2, 2, 4, 4, 4, 8]), rng.choice([1, 2, 4, 8])
            nodes = []
            for _ in range(min(rng.choice([1, 1, 1, 2, 3, 4]), MOST_PODS - count)):
                roomy = [n for n, (g, c) in enumerate(free) if g >= size[0] and c >= size[1]]
                if roomy:
                    nodes.append(node := rng.choice(roomy))
                    free[node] = [free[node][0] - size[0], free[node][1] - size[1]]
            count += len(nodes)
            minimum = rng.choice([len(nodes)] * 3 + [len(nodes) - 1, 0]) if nodes[1:] else 0
            if nodes:
                yield Job(
                    f"j{number}", rng.choice("ab"), rng.choice(PRIORITIES), size, nodes, minimum
                )

    # What the engine does

    def objects(self):
        for number, (gpus, cpus) in enumerate(self.nodes):
            yield make.node(f"n{number}", cpus, gpu=gpus, labels={"rack": self.racks[number]})
        if self.budget is not None:
            spec = {"selector": {"matchLabels": {"queue": "root.a"}}}
            yield make.make(
                PodDisruptionBudget, "a", spec=spec, status={"disruptionsAllowed": self.budget}
            )
        for job in self.jobs:
            labels = make.in_queue(job.queue, job.name)
            if job.nodes[1:]:
                single = {} if job.minimum else {"moorage.dev/disruption": "single"}
                yield make.pod_group(job.name, job.minimum or len(job.nodes), single)
                labels["scheduling.x-k8s.io/pod-group"] = job.name
            for number, node in enumerate(job.nodes):
                yield self._pod(f"{job.name}-{number}", job.size, job.priority, labels, f"n{node}")
        topology = {"moorage.dev/required-topology": "rack"} if self.in_one_rack else {}
        yield make.pod_group("new", len(self.members), topology)
        labels = make.in_queue("asker") | {"scheduling.x-k8s.io/pod-group": "new"}
        for number, size in enumerate(self.members):
            yield self._pod(f"new-{number}", size, self.priority, labels, "")

    def _pod(self, name, size, priority, labels, on):
        return make.pod(name, size[1], gpu=size[0] or None, priority=priority, labels=labels, on=on)

    def engines_victims(self):
        """As one of the numbers that `lawful` gives, or None if the gang did not start."""
        config = self.guarantees and make.queues(
            *(
                {"name": name, "resources": {"guaranteed": {make.GPU: gpus} if gpus else {}}}
                for name, gpus in self.guarantees.items()
            )
        )
        world = World(*self.objects(), queues=config, now=100).run()
        evicted = world.evicted
        started = [name for name in world.finish(*evicted).run(20).placed if name.startswith("new")]
        assert world.evicted == evicted, "it evicted twice"
        assert len(started) in (0, len(self.members)), "it started in part"
        assert started or not evicted, "it evicted in vain"
        names = [f"{job.name}-{n}" for job in self.jobs for n in range(len(job.nodes))]
        return sum(1 << names.index(name) for name in evicted) if started else None

    # Every way

    def lawful(self):
        """The sets of victims that break no rule, as rows of zeros and ones, and their numbers."""
        numbers = np.arange(1 << len(self.pods))
        highest = self.priority - (self.guarantees is None)
        for job in self.jobs:
            bits = sum(1 << n for n, (own, _) in enumerate(self.pods) if own is job)
            left = len(job.nodes) - np.bitwise_count(numbers & bits)
            whole = left == len(job.nodes)
            numbers = numbers[
                whole if job.priority > highest else (left >= job.minimum) | (left == 0)
            ]
        rows = numbers[:, None] >> np.arange(len(self.pods)) & 1
        for queue in "ab" if self.guarantees else "":
            kept = self._keeps_guarantee(rows, queue)
            rows, numbers = rows[kept], numbers[kept]
        return rows, numbers

    def _keeps_guarantee(self, rows, queue):
        """It must be borrowing until the largest part that can only go whole goes."""
        gpus = np.array([job.size[0] * (job.queue == queue) for job, _ in self.pods])
        lost, last = rows @ gpus, (rows * gpus).max(axis=1)
        for job in (each for each in self.jobs if each.queue == queue):
            gone = rows[:, [own is job for own, _ in self.pods]].all(axis=1)
            last = np.maximum(last, gone * job.minimum * job.size[0])
        return (lost == 0) | (gpus.sum() - lost + last > self.guarantees[queue])

    def costs(self, rows):
        """One row for each thing that is compared, the weightiest first."""
        gpus, cpus = np.array([job.size for job, _ in self.pods]).T
        budgeted = rows @ [job.queue == "a" for job, _ in self.pods]
        found = [np.maximum(budgeted - self.budget, 0) if self.budget is not None else 0 * budgeted]
        for priority in PRIORITIES:
            own = np.array([job.priority == priority for job, _ in self.pods])
            taken = rows @ (gpus * own)
            found += [taken, (taken == 0) * (rows @ (cpus * own))]
        jobs = sum(
            rows[:, [own is job for own, _ in self.pods]].any(axis=1) * 1 for job in self.jobs
        )
        return np.array([*found, jobs, rows.sum(axis=1)])

    def fitting(self, rows):
        """For each set of victims, whether the gang then fits."""
        sizes = np.zeros((len(self.pods), len(self.nodes), 2), int)
        for number, (job, node) in enumerate(self.pods):
            sizes[number, node] = job.size
        free = np.ravel(self.nodes) - (1 - rows) @ sizes.reshape(len(self.pods), -1)
        free = free.reshape(len(rows), -1, 2)
        (size, count), *odd = Counter(self.members).items()

        def slots(room):
            return np.minimum(room[..., 0] // size[0], room[..., 1] // size[1])

        fits = np.zeros(len(rows), bool)
        for rack in "xy" if self.in_one_rack else [None]:
            room = free[:, [rack in (None, each) for each in self.racks]]
            spare = slots(room).sum(axis=1) - count
            if odd:  # on each node in turn
                left = room - odd[0][0]
                lost = slots(room) - slots(left)
                fits |= ((left >= 0).all(axis=2) & (lost <= spare[:, None])).any(axis=1)
            else:
                fits |= spare >= 0
        return fits


def verdict(seed):
    """`stays`, `starts`, `cheapest` or `dearer`. Raises AssertionError for anything worse."""
    case = Case(seed)
    rows, numbers = case.lawful()
    fits = case.fitting(rows)
    rows, numbers, chosen = rows[fits], numbers[fits], case.engines_victims()
    if chosen is None:
        assert not len(rows), "it could have started"
        return "stays"
    assert chosen in numbers, "it broke a rule"
    assert not ((numbers & ~chosen == 0) & (numbers != chosen)).any(), "a victim was needless"
    costs = case.costs(rows)
    best, own = np.lexsort(costs[::-1])[0], np.flatnonzero(numbers == chosen)[0]
    return (
        "starts"
        if not chosen
        else "cheapest"
        if (costs[:, best] == costs[:, own]).all()
        else "dearer"
    )


if __name__ == "__main__":
    counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[-1]) + 1):
        try:
            found = verdict(seed)
        except AssertionError as error:
            found = f"wrong: {error}"
        counts[found] += 1
        if found not in ("stays", "starts", "cheapest"):
            print(f"seed {seed}: {found}", flush=True)
    print(dict(counts))
    sys.exit(any(each.startswith("wrong") for each in counts))
