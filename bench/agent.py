"""The agent on a made-up machine of 144 CPUs: the time of one allocation, and its own load.

Runtime and cgroups are stand-ins. The API server is real.
"""

import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from moorage.agent.checkpoint import Checkpoint
from moorage.cpus.request import RECLAIMED_MEMORY, RECLAIMED_MILLICPU, Refusal
from moorage.cpus.state import State
from moorage.lifetime import run
from moorage.sandbox.control_plane import start_control_plane
from tests.agent.runtime import Runtime
from tests.support.machines import dynamic, machine, native, qos, request, sysfs
from tests.support.sandbox import Cluster, eventually, node, pod

SHAPE = (4, 4, 72)
POOLED_CONTAINERS = 100
ROUNDS = 1000
PODS, REPLACEMENTS = 250, 12
BORROWED = {RECLAIMED_MILLICPU: "200", RECLAIMED_MEMORY: "64Mi"}
# Of each 25 pods: their CPUs, further fields, and kubelet's class of cgroup.
KINDS = [
    (2, {"annotations": qos("dedicated", binding=True)}, ""),
    *5 * [(0, {"annotations": qos("reclaimed"), "resources": BORROWED}, "besteffort")],
    *19 * [(0.4, {}, "burstable")],
]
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
        state = policy.admit(state, request(f"pooled-{number}", 0.1))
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
    """Lending is on, every pod's use changes between readings, and pods are replaced."""
    plane = await start_control_plane(lifetime)
    cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
    definition = Path(__file__).parents[1] / "deploy/topology/definition.yaml"
    await cluster.apply(definition.read_text(), node("n", "142"))
    runtime = await Runtime(folder, sysfs(*SHAPE), cgroup_version=2).start(lifetime)
    flags = ["--enable-reclaim", "--reserved=2", "--topology-policy=best-effort"]
    flags += [*runtime.arguments, "--node-name=n", f"--kubeconfig={cluster.kubeconfig}"]
    agent = psutil.Process(plane.processes.start(lifetime, "agent", _moorage("agent", *flags)).pid)
    await eventually(lambda: runtime.synchronizations)

    async def start(number):
        cpus, fields, cgroup = KINDS[number % len(KINDS)]
        (stored,) = await cluster.apply(pod(f"p{number}", str(cpus), nodeName="n", **fields))
        known = {key: stored["metadata"].get(key) for key in ("uid", "annotations")}
        await runtime.run(f"p{number}/main", cpus, qos=cgroup, **known)

    before = _cpu_seconds(agent)
    for number in range(PODS):
        await start(number)
    each_ms = 1e3 * (_cpu_seconds(agent) - before) / PODS
    print(f"\nagent CPU to start a pod, publishing included: {each_ms:.1f} ms")
    rng, before, began = random.Random(1), _cpu_seconds(agent), time.monotonic()
    for number in range(REPLACEMENTS):
        await runtime.remove_pod(f"p{number}")
        await cluster.delete_pod(f"default/p{number}")
        await start(PODS + number)
        for _ in range(2):
            for name in runtime.pods:
                runtime.use(name, rng.uniform(0, 1), 0.1)
            await asyncio.sleep(5)
    share = (_cpu_seconds(agent) - before) / (time.monotonic() - began)
    print(f"agent with {PODS} pods: {share:.2%} of a core, {_mebibytes(agent)} MiB")

    flags = [each for each in flags if not each.startswith(("--nri-socket", "--qrm-state-dir"))]
    flags += [f"--qrm-socket-dirs={runtime.sockets}", f"--qrm-state-dir={folder / 'qrm'}"]
    process = plane.processes.start(lifetime, "qrm", _moorage("agent", *flags))
    await eventually(lambda: "health and metrics" in process.log())
    await asyncio.sleep(1)
    print(f"agent memory, QRM, idle: {_mebibytes(psutil.Process(process.pid))} MiB")


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _mebibytes(process):
    return process.memory_info().rss >> 20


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
