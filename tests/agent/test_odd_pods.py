"""One pod can fail only itself, whatever it says."""

import contextlib
import json
import random

import msgspec
import pytest

from moorage.agent.devices import CHECKPOINT
from moorage.agent.nri.messages import nri
from moorage.agent.publishing import topology_manifest
from moorage.cpus import qos as names
from moorage.cpus.cpulist import format_cpus, parse_cpus
from moorage.cpus.dynamic import DynamicPolicy
from moorage.cpus.formats import NUMA_HINT
from moorage.cpus.request import BORROWED
from moorage.kube.errors import KubeError
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from tests.agent.joining import run
from tests.agent.runtime import Refused
from tests.support.machines import qos, write_files
from tests.support.sandbox import eventually, pod

TEXTS = [
    *("", " ", "\0", "\n", "true", "True", "false", "null", "nan", "inf", "-1", "0", "1", "1.5"),
    *(
        "1e400",
        "9" * 30,
        "9" * 5000,
        "٣",
        "²",
        "😀",
        "\ud800",
        "%s",
        "{}",
        "[]",
        "[" * 5000,
        "../..",
    ),
    *("dedicated_cores", "reclaimed_cores", "system_cores", "LSR", "BE", "FullPCPUs", "share", "c"),
]
NUMBERS = [0, 1, 2, 3, 1024, 262144, 2**31, 2**63 - 1]
QUANTITIES = [0, 1, 2, "100m", "1Gi", "1e30", "1n", "-1", "", "nan", "²", 1e300, 2**70]
SETTINGS = {
    names.MEMORY_ENHANCEMENT: ["numa_binding", "numa_exclusive"],
    names.CPU_ENHANCEMENT: ["cpuset_pool", "suppression_tolerance_rate", "full_pcpus_pairing"],
    names.AGGREGATED_REQUESTS: ["cpu", "memory"],
    names.KOORDINATOR_CPUS: ["requiredCPUBindPolicy"],
    names.KOORDINATOR_NUMA: ["numaTopologyPolicy"],
}
SOUND = [{}, qos("dedicated", binding=True), qos("shared", binding=True), qos("reclaimed")]


def odd_annotations(rng):
    def value():
        return rng.choice([*TEXTS, *TEXTS, *NUMBERS, None, [], {}, float("nan")])

    key = rng.choice([*SETTINGS, names.QOS_LEVEL, names.MAIN_CONTAINER, NUMA_HINT, "other"])
    if key == NUMA_HINT:
        counts = {rng.choice(["0", "1", "-1", *TEXTS]): rng.choice([1, 2, value()])}
        text = json.dumps({"version": 1, "containers": {"c": rng.choice([counts, {}])}})
    else:
        text = json.dumps({rng.choice([*SETTINGS.get(key, []), rng.choice(TEXTS)]): value()})
    return rng.choice(SOUND) | {key: rng.choice([text, text, rng.choice(TEXTS)])}


def odd_pod(rng, name, annotations, labels):
    def resources():
        keys = rng.sample([*BORROWED, *BORROWED["cpu"], *BORROWED["memory"]], rng.randint(0, 3))
        amounts = {key: rng.choice(QUANTITIES[: rng.choice([5, 99])]) for key in keys}
        return dict.fromkeys(rng.sample(["requests", "limits"], rng.randint(0, 2)), amounts)

    spec = {
        "containers": [{"name": rng.choice(["c", "c", ""]), "resources": resources()}],
        "initContainers": [{"name": "i", "resources": resources()}][: rng.randint(0, 1)],
        "resources": rng.choice([None, None, resources()]),
        "priority": rng.choice([0, -(2**31), 2**31 - 1]),
        "terminationGracePeriodSeconds": rng.choice([-1, *NUMBERS]),
    }
    metadata = {"name": name, "uid": name, "annotations": annotations, "labels": labels}
    status = {"phase": rng.choice(["Running", *TEXTS]), "qosClass": rng.choice(["Guaranteed", ""])}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": status}, Pod)


def on_the_wire(texts):
    return {key: text.encode(errors="surrogatepass") for key, text in texts.items()}


