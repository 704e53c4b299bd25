"""The agent beside a stand-in runtime."""

import errno
import os
import struct
import subprocess
import sys
import threading

import pytest

from moorage.agent.checkpoint import FILE_NAME, Checkpoint
from moorage.agent.nri.messages import nri
from moorage.cpus.formats import NUMA_HINT, encode_hint
from moorage.cpus.qos import QOS_LEVEL
from tests.agent.runtime import Refused
from tests.support.machines import api_pod, qos, sysfs, write_files
from tests.support.sandbox import eventually


@pytest.mark.parametrize(("version", "older"), [(1, True), (2, False)])
async def test_the_shared_pool_shrinks_and_grows_and_drift_is_repaired(
    make_machine, version, older
):
    machine = await (await make_machine(cgroup_version=version, state_change=older)).start()
    runtime = machine.runtime
    assert await runtime.run("idle/c") == "0-15"
    assert await runtime.run("db/c", 4) == "1-2,9-10"
    # In the very answer that pinned db, before it started.
    assert runtime.cpus()["idle/c"] == "0,3-8,11-15"
    assert runtime.containers["db/c"].linux.resources.cpu.quota.value == -1
    assert not runtime.containers["idle/c"].linux.resources.cpu.HasField("quota")
    quota, lifted = ("cpu.max", "max") if version == 2 else ("cpu.cfs_quota_us", "-1")
    assert (runtime.cgroup("cpu", "kubepods/poddb") / quota).read_text() == lifted

    runtime.cpuset_file("idle/c").write_text("0-15")
    await machine.expect({"idle/c": "0,3-8,11-15", "db/c": "1-2,9-10"})
    _, metrics = await machine.page("/metrics")
    # A check between an answer and its being applied counts too.
    assert float(metrics.partition("\nmoorage_agent_drifts_total ")[2].split()[0]) >= 1
    assert 'moorage_agent_cpus{numa_node="0",use="exclusive"} 4.0' in metrics

    await runtime.remove_pod("db")
    await machine.expect({"idle/c": "0-15"})
    # The runtime hears of that in the next answer.
    assert runtime.resources("idle/c").cpu.cpus == "0,3-8,11-15"
    await runtime.run("next/c")
    assert runtime.resources("idle/c").cpu.cpus == "0-15"


async def test_kill_9_loses_nothing_and_what_started_meanwhile_is_repaired(machine):
    runtime = machine.runtime
    command = [sys.executable, "-m", "moorage", "agent", *runtime.arguments]
    command += ["--cpu-resource-plugin-policy=native", "--reserved=2"]
    with subprocess.Popen(command) as first:  # noqa: ASYNC220
        try:
            await eventually(lambda: runtime.synchronizations)
            await runtime.run("gone/c", 2)
            assert await runtime.run("db/c", 2) == "2,10"
        finally:
            first.kill()
    await eventually(lambda: runtime.writer is None)
    await runtime.remove_pod("gone")
    assert await runtime.run("late/c", 4) == await runtime.run("idle/c") == "0-15"
    await machine.start()
    assert runtime.cpus() == {"db/c": "2,10", "late/c": "1,3,9,11", "idle/c": "0,4-8,12-15"}


@pytest.mark.parametrize("damage", ["deleted", "truncated"])
async def test_without_a_checkpoint_running_containers_keep_their_cpus(machine, damage):
    runtime = (await machine.start()).runtime
    for name in ("a", "b", "c"):
        await runtime.run(f"{name}/c", 2)
    await runtime.remove_pod("a")
    await runtime.run("idle/c")
    before = runtime.cpus()
    await machine.stop()
    file = runtime.flags["qrm_state_dir"] / FILE_NAME
    file.unlink() if damage == "deleted" else file.write_bytes(file.read_bytes()[:50])
    await machine.start()
    assert runtime.cpus() == before


async def test_containers_found_on_the_same_cpus_are_separated(machine):
    runtime = machine.runtime
    for key in ("a/c", "b/c"):
        await runtime.run(key, 2)
        runtime.cpuset_file(key).write_text("5,13")
    await machine.start()
    assert runtime.cpus() == {"a/c": "1,9", "b/c": "2,10"}


