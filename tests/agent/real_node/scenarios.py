"""What the tests of a real node do inside their namespaces."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from moorage.cpus.cpulist import format_cpus, members, parse_cpus
from moorage.cpus.formats import NUMA_HINT
from moorage.lifetime import run as run_program
from moorage.objects.topology import NodeResourceTopology
from moorage.sandbox.control_plane import start_control_plane
from tests.agent.real_node import colocation
from tests.agent.real_node.inside import (
    KUBELET_ROOT,
    NODE_NAME,
    WORK,
    add_static,
    allowed_cpus,
    cgroup_of,
    container,
    expect_cpus,
    log_of,
    pod,
    remove_static,
    start_agent,
    start_containerd,
    start_kubelet,
    wait_until,
)
from tests.support.machines import CPU, NODE, qos, write_files
from tests.support.sandbox import Cluster, eventually

ONLINE = parse_cpus(Path("/sys", CPU, "online").read_text())
ALL = format_cpus(ONLINE)
# All but one CPU are reserved, so that the answers are the same on any machine.
LAST = str(members(ONLINE)[-1])
REST = format_cpus(ONLINE & ~parse_cpus(LAST))
NATIVE = "--cpu-resource-plugin-policy=native"


def synchronized(times):
    wait_until(lambda: log_of("agent").count("synchronized") >= times, "the agent")


def kill(process):
    process.kill()
    process.wait()


def exclusive_cpus():
    containerd = start_containerd()
    start_kubelet(reservedSystemCPUs=REST)
    agent = start_agent(NATIVE)
    synchronized(1)
    add_static(pod("idle", [container("idle")]))
    expect_cpus(idle=ALL)

    print("a Guaranteed pod gets its own CPU, which its init container had, and no quota")
    add_static(pod("pinned", [container("pinned", 1)], [container("setup", 1, seconds=2)]))
    expect_cpus(setup=LAST, idle=REST)
    expect_cpus(pinned=LAST, idle=REST)
    cgroup = cgroup_of("pinned", "cpu")
    quotas = [cgroup / "cpu.cfs_quota_us", cgroup.parent / "cpu.cfs_quota_us"]
    wait_until(lambda: all(file.read_text() == "-1\n" for file in quotas), "no quota")

    print("drift is repaired")
    (cgroup_of("idle", "cpuset") / "cpuset.cpus").write_text(ALL)
    expect_cpus(idle=REST)

    print("after kill -9, a pod that started meanwhile is moved off the exclusive CPU")
    kill(agent)
    add_static(pod("late", [container("late")]))
    expect_cpus(pinned=LAST, idle=REST, late=ALL)
    agent = start_agent(NATIVE)
    expect_cpus(pinned=LAST, idle=REST, late=REST)

    print("the same with a damaged checkpoint, and after containerd restarts")
    kill(agent)
    (WORK / "state/moorage_cpu_state").write_text("{")
    start_agent(NATIVE)
    synchronized(3)
    expect_cpus(pinned=LAST, idle=REST, late=REST)
    kill(containerd)
    start_containerd()
    synchronized(4)
    expect_cpus(pinned=LAST, idle=REST, late=REST)

    print("the shared pool grows back")
    remove_static("pinned")
    expect_cpus(pinned=None, idle=ALL, late=ALL)


def repairs_while_pods_come_and_go():
    start_containerd()
    start_kubelet(reservedSystemCPUs=REST)
    start_agent(NATIVE, "--reconcile-period=20ms")
    synchronized(1)
    names = [f"idle{number}" for number in range(4)]
    add_static(pod("idle", [container(name) for name in names]))
    expect_cpus(**dict.fromkeys(names, ALL))
    files = [cgroup_of(name, "cpuset") / "cpuset.cpus" for name in names]

    def running_despite_drift(jobs):
        for file in files:
            file.write_text(LAST)
        return sum(bool(allowed_cpus(job)) for job in jobs)

    for wave in range(4):
        jobs = [f"job{wave}-{number}" for number in range(8)]
        for job in jobs:
            add_static(pod(job, [container(job)]))
        wait_until(lambda j=jobs: running_despite_drift(j) == len(j), f"{jobs} to start")
        for job in jobs:
            remove_static(job)
        wait_until(lambda j=jobs: running_despite_drift(j) == 0, f"{jobs} to end")
    expect_cpus(**dict.fromkeys(names, ALL))


def beside_static_kubelet():
    start_containerd()
    start_kubelet(cpuManagerPolicy="static", reservedSystemCPUs=REST)
    wait_until((KUBELET_ROOT / "cpu_manager_state").exists, "kubelet")
    (WORK / "kubelet.json").write_text('{"kind": "KubeletConfiguration"}')
    assert start_agent(NATIVE, "--reserved=1").wait(60) == 1
    assert "kubelet runs the static CPU policy" in log_of("agent")


async def _with_a_cluster(lifetime):
    plane = await start_control_plane(lifetime, use_path=False)
    cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
    await cluster.apply(Path("deploy/topology/definition.yaml").read_text())  # noqa: ASYNC240
    start_containerd()
    start_kubelet(f"--kubeconfig={cluster.kubeconfig}", reservedSystemCPUs=REST)
    joined = f"--kubeconfig={cluster.kubeconfig}", f"--node-name={NODE_NAME}"
    agent = start_agent(NATIVE, *joined)

    async def published_free(count):
        zones = (await cluster.client.get(NodeResourceTopology, NODE_NAME)).zones
        return sum(int(zone.resources[0].available) for zone in zones) == count

    await eventually(lambda: published_free(1))
    await cluster.run_moorage(kubeconfig=cluster.kubeconfig)
    ours = {"schedulerName": "moorage", "tolerations": [{"operator": "Exists"}]}

    print("the scheduler sends a job with a hint, and its CPU comes back when it completes")
    job = pod("job", [container("job", 1, seconds=3)], restartPolicy="Never", **ours)
    await cluster.apply(pod("idle", [container("idle")], **ours), job)
    expect_cpus(job=LAST, idle=REST)
    await eventually(lambda: published_free(0))
    assert NUMA_HINT in (await cluster.pods())["default/job"].annotations
    expect_cpus(job=None, idle=ALL)
    await eventually(lambda: published_free(1))

    print("the dynamic policy: a dedicated pod")
    kill(agent)
    start_agent("--reserved=0", *joined)
    await eventually(lambda: published_free(ONLINE.bit_count()))
    dedicated = qos("dedicated", binding=True)
    await cluster.apply(pod("db", [container("db", 1)], annotations=dedicated, **ours))
    own = wait_until(lambda: allowed_cpus("db"), "db")
    assert own.isdecimal()
    expect_cpus(db=own, idle=format_cpus(ONLINE & ~parse_cpus(own)))


def with_a_cluster():
    run_program(_with_a_cluster)


def reclaimed_beside_a_service():
    run_program(colocation.limits_and_yielding)


def service_latencies():
    run_program(colocation.latencies)


def record_kubelet():
    """Show kubelet the machine of `runs.json`, and write down what it gives each pod."""
    job = json.loads((WORK / "runs.json").read_text())
    start_containerd()
    _pretend_machine(job["sysfs"])
    for run in job["runs"]:
        _record_run(run)
    (WORK / "runs.json").write_text(json.dumps(job))


def _pretend_machine(files):
    root = write_files(WORK / "sys", files)
    cpuinfo, sharing = "", defaultdict(int)
    cpus = members(parse_cpus(files[f"{CPU}/online"]))
    for cpu in cpus:
        socket = files[f"{CPU}/cpu{cpu}/topology/physical_package_id"]
        core = files[f"{CPU}/cpu{cpu}/topology/core_id"]
        cpuinfo += (
            f"processor\t: {cpu}\ncpu MHz\t\t: 2000.0\nphysical id\t: {socket}core id\t\t: {core}\n"
        )
        sharing[files[f"{CPU}/cpu{cpu}/cache/index3/id"]] |= 1 << cpu
    for cpu in cpus:
        cache = root / f"{CPU}/cpu{cpu}/cache/index3"
        mask = sharing[(cache / "id").read_text()]
        words = (
            f"{mask >> shift & 0xFFFFFFFF:08x}" for shift in range(len(cpus) // 32 * 32, -1, -32)
        )
        details = {
            "level": "3",
            "size": "32768K",
            "type": "Unified",
            "shared_cpu_map": ",".join(words),
        }
        write_files(cache, details)
    for node in (root / NODE).glob("node*"):
        for cpu in members(parse_cpus((node / "cpulist").read_text())):
            (node / f"cpu{cpu}").symlink_to(f"../../cpu/cpu{cpu}")
    (WORK / "cpuinfo").write_text(cpuinfo)
    covers = {
        root / CPU: f"/sys/{CPU}",
        root / NODE: f"/sys/{NODE}",
        WORK / "cpuinfo": "/proc/cpuinfo",
    }
    for source, target in covers.items():
        subprocess.run(["mount", "--bind", source, target], check=True)


def _record_run(run):
    state_file = KUBELET_ROOT / "cpu_manager_state"
    state_file.unlink(missing_ok=True)
    (WORK / "kubelet.log").write_text("")
    kubelet = start_kubelet(
        "--v=2",
        cpuManagerPolicy="static",
        cpuManagerPolicyOptions=dict.fromkeys(run["options"], "true"),
        topologyManagerPolicy=run["align"],
        topologyManagerScope=run["scope"],
        featureGates={"CPUManagerPolicyAlphaOptions": True},
        kubeReserved={"cpu": str(run["reserved"])},
        cgroupsPerQOS=False,
        enforceNodeAllocatable=[],
    )
    wait_until(lambda: "Starting kubelet main sync loop" in log_of("kubelet"), "kubelet")
    run["answers"] = []
    for number, counts in enumerate(run["pods"]):
        names = [f"p{number}-c{index}" for index in range(len(counts))]
        containers = [container(*each, image="absent") for each in zip(names, counts, strict=True)]
        # A static pod's UID is a hash of its manifest, and must differ from earlier runs'.
        add_static(pod(f"p{number}", containers, annotations={"kubelet": str(kubelet.pid)}))
        run["answers"].append(wait_until(lambda n=names: _answer(state_file, n), names))
    kill(kubelet)
    for number in range(len(run["pods"])):
        remove_static(f"p{number}")


def _answer(state_file, names):
    """Each container's CPUs, or the reason for refusing the pod."""
    for line in log_of("kubelet").splitlines():
        if "Pod admission denied" in line and f"default/{names[0].partition('-')[0]}-" in line:
            return line.partition(' reason="')[2].partition('"')[0]
    entries = json.loads(state_file.read_text()).get("entries", {}) if state_file.exists() else {}
    given = {name: cpus for each in entries.values() for name, cpus in each.items()}
    return [given[name] for name in names] if set(names) <= set(given) else None


if __name__ == "__main__":
    assert os.getppid() == 1, "run this through outside.py, in namespaces of its own"
    globals()[sys.argv[1]]()
