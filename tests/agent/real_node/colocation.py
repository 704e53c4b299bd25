"""A service and a batch job on one real node, for a test and for `bench/colocation.py`."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

from moorage.cpus.request import RECLAIMED_MEMORY, RECLAIMED_MILLICPU
from moorage.objects.node import Node
from moorage.sandbox.control_plane import start_control_plane
from tests.agent.real_node.inside import (
    NODE_NAME,
    WORK,
    allowed_cpus,
    cgroup_of,
    container,
    pod,
    process_of,
    start_agent,
    start_containerd,
    start_kubelet,
    wait_until,
)
from tests.support.machines import qos
from tests.support.sandbox import Cluster, eventually

CPUS = os.cpu_count()
BORROWED = {"limits": {RECLAIMED_MILLICPU: "900", RECLAIMED_MEMORY: "64Mi"}}
ON_NODE = {"nodeName": NODE_NAME, "tolerations": [{"operator": "Exists"}]}
_PYTHON = os.path.realpath(sys.executable)
ROUNDS, ROUND_SECONDS = 3, 8
# A request comes every 10 ms and takes 2 ms of CPU. Its latency counts from when it was due.
_SERVICE = """
import time
due = time.monotonic()
while True:
    due += 0.01
    time.sleep(max(0, due - time.monotonic()))
    end = time.thread_time() + 0.002
    while time.thread_time() < end:
        pass
    print(due, time.monotonic() - due, flush=True)
