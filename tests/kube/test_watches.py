"""Several informers feeding one consumer, as at the scheduler's start."""

import asyncio

import pytest

from moorage.kube import client as client_module
from moorage.live.faults import Faults
from moorage.live.watches import Watches
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from tests.support.faults import hold, refuse
from tests.support.sandbox import eventually, node, pod


async def watches_of(cluster, proxy):
    changes = []

    def note(sign):
        return lambda obj: changes.append(f"{sign}{obj.name}")

    return Watches(cluster.lifetime, await proxy.client(), note("+"), note("-"), Faults()), changes


async def test_pods_passed_on_early_are_corrected_if_the_list_begins_again(
    cluster, proxy, monkeypatch
):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 4)
    await cluster.apply(pod("a-pending"), *(pod(name, nodeName="n") for name in "bcde"))
    watches, changes = await watches_of(cluster, proxy)

    async def expire_token(call):
        await eventually(lambda: changes == ["+b", "+c", "+d"])
        await cluster.delete_pod("default/b")
        await cluster.delete_pod("default/c")
        await cluster.apply(pod("c", nodeName="other"))
        return await refuse(410)(call)

    proxy.inject(r"continue=", expire_token, times=1)
    await watches.add([Pod], bound_early=True)

    assert changes == ["+b", "+c", "+d", "+e", "-b", "-c", "+d", "+c", "+a-pending"]


async def test_a_kind_whose_list_was_given_up_can_be_added_again(cluster, proxy):
    await cluster.apply(node("n"), pod("p"))
    watches, changes = await watches_of(cluster, proxy)
    proxy.inject(r"GET /api/v1/pods\?limit", hold(asyncio.Event()), times=1)
    adding = asyncio.create_task(watches.add([Node, Pod]))
    await eventually(lambda: changes and proxy.seen(r"/pods\?limit"))
    adding.cancel()
    with pytest.raises(asyncio.CancelledError):
        await adding

    await watches.add([Node, Pod])
    await cluster.apply(node("m"))

    await eventually(lambda: changes == ["+n", "+p", "+m"])
