"""Gangs on a real API server: waiting on a full cluster, and a crash while one is evicted."""

import asyncio
import json
import signal

from moorage.jobs.model import GOES_WHOLE
from tests.support.faults import hold
from tests.support.live import assert_sound
from tests.support.sandbox import eventually, node, pod, priority_class


def gang(name, size, policy="", **spec):
    groups = [{"name": "workers", "minMember": size, "minResource": {"cpu": "1"}}]
    annotations = {
        "yunikorn.apache.org/task-group-name": "workers",
        "yunikorn.apache.org/task-groups": json.dumps(groups),
        "yunikorn.apache.org/schedulingPolicyParameters": policy,
    }
    labels = {"applicationId": name}
    return [
        pod(f"{name}-{n}", "1", labels=labels, annotations=annotations, **spec) for n in range(size)
    ]


def keys(name, size):
    return [f"default/{name}-{n}" for n in range(size)]


async def test_soft_and_hard_gangs_wait_for_room_past_their_timeouts(cluster):
    timeout = "placeholderTimeoutInSeconds=1 gangSchedulingStyle="
    await cluster.apply(node("n", cpu="8"), pod("busy", "6", nodeName="n"))
    await cluster.apply(gang("soft", 4, timeout + "Soft"), gang("hard", 4, timeout + "Hard"))
    moorage = await cluster.run_moorage("--leader-elect=false")
    waiting = keys("soft", 4) + keys("hard", 4)
    for key in waiting:
        await cluster.wait_unscheduled(key)

    await asyncio.sleep(2)  # nothing is to happen, so there is no condition to wait on

    pods = await cluster.pods()
    assert {(pods[key].spec.node_name, pods[key].status.phase) for key in waiting} == {
        ("", "Pending")
    }
    await cluster.delete_pod("default/busy")
    await cluster.wait_bound(*waiting)
    await assert_sound(cluster, moorage)


async def test_an_eviction_that_was_killed_half_way_is_finished(cluster, proxy):
    async def marked():
        return {key for key, each in (await cluster.pods()).items() if each.condition(GOES_WHOLE)}

    async def leaving():
        return {key for key, each in (await cluster.pods()).items() if each.terminating}

    async def is_so(found, expected):
        return await found() == set(expected)

    members, last_mark = keys("job", 4), asyncio.Event()
    await cluster.apply(node("n", cpu="4"), priority_class("urgent", 10), gang("job", 4))
    first = await cluster.run_moorage("--leader-elect=false", server=proxy.url)
    await cluster.wait_bound(*members)
    proxy.inject(r"PATCH .*/job-3/status", hold(last_mark))
    proxy.inject(r"DELETE .*/job-[23]", hold(asyncio.Event()))

    await cluster.apply(pod("urgent", "1", priorityClassName="urgent"))

    await eventually(lambda: is_so(marked, members[:3]))
    assert not proxy.seen("^DELETE ")
    last_mark.set()
    await eventually(lambda: is_so(leaving, members[:2]))
    assert await is_so(marked, members)

    await first.stop(signal.SIGKILL)
    for key in members[:2]:  # which leaves room enough, so only the marks can explain the rest
        await cluster.delete_pod(key)
    second = await cluster.run_moorage("--leader-elect=false")

    await eventually(lambda: is_so(leaving, members[2:]))
    await cluster.wait_bound("default/urgent")
    await assert_sound(cluster, second)
