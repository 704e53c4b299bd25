"""`moorage cpus`, and the start of `moorage agent`."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from aiohttp.test_utils import make_mocked_request
from aiohttp.web import HTTPForbidden

from moorage.agent.flags import DynamicFlags, Flags, GeneralFlags
from moorage.agent.settings import build_settings
from moorage.cli import main
from moorage.cpus.cpulist import format_cpus
from moorage.cpus.policy import Alignment
from moorage.cpus.state import State
from tests.support.machines import CPU, qos, sysfs, write_files
from tests.support.sandbox import eventually

KUBELET = "kind: KubeletConfiguration\n"
NATIVE = "--cpu-resource-plugin-policy=native"


@pytest.fixture
def cpus(tmp_path, capsys):
    def run(*args, files=None):
        with pytest.raises(SystemExit) as stop:
            main(["cpus", "--sysfs", str(write_files(tmp_path, files or sysfs())), *args])
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_preview_as_json(cpus):
    code, out, _ = cpus("--reserved", "2", "--option", "full-pcpus-only", "4", "3", "-o", "json")
    pods = [
        {"cpuset": "1-2,9-10", "rejected": None},
        {"cpuset": None, "rejected": "SMTAlignmentError"},
    ]
    assert (code, json.loads(out)) == (
        0,
        {"reserved": "0,8", "pods": pods, "shared": "0,3-8,11-15"},
    )


def test_the_preview_as_a_picture(cpus):
    _, out, _ = cpus("--reserved-cpus", "0", "--topology-policy", "restricted", "3", "5", "8")
    assert [line.split() for line in out.splitlines()[:8]] == [
        *(
            ["socket", "0"],
            ["NUMA", "node", "0"],
            ["0#", "1a", "2.", "3."],
            ["8a", "9a", "10.", "11."],
        ),
        *(
            ["socket", "1"],
            ["NUMA", "node", "1"],
            ["4b", "5b", "6b", "7."],
            ["12b", "13b", "14.", "15."],
        ),
    ]
    assert "TopologyAffinityError" in out


@pytest.mark.parametrize(
    ("args", "damage", "cause"),
    [
        (["--reserved", "0"], {}, "at least one reserved CPU"),
        (["--reserved-cpus", "99"], {}, "the online CPUs are 0-15"),
        (["--option", "fast"], {}, "no option 'fast'"),
        (["0"], {}, "COUNT"),
        (["pinned:2"], {}, "The kinds are dedicated, exclusive"),
        (["--policy", "dynamic", "--option", "full-pcpus-only"], {}, "for the native policy"),
        (["1"], {f"{CPU}/online": "0-16"}, "cpu16/topology/thread_siblings_list is missing"),
    ],
)
def test_the_preview_refuses(cpus, args, damage, cause):
    code, out, err = cpus(*args, files=sysfs() | damage)
    assert (code, out) == (2, "")
    assert cause in err


def test_the_preview_of_the_dynamic_policy(cpus):
    pods = ["shared:8", "exclusive:2", "3", "bound:1.5", "shared:1:api", "reclaimed:1"]
    _, out, _ = cpus("--policy", "dynamic", "--reserved", "2", *pods, "-o", "json")
    assert [each["cpuset"] or each["rejected"] for each in json.loads(out)["pods"]] == [
        *("3,6-7,10-12,14-15", "OutOfcpu", "1,8-9", "5,13", "2", "3")
    ]


async def test_the_map_of_a_running_agent(machine, cpus):
    runtime = (await machine.start("dynamic", reserved=2)).runtime
    await runtime.run("db/c", 2, annotations=qos("dedicated", binding=True))
    await runtime.run("web\x1b[31m/c", 3, qos="burstable")
    await runtime.run("job/c", annotations=qos("reclaimed"))
    server = ("--server", f"http://{machine.agent.address}")
    _, out, _ = await asyncio.to_thread(cpus, *server, "-o", "json")
    found = {f"{row['pod']}/c": row["cpuset"] for row in json.loads(out)["pods"]}
    assert found == {f"default/{key}": cpuset for key, cpuset in runtime.cpus().items()}
    lines = [
        " ".join(each.split()) for each in (await asyncio.to_thread(cpus, *server))[1].splitlines()
    ]
    assert {"0# 1a 2+ 3+", "a default/db 2 1,9 (memory on NUMA node 0)"} <= set(lines)
    assert "share default/web\\x1b[31m 3 2-3,5-8,10-15" in lines
    await machine.stop()
    code, _, err = await asyncio.to_thread(cpus, *server)
    assert (code, "cannot get an agent's map" in err) == (1, True)


async def test_the_map_is_not_served_to_other_hosts(machine):
    await machine.start()
    request = make_mocked_request("GET", "/cpus").clone(remote="10.0.0.7")
    with pytest.raises(HTTPForbidden):
        await machine.agent._serve_map(request)


def command(machine, *args):
    return [sys.executable, "-m", "moorage", "agent", *machine.runtime.arguments, *args]


@pytest.mark.parametrize(
    ("files", "args", "code", "cause"),
    [
        ({"config.yaml": KUBELET + "cpuManagerPolicy: static"}, [], 1, "static CPU policy"),
        ({"cpu_manager_state": '{"policyName": "static"}'}, [], 1, "static CPU policy"),
        ({"config.yaml": KUBELET + "kubeReserved: 3"}, [], 2, "kubeReserved"),
        ({}, [NATIVE], 2, "needs a reserved CPU"),
        ({}, [NATIVE, "--cpu-allocation-option=pakced"], 2, "pakced"),
        ({}, ["--eviction-load-sync-period=0s"], 2, "--eviction-load-sync-period: '0s' is not"),
        ({}, ["--enable-reclaim=true"], 2, "give --node-name"),
        ({}, ["--enable-cpu-burst"], 2, "Katalyst's --enable-cpu-burst is not supported"),
        (
            {},
            ["--numa-ids-annotation-key", "ids"],
            2,
            "--numa-ids-annotation-key is supported only",
        ),
    ],
)
def test_the_agent_refuses_to_start(machine, files, args, code, cause):
    write_files(machine.runtime.flags["kubelet_root_dir"], files)
    result = subprocess.run(command(machine, *args), capture_output=True, text=True, timeout=60)
    assert (result.returncode, cause in result.stderr) == (code, True), result.stderr
    assert not machine.runtime.flags["qrm_state_dir"].exists()


async def test_a_flag_of_the_other_policy_gets_a_warning(machine):
    args = command(machine, "--enable-full-physical-cpus-only=true", "--enable-cpu-idle=false")
    with subprocess.Popen(args, stderr=subprocess.PIPE, text=True) as agent:  # noqa: ASYNC220
        try:
            await eventually(lambda: machine.runtime.synchronizations)
        finally:
            agent.send_signal(signal.SIGTERM)
        warnings = [line for line in agent.stderr if "WARNING" in line]
    assert (agent.returncode, len(warnings)) == (0, 1)
    assert "--enable-full-physical-cpus-only: it is for the native policy" in warnings[0]


@pytest.mark.parametrize(
    ("config", "flags", "reserved"),
    [
        ("kubeReserved: {cpu: 1500m}\nsystemReserved: {cpu: 1}", {}, "0-1,8"),
        ("kubeReserved: {cpu: 4}\nreservedSystemCPUs: 7", {}, "7"),
        ("reservedSystemCPUs: 0", {}, "0"),
        ("reservedSystemCPUs: 2-3", {"reserved": 1}, "0"),
    ],
)
def test_what_flags_do_not_say_comes_from_kubelet(tmp_path, config, flags, reserved):
    config += "\ntopologyManagerPolicy: restricted\ntopologyManagerScope: pod"
    write_files(tmp_path, sysfs() | {"config.yaml": KUBELET + config})
    general = GeneralFlags("native", sysfs=tmp_path, kubelet_root_dir=tmp_path, **flags)
    policy = build_settings(Flags(general)).policy
    assert (format_cpus(policy.reserved), policy.alignment) == (
        reserved,
        Alignment("restricted", "pod"),
    )


async def test_katalysts_command_line_starts_the_agent(machine):
    args = """--cpu-resource-plugin-policy=dynamic --cpu-resource-plugin-reserved-list=0-1
        --cpu-resource-plugin-advisor=true --cpu-resource-plugin-advisor-interval=5s
        --enable-cpu-burst=false --enable-irq-tuner=false --cpu-numa-hint-prefer-policy=packing
        --load-pressure-eviction-skip-pools=reclaim,dedicated --use-kubelet-reserved-config=false
        --main-container-annotation-key kubernetes.io/main-container-name
        --eviction-reclaimed-resources-threshold=resource.katalyst.kubewharf.io/reclaimed_memory=5
        --eviction-dry-run-plugins=cpu-pressure-load-plugin --logtostderr=true -v=2"""
    with subprocess.Popen(command(machine, *args.split())) as agent:  # noqa: ASYNC220
        try:
            await eventually(lambda: machine.runtime.synchronizations)
            assert await machine.runtime.run("web/c") == "2-15"
        finally:
            agent.terminate()


@pytest.mark.parametrize(
    ("config", "flags", "reserved", "shared"),
    [
        ("", {}, "", "0-15"),
        ("reservedSystemCPUs: 2-3", {}, "2-3", "0-1,4-15"),
        ("kubeReserved: {cpu: 1100m}", {}, "0,8", "0-15"),
        ("reservedSystemCPUs: 2-3", {"cpu_resource_plugin_reserved": 1}, "0", "1-15"),
        (
            "",
            {"cpu_resource_plugin_reserved": 2, "enable_reserve_cpu_reversely": True},
            "11,15",
            "0-10,12-14",
        ),
    ],
)
def test_the_dynamic_policy_reserves_what_kubelet_does(tmp_path, config, flags, reserved, shared):
    write_files(tmp_path, sysfs() | {"config.yaml": config and KUBELET + config})
    general = GeneralFlags(sysfs=tmp_path, kubelet_root_dir=tmp_path)
    policy = build_settings(Flags(general, dynamic=DynamicFlags(**flags))).policy
    assert [format_cpus(policy.reserved), format_cpus(policy.shared(State()))] == [reserved, shared]


def test_beside_katalysts_kubelet_qrm_is_served_where_katalyst_serves_it(tmp_path):
    config = KUBELET + "featureGates: {QoSResourceManager: true}"
    write_files(tmp_path, sysfs() | {"config.yaml": config})
    settings = build_settings(Flags(GeneralFlags(sysfs=tmp_path, kubelet_root_dir=tmp_path)))
    assert settings.qrm_folders == [tmp_path / "plugins_registry"]


async def test_the_agent_stops_when_a_cpu_goes_offline(machine):
    args = command(machine, "--reconcile-period=50ms")
    with subprocess.Popen(args, stderr=subprocess.PIPE, text=True) as agent:  # noqa: ASYNC220
        try:
            await eventually(lambda: machine.runtime.synchronizations)
            write_files(machine.runtime.flags["sysfs"], {f"{CPU}/online": "0-14"})
            assert await eventually(agent.poll) == 1
        finally:
            agent.kill()
        assert "the online CPUs changed from 0-15 to 0-14" in agent.stderr.read()
