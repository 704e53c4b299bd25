"""Quota by GPU model, and lending limits, with reclaim and reservations on a full cluster."""

import random

import pytest

from moorage.objects.errors import InputError
from moorage.objects.kinds import Namespace
from tests.support.builders import GPU, in_queue, make, members, node, pod, pod_group, queues
from tests.support.world import World

H100, A100, PRODUCT = f"{GPU}@H100", f"{GPU}@A100", "nvidia.com/gpu.product"
LENDS = "moorage.dev/lending-limit"


def nodes(h100=1, a100=1):
    return [
        node(f"{model[0].lower()}{n}", 64, gpu=8, labels={PRODUCT: model})
        for model, count in (("H100", h100), ("A100", a100))
        for n in range(count)
    ]


def queue(name, most=None, guaranteed=None, lends=None, **fields):
    properties = {"preemption.delay": "1s"} | ({} if lends is None else {LENDS: lends})
    resources = {"max": most, "guaranteed": guaranteed}
    return {"name": name, "resources": resources, "properties": properties, **fields}


def job(name, queue, gpu=8, model=None, **more):
    selector = {"nodeSelector": {PRODUCT: model}} if model else {}
    return pod(name, gpu=gpu, labels=in_queue(queue, name), **selector, **more)


def gang(name, size, queue, **more):
    return [pod_group(name, size), *members(name, size, in_queue(queue, name), gpu=8, **more)]


def used(world, queue, name):
    return world.engine.view.tree.queues[f"root.{queue}"].used.get(name, 0)


def test_a_job_takes_any_model_that_it_accepts_and_that_has_quota():
    tree = queues(queue("a", {H100: 8, A100: 8}))
    jobs = [job("picky", "a", model="H100"), job("any", "a"), job("late", "a")]
    world = World(*nodes(2, 2), *jobs, queues=tree).run()
    assert {name: on[0] for name, on in world.placed.items()} == {"picky": "h", "any": "a"}
    assert (used(world, "a", H100), used(world, "a", A100), used(world, "a", GPU)) == (8, 8, 16)
    assert "over quota" in world.why("late")


@pytest.mark.parametrize("ends", ["h", "a"])
def test_quota_freed_on_either_model_wakes_a_job(ends):
    running = [job("h", "a", on="h0"), job("a", "a", on="a0")]
    tree = queues(queue("a", {H100: 8, A100: 8}))
    world = World(*nodes(2, 2), *running, job("next", "a"), queues=tree).run()
    assert "next" not in world.placed
    assert world.finish(ends).run().placed["next"][0] == ends


@pytest.mark.parametrize("ends", ["own", "other"])
def test_a_job_short_of_quota_on_one_model_and_of_room_on_another_takes_the_first_free(ends):
    running = [job("own", "a", on="h0"), job("other", "b", on="a0")]
    tree = queues(queue("a", {H100: 8}), queue("b"))
    world = World(*nodes(2, 1), *running, job("next", "a"), queues=tree).run()
    assert f"2 node(s) were of the model H100 (over quota: 8 more {H100}" in world.why("next")
    assert world.finish(ends).run(2).placed["next"][0] == {"own": "h", "other": "a"}[ends]


def test_a_gang_keeps_to_one_model_if_it_can_and_is_split_only_within_quota():
    tree = queues(queue("a", {H100: 16, A100: 24}))
    world = World(*nodes(4, 3), *gang("first", 2, "a"), queues=tree).run()
    assert len({on[0] for on in world.placed.values()}) == 1
    world.add(*gang("wide", 4, "a")).run()
    assert len(world.placed) == 2
    world.finish("first-0", "first-1").run(5)
    assert len(world.placed) == 4
    assert used(world, "a", H100) <= 16 and used(world, "a", A100) <= 24


