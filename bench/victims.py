"""Choosing victims for a gang: how near the least it comes, and how long it takes at scale.

The least is what the HiGHS solver proves. Priorities are equal there, so only accelerators count.
"""

import random
import statistics
import time
from collections import Counter

import highspy
import msgspec

from bench.full_cluster import GPU, FullCluster, Job
from moorage.engine.making_room.strategies import MakingRoom
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from tests.support import builders as make
from tests.support.world import World

CLUSTERS = 60
_KINDS = {"Node": Node, "Pod": Pod, "PodGroup": CoschedulingPodGroup}


def _fill(rng: random.Random, free: list[int]) -> list[tuple[int, list[int]]]:
    """Rigid jobs, each as the GPUs of one pod and its pods' nodes. They lie scattered."""
    jobs = []
    while sum(free) > 0.04 * 8 * len(free):
        gpus, count = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 1, 1, 1, 2, 4, 8])
        roomy = [node for node, left in enumerate(free) if left >= gpus]
        nodes = rng.sample(roomy, min(count, len(roomy)))
        for node in nodes:
            free[node] -= gpus
        jobs += [(gpus, nodes)] if nodes else []
    return jobs


def _least(free: list[int], jobs: list, gpus: int, count: int, racks: list[range]) -> int:
    solver = highspy.Highs()
    solver.silent()
    gone, chosen = [solver.addBinary() for _ in jobs], [solver.addBinary() for _ in racks]
    members = [solver.addIntegral(0, 8 // gpus) for _ in free]
    for node, left in enumerate(free):
        freed = sum(
            size * goes for (size, nodes), goes in zip(jobs, gone, strict=True) if node in nodes
        )
        solver.addConstr(gpus * members[node] - freed <= left)
    for rack, used in zip(racks, chosen, strict=True):
        solver.addConstr(sum(members[node] for node in rack) == count * used)
    solver.addConstr(sum(chosen) == 1)
    solver.minimize(
        sum(size * len(nodes) * goes for (size, nodes), goes in zip(jobs, gone, strict=True))
    )
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(solver.getObjectiveValue())


def against_the_solver(seed: int) -> tuple[int, int]:
    """The GPUs that Moorage evicts, and the least."""
    rng = random.Random(seed)
    free = [8] * rng.choice([50, 100, 200])
    jobs, gpus, count = _fill(rng, free), rng.choice([2, 4, 8, 8]), rng.choice([2, 4, 8, 16, 32])
    width = 25 if rng.random() < 0.5 and count < 25 else len(free)
    objects = [
        make.node(f"n{n}", 96, gpu=8, labels={"rack": str(n // width)}) for n in range(len(free))
    ]
    for number, (size, nodes) in enumerate(jobs):
        objects += [make.pod_group(f"j{number}", len(nodes))]
        objects += make.members(f"j{number}", len(nodes), on=[f"n{n}" for n in nodes], gpu=size)
    group = make.pod_group("new", count, {"moorage.dev/required-topology": "rack"})
    world = World(*objects, group, *make.members("new", count, gpu=gpus, priority=1)).run()
    evicted = sum(world.pods[name].requests[GPU] for name in world.evicted)
    assert "new-0" in world.finish(*world.evicted).run().placed
    racks = [range(first, first + width) for first in range(0, len(free), width)]
    return evicted, _least(free, jobs, gpus, count, racks)


def at_scale(gpus: int) -> tuple[float, int]:
    """The CPU seconds of choosing and confirming victims for 512 pods on 5,000 nodes."""

    def typed(manifest: dict) -> object:
        metadata = manifest["metadata"] | {"uid": manifest["metadata"]["name"]}
        return msgspec.convert(manifest | {"metadata": metadata}, _KINDS[manifest["kind"]])

    cluster, spent, find = FullCluster(5000), Counter(), MakingRoom.find
    world = World(*map(typed, cluster.nodes + cluster.running)).run()
    world.add(make.pod("never", gpu=9)).run()  # on a full cluster, some job has waited before

    def timed(*args: object) -> object:
        began, room = time.process_time(), find(*args)
        spent[0] += time.process_time() - began
        return room

    job = Job("large", "large", "urgent", {"cpu": str(4 * gpus), GPU: str(gpus)})
    MakingRoom.find = timed
    try:
        world.add(*map(typed, job.gang([""] * 512))).run()
    finally:
        MakingRoom.find = find
    return spent[0], len(world.evicted)


def main() -> None:
    pairs = [against_the_solver(seed) for seed in range(CLUSTERS)]
    ours, least = map(sum, zip(*pairs, strict=True))
    exact, worst = sum(a == b for a, b in pairs), max(a / max(b, 1) for a, b in pairs)
    print(f"{CLUSTERS} clusters of 50 to 200 nodes: {ours / least - 1:.1%} over the least")
    print(f"  the least in {exact}, and at worst {worst:.2f} times it")
    for gpus in (4, 8):
        runs = [at_scale(gpus) for _ in range(3)]
        seconds = statistics.median(each[0] for each in runs)
        print(f"512 pods of {gpus} GPUs on 5,000 nodes: {seconds:.2f} s, {runs[0][1]:,} victims")


if __name__ == "__main__":
    main()
