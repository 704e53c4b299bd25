"""Timed traces for `moorage simulate`: a made-up one at any load, and SenseTime's Helios."""

import csv
import gzip
import json
import random
from pathlib import Path

GPUS_PER_NODE = 8
_HEADER = "name,arrival,duration,queue,pods,cpu,memory,gpu,user\n"


def _write(folder: Path, nodes: int, jobs: list[tuple], queues: list[dict]) -> list[object]:
    """Returns the arguments that name the files."""
    machines = "".join(f"n{number},96,768Gi,{GPUS_PER_NODE}\n" for number in range(nodes))
    root = {"name": "root", "submitacl": "*", "queues": queues}
    files = {
        "nodes": "name,cpu,memory,gpu\n" + machines,
        "pods": _HEADER + "".join(",".join(map(str, job)) + "\n" for job in jobs),
        "queues": json.dumps({"partitions": [{"name": "default", "queues": [root]}]}),
    }
    arguments: list[object] = []
    for name, text in files.items():
        path = folder / f"{name}.{'yaml' if name == 'queues' else 'csv'}"
        path.write_text(text)
        arguments += [f"--{name}", path]
    return arguments


def made_up(folder: Path, count: int, load: float) -> list[object]:
    """The same jobs at any load. One in four is a gang of whole nodes."""
    rng, jobs, nodes, teams = random.Random(1), [], 64, 10
    for number in range(count):
        pods = rng.choices([1, 2, 4, 8, 16], [18, 2, 2, 1, 1])[0]
        gpus = GPUS_PER_NODE if pods > 1 else rng.choices([1, 2, 4, 8], [3, 1, 1, 1])[0]
        seconds = min(round(rng.lognormvariate(8, 1)), 86400)
        size = gpus * rng.randint(2, 10), f"{gpus * 2 ** rng.randint(4, 6)}Gi", gpus
        jobs.append([f"j{number}", 0, seconds, f"t{rng.randrange(teams)}", pods, *size])
    work = sum(job[2] * job[4] * job[-1] for job in jobs)
    rate, now = count * load * nodes * GPUS_PER_NODE / work, 0.0
    for job in jobs:
        job[1] = round(now := now + rng.expovariate(rate))
    share = {"guaranteed": {"nvidia.com/gpu": int(0.8 * nodes * GPUS_PER_NODE / teams)}}
    queues = [{"name": f"t{number}", "resources": share} for number in range(teams)]
    return _write(folder, nodes, jobs, queues)


def helios(folder: Path, source: Path, nodes: int, **properties: str) -> list[object]:
    """One pool and one queue, where only GPUs count. A job above one node takes whole nodes."""
    jobs = []
    with gzip.open(source, "rt", newline="") as file:
        for row in csv.DictReader(file):
            gpus = int(row["gpus"])
            size = -(-gpus // GPUS_PER_NODE), 0, 0, min(gpus, GPUS_PER_NODE)
            jobs.append(
                (f"j{row['job']}", row["arrival"], row["duration"], "all", *size, row["user"])
            )
    queue = {"name": "all", "properties": {"application.sort.policy": "fifo"} | properties}
    return _write(folder, nodes, jobs, [queue])