def test_a_guarantee_of_one_model_reclaims_that_model_alone():
    tree = queues(queue("a", guaranteed={H100: 8}), queue("b"))
    running = [job("on-h", "b", on="h0"), job("on-a", "b", on="a0", at=5)]
    world = World(*nodes(), *running, job("x", "a"), job("y", "a"), queues=tree).run(5)
    assert world.evicted == ["on-h"]
    assert world.finish("on-h").run(60).placed == {"on-a": "a0", "x": "h0"}
    assert world.evicted == ["on-h"]


def test_a_guarantee_of_a_model_shields_it_from_a_guarantee_of_any():
    tree = queues(queue("a", guaranteed={GPU: 16}), queue("b", guaranteed={H100: 8}))
    running = [job("on-h", "b", on="h0", at=5), job("on-a", "b", on="a0")]
    world = World(*nodes(), *running, job("x", "a"), job("y", "a"), queues=tree).run(60)
    assert world.evicted == ["on-a"]


def test_reclaim_frees_a_parents_maximum_of_the_right_model():
    inner = [queue("a", guaranteed={H100: 8}), queue("b")]
    tree = queues(queue("team", {H100: 8}, queues=inner))
    running = [job("on-h", "team.b", on="h0"), job("on-a", "team.b", on="a0", at=5)]
    world = World(*nodes(2, 1), *running, job("x", "team.a", model="H100"), queues=tree).run(5)
    assert world.evicted == ["on-h"]
    assert "x" in world.finish("on-h").run(5).placed


def test_a_gang_reserves_a_models_quota_from_a_stream_of_small_jobs():
    tree = queues(queue("a", {H100: 16, A100: 0}))
    running = [job(f"old-{n}", "a", on=f"h{n}") for n in range(2)]
    world = World(*nodes(3, 1), *running, *gang("big", 2, "a", at=1), queues=tree).run(5)
    world.add(job("small", "a", at=9)).finish("old-0").run(5)
    assert "reserved for gang default/big" in world.why("small")
    assert set(world.finish("old-1").run(5).placed) == {"big-0", "big-1"}


def test_running_pods_are_charged_afresh_after_a_reload_and_a_new_label():
    world = World(*nodes(2, 0), job("x", "a", on="h0"), queues=queues(queue("a"))).run()
    world.engine.configure(world.engine.profiles, queues(queue("a", {H100: 8})))
    assert "y" not in world.add(job("y", "a")).run().placed
    world.add(node("h0", 64, gpu=8, labels={PRODUCT: "A100"})).run()
    assert (world.placed["y"], used(world, "a", H100)) == ("h1", 8)
    world.engine.configure(world.engine.profiles, queues(queue("a")))
    assert used(world.run(), "a", H100) == 0


def test_a_namespace_may_name_a_model():
    quota = {"yunikorn.apache.org/namespace.quota": f'{{"{H100}": 8}}'}
    tree = queues(placementrules=[{"name": "tag", "value": "namespace", "create": True}])
    world = World(*nodes(2, 0), pod("x", gpu=8, on="h0"), queues=tree).run()
    world.add(make(Namespace, "default", annotations=quota), pod("y", gpu=8)).run()
    assert H100 in world.why("y")


@pytest.mark.parametrize(
    "lends", ["2", "25%", f"{GPU}=2", f"{GPU}: 2", f'{{"{GPU}": "2"}}', {GPU: 2}]
)
def test_others_borrow_no_more_than_a_queue_lends(lends):
    tree = queues(queue("a", guaranteed={GPU: 8}, lends=lends), queue("b"))
    world = World(*nodes(), *(job(f"b{n}", "b", 1) for n in range(12)), queues=tree).run()
    assert len(world.placed) == 10
    assert "the 6 that other queues never lend" in world.why("b11")
    world.add(*(job(f"a{n}", "a", 1) for n in range(6))).run()
    assert (len(world.placed), world.evicted) == (16, [])
    assert "b10" not in world.finish("a0").run(5).placed
    assert "b10" in world.finish("b0").run(5).placed
    assert "b11" in world.add(node("new", gpu=8)).run(5).placed


