"""What the agent does when it is told nothing."""

import json

import pytest
import yaml

from moorage.agent.devices import CHECKPOINT
from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.qos import AGGREGATED_REQUESTS, KOORDINATOR_CLASS, MAIN_CONTAINER
from tests.agent.joining import DEPLOY
from tests.agent.runtime import Refused
from tests.support.machines import api_pod, qos, sysfs, write_files
from tests.support.sandbox import eventually

BOUND, EXCLUSIVE = qos("dedicated", binding=True), qos("dedicated", exclusive=True)
GPU = "GPU-" + "12345678-1234-1234-1234-123456789abc"


async def test_exclusive_pods_are_refused_before_a_service_is_short(make_machine, caplog):
    runtime = (await (await make_machine(sysfs(2, 4, 32))).start("dynamic", reserved=2)).runtime
    await runtime.run("web/c", 40, qos="burstable")
    await runtime.run("a/c", 2, annotations=EXCLUSIVE)
    with pytest.raises(Refused, match="OutOfcpu"):
        await runtime.run("b/c", 2, annotations=EXCLUSIVE)
    assert parse_cpus(runtime.cpus()["web/c"]).bit_count() == 47
    figures = "it would leave the node with 32 shared CPUs for requests of 40"
    assert f"pod default/b: refused: OutOfcpu: {figures}" in caplog.text


async def test_services_that_started_while_the_agent_was_away_come_first(machine, caplog):
    await machine.runtime.run("db/c", 2, annotations=EXCLUSIVE)
    await machine.runtime.run("web/c", 12)
    await machine.start("dynamic")
    assert machine.runtime.cpus() == {"db/c": "0-15", "web/c": "0-15"}
    assert "pod default/db: container c runs on shared CPUs for now: OutOfcpu" in caplog.text
    await machine.runtime.remove_pod("web")
    await machine.expect({"db/c": "0-3,8-11"})
    mems = machine.runtime.cpuset_file("db/c").with_name("cpuset.mems")
    await eventually(lambda: mems.read_text() == "0")


@pytest.mark.parametrize(
    ("annotations", "watched", "first"),
    [
        ({}, True, "0-2,8-9"),
        ({}, False, "0"),
        ({MAIN_CONTAINER: "app"}, False, "0-15"),
        ({AGGREGATED_REQUESTS: '{"cpu": "4100m"}'}, False, "0-2,8-9"),
    ],
)
async def test_a_proxy_before_the_app_does_not_size_the_pod(machine, annotations, watched, first):
    runtime = (await machine.start("dynamic")).runtime
    if watched:
        machine.agent.pods.apply(api_pod("p", ("proxy", "100m"), ("app", 4)))
    assert await runtime.run("p/proxy", 0.1, annotations=BOUND | annotations) == first
    await runtime.run("p/app", 4)
    assert runtime.cpus() == {"p/proxy": "0-2,8-9", "p/app": "0-2,8-9"}


async def test_after_kubelets_static_policy(make_machine):
    machine = await make_machine(sysfs(isolated="7,15"))
    runtime = machine.runtime
    config = "kind: KubeletConfiguration\nreservedSystemCPUs: 0,8"
    write_files(runtime.flags["kubelet_root_dir"], {"config.yaml": config})
    for key, cpus, cpuset in (("pinned/c", 2, "3,11"), ("web/c", 0.5, "0-2,4-10,12-15")):
        await runtime.run(key, cpus)
        runtime.cpuset_file(key).write_text(cpuset)
    await machine.start("dynamic")
    await runtime.run("db/c", 2, annotations=BOUND)
    expected = {"pinned/c": "3,11", "db/c": "1,9", "web/c": "2,4-6,10,12-14"}
    assert runtime.cpus() == expected
    await runtime.exit("pinned/c")
    assert await runtime.run("pinned/c", 2) == "3,11"


async def test_system_cores_are_for_system_namespaces(machine):
    runtime = (await machine.start("dynamic")).runtime
    await runtime.run("db/c", 2, annotations=BOUND)
    assert await runtime.run("logs/c", annotations=qos("system"), namespace="kube-system") == "0-15"
    with pytest.raises(Refused, match="only for the system namespaces"):
        await runtime.run("spy/c", annotations=qos("system"))


