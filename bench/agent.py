"""The agent on a made-up machine of 144 CPUs: the time of one allocation, and its memory.

Runtime and cgroups are stand-ins. The API server is real.
"""

import asyncio
import contextlib
import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from moorage.agent.checkpoint import Checkpoint
from moorage.cpus.dynamic import end_ramp_ups
from moorage.cpus.request import Refusal
from moorage.cpus.state import State
from moorage.lifetime import run
from moorage.sandbox.control_plane import start_control_plane
from tests.agent.runtime import Refused, Runtime
from tests.support.machines import dynamic, machine, native, qos, request, sysfs
from tests.support.sandbox import Cluster, eventually, node, pod

SHAPE = (4, 4, 72)
POOLED_CONTAINERS = 100
ROUNDS = 1000
PODS = 200
POLICIES = {
    "native, packed": native(machine(*SHAPE)),
    "native, restricted, whole cores": native(
        machine(*SHAPE), "full-pcpus-only", align="restricted"
    ),
    "native, distributed": native(machine(*SHAPE), "distribute-cpus-across-numa"),
    "native, by cache": native(machine(*SHAPE, caches=12), "prefer-align-cpus-by-uncorecache"),
    "native, distributed, 8 NUMA nodes": native(machine(4, 8, 72), "distribute-cpus-across-numa"),
    "native, distributed, best-effort, 18 NUMA nodes": native(
        machine(2, 18, 72), "distribute-cpus-across-numa", align="best-effort"
    ),
    "dynamic, dedicated": dynamic(machine(*SHAPE)),
}


def summary(seconds):
    cuts = statistics.quantiles(seconds, n=100)
    return f"{1e3 * cuts[49]:7.2f} {1e3 * cuts[98]:7.2f} {1e3 * max(seconds):7.2f}"


def allocation_times(policy, checkpoint):
    """Deciding, sizing the pools and encoding the checkpoint, while pods come and go."""
    rng, state, seconds, held = random.Random(1), State(), [], []
    for number in range(POOLED_CONTAINERS):
        state = end_ramp_ups(policy.admit(state, request(f"pooled-{number}", 0.5)), math.inf)
    while len(seconds) < ROUNDS:
        count = rng.randint(1, rng.choice([8, 32, 70]))
        wanted = request(str(len(seconds)), count, annotations=qos("dedicated", binding=True))
        began = time.thread_time()
        try:
            state = policy.admit(state, wanted)
        except Refusal:
            state = state.without_pods([held.pop(rng.randrange(len(held)))] if held else [])
            continue
        policy.pools(state)
        checkpoint.encode(state)
        seconds.append(time.thread_time() - began)
        held.append(wanted.uid)
    return seconds


async def whole_agent(lifetime, folder):
    plane = await start_control_plane(lifetime)
    cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
    definition = Path(__file__).parents[1] / "deploy/topology/definition.yaml"
    await cluster.apply(definition.read_text(), node("n", "142"))
    runtime = await Runtime(folder, sysfs(*SHAPE)).start(lifetime)
    flags = ["--cpu-resource-plugin-policy=native", "--reserved=2", "--topology-policy=best-effort"]
    flags += [*runtime.arguments, "--node-name=n", f"--kubeconfig={cluster.kubeconfig}"]
    agent = psutil.Process(plane.processes.start(lifetime, "agent", _moorage("agent", *flags)).pid)
    await eventually(lambda: runtime.synchronizations)
    for number in range(POOLED_CONTAINERS):
        (stored,) = await cluster.apply(pod(f"pooled-{number}", nodeName="n"))
        await runtime.run(f"pooled-{number}/main", uid=stored["metadata"]["uid"])
    rng, before = random.Random(1), agent.cpu_times()
    for number in range(PODS):
        with contextlib.suppress(Refused):
            await runtime.run(f"p{number}/main", rng.randint(1, 16))
        if number >= 8:
            await runtime.remove_pod(f"p{number - 8}")
    await asyncio.sleep(0.5)
    each_ms = 1e3 * (sum(agent.cpu_times()[:2]) - sum(before[:2])) / PODS
    print(f"\nagent CPU for a pod's whole life, publishing included: {each_ms:.1f} ms")
    print(f"agent memory, NRI: {agent.memory_info().rss / 2**20:.0f} MiB")

    flags = [each for each in flags if not each.startswith(("--nri-socket", "--qrm-state-dir"))]
    flags += [f"--qrm-socket-dirs={runtime.sockets}", f"--qrm-state-dir={folder / 'qrm'}"]
    process = plane.processes.start(lifetime, "qrm", _moorage("agent", *flags))
    await eventually(lambda: "health and metrics" in process.log())
    await asyncio.sleep(1)
    print(
        f"agent memory, QRM, idle: {psutil.Process(process.pid).memory_info().rss / 2**20:.0f} MiB"
    )


def _moorage(*args):
    return [sys.executable, "-m", "moorage", *args]


def main():
    print(f"{'CPU time of one allocation, in ms':50}  median     p99     max")
    with tempfile.TemporaryDirectory() as name:
        for label, policy in POLICIES.items():
            with contextlib.closing(Checkpoint(Path(name), policy)) as checkpoint:
                print(f"{label:50} {summary(allocation_times(policy, checkpoint))}")
        run(lambda lifetime: whole_agent(lifetime, Path(name)))


if __name__ == "__main__":
    main()
