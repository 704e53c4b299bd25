"""Expected starts: what they cost, and how near they come.

Cases:
  cost     the CPU for 1,000 waiting jobs, beside a real Slurm's planning pass
  agree    how many starts equal those of Slurm's `squeue --start`, on whole-node jobs
  helios   with --helios FILE, the error on SenseTime's trace, from past runs alone

The first two need what `slurm.py` does.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from bench import forecast_error
from bench.slurm import Slurm, controller, enter_own_network

CASES = ("cost", "agree", "helios")
RESOLUTION_SECONDS = 120
"""Slurm rounds a booking's start, and its end, to `bf_resolution`, which is 60 s."""
_GPUS = 8
_PATIENCE_SECONDS = 900


class Job(NamedTuple):
    nodes: int
    each: int
    """GPUs on a node. In Slurm, CPUs stand for them."""
    minutes: int


class Scene(NamedTuple):
    nodes: int
    running: Sequence[Job]
    """They fill the nodes in order."""
    waiting: Sequence[Job]

    def manifests(self, starts: Sequence[float]) -> Iterator[dict[str, Any]]:
        """`starts` are those of the running jobs."""
        for number in range(self.nodes):
            status = {"allocatable": {"nvidia.com/gpu": _GPUS, "pods": 110}}
            yield {"apiVersion": "v1", "kind": "Node", "metadata": {"name": f"n{number}"}} | {
                "status": status
            }
        names = (f"n{number}" for number in range(self.nodes))
        for number, (job, start) in enumerate(zip(self.running, starts, strict=True)):
            yield from _gang(f"old-{number}", job, start, [next(names) for _ in range(job.nodes)])
        for number, job in enumerate(self.waiting):
            yield from _gang(f"new-{number}", job, max(starts), [""] * job.nodes)