async def test_pinned_containers_stay_pinned_through_a_change_of_policy(machine):
    runtime = (await machine.start()).runtime
    await runtime.run("db/c", 2)
    await machine.stop()
    await machine.start("dynamic")
    await runtime.run("web/c", 2)
    assert runtime.cpus() == {"db/c": "1,9", "web/c": "0,2-8,10-15"}


async def test_a_restarted_container_gets_the_same_cpus(machine):
    runtime = (await machine.start()).runtime
    first = await runtime.run("db/c", 2)
    await runtime.exit("db/c")
    assert await runtime.run("other/c", 2) != first
    assert await runtime.run("db/c", 2) == first


async def test_a_refusal_names_its_reason_and_takes_nothing(machine):
    runtime = (await machine.start(topology_policy="single-numa-node")).runtime
    with pytest.raises(Refused, match=r"TopologyAffinityError.*9 CPUs.*6, 8 free"):
        await runtime.run("big/c", 9)
    assert await runtime.run("idle/c") == "0-15"
    assert 'result="TopologyAffinityError"} 1.0' in (await machine.page("/metrics"))[1]


async def test_a_running_container_that_did_not_fit_gets_cpus_when_they_are_free(machine):
    runtime = machine.runtime
    await runtime.run("first/c", 12)
    await runtime.run("second/c", 4)
    await machine.start()
    assert runtime.cpus()["second/c"] == "0,3,8,11"
    await runtime.remove_pod("first")
    await machine.expect({"second/c": "1-2,9-10"})


@pytest.mark.parametrize("watched", [True, False])
async def test_an_init_containers_leftovers_go_back(machine, watched):
    runtime = (await machine.start()).runtime
    if watched:
        machine.agent.pods.apply(api_pod("p", ("app", 2), init=[("init", 14, "")]))
    await runtime.run("idle/c")
    assert await runtime.run("p/init", 14) == "1-7,9-15"
    await runtime.exit("p/init")
    assert await runtime.run("p/app", 2) == "1,9"
    assert runtime.cpus()["idle/c"] == "0,2-8,10-15"


async def test_leftovers_go_back_if_the_app_started_while_the_agent_was_away(machine):
    runtime = (await machine.start()).runtime
    machine.agent.pods.apply(api_pod("p", ("app", 2), init=[("init", 14, "")]))
    await runtime.run("p/init", 14)
    await machine.stop()
    await runtime.exit("p/init")
    await runtime.run("p/app", 2)
    await machine.start()
    assert await runtime.run("idle/c") == "0,2-8,10-15"


async def test_a_sidecars_restart_does_not_bring_back_a_later_init_container(machine):
    runtime = (await machine.start()).runtime
    init = [("proxy", 2, "Always"), ("init", 12, "")]
    machine.agent.pods.apply(api_pod("p", ("app", 2), init=init))
    for key, cpus in (("p/proxy", 2), ("p/init", 12)):
        await runtime.run(key, cpus)
    await runtime.exit("p/init")
    await runtime.run("p/app", 2)
    await runtime.run("other/c", 10)
    await runtime.exit("p/proxy")
    assert await runtime.run("p/proxy", 2) == "1,9"


async def test_a_known_pod_is_admitted_whole_and_its_sidecar_keeps_its_cpus(machine):
    runtime = (await machine.start(topology_policy="restricted", topology_scope="pod")).runtime
    machine.agent.pods.apply(api_pod("p", ("app", 6), init=[("proxy", 2, "Always")]))
    assert await runtime.run("p/proxy", 2) == "4,12"
    assert await runtime.run("other/c", 6) == "1-3,9-11"
    assert await runtime.run("p/app", 6) == "5-7,13-15"
    assert await runtime.run("p/debugger") == "0,8"