async def test_koordinators_class_pins(machine):
    runtime = (await machine.start("dynamic")).runtime
    assert await runtime.run("db/c", 2, labels={KOORDINATOR_CLASS: "LSR"}) == "0,8"
    assert runtime.resources("db/c").cpu.mems == ""


async def test_a_bound_pods_memory_is_bound_and_stays_so(machine):
    runtime = (await machine.start("dynamic")).runtime
    for name in "ab":
        await runtime.run(f"{name}/c", 3, annotations=qos("shared", binding=True))
    assert runtime.cpus() == {"a/c": "0-3,8-11", "b/c": "4-7,12-15"}
    assert [runtime.resources(key).cpu.mems for key in ("a/c", "b/c")] == ["0", "1"]
    runtime.cpuset_file("b/c").with_name("cpuset.mems").write_text("0-1")
    await eventually(lambda: runtime.read("b/c", "cpuset.mems") == "1")


def allocated(by_node):
    entry = {"PodUID": "p", "ContainerName": "c", "DeviceIDs": by_node, "AllocResp": "CgA="}
    return {f"kubelet/{CHECKPOINT}": json.dumps({"Data": {"PodDeviceEntries": [entry]}})}


PCI = {"sys/bus/pci/devices/0000:b1:00.0/numa_node": "1\n"}
NVIDIA = {
    "proc/driver/nvidia/gpus/0000:b1:00.0/information": f"GPU UUID: \t {GPU}\nDevice Minor: \t 3\n"
}
RDMA = {"sys/dev/char/231:192/device/numa_node": "1\n"}
DEVICES = {
    "kubelet's checkpoint": (allocated({"1": ["gpu"]}), {}, True),
    "no NUMA node there": (allocated({"-1": ["gpu"]}), {}, False),
    "an older form": (allocated(["gpu"]) | RDMA, {"devices": [(231, 192)]}, True),
    "SR-IOV": (PCI, {"env": [b"PCIDEVICE_EXAMPLE_COM_VF=0000:b1:00.0"]}, True),
    "NVIDIA's variable": (PCI | NVIDIA, {"env": [f"NVIDIA_VISIBLE_DEVICES={GPU}".encode()]}, True),
    "all of its GPUs": (PCI | NVIDIA, {"env": [b"NVIDIA_VISIBLE_DEVICES=all"]}, False),
    "its device node": (PCI | NVIDIA, {"devices": [(195, 3)]}, True),
    "a privileged container": (RDMA, {"devices": [(231, 192), (1, 11)]}, False),
}


@pytest.mark.parametrize(("files", "shown", "near"), DEVICES.values(), ids=DEVICES)
async def test_cpus_go_beside_a_device(machine, files, shown, near):
    write_files(machine.runtime.folder, files)
    runtime = (await machine.start("dynamic")).runtime
    assert await runtime.run("p/c", 2, **shown) == ("4-7,12-15" if near else "0-15")


@pytest.mark.parametrize("policy", ["native", "dynamic"])
async def test_a_device_that_shows_only_after_the_init_container(machine, policy):
    write_files(machine.runtime.folder, RDMA)
    runtime = (await machine.start(policy, reserved=1)).runtime
    machine.agent.pods.apply(api_pod("p", ("app", 2), init=[("init", 1, "")]))
    await runtime.run("p/init", 1, annotations=BOUND)
    await runtime.exit("p/init")
    assert await runtime.run("p/app", 2, devices=[(231, 192)]) == "4,12"


def test_the_manifest_mounts_nothing_that_holds_secrets():
    *_, daemon_set = yaml.safe_load_all((DEPLOY / "agent/daemonset.yaml").read_text())
    paths = [each["hostPath"]["path"] for each in daemon_set["spec"]["template"]["spec"]["volumes"]]
    for private in ("/var/lib/kubelet/pods", "/var/lib/kubelet/pki", "/proc/1"):
        assert not [path for path in paths if private.startswith(path)]
