"""Gangs and preemption try choices and undo them."""

from moorage.engine import actions
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import DYNAMIC, GPU, LOCAL, NO_DEVICES, NO_MATCH, ONE_POD, SHARED
from tests.plugins.storage.memory import Memory

SMALL_NODES = [m.node(name, zone, cpu="1") for name, zone in m.ZONES.items()]


def test_a_gang_takes_all_its_volumes_or_none():
    claims = [m.claim(name) for name in "abcz"]
    world = Memory(LOCAL, m.volume("x", "n1"), m.volume("y", "n2"), claims)
    world.put(m.gang(*(m.pod(name, name) for name in "abc"))).run()
    assert not world.placed
    assert NO_MATCH in world.why("a")
    assert world.feasible(m.pod("other", "z")) == ["n1", "n2"]
    world.put(m.volume("z", "n1")).run(10)
    assert len({world.given(name, "VolumeBinding")[0].volume.name for name in "abc"}) == 3
    assert world.feasible(m.pod("other", "z")) == []


def test_a_gang_takes_all_its_devices_or_none():
    claims = [m.device_claim(name, m.want(2)) for name in "abcz"]
    world = Memory(GPU, m.devices("n1", *"01234"), claims)
    world.put(m.gang(*(m.pod(name, claims=name) for name in "abc"))).run()
    assert not world.placed
    assert NO_DEVICES in world.why("a")
    assert world.feasible(m.pod("other", claims="z")) == ["n1"]
    world.put(m.devices("n2", *"01")).run(10)
    taken = [d for n in "abc" for d in world.given(n, "DynamicResources")[0].allocation.exclusive]
    assert len(set(taken)) == 6


def test_a_gang_shares_one_claim_across_nodes():
    world = Memory(GPU, m.devices("a", "link"), m.device_claim("s"), cluster=SMALL_NODES)
    world.put(m.gang(*(m.pod(name, claims="s", cpu="1") for name in "pq"))).run()
    assert sorted(map(world.outcome, "pq")) == ["n1", "n2"]


def test_a_gang_need_not_fit_on_one_node_to_share_a_new_volume_for_many():
    for modes, placed in ((SHARED, 3), (None, 0)):
        world = Memory(DYNAMIC, m.claim("s", modes=modes), cluster=SMALL_NODES)
        assert (
            len(world.put(m.gang(*(m.pod(n, "s", cpu="1") for n in "pqr"))).run().placed) == placed
        )


def test_a_gang_counts_its_own_members_against_limits_and_exclusive_claims():
    world = Memory(m.limit("n1", 1), m.bound("a"), m.bound("b"), m.bound("c", modes=ONE_POD))
    world.put(m.gang(m.pod("p", "a"), m.pod("q", "b"))).run()
    assert sorted(map(world.outcome, "pq")) == ["n1", "n2"]
    world.put(m.gang(m.pod("r", "c"), m.pod("s", "c"), name="other")).run()
    assert world.placed.keys() == {"p", "q"}


def test_the_holder_of_an_exclusive_claim_is_the_only_victim():
    world = Memory(m.bound("a", modes=ONE_POD), m.pod("holder", "a", on="n3"))
    world.put([m.pod(f"bystander-{n}", on=n) for n in m.ZONES], m.pod("p", "a", priority=9)).run()
    assert (world.evicted, "p" in world.placed) == (["holder"], False)
    assert world.finish("holder").run(10).outcome("p") == "n3"


def test_a_pod_is_evicted_for_its_attachment_slot():
    world = Memory(m.limit("n1", 2), [m.bound(name) for name in "abc"])
    world.put(m.pod("low", "a", on="n1"), m.pod("high", "b", on="n1", priority=5))
    assert world.put(m.pod("p", "c", only="n1", priority=9)).run().evicted == ["low"]


def test_nobody_is_evicted_where_the_volume_or_device_is_not():
    world = Memory(
        GPU,
        m.devices("n2", "d0"),
        m.allocated("busy", "n2", "d0", ["uid-on-n2"]),
        cluster=SMALL_NODES,
    )
    world.put(
        m.bound("v", "n3"), m.device_claim("d"), [m.pod(f"on-{n}", on=n, cpu="1") for n in m.ZONES]
    )
    assert world.put(m.pod("p", claims="d", cpu="1", priority=9)).run().evicted == []
    assert world.put(m.pod("q", "v", cpu="1", priority=9)).run().evicted == ["on-n3"]


def test_a_preemptor_keeps_its_device_while_its_victim_leaves():
    world = Memory(
        GPU, m.devices("n2", "d0"), m.device_claim("a"), m.device_claim("b"), cluster=SMALL_NODES
    )
    world.put(m.pod("victim", on="n2", cpu="1"), m.pod("p", claims="a", cpu="1", priority=9)).run()
    assert NO_DEVICES in world.put(m.pod("thief", claims="b")).run().outcome("thief")
    assert world.finish("victim").run(10).placed == {"p": "side-n2"}


def test_an_allocation_in_the_way_is_freed_unless_another_pod_has_it():
    for consumers, note in (([], "deallocation of ResourceClaim completed"), (["x"], "still not")):
        world = Memory(
            GPU, m.allocated("a", "n1", "d0", consumers), m.pod("p", claims="a", only="b")
        )
        assert note in world.run().why("p")
        freed = [(each.target.name, each.guarded) for each in world.of(actions.SetStatus)]
        assert freed == ([] if consumers else [("a", True)])
