"""On a real API server, a condition, `explain` and `queue` give one cause as things change."""

import json

from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.web.asking import ask, read_explanation
from tests.support import manifests
from tests.support.sandbox import definition, eventually, node, pod


async def test_a_pod_that_lacked_room_is_told_that_the_room_is_now_reserved(cluster):
    await cluster.apply(definition(CoschedulingPodGroup, {"status": {}}))
    await cluster.apply(node("a", "4"), node("b", "4"), pod("old-a", "4"), pod("old-b", "4"))
    moorage = await cluster.run_moorage()
    await cluster.wait_bound("default/old-a", "default/old-b")
    for name, size in (("train", 2), ("wide", 3)):
        joins = {"scheduling.x-k8s.io/pod-group": name}
        members = (pod(f"{name}-{n}", "4", labels=joins) for n in range(size))
        await cluster.apply(manifests.gang(name, size)[0], *members)
    await cluster.wait_unscheduled("default/train-0", "It cannot evict: its priority of 0")
    await cluster.wait_unscheduled("default/wide-0", "It can never start on these nodes")
    await cluster.apply(pod("small", "1"))
    await cluster.wait_unscheduled("default/small", "2 Insufficient cpu")

    async def reserved():
        return any(job["reserved"] for job in await line())

    async def line():
        return json.loads((await moorage.get("/moorage/v1/queue"))[1])["jobs"]

    await eventually(reserved, what="the gang's reservation", pause=1)
    await cluster.delete_pod("default/old-a")
    said = "there is room for it, but that is reserved for gang default/train."
    await cluster.wait_unscheduled("default/small", said)
    fates = read_explanation(await ask(moorage.url, None, [], []), moorage.url).fates
    small, train, wide = (fates[f"default/{name}"].why for name in ("small", "train-0", "wide-0"))
    assert [why.cause.outlook for why in (small, train, wide)] == [
        "not_its_turn",
        "not_yet",
        "never",
    ]
    assert (small.cause.message, [each.job for each in small.holders]) == (said, ["default/train"])
    assert [each.job for each in train.holders] == ["default/old-b"]

    async def agrees():  # one forecast serves for a second or more
        return wide.cause.message in [job["reason"] for job in await line()]

    await eventually(agrees, pause=0.5)
