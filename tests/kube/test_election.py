import asyncio
import time

import pytest

from moorage.kube.lease import Election, Lease, NotLeader, Timing
from moorage.objects.errors import InputError
from tests.support.faults import lose_reply
from tests.support.sandbox import eventually


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def candidate(client, clock=time.monotonic, timing=None):
    return Election(client, "default", "lock", timing or Timing(), clock=clock)


async def spec(cluster):
    return (await cluster.client.get_manifest(Lease, "lock", "default"))["spec"]


async def test_the_leader_stops_before_another_may_start(cluster):
    clock = Clock()
    first, second = candidate(cluster.client, clock), candidate(cluster.client, clock)
    assert await first.try_acquire()
    assert not await second.try_acquire()

    clock.now = 10
    with pytest.raises(NotLeader):
        first.check()
    assert not await second.try_acquire()
    clock.now = 15

    assert await second.try_acquire()
    second.check()
    lease = await spec(cluster)
    assert (lease["holderIdentity"], lease["leaseTransitions"]) == (second.identity, 1)


async def test_a_wall_clock_jump_does_not_move_the_lease(cluster, monkeypatch):
    first, second = candidate(cluster.client), candidate(cluster.client)
    assert await first.try_acquire()
    tomorrow = time.time() + 86400

    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: tomorrow)
        assert not await second.try_acquire()
        first.check()


async def test_deleting_the_lease_does_not_make_two_leaders(cluster):
    clock = Clock()
    first, second = candidate(cluster.client, clock), candidate(cluster.client, clock)
    assert await first.try_acquire()
    assert not await second.try_acquire()

    await cluster.client.delete(Lease, "lock", "default")

    assert not await second.try_acquire()
    clock.now = 15
    assert await second.try_acquire()


async def test_a_released_lease_is_taken_without_waiting_for_the_next_look(cluster, proxy):
    slow = Timing(3000, 2000, 1000)
    first, second = (
        candidate(cluster.client, timing=slow),
        candidate(await proxy.client(), timing=slow),
    )
    await first.acquire(cluster.lifetime)
    cluster.lifetime.spawn("standby", second.acquire(cluster.lifetime))
    await eventually(lambda: proxy.watching("leases"))

    await first.release()

    await eventually(lambda: second.leading)
    assert not first.leading


async def test_a_renewal_whose_reply_is_lost_keeps_the_lease(cluster, proxy):
    leader = candidate(await proxy.client(), timing=Timing(60, 40, 0.05))
    await leader.acquire(cluster.lifetime)
    proxy.inject("PUT", lose_reply, times=1)

    holding = cluster.lifetime.spawn("leader", leader.hold())

    await eventually(lambda: len(proxy.seen("PUT")) > 4)
    assert leader.leading and not leader.error and not holding.done()


async def test_a_leader_whose_lease_was_taken_stops_at_once(cluster):
    leader = candidate(cluster.client, timing=Timing(600, 400, 0.05))
    await leader.acquire(cluster.lifetime)

    await cluster.client.patch(Lease, "lock", "default", {"spec": {"holderIdentity": "other"}})

    with pytest.raises(NotLeader, match="other holds it now"):
        await asyncio.wait_for(leader.hold(), 60)
    await leader.release()
    assert (await spec(cluster))["holderIdentity"] == "other"


def test_timings_that_would_allow_two_leaders_are_refused():
    with pytest.raises(InputError, match="lease duration > renew deadline"):
        Timing(10, 10, 2)