async def test_a_pod_keeps_its_cpus_between_sandboxes_and_loses_them_when_it_finishes(machine):
    runtime = (await machine.start()).runtime
    machine.agent.pods.apply(api_pod("job", ("c", 2)))
    await runtime.run("job/c", 2)
    await runtime.remove_pod("job")
    assert await runtime.run("idle/c") == "0,2-8,10-15"
    machine.agent.pods.apply(api_pod("job", ("c", 2), phase="Succeeded"))
    await machine.expect({"idle/c": "0-15"})


async def test_a_pod_whose_end_is_never_reported_is_released(machine):
    runtime = (await machine.start()).runtime
    await runtime.run("idle/c")
    await runtime.run("db/c", 2)
    await runtime.remove_pod("db", report=False)
    await machine.expect({"idle/c": "0-15"})


async def test_resizing_in_place(machine):
    runtime = (await machine.start()).runtime
    await runtime.run("idle/c")
    await runtime.run("db/c", 2)
    await runtime.resize("db/c", 4)
    await machine.expect({"db/c": "1-2,9-10", "idle/c": "0,3-8,11-15"})
    with pytest.raises(Refused, match="not enough CPUs"):
        await runtime.resize("db/c", 15)
    await machine.expect({"db/c": "1-2,9-10", "idle/c": "0,3-8,11-15"})


@pytest.mark.parametrize(
    ("hint", "cpus"),
    [
        (encode_hint({"c": {1: 2}}), "4,12"),
        (encode_hint({"c": {0: 1, 1: 1}}), "1,9"),
        (encode_hint({"c": {1: 8}}), "1,9"),
        (encode_hint({"c": {7: 2}}), "1,9"),
        ('{"version": 2}', "1,9"),
        ("[" * 5000, "1,9"),
    ],
    ids=["good", "against the policy", "too large", "no such node", "newer", "malformed"],
)
async def test_the_schedulers_hint_is_followed_only_if_sound(machine, hint, cpus):
    runtime = (await machine.start(topology_policy="restricted")).runtime
    assert await runtime.run("db/c", 2, annotations={NUMA_HINT: hint}) == cpus


async def test_debug_pods_are_left_alone(machine):
    runtime = (await machine.start(qrm_pod_debug_anno_keys=["a,debug"])).runtime
    await runtime.run("debug/c", 2, annotations={"debug": ""})
    await runtime.run("db/c", 2)
    assert runtime.cpus() == {"debug/c": "0-15", "db/c": "1,9"}