async def create_odd(rng, machine, name):
    runtime, annotations = machine.runtime, odd_annotations(rng)
    labels = {names.KOORDINATOR_CLASS: rng.choice(TEXTS[-7:])} if rng.random() < 0.2 else {}
    if rng.random() < 0.6:
        machine.agent.pods.apply(odd_pod(rng, name, annotations, labels))
    await runtime.add_pod(name, annotations=on_the_wire(annotations), labels=on_the_wire(labels))
    sandbox = runtime.pods[name]
    container = nri.Container(id=f"{name}/c", pod_sandbox_id=sandbox.id, name="c", state=3)
    container.env.extend([b"\xff", b"PCIDEVICE_X=../../" + rng.randbytes(9)])
    linux, cpu = container.linux, container.linux.resources.cpu
    linux.cgroups_path = rng.choice(
        [f"/kubepods/{name}", "", "\0", "../..", "a.slice:", 5000 * "a"]
    )
    linux.devices.add(type="c", major=rng.choice(NUMBERS), minor=-rng.choice(NUMBERS))
    cpu.shares.value, cpu.period.value = rng.choice(NUMBERS), rng.choice(NUMBERS)
    cpu.quota.value = linux.resources.memory.limit.value = rng.choice([-1, *NUMBERS])
    cpu.cpus = rng.choice(["", "x", "1", "9999", "0-8191"])
    write_files(runtime.flags["kubelet_root_dir"], {CHECKPOINT: json.dumps(rng.choice(TEXTS))})
    with contextlib.suppress(Refused):
        await runtime.call(
            "CreateContainer", nri.ContainerRequest(pod=sandbox, container=container)
        )
    return container


@pytest.mark.parametrize(("policy", "seed"), [("native", 1), ("dynamic", 2), ("dynamic", 3)])
async def test_odd_text_and_numbers_fail_only_their_own_pod(join, caplog, policy, seed):
    flags = {"enable_reclaim": True} if policy == "dynamic" else {}
    machine, rng = await join("n", policy, **flags), random.Random(seed)
    runtime, agent = machine.runtime, machine.agent
    await eventually(lambda: agent.pods.current)
    await runtime.run("db/c", 2, annotations=qos("dedicated", binding=True))
    own = runtime.cpus()["db/c"]
    for round_ in range(8):
        odd = [await create_odd(rng, machine, f"p{round_}-{n}") for n in range(15)]
        # Those that were refused might have started all the same, while the agent was away.
        listed = [*runtime.containers.values(), *odd]
        await runtime.call(
            "Synchronize", nri.SynchronizeRequest(pods=runtime.pods.values(), containers=listed)
        )
        machine.now += 5
        await agent.measure_usage()
        await agent.protect_services()
        assert [(await machine.page(path))[0] for path in ("/cpus", "/metrics", "/readyz")] == 3 * [
            200
        ]
        msgspec.json.encode(topology_manifest("n", agent.allocator.policy, agent.allocator.state))
        for container in odd:
            name = container.id.removesuffix("/c")
            agent.pods.delete(agent.pods.by_uid.get(name, Pod()))
            await runtime.remove_pod(name)
    assert format_cpus(agent.allocator.state.held_by("db")) == own
    assert not parse_cpus(await runtime.run("last/c", 1)) & parse_cpus(own)
    assert runtime.synchronizations == 1
    unforeseen = [each.exc_info[1] for each in caplog.records if each.exc_info]
    assert [each for each in unforeseen if "quantity" not in str(each)] == []


async def test_an_unforeseen_error_is_logged_and_is_an_event_on_its_pod(
    cluster, join, caplog, monkeypatch
):
    def describe(policy, pod, qos):
        return 1 / 0 if pod.name.startswith("odd") else real(policy, pod, qos)

    real = DynamicPolicy._describe
    monkeypatch.setattr(DynamicPolicy, "_describe", describe)
    machine = await join("n", "dynamic")
    with pytest.raises(Refused, match="ZeroDivisionError"):
        await run(cluster, machine, pod("odd", nodeName="n"))
    (event,) = await eventually(lambda: cluster.events("AgentError"))
    assert (event["regarding"]["name"], "ZeroDivisionError" in event["note"]) == ("odd", True)
    assert "pod default/odd: the node agent cannot handle it" in caplog.text

    await machine.stop()
    await machine.runtime.run("odd-and-running/c")
    await machine.start("dynamic")
    assert await machine.runtime.run("db/c", 2, annotations=qos("dedicated", binding=True)) == "0,8"
    assert machine.runtime.cpus()["odd-and-running/c"] == "1-7,9-15"
    assert "pod default/odd-and-running: the node agent cannot handle it" in caplog.text


async def test_a_refusal_is_an_event_on_its_pod(cluster, join):
    machine = await join("n", "dynamic")
    with pytest.raises(Refused):
        await run(cluster, machine, pod("wide", "17", nodeName="n"), 17)
    (event,) = await eventually(lambda: cluster.events("OutOfcpu"))
    assert event["regarding"]["name"] == "wide"
    assert event["note"].endswith("16 shared CPUs for requests of 17")


@pytest.mark.parametrize("kind", [InputError, KubeError, ZeroDivisionError])
async def test_periodic_work_that_fails_is_tried_again(machine, monkeypatch, kind):
    calls = []

    async def fail(agent):
        calls.append(agent)
        raise kind("one pod is odd")

    monkeypatch.setattr("moorage.agent.program.Agent._check_supply", fail)
    await machine.start("dynamic")
    await eventually(lambda: len(calls) > 1, timeout=10)
    assert await machine.runtime.run("web/c", 1) == "0-15"