"""


def busy(name, resources, annotations=None):
    """Twice as many spinning processes as there are CPUs."""
    loops = 2 * CPUS * "(while :; do :; done) & "
    command = ["/bin/busybox", "sh", "-c", f"trap exit TERM; {loops}wait; : container={name}"]
    spinner = container(name, command=command, resources=resources)
    return pod(name, [spinner], annotations=annotations, **ON_NODE)


async def _start_node(lifetime):
    plane = await start_control_plane(lifetime, use_path=False)
    cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
    start_containerd()
    start_kubelet(f"--kubeconfig={cluster.kubeconfig}")
    await eventually(lambda: cluster.client.get(Node, NODE_NAME))
    return cluster


async def _start_lending(cluster, *flags):
    """However busy the machine is with other things, it offers one CPU."""
    joined = f"--kubeconfig={cluster.kubeconfig}", f"--node-name={NODE_NAME}"
    least = "--min-reclaimed-resource-for-report=cpu=1"
    agent = start_agent("--enable-reclaim", least, *joined, *flags)
    await eventually(lambda: _offer(cluster, RECLAIMED_MEMORY))
    return agent


async def _offer(cluster, resource):
    return (await cluster.client.get(Node, NODE_NAME)).allocatable.get(resource)


async def _run(cluster, manifest):
    """kubelet refuses reclaimed resources until it has seen them on its Node, so try again."""
    name = manifest["metadata"]["name"]

    async def running():
        found = (await cluster.pods()).get(f"default/{name}")
        if found is None:
            await cluster.apply(manifest)
        elif found.finished:
            await cluster.delete_pod(found.key)
        return found and found.status.phase == "Running"

    await eventually(running, pause=0.5)


async def _remove(cluster, name):
    await cluster.delete_pod(f"default/{name}", grace_seconds=1)
    wait_until(lambda: process_of(name) is None, f"{name} to end")


async def limits_and_yielding(lifetime):
    cluster = await _start_node(lifetime)
    agent = await _start_lending(cluster, "--cpu-resource-plugin-advisor-interval=500ms")

    print("a busy reclaimed container has its limits")
    await _run(cluster, busy("batch", BORROWED, qos("reclaimed")))
    cpu, memory = cgroup_of("batch", "cpu"), cgroup_of("batch", "memory")
    files = cpu / "cpu.shares", cpu / "cpu.cfs_quota_us", memory / "memory.limit_in_bytes"
    limits = [921, 90_000, 64 << 20]
    assert [int(file.read_text()) for file in files] == limits
    wait_until(lambda: (cpu.parent / "cpu.shares").read_text() == "921\n", "the pod's shares")

    print("limits that something else lowers are put back")
    agent.send_signal(signal.SIGSTOP)  # or it might repair one before the next is lowered
    for file, value in zip(files, (2, 50_000, 32 << 20), strict=True):
        file.write_text(str(value))
    for file in memory.glob("memory.memsw.limit_in_bytes"):
        file.write_text(str(32 << 20))
    agent.send_signal(signal.SIGCONT)
    wait_until(lambda: [int(file.read_text()) for file in files] == limits, "its limits")

    print("it yields to a busy service, which has every CPU")
    await _run(cluster, busy("web", {"requests": {"cpu": "500m"}}))
    assert allowed_cpus("web") == Path("/sys/devices/system/cpu/online").read_text().strip()  # noqa: ASYNC240
    counters = [cgroup_of(name, "cpuacct") / "cpuacct.usage" for name in ("batch", "web")]

    def used():
        return [int(file.read_text()) / 1e9 for file in counters]

    before = used()
    wait_until(lambda: used()[1] > before[1] + 5, "the service to use five seconds")
    batch, web = (now - then for now, then in zip(used(), before, strict=True))
    print(f"CPU seconds: the service {web:.2f}, batch {batch:.2f}", flush=True)
    # By its request, batch would get nearly as much as the service. It gets more than its weight
    # because the kernel does not always keep a thread of the service on batch's CPU.
    assert batch < web / 4
    await _remove(cluster, "web")

    print("a bound pod's memory is bound")
    await _run(
        cluster, pod("db", [container("db", "100m")], (), qos("shared", binding=True), **ON_NODE)
    )
    assert (cgroup_of("db", "cpuset") / "cpuset.mems").read_text().strip().isdecimal()

    print("batch is evicted when a service requests its memory")
    allocatable = (await cluster.client.get(Node, NODE_NAME)).allocatable["memory"]
    large = container("large", resources={"requests": {"memory": str(allocatable * 97 // 100)}})
    await _run(cluster, pod("large", [large], **ON_NODE))
    wait_until(lambda: process_of("batch") is None, "batch to be evicted")
    (event,) = await eventually(lambda: cluster.events("Evicted"))
    assert event["regarding"]["name"] == "batch"


async def latencies(lifetime):
    """Writes the service's latencies, and batch's CPUs, in settings that take turns."""
    cluster = await _start_node(lifetime)
    command = ["/bin/busybox", "chroot", "/host", _PYTHON, "-c", _SERVICE]
    mounts = [{"name": "host", "mountPath": "/host", "readOnly": True}]
    resources = {"requests": {"cpu": "500m"}}
    service = container("web", command=command, resources=resources, volumeMounts=mounts)
    volumes = [{"name": "host", "hostPath": {"path": "/"}}]
    await _run(cluster, pod("web", [service], volumes=volumes, **ON_NODE))
    (log,) = Path("/var/log/pods").glob("default_web_*/web/0.log")  # noqa: ASYNC240
    settings = {
        "alone": None,
        "beside batch that requests a CPU": ({"requests": {"cpu": "1"}}, None),
        "beside BestEffort batch": ({}, None),
        "beside batch under the agent": (BORROWED, qos("reclaimed")),
        "the same, with cpu.idle": (BORROWED, qos("reclaimed")),
    }
    results = {name: {"latencies": [], "batch_cpus": []} for name in settings}
    idle = Path("/sys/fs/cgroup/cpu/kubepods/besteffort/cpu.idle")
    for number, (name, batch) in enumerate(ROUNDS * list(settings.items())):
        extra = ["--enable-syncing-cpu-idle", "--enable-cpu-idle"] if "idle" in name else []
        agent = await _start_lending(cluster, *extra) if batch and batch[1] else None
        if batch:
            await _run(cluster, busy(f"batch{number}", *batch))
            counter = cgroup_of(f"batch{number}", "cpuacct") / "cpuacct.usage"
        await asyncio.sleep(1)
        start, used = time.monotonic(), int(counter.read_text()) if batch else 0
        await asyncio.sleep(ROUND_SECONDS)
        rows = (line.split()[-2:] for line in log.read_text().splitlines()[:-1])
        results[name]["latencies"] += [float(took) for due, took in rows if float(due) > start]
        if batch:
            results[name]["batch_cpus"].append(
                (int(counter.read_text()) - used) / 1e9 / ROUND_SECONDS
            )
            await _remove(cluster, f"batch{number}")
        if agent:
            agent.terminate()
            agent.wait()
            idle.write_text("0")  # noqa: ASYNC240
    (WORK / "latencies.json").write_text(json.dumps(results))
