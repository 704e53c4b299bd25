"""What a node lends, and which reclaimed pods go when it wants that back."""

import random

import msgspec
import pytest

from bench import reclaim as simulated
from moorage.cpus.batch import (
    Borrower,
    Limits,
    Memory,
    OfferRule,
    OfferSettings,
    limits_of,
    relieve_memory,
)
from moorage.cpus.reclaim import Lender, Readings, ReclaimSettings
from moorage.cpus.request import BATCH_CPU, BATCH_MEMORY, RECLAIMED_MEMORY, RECLAIMED_MILLICPU
from moorage.cpus.state import State
from moorage.objects.container import Container
from tests.support.machines import dynamic, machine, qos, request

GIB = 1 << 30


class Node:
    """64 CPUs and 64Gi, read every five seconds."""

    def __init__(self, **settings):
        self.policy = dynamic(machine(2, 2, 32), reserved=0)
        self.lender = Lender(self.policy, ReclaimSettings(**settings))
        self.state, self.memory, self.now = State(), {}, 0
        self.run(5)

    def add(self, uid, cpus, gib=0, **fields):
        self.state = self.policy.admit(self.state, request(uid, cpus, **fields))
        self.memory[uid] = gib * GIB
        return self

    def run(self, seconds, host=None, **used):
        """Each pod uses these CPUs, and as many gibibytes."""
        cpu = {uid: 1000 * cpus for uid, cpus in used.items()}
        readings = Readings(cpu, {uid: n * GIB for uid, n in used.items()}, host and 1000 * host)
        for _ in range(seconds // 5):
            self.now += 5
            self.lender.observe(self.state, self.memory, readings, self.now)
        return self

    def offer(self, **options):
        offer = self.lender.offer(self.state, self.memory, self.now, **options)
        return offer["cpu"] // 1000, round(offer["memory"] / GIB)


def test_a_new_service_counts_at_its_request_until_it_has_been_measured():
    node = Node().add("web", 60, 50)
    assert node.offer() == node.offer(known=True) == (3, 10)
    assert node.run(55, web=10).offer() == (1, 10)
    assert node.run(45, web=10).offer() == (47, 10)
    assert node.run(300, web=10).offer() == (47, 50)


def test_cpus_are_taken_back_at_once_and_given_again_slowly():
    node = Node().add("web", 60).run(600, web=10)
    assert node.run(5, web=30).offer()[0] == 15
    assert node.run(25, web=10).offer()[0] == 15
    assert 15 < node.run(300, web=10).offer()[0] < 47
    assert node.run(5, web=62).offer()[0] == 0


def test_stale_readings_shrink_the_offer_but_give_no_ground_for_eviction():
    node = Node().add("web", 60, 50).run(600, web=10)
    node.now += 25  # as when reading hangs
    assert (node.offer(), node.offer(known=True)) == ((1, 10), (47, 50))
    assert (node.run(60).offer(), node.offer(known=True)) == ((1, 10), (47, 50))


def test_nor_does_a_restart():
    node = Node().add("web", 60, 50)
    node.lender = Lender(node.policy, ReclaimSettings())
    assert node.offer(known=True) == (63, 60)
    assert (node.run(5, web=10).offer(), node.offer(known=True)) == ((1, 10), (47, 50))


def test_a_replaced_pod_is_not_counted_twice():
    node = Node().add("old", 30, 30).run(600, old=25)
    node.state, node.memory = State(), {}
    assert node.add("new", 30, 30).offer(known=True) == (33, 30)


def test_what_the_host_uses_is_not_lent():
    assert Node().run(100, host=10).offer()[0] == 51


def test_a_busy_pool_lends_nothing_though_another_idles():
    node = Node().add("hot", 30, annotations=qos("shared", cpuset_pool="hot")).add("idle", 30)
    lent = node.run(600, hot=30, idle=1).lender.cpus(node.state, node.now)
    assert (lent.bit_count(), lent & node.policy.pools(node.state)["hot"]) == (26, 0)


def test_dedicated_cores_are_never_lent():
    node = Node().add("db", 7, annotations=qos("dedicated", binding=True)).run(600, db=0)
    lent = node.lender.cpus(node.state, node.now)
    assert (lent.bit_count(), lent & sum(node.policy.topology.cores_in(node.state.exclusive))) == (
        56,
        0,
    )


@pytest.mark.parametrize(
    ("settings", "offer"),
    [
        ({"held_from_allocation": {"cpu": 4000, "memory": 5 * GIB}}, (44, 48)),
        ({"held_from_report": {"cpu": 7000}}, (40, 50)),
        ({"least_reported": {"cpu": 99000}}, (64, 50)),
        ({"pools_not_lending": ["share"]}, (0, 50)),
    ],
)
def test_katalysts_settings(settings, offer):
    assert Node(**settings).add("web", 60, 50).run(600, web=10).offer() == offer


@pytest.mark.parametrize(
    ("resources", "limits"),
    [
        ({"limits": {RECLAIMED_MILLICPU: "10k", RECLAIMED_MEMORY: "1Gi"}}, (10240, 10**6, GIB)),
        ({"requests": {BATCH_CPU: 500, BATCH_MEMORY: "1Gi"}}, (512, 0, GIB)),
        ({"limits": {BATCH_CPU: 1, BATCH_MEMORY: 1}}, (2, 1000, 6 << 20)),
        ({"limits": {BATCH_CPU: 500, BATCH_MEMORY: 9, "cpu": 1, "memory": 1}}, (512, 0, 0)),
        ({"limits": {"cpu": 1}}, (0, 0, 0)),
    ],
)
def test_limits(resources, limits):
    assert limits_of(msgspec.convert({"resources": resources}, Container)) == Limits(*limits)


def borrower(uid, gib=0, cpus=0, **fields):
    return Borrower(uid, {"cpu": 1000 * cpus, "memory": gib * GIB}, **fields)


@pytest.mark.parametrize(
    ("pods", "first"),
    [
        ([borrower("a", 4), borrower("b", 6)], None),
        ([borrower("a", 2), borrower("b", 3), borrower("c", 8)], "b"),
        ([borrower("a", 6, priority=1), borrower("b", 7)], "b"),
        ([borrower("a", 6), borrower("b", 6, created=9)], "b"),
        ([borrower("a", 1), borrower("b", 12, priority=1)], "b"),
        ([borrower("a", 6), borrower("b", 6, leaving=True)], None),
        ([borrower("a", 11, evictable=False), borrower("b", cpus=1)], None),
    ],
    ids=["fits", "just enough", "priority", "newest", "not needless", "leaving", "no gain"],
)
def test_who_goes_when_the_offer_falls(pods, first):
    eviction = OfferRule(OfferSettings()).judge(pods, {"cpu": 1000, "memory": 10 * GIB}, 0)
    assert (eviction and eviction.candidates[0]) == first


def test_too_little_cpu_is_waited_out_for_two_minutes():
    rule, pods = OfferRule(OfferSettings()), [borrower("a", cpus=4)]
    offers = {0: 3, 119: 3, 120: 4, 121: 3, 240: 3, 241: 3}
    found = [rule.judge(pods, {"cpu": 1000 * n, "memory": 0}, now) for now, n in offers.items()]
    assert found[:-1] == 5 * [None]
    assert found[-1].reason == "reclaimed pods request 4 of cpu, and the offer is 3"


def test_who_goes_when_memory_is_short():
    short, held = Memory(64 * GIB, GIB), {"big": 9 * GIB, "small": GIB, "tiny": 1 << 20}
    pods = [borrower(uid) for uid in held]
    assert relieve_memory(1, short, pods, held).candidates == ["big", "small"]
    assert relieve_memory(1, short, pods[2:], held) is None
    assert relieve_memory(1, short, [pods[0], borrower("small", leaving=True)], held) is None
    assert relieve_memory(1, Memory(64 * GIB, 2 * GIB), pods, held) is None


def test_on_googles_trace_more_is_offered_than_by_either_peer_and_no_more_often_short(shared_data):
    """Simulated, on two of the benchmark's nodes."""
    series = simulated.read_series(shared_data / "usage-trace/google-2011-usage.csv.gz")
    for cpus in (16, 64):
        services = simulated.fill(random.Random(f"{cpus} 0"), cpus, series)
        (offer, short), *peers = (simulated.replay(r, cpus, services) for r in simulated.RULES)
        assert all(offer > theirs and short <= their_short for theirs, their_short in peers)
