"""Edits of the queues' ConfigMap take effect while pods keep coming."""

import asyncio
import itertools

import yaml

from moorage.sandbox.nodes import RUN_SECONDS
from tests.support.sandbox import eventually, node, pod


def queues(capped_cpus):
    leaves = [{"name": "busy"}, {"name": "capped", "resources": {"max": {"vcore": capped_cpus}}}]
    root = {"name": "root", "submitacl": "*", "queues": leaves}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "yunikorn-configs"},
        "data": {
            "queues.yaml": yaml.safe_dump({"partitions": [{"name": "default", "queues": [root]}]})
        },
    }


def queued(name, queue, cpu, **more):
    labels = {"yunikorn.apache.org/queue": f"root.{queue}", "yunikorn.apache.org/app-id": name}
    return pod(name, cpu, labels=labels, **more)


async def test_quota_edits_take_effect_under_load(cluster):
    await cluster.apply(node(f"n{index}", cpu="64") for index in range(4))
    await cluster.apply(queues(2), (queued(f"capped-{i}", "capped", "1") for i in range(10)))
    await cluster.start_kubelet()
    await cluster.run_moorage()
    submitted = []

    async def load():
        for index in itertools.count():
            await cluster.apply(
                queued(f"busy-{index}", "busy", "10m", annotations={RUN_SECONDS: "0.2"})
            )
            submitted.append(f"default/busy-{index}")
            await asyncio.sleep(0.02)

    async def capped():
        return sorted(key for key in await cluster.placements() if "capped" in key)

    async def settles_at(count):
        async def reached():
            return len(await capped()) >= count

        await eventually(reached)
        # Ten more pods through the other queue give any excess the time to show.
        target = len(submitted) + 10
        await eventually(lambda: len(submitted) > target)
        await cluster.wait_bound(submitted[target])
        assert len(await capped()) == count

    async def edit(capped_cpus, outcome):
        """Each outcome's Events are counted, a repeat being a series on the first."""

        async def told():
            events = await cluster.events(outcome)
            return sum(event.get("series", {}).get("count", 1) for event in events)

        before = await told()
        await cluster.apply(queues(capped_cpus))

        async def told_again():
            return await told() > before

        await eventually(told_again, what=outcome)

    loading = cluster.lifetime.spawn("load", load())
    await settles_at(2)
    waiting = await cluster.wait_unscheduled("default/capped-9", "root.capped")
    assert waiting.reason != "Unschedulable"  # or autoscalers would add nodes for it
    await edit(6, "ConfigurationReloaded")
    await settles_at(6)
    await edit("plenty", "ConfigurationRefused")
    await settles_at(6)
    await edit(3, "ConfigurationReloaded")
    await settles_at(6)  # a lower quota evicts nobody
    for key in (await capped())[:4]:
        await cluster.delete_pod(key)
    await settles_at(3)
    loading.cancel()
    await cluster.wait_bound(*submitted)
