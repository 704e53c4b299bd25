"""`moorage cpus`, and the start of `moorage agent`."""

import json
import signal
import subprocess
import sys

import pytest

from moorage.agent.flags import Flags, GeneralFlags, NativeFlags
from moorage.agent.settings import build_settings
from moorage.cli import main
from moorage.cpus.cpulist import format_cpus
from moorage.cpus.policy import Alignment
from tests.support.machines import CPU, sysfs, write_files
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
        (["1"], {f"{CPU}/online": "0-16"}, "cpu16/topology/thread_siblings_list is missing"),
    ],
)
def test_the_preview_refuses(cpus, args, damage, cause):
    code, out, err = cpus(*args, files=sysfs() | damage)
    assert (code, out) == (2, "")
    assert cause in err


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
        ({}, ["--eviction-load-sync-period=0s"], 2, "--eviction-load-sync-period: 0s is not"),
        ({}, ["--enable-reclaim=true"], 2, "give --node-name"),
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
    general = GeneralFlags("native", sysfs=tmp_path, kubelet_root_dir=tmp_path)
    policy = build_settings(Flags(general, NativeFlags(**flags))).policy
    assert (format_cpus(policy.reserved), policy.alignment) == (
        reserved,
        Alignment("restricted", "pod"),
    )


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
