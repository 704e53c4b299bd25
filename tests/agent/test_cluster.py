"""Agents with a real API server, and with the scheduler."""

import random

from moorage.agent.publishing import PRESSURE_TAINT
from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.request import RECLAIMED_MILLICPU
from moorage.objects.node import Node
from moorage.objects.topology import NodeResourceTopology
from tests.agent.joining import DEPLOY, evicted, run
from tests.support.machines import qos, sysfs, write_files
from tests.support.sandbox import eventually, pod


async def define_topology(cluster):
    await cluster.apply((DEPLOY / "topology/definition.yaml").read_text())
    await eventually(
        lambda: cluster.get("/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies")
    )


def guaranteed(name, cpus, **fields):
    return pod(name, str(cpus), resources={"cpu": str(cpus), "memory": "1Gi"}, **fields)


async def test_every_change_is_published_once_the_kind_exists(cluster, join, caplog):
    async def available():
        topology = await cluster.client.get(NodeResourceTopology, "n")
        assert topology.metadata.owner_references[0].kind == "Node"
        return [zone.resources[0].available for zone in topology.zones]

    async def becomes(expected):
        return await available() == expected

    machine = await join("n")
    await eventually(lambda: "CustomResourceDefinition is not installed" in caplog.text)
    await run(cluster, machine, guaranteed("db", 4, nodeName="n"), 4)
    await define_topology(cluster)
    await eventually(lambda: becomes(["2", "8"]))
    await cluster.delete_pod("default/db")
    await machine.runtime.remove_pod("db")
    await eventually(lambda: becomes(["6", "8"]))


async def test_200_pods_at_once_are_all_accepted(cluster, join):
    await define_topology(cluster)
    files, rng = sysfs(2, 4, 48), random.Random(5)
    settings = {"files": files, "cpus": "94", "reconcile_period": "10s"}
    policies = 6 * ["single-numa-node", "restricted"]
    machines = {
        f"n{number}": await join(f"n{number}", topology_policy=policy, **settings)
        for number, policy in enumerate(policies)
    }
    # Empty and large, so every other plugin prefers it, but no zone of it has room for nine.
    small_zones = {"files": sysfs(2, 16, 64), "cpus": "126", "topology_policy": "single-numa-node"}
    machines["small-zones"] = await join("small-zones", **settings | small_zones)

    async def all_published():
        return len(await cluster.client.list(NodeResourceTopology)) == len(machines)

    await eventually(all_published)
    # 1,080 of 1,254 CPUs. Where a 24-CPU zone has two of the largest, a third does not fit. The
    # largest are placed first, or small pods could leave no zone for the last of them.
    sizes = 80 * [9] + 40 * [5] + 80 * [2]
    await cluster.apply_many(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": size}
        | {"metadata": {"name": f"size-{size}"}}
        for size in set(sizes)
    )
    await cluster.apply_many(
        guaranteed(f"p{n}", size, priorityClassName=f"size-{size}") for n, size in enumerate(sizes)
    )
    await cluster.run_moorage()
    await cluster.wait_bound(*(f"default/p{n}" for n in range(len(sizes))))
    bound = sorted((await cluster.pods()).items())
    for _, each in rng.sample(bound, len(bound)):  # as images take their time
        runtime, cpus = machines[each.spec.node_name].runtime, each.requests["cpu"] // 1000
        await runtime.run(f"{each.name}/main", cpus, uid=each.uid, annotations=each.annotations)
    given = [[parse_cpus(each) for each in m.runtime.cpus().values()] for m in machines.values()]
    assert sum(sum(cpusets).bit_count() for cpusets in given) == sum(sizes)


async def test_a_pod_that_vanishes_is_released_after_ten_checks(cluster, join, loops):
    machine = await join("n")
    uid = await run(cluster, machine, guaranteed("db", 4, nodeName="n"), 4)
    # In this order, since a pod seen terminating with no container is released at once.
    await cluster.delete_pod("default/db")
    await eventually(lambda: not machine.agent.pods.by_uid)
    await machine.runtime.exit("db/main")
    await eventually(lambda: not machine.agent._containers.live)
    for _ in range(10):
        assert machine.agent.allocator.state.held_by(uid)
        await loops["residue"]()
    assert not machine.agent.allocator.state.exclusive


async def test_an_overloaded_pool_taints_the_node_and_loses_its_heaviest_pod(cluster, join, loops):
    async def sample(times):
        for _ in range(times):
            await loops["load meter"]()
            await loops["load"]()

    async def pressure(status):
        found = await cluster.client.get_manifest(Node, "n")
        conditions = {each["type"]: each["status"] for each in found["status"]["conditions"]}
        tainted = PRESSURE_TAINT in found["spec"].get("taints", [])
        return (conditions.get("CPUPressure"), conditions["Ready"], tainted) == (
            str(status),
            "True",
            status,
        )

    flags = {"enable_cpu_pressure_eviction": True, "eviction_load_enable": True}
    flags |= {"eviction_cpu_grace_period": 7}
    machine = await join("n", "dynamic", sysfs(1, 1, 1, 1), kubepods="/outer/kubepods", **flags)
    runtime = machine.runtime
    await run(cluster, machine, pod("calm", nodeName="n"), 0.1, qos="burstable")
    uid = await run(cluster, machine, pod("busy", nodeName="n"), 0.1, qos="burstable")
    write_files(runtime.flags["procfs"], {"1/stat": "1 (spin) R"})
    write_files(runtime.cgroup("cpu", f"outer/kubepods/burstable/pod{uid}"), {"tasks": 300 * "1\n"})
    await sample(7)
    assert await evicted(cluster) == {}
    await sample(1)
    assert await evicted(cluster) == {"busy": 7}
    await eventually(lambda: pressure(True))
    await sample(3)
    await eventually(lambda: pressure(False))


async def test_a_suppressed_reclaimed_pod_is_evicted(cluster, join, loops):
    flags = {"enable_cpu_pressure_eviction": True, "eviction_suppression_enable": True}
    machine = await join("n", "dynamic", sysfs(1, 1, 2), **flags)
    for name, tolerance in (("hardy", "4"), ("frail", "1.5")):
        annotations = qos("reclaimed", suppression_tolerance_rate=tolerance)
        resources = {RECLAIMED_MILLICPU: "4000"}
        await run(
            cluster,
            machine,
            pod(name, "0", resources=resources, annotations=annotations, nodeName="n"),
        )
    for seconds, expected in ((0, []), (300, []), (1, ["frail"])):
        machine.now += seconds
        await loops["suppression"]()
        assert list(await evicted(cluster)) == expected