async def test_a_full_disk_refuses_exclusive_cpus_and_nothing_else(machine, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    runtime = (await machine.start()).runtime
    await runtime.run("db/c", 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(Refused, match="moorage_cpu_state: No space left on device"):
            await runtime.run("new/c", 2)
        assert await runtime.run("idle/c") == "0,2-8,10-15"
        status, text = await machine.page("/readyz")
        assert (status, "No space left" in text) == (500, True)
        await machine.stop()
        (runtime.flags["qrm_state_dir"] / FILE_NAME).unlink()
        await machine.start()
        assert runtime.cpus() == {"db/c": "1,9", "idle/c": "0,2-8,10-15"}
    assert await runtime.run("new/c", 2) == "2,10"
    assert await machine.page("/readyz") == (200, "ok")


async def test_a_stuck_disk_is_a_refusal_and_not_a_missed_deadline(machine, monkeypatch):
    runtime = (await machine.start()).runtime
    unstuck = threading.Event()
    monkeypatch.setattr(Checkpoint, "write", lambda self, data: unstuck.wait(60))
    try:
        with pytest.raises(Refused, match="the disk took more than"):
            await runtime.run("db/c", 2)
    finally:
        unstuck.set()


@pytest.mark.parametrize(
    ("junk", "cause"),
    [
        (struct.pack(">II", 1, 2**31), "claims 2147483648 bytes"),
        (struct.pack(">II", 9, 0), "connection 9"),
        (struct.pack(">IIIIBB", 1, 10, 0, 1, 7, 0), "type 7"),
    ],
)
async def test_a_malformed_frame_ends_one_connection_only(machine, caplog, junk, cause):
    runtime = (await machine.start()).runtime
    await runtime.run("db/c", 2)
    runtime.writer.write(junk)
    await eventually(lambda: runtime.synchronizations == 2)
    assert cause in caplog.text
    assert await runtime.run("other/c", 2) == "2,10"
    assert runtime.cpus()["db/c"] == "1,9"


@pytest.mark.parametrize(
    ("method", "payload", "status"),
    [
        ("UpdatePodSandbox", b"", "12 no method"),
        ("CreateContainer", b"\xff\xff", "3 malformed"),
        ("CreateContainer", b"", "3 the container or its pod is not named"),
    ],
)
async def test_a_bad_call_gets_an_error_status(machine, method, payload, status):
    runtime = (await machine.start()).runtime
    with pytest.raises(Refused, match=status):
        await runtime.call(method, payload)
    assert await runtime.run("db/c", 2) == "1,9"


async def test_a_frame_that_never_ends_has_a_deadline(machine, caplog, monkeypatch):
    runtime = (await machine.start()).runtime
    with monkeypatch.context() as patch:
        patch.setattr("moorage.agent.nri.connection.FRAME_SECONDS", 0.01)
        runtime.writer.write(struct.pack(">II", 1, 100) + b"part")
        await eventually(lambda: "a frame took more than" in caplog.text)
    await eventually(lambda: runtime.synchronizations >= 2)


async def test_a_list_that_never_ends_is_cut_off(machine, caplog):
    runtime = (await machine.start()).runtime
    pods = [nri.Pod(id=str(number), name="x" * 1000) for number in range(2000)]
    part = nri.SynchronizeRequest(pods=pods, more=True)
    with pytest.raises(ConnectionError):
        for _ in range(20):
            await runtime.call("Synchronize", part)
    await eventually(lambda: runtime.synchronizations == 2)
    assert "its list of containers is above 24 MiB" in caplog.text


def test_cpusets_are_where_the_runtime_looks_for_them():
    response = nri.CreateResponse()
    response.adjust.linux.resources.cpu.cpus = "1"
    response.update.add().linux.resources.cpu.cpus = "0"
    adjustment, update = "0a09 3207 1205 1203 3201 31", "1209 1207 0a05 1203 3201 30"
    assert response.SerializeToString() == bytes.fromhex(adjustment + update)


async def test_dynamic_levels(machine):
    await machine.start("dynamic", cpu_resource_plugin_reserved=2)
    runtime = machine.runtime
    assert await runtime.run("web/c", 2, qos="burstable") == "1-3,5-15"
    assert await runtime.run("db/c", 1, annotations=qos("dedicated", exclusive=True)) == "1-3,8-11"
    assert await runtime.run("db/helper", 0.5) == "1-3,8-11"
    await runtime.run("batch/c", annotations=qos("reclaimed"))
    with pytest.raises(Refused, match="qos_level is 'gold'"):
        await runtime.run("odd/c", annotations={QOS_LEVEL: "gold"})
    database = {"db/c": "1-3,8-11", "db/helper": "1-3,8-11"}
    assert runtime.cpus() == {"web/c": "5-7,12-15", "batch/c": "5-7,14-15", **database}

    before = runtime.cpus()
    await machine.stop()
    (runtime.flags["qrm_state_dir"] / FILE_NAME).unlink()
    await machine.start("dynamic", cpu_resource_plugin_reserved=2)
    assert runtime.cpus() == before


@pytest.mark.parametrize(
    ("version", "folder"),
    [(1, "kubepods/besteffort"), (2, "kubepods.slice/kubepods-besteffort.slice")],
)
async def test_cpu_idle_is_set(make_machine, version, folder):
    machine = await make_machine(sysfs(), cgroup_version=version)
    cgroup = write_files(machine.runtime.cgroup("cpu", folder), {"cpu.idle": "0\n"})
    await machine.start("dynamic", enable_syncing_cpu_idle=True, enable_cpu_idle=True)
    assert (cgroup / "cpu.idle").read_text() == "1"
    assert len(list(machine.runtime.folder.rglob("cpu.idle"))) == 1
