"""Lending to reclaimed pods, with a real API server. The tests move the clock and take readings."""

import json

import pytest

from moorage.agent.katalyst_node import CustomNodeResource
from moorage.agent.publishing import NodeReport, write_node
from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.qos import KOORDINATOR_CLASS
from moorage.cpus.request import BATCH_CPU, BATCH_MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU
from moorage.objects.node import Node
from tests.agent.joining import evicted, run
from tests.support.machines import NODE, qos, sysfs, write_files
from tests.support.sandbox import eventually, node, pod

GIB = 1 << 30


@pytest.fixture
async def lender(join, loops):
    """64 CPUs and 64Gi. It takes a reading, or evicts, only when the test says so."""

    async def start(**flags):
        machine = await join("n", "dynamic", sysfs(2, 2, 32), enable_reclaim=True, **flags)
        await eventually(lambda: machine.agent.pods.current)
        await machine.agent.measure_usage()
        return machine

    return start


async def pass_time(machine, seconds, **pods):
    """Each pod uses these CPUs, and as many gibibytes."""
    for _ in range(seconds // 20):
        machine.now += 20
        for name, amount in pods.items():
            machine.runtime.use(name, 20 * amount, amount)
        await machine.agent.measure_usage()


def service(name, cpus, gib, **fields):
    return pod(name, str(cpus), resources={"memory": f"{gib}Gi"}, nodeName="n", **fields)


def batch(name, cpus, gib, **fields):
    amounts = {RECLAIMED_MILLICPU: str(1000 * cpus), RECLAIMED_MEMORY: f"{gib}Gi"}
    return pod(name, "0", resources=amounts, annotations=qos("reclaimed"), nodeName="n", **fields)


async def offers(cluster, cpus, gib, names=(RECLAIMED_MILLICPU, RECLAIMED_MEMORY)):
    async def as_expected():
        amounts = (await cluster.client.get(Node, "n")).allocatable
        assert (amounts.get(names[0]), amounts.get(names[1], 0) // GIB) == (1000 * cpus, gib)
        return True

    await eventually(as_expected, timeout=20)


async def has_cpus(machine, key, count):
    await eventually(lambda: parse_cpus(machine.runtime.cpus()[key]).bit_count() == count)


@pytest.mark.parametrize(("version", "kubepods"), [(1, "/kubepods"), (2, "/outer/kubepods")])
async def test_the_offer_follows_what_services_use(cluster, lender, version, kubepods):
    machine = await lender(cgroup_version=version, kubepods=kubepods)
    await offers(cluster, 63, 60)
    await run(cluster, machine, batch("job", 1, 1))
    await run(cluster, machine, service("web", 60, 50), 60, qos="burstable")
    # In the very answer that started the service.
    assert parse_cpus(machine.runtime.cpus()["job/main"]).bit_count() == 3
    await offers(cluster, 3, 10)

    await pass_time(machine, 400, web=10)
    await offers(cluster, 47, 49)
    await offers(cluster, 46, 48, (BATCH_CPU, BATCH_MEMORY))
    await has_cpus(machine, "job/main", 47)
    await pass_time(machine, 20, web=30)
    await has_cpus(machine, "job/main", 15)
    assert machine.runtime.cpus()["web/main"] == "0-63"
    assert 'moorage_agent_offered{resource="cpu"} 15000.0' in (await machine.page("/metrics"))[1]

    await machine.stop()
    await machine.start("dynamic", node_name="n", kubeconfig=cluster.kubeconfig)
    await offers(cluster, 0, 0)
    await offers(cluster, 0, 0, (BATCH_CPU, BATCH_MEMORY))


async def test_waiting_for_a_cpu_and_the_hosts_own_use_count(cluster, lender):
    machine = await lender(cgroup_version=2)
    await run(cluster, machine, service("web", 8, 0), 8, qos="burstable")
    meminfo = f"MemTotal:  {64 << 20} kB\nMemFree: 1 kB\nMemAvailable:  {44 << 20} kB\n"
    write_files(machine.runtime.flags["procfs"], {"meminfo": meminfo})
    for _ in range(10):
        machine.runtime.use("web", 20 * 2, stalled_seconds=20)
        machine.runtime.use("/kubepods", 20 * 2, gib=10)
        machine.runtime.use("/", 20 * 12)
        await pass_time(machine, 20)
    await offers(cluster, 44, 49)


async def test_without_readings_requests_decide_and_nobody_is_evicted(cluster, lender):
    machine = await lender()
    await run(cluster, machine, service("web", 60, 50), 60, qos="burstable")
    await pass_time(machine, 400, web=10)
    await run(cluster, machine, batch("job", 40, 40))
    for file in list(machine.runtime.folder.glob("cgroup/*/kubepods/burstable/*/*usage*")):
        file.unlink()
    for _ in range(10):
        await pass_time(machine, 20)
        await machine.agent.protect_services()
    await offers(cluster, 1, 9)
    assert await evicted(cluster) == {}
    assert 'moorage_agent_healthy{part="usage"} 0.0' in (await machine.page("/metrics"))[1]


async def test_reclaimed_containers_get_limits(cluster, lender):
    def limits(key):
        names = "cpu.shares", "cpu.cfs_quota_us", "memory.limit_in_bytes"
        return tuple(int(machine.runtime.read(key, name)) for name in names)

    machine = await lender()
    uid = await run(cluster, machine, batch("job", 2, 3))
    assert limits("job/main") == (2048, 200_000, 3 * GIB)
    assert (
        machine.runtime.cgroup("cpu", f"kubepods/besteffort/pod{uid}") / "cpu.shares"
    ).read_text() == "2048"
    koordinator = {"labels": {KOORDINATOR_CLASS: "BE"}, "nodeName": "n"}
    amounts = {BATCH_CPU: "500", BATCH_MEMORY: "1Gi"}
    await run(cluster, machine, pod("be", "0", resources=amounts, **koordinator))
    assert limits("be/main") == (512, 50_000, GIB)
    await run(cluster, machine, pod("modest", "0", **koordinator))
    assert limits("modest/main") == (2, -1, 121 * GIB // 2)

    (late,) = await cluster.apply(batch("late", 1, 1))
    uid = late["metadata"]["uid"]
    seen = await eventually(lambda: machine.agent.pods.by_uid.get(uid))
    machine.agent.pods.delete(seen)  # as if the watch were behind the runtime
    await machine.runtime.run("late/main", uid=uid)
    machine.agent.pods.apply(seen)
    await eventually(lambda: limits("late/main") == (1024, 100_000, GIB))
    await machine.runtime.run("next/main")
    assert machine.runtime.resources("late/main").memory.limit.value == GIB


async def test_a_late_service_gets_its_memory_back_one_pod_at_a_time(cluster, lender, monkeypatch):
    machine = await lender()
    for number in range(4):
        await run(cluster, machine, batch(f"job{number}", 1, 15, terminationGracePeriodSeconds=99))
    await machine.agent.protect_services()
    assert await evicted(cluster) == {}
    await run(cluster, machine, service("web", 8, 25), 8, qos="burstable")
    for count in (1, 2, 2):
        await machine.agent.protect_services()
        assert list((await evicted(cluster)).values()) == count * [60]
    (first, *_) = await eventually(lambda: cluster.events("Evicted"))
    assert "of memory, and the offer is 36352Mi" in first["note"]


async def test_a_service_that_comes_just_after_the_agent_starts_is_new(cluster, join):
    hourly = {"enable_reclaim": True, "cpu_resource_plugin_advisor_interval": "1h"}
    machine = await join("n", "dynamic", sysfs(2, 2, 32), **hourly)
    await run(cluster, machine, batch("job", 4, 40))
    (row,) = json.loads((await machine.page("/cpus"))[1])["pods"]
    assert (row["pool"], row["requestedMilli"]) == ("reclaim", 4000)
    await run(cluster, machine, service("web", 8, 30), 8, qos="burstable")
    await machine.agent.protect_services()
    assert list(await evicted(cluster)) == ["job"]


async def test_a_disruption_budget_holds_and_another_pod_goes(cluster, lender, caplog):
    machine = await lender()
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"kept": "yes"}}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": spec}
    await cluster.apply(budget | {"metadata": {"name": "kept", "namespace": "default"}})
    running = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    await run(cluster, machine, batch("kept", 1, 30, labels={"kept": "yes"}) | running)
    await run(cluster, machine, batch("other", 1, 40))
    await machine.agent.protect_services()
    assert "pod default/kept: not evicted" in caplog.text
    await machine.agent.protect_services()
    assert list(await evicted(cluster)) == ["other"]


@pytest.mark.parametrize(
    ("version", "files", "victim", "figures"),
    [
        (
            1,
            {"proc/meminfo": "MemTotal: 67108864 kB\nMemAvailable: 1024 kB"},
            "large",
            "the node has 1Mi",
        ),
        (1, {}, "there", "NUMA node 1 has 3Mi of 32768Mi"),
        (2, {}, "there", "NUMA node 1 has 3Mi of 32768Mi"),
    ],
)
async def test_when_memory_is_short_batch_goes(
    cluster, lender, caplog, version, files, victim, figures
):
    machine = await lender(cgroup_version=version)
    runtime = machine.runtime
    await run(cluster, machine, service("web", 1, 1), 1, qos="burstable")
    for name, gib, numa_node in (("web", 20, 1), ("large", 9, 0), ("there", 2, 1)):
        if name != "web":
            await run(cluster, machine, batch(name, 1, 10))
        runtime.use(name, gib=gib, node=numa_node)
    amounts = {"MemTotal": 32 << 20, "MemFree": 1024, "Inactive(file)": 2048}
    meminfo = "".join(f"Node 1 {key}:   {kib} kB\n" for key, kib in amounts.items())
    write_files(runtime.folder, files or {f"sys/{NODE}/node1/meminfo": meminfo})
    for _ in range(2):
        await machine.agent.protect_services()
    assert await evicted(cluster) == {victim: 1}
    assert f"pod default/{victim}: evicted: {figures}" in caplog.text


async def test_a_dry_run_evicts_nobody(cluster, lender):
    machine = await lender(eviction_dry_run_plugins=["*"])
    await run(cluster, machine, batch("job", 1, 99))
    await machine.agent.protect_services()
    (event,) = await eventually(lambda: cluster.events("WouldEvict"))
    assert (event["regarding"]["name"], await evicted(cluster)) == ("job", {})


async def test_koordinators_own_offer_is_left_alone(cluster, join):
    await cluster.apply(node("n", resources={BATCH_CPU: "7000", BATCH_MEMORY: "7Gi"}))
    machine = await join("n", "dynamic")
    await eventually(lambda: machine.agent.pods.current)
    await write_node(cluster.client, "n", NodeReport({}, []))
    await offers(cluster, 7, 7, (BATCH_CPU, BATCH_MEMORY))


async def test_katalysts_node_object_is_written_where_its_kind_exists(cluster, lender):
    group, version = CustomNodeResource.API_VERSION.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    names = {"kind": CustomNodeResource.KIND, "plural": CustomNodeResource.PLURAL}
    await cluster.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{CustomNodeResource.PLURAL}.{group}"},
            "spec": {"group": group, "scope": "Cluster", "names": names}
            | {"versions": [served | {"schema": schema}]},
        }
    )
    await eventually(lambda: cluster.get(f"/apis/{group}/{version}"))
    machine = await lender(topology_policy="single-numa-node")
    db = service("db", 2, 1, annotations=qos("dedicated", binding=True))
    uid = await run(cluster, machine, db, 2)

    async def written():
        status = (await cluster.client.get_manifest(CustomNodeResource, "n")).get("status")
        assert status and status["resources"]["allocatable"][RECLAIMED_MILLICPU] == "61000"
        return status

    status = await eventually(written)
    assert status["topologyPolicy"] == "SingleNUMANodeContainerLevel"
    assert status["topologyZone"][0]["children"][0]["allocations"] == [
        {"consumer": f"default/db/{uid}", "requests": {"cpu": "2", "memory": str(GIB)}}
    ]