def _gang(name: str, job: Job, since: float, nodes: Sequence[str]) -> Iterator[dict[str, Any]]:
    stamp = datetime.fromtimestamp(since, UTC).isoformat()
    group = {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup"}
    yield group | {"metadata": {"name": name}, "spec": {"minMember": job.nodes}}
    resources = {"limits": {"nvidia.com/gpu": job.each}}
    spec = {
        "containers": [{"name": "main", "image": "trainer:1", "resources": resources}],
        "activeDeadlineSeconds": 60 * job.minutes,
    }
    meta = {"labels": {"scheduling.x-k8s.io/pod-group": name}, "creationTimestamp": stamp}
    for number, node in enumerate(nodes):
        yield {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": meta | {"name": f"{name}-{number}"},
            "spec": spec | {"nodeName": node},
            "status": {"phase": "Running", "startTime": stamp} if node else {},
        }


def ask_moorage(scene: Scene, starts: Sequence[float]) -> tuple[list[float | None], float]:
    """Each waiting job's expected start, and the CPU seconds of the whole command."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"apiVersion": "v1", "kind": "List", "items": [*scene.manifests(starts)]}, file)
        file.flush()
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "moorage", "queue", file.name, "-o", "json"]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    said = {job["job"]: job["expected_start"] for job in json.loads(output)["jobs"]}
    times = (said[f"default/new-{number}"] for number in range(len(scene.waiting)))
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return [each and datetime.fromisoformat(each).timestamp() for each in times], seconds


def _until(condition: Any, what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waiting for {what}")
        time.sleep(0.2)


def _starts(slurm: Slurm, state: str) -> list[float | None]:
    """In order of submission. For a pending job this is what `squeue --start` shows."""
    slurm.environment["SLURM_TIME_FORMAT"] = "%s"
    said = slurm.ask("squeue", "--noheader", f"--states={state}", "--sort=i", "--format=%S")
    return [float(each) if each.isdigit() else None for each in said.split()]


def _planning_seconds(slurm: Slurm) -> float:
    """The CPU time so far of the thread that plans."""
    for thread in Path(f"/proc/{slurm.pid}/task").iterdir():
        if (thread / "comm").read_text().strip() == "bckfl":
            ticks = (thread / "stat").read_text().split()[13:15]
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    raise LookupError("slurmctld has no backfill thread")


def ask_slurm(scene: Scene, *parameters: str) -> tuple[list[float], list[float | None], float]:
    """When the running jobs started, when the waiting ones should, and the CPU of one pass."""
    # Its first pass over the waiting jobs is measured, and must not be cut short.
    with controller(scene.nodes, "bf_continue", "bf_max_time=3600", *parameters) as slurm:
        for job in scene.running:
            slurm.submit(*job)
        _until(lambda: not _starts(slurm, "PENDING"), "the nodes to fill")
        began = [each or 0.0 for each in _starts(slurm, "CONFIGURING,RUNNING")]
        slurm.ask("scontrol", "update", "PartitionName=all", "State=DOWN")
        for job in scene.waiting:
            slurm.submit(*job)
        passes, before = slurm.backfill("Total cycles"), _planning_seconds(slurm)
        slurm.ask("scontrol", "update", "PartitionName=all", "State=UP")
        _until(lambda: slurm.backfill("Total cycles") > passes, "a planning pass")
        seconds = _planning_seconds(slurm) - before
        return began, _starts(slurm, "PENDING"), seconds


def backlog(nodes: int, jobs: int) -> Scene:
    """As in `slurm.py`."""
    rng = random.Random(1)
    running = [Job(2, rng.choice([7, 8, 8]), rng.randint(60, 1440)) for _ in range(nodes // 2)]
    waiting = [
        Job(rng.choices([2, 4, 8], [4, 2, 1])[0], rng.choice([2, 4, 8, 8]), rng.randint(60, 1440))
        for _ in range(jobs)
    ]
    return Scene(nodes, running, waiting)


def whole_nodes(seed: int, widths: Sequence[int]) -> Scene:
    """Limits are whole tens of minutes, so that a minute's rounding reorders nothing."""
    rng, width, nodes, jobs = random.Random(seed), min(widths), 16, 20
    running = [Job(width, _GPUS, 10 * n) for n in rng.sample(range(6, 72), nodes // width)]
    waiting = [Job(rng.choice(widths), _GPUS, 10 * rng.randint(6, 72)) for _ in range(jobs)]
    return Scene(nodes, running, waiting)


def differences(scene: Scene) -> list[float]:
    """For each waiting job, our expected start less Slurm's."""
    # By default Slurm lumps ends together in ever longer spans, which can make it hours late.
    began, theirs, _ = ask_slurm(scene, "bf_window_linear=1")
    ours, _ = ask_moorage(scene, began)
    return [(a or float("inf")) - (b or 0) for a, b in zip(ours, theirs, strict=True)]


def cost(nodes: int) -> None:
    scene = backlog(nodes, 1000)
    began, theirs, planning = ask_slurm(scene)
    ours, seconds = ask_moorage(scene, began)
    print(
        f"{nodes:,} nodes: `moorage queue` on a file gave {sum(map(bool, ours)):,} times in "
        f"{seconds:.2f} s of CPU; a pass of Slurm gave {sum(map(bool, theirs)):,} in "
        f"{planning:.2f} s; ratio {seconds / planning:.2f}"
    )


def agree() -> None:
    for widths in ([2], [1, 2], [1, 2, 4, 8]):
        gaps = [abs(gap) for seed in range(2) for gap in differences(whole_nodes(seed, widths))]
        equal = sum(gap <= RESOLUTION_SECONDS for gap in gaps)
        print(f"jobs of {widths} whole nodes: {equal} of {len(gaps)} starts agree")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="all if none is given")
    add("--nodes", type=int, nargs="+", help="cost: 200 and 2,000; helios: 135, its real size")
    add("--helios", type=Path, help="jobs.csv.gz, as for `full.py`, and with the column user")
    add("--every", type=int, default=10, help="helios: forecast one in this many arrivals")
    options = parser.parse_args()
    cases = options.cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if {"cost", "agree"} & set(cases):
        enter_own_network()
    for nodes in options.nodes or (200, 2000) if "cost" in cases else ():
        cost(nodes)
    if "agree" in cases:
        agree()
    for nodes in options.nodes or (135,) if "helios" in cases and options.helios else ():
        forecast_error.measure(options.helios, nodes, options.every)


if __name__ == "__main__":
    main()