@pytest.mark.parametrize("lends", ["some", "memory=1Gi", "-1", "1.5"])
def test_a_lending_limit_that_cannot_be_read_is_an_error(lends):
    with pytest.raises(InputError, match="lending-limit"):
        queues(queue("a", guaranteed={GPU: 8}, lends=lends))


def test_what_is_kept_comes_out_of_a_parents_maximum_and_stays_idle_under_reclaim():
    inner = [queue("a", guaranteed={H100: 8}, lends="0"), queue("b", guaranteed={H100: 8})]
    tree = queues(queue("team", {H100: 16}, queues=[*inner, queue("c")]))
    world = World(*nodes(4, 0), job("c0", "team.c"), job("c1", "team.c"), queues=tree).run()
    assert list(world.placed) == ["c0"]
    assert world.add(job("b0", "team.b")).run(5).evicted == ["c0"]
    assert list(world.finish("c0").run(5).placed) == ["b0"]


def test_a_full_cluster_with_nothing_kept_idle_asks_for_nodes():
    tree = queues(queue("a", guaranteed={GPU: 8}, lends="0"), queue("b"))
    running = [job("a0", "a", on="h0"), job("b0", "b", on="a0")]
    world = World(*nodes(), *running, job("b1", "b"), queues=tree).run()
    assert f"Insufficient {GPU}" in world.why("b1") and "quota" not in world.why("b1")


@pytest.mark.parametrize(
    "name, meant",
    [("nvidia.com/H100", H100), ("nvidia.com/gpus", GPU), (f"{GPU}@h-100", H100), (H100, None)],
)
def test_a_quota_of_what_no_node_has_gets_a_warning_with_the_nearest_name(name, meant):
    warnings = World(*nodes(), queues=queues(queue("a", {name: 64}))).engine.view.idle_quotas()
    assert [each.rpartition("did you mean ")[2] for each in warnings] == [f"{meant}?"] * bool(meant)


def test_a_gang_reclaims_across_models_if_no_one_guarantee_covers_it():
    tree = queues(queue("a", guaranteed={H100: 8, A100: 8}), queue("b"))
    running = [job(f"on-{each.name}", "b", on=each.name) for each in nodes(2, 2)]
    world = World(*nodes(2, 2), *running, *gang("wide", 2, "a"), queues=tree).run(5)
    assert [name[3] for name in world.evicted] == ["a", "h"]


@pytest.mark.parametrize("seed", [*range(6), 59, 96])
def test_a_full_cluster_keeps_to_its_bounds_and_leaves_no_job_asleep(seed):
    rng = random.Random(seed)

    def quota():
        owed = {model: rng.choice([0, 8]) for model in (H100, A100)}
        most = {
            model: rng.choice([8, 16, 24]) for model in rng.sample([H100, A100], rng.randint(1, 2))
        }
        return most, owed, rng.choice([None, None, "0"])

    tree = queues(*(queue(name, *quota()) for name in "abc"))
    world = World(*nodes(4, 4), queues=tree)
    for step in range(25):
        picky = {"nodeSelector": {PRODUCT: "H100"}} if rng.random() < 0.2 else {}
        world.add(*gang(f"j{step}", rng.randint(1, 4), rng.choice("abc"), at=step, **picky))
        if step > 4 and world.placed and rng.random() < 0.8:
            ended = rng.choice(sorted(world.placed)).rpartition("-")[0]
            world.finish(*[name for name in world.pods if name.startswith(f"{ended}-")])
        while leaving := [name for name, each in world.run(15).pods.items() if each.terminating]:
            world.finish(*leaving)
        for spec in tree.partition.root.children:
            own = [
                on
                for name, on in world.placed.items()
                if world.pods[name].labels["queue"] == spec.path
            ]
            for name, most in spec.quota.max.items():
                assert 8 * sum(on[0] == name[-4].lower() for on in own) <= most
        if not world.reserved:
            before = world.placed, world.evicted
            world.engine.configure(world.engine.profiles, tree)  # which wakes every job
            assert (world.run().placed, world.evicted) == before
