"""The first release wrote the files in first_release/. Users have their like: never edit one."""

import contextlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from moorage.agent.checkpoint import FILE_NAME, SHARED_NAME, Checkpoint
from moorage.cpus.formats import CPU_STATE, decode_published, records_of
from moorage.objects.topology import NodeResourceTopology
from tests.support import builders
from tests.support.machines import dynamic, machine, native, qos, sysfs
from tests.support.world import World

FILES = Path(__file__).with_name("first_release")
POLICIES = {
    "every-field": dynamic(),
    "native": native(),
    "dynamic": dynamic(reserved=8),  # whatever is reserved by now
    "starved": dynamic(machine(2, 2, 32)),
}


def install(name, folder):
    folder.mkdir(exist_ok=True)
    return Path(shutil.copy(FILES / f"{name}-checkpoint.json", folder / SHARED_NAME))


def stored(document):
    """New containers no longer ramp up, so that timer is all that is dropped."""
    return [{k: v for k, v in each.items() if k != "rampUpUntil"} for each in document["entries"]]


def entries(state):
    return json.loads(msgspec.json.encode(records_of(state)))


@pytest.mark.parametrize("name", POLICIES)
def test_a_checkpoint_opens_whole_and_frees_katalysts_name(tmp_path, name):
    document = json.loads(install(name, tmp_path).read_text())
    with contextlib.closing(Checkpoint(tmp_path, POLICIES[name])) as checkpoint:
        assert entries(checkpoint.load()) == stored(document)
    assert [each.name for each in tmp_path.iterdir()] == [FILE_NAME]


@pytest.mark.parametrize(("name", "hint"), [("native", '{"1":4}'), ("dynamic", '{"1":4}')])
def test_published_state_opens_whole_and_the_scheduler_goes_by_it(name, hint):
    topology = msgspec.json.decode(
        (FILES / f"{name}-topology.json").read_text(), type=NodeResourceTopology
    )
    text = topology.annotations[CPU_STATE]
    assert entries(decode_published(text, {}).state) == stored(json.loads(text))
    amounts = {"cpu": 4, "memory": "1Gi"}
    spec = [{"name": "c", "resources": {"requests": amounts, "limits": amounts}}]
    pod = builders.pod("p", containers=spec, annotations=qos("dedicated", binding=True))
    world = World(builders.node("n", 14), topology, pod).run()
    assert hint in world.pods["p"].annotations["moorage.dev/numa-hint"]


async def start_over(machine, name, containers, **flags):
    runtime = machine.runtime
    for key, (cpus, annotations) in containers.items():
        await runtime.run(key, cpus, annotations=annotations)
    install(name, runtime.flags["qrm_state_dir"])
    await machine.start("dynamic", **flags)
    return runtime.cpus()


DYNAMIC = {
    "db/c": (2, qos("dedicated", exclusive=True)),
    "cache/c": (2, qos("dedicated", binding=True)),
    "spy/c": (0, qos("system")),
}


async def test_an_upgrade_keeps_dedicated_cpus_and_binds_their_memory(machine):
    cpus = await start_over(machine, "dynamic", DYNAMIC, cpu_resource_plugin_reserved=2)
    assert cpus == {"db/c": "1-3,8-11", "cache/c": "5,13", "spy/c": "6-7,12,14-15"}
    assert machine.runtime.resources("cache/c").cpu.mems == "1"


async def test_an_upgrade_moves_dedicated_pods_off_reserved_cpus(machine):
    cpus = await start_over(machine, "dynamic", DYNAMIC, reserved_cpus="0-1,5")
    assert (cpus["db/c"], cpus["cache/c"]) == ("2-3,8-11", "4,12")


async def test_an_upgrade_gives_a_starved_service_its_request(make_machine, caplog):
    machine, exclusive = await make_machine(sysfs(2, 2, 32)), qos("dedicated", exclusive=True)
    containers = {"web/c": (48, {}), "a/c": (2, exclusive), "b/c": (2, exclusive)}
    cpus = await start_over(machine, "starved", containers, cpu_resource_plugin_reserved=2)
    assert cpus == {"web/c": "2-15,18-32,34-48,50-63", "a/c": "1,33", "b/c": "17,49"}
    assert "pod default/b: container c has CPUs 17,49 for now: OutOfcpu" in caplog.text
    await machine.runtime.remove_pod("web")
    await machine.expect({"a/c": "1-15,32-47", "b/c": "17-31,48-63"})
