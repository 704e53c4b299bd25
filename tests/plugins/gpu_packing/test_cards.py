"""Shares stay within one card, through restarts, preemption, gangs and failing cards."""

from collections import Counter
from random import Random

import pytest

from moorage.objects.errors import InputError
from moorage.plugins.gpu_packing.plugin import CARDS_ANNOTATION, GPU_SHARE, GpuPacking
from moorage.testing import check_plugin, node, pod
from tests.plugins.gpu_packing.tools import packing, share, sharing_node
from tests.support.builders import pod_group
from tests.support.world import World, profiles

STRATEGIES = "pack", "fgd", "best-fit", "random", "none"


def cards(world):
    return {name: world.pods[name].annotations.get(CARDS_ANNOTATION) for name in world.placed}


def test_a_share_needs_room_on_one_card_and_gets_it_when_a_pod_ends():
    pods = share("a", 600), share("b", 600), share("c", 600), pod("whole", gpu=1)
    world = World(sharing_node("n", 2), *pods, profile=packing()).run()
    assert cards(world) == {"a": "0", "b": "1"}
    assert "1 node(s) had no card with room for the share" in world.why("c")
    assert "1 node(s) had too few whole GPUs free" in world.why("whole")
    assert cards(world.finish("b").run(20)) == {"a": "0", "c": "1"}


def test_after_a_restart_the_cards_are_read_from_the_pods():
    running = share("a", 900, "0"), share("b", 300, "2")
    objects = sharing_node("n", 4), *running, pod("two", gpu=2), share("c", 700)
    assert cards(World(*objects, profile=packing()).run()) == {
        "a": "0",
        "b": "2",
        "two": "1,3",
        "c": "2",
    }


@pytest.mark.parametrize("written", ["", "x", "-1", "0,1", "999", "٣"])
def test_a_share_on_an_unknown_card_takes_up_a_whole_one(written):
    objects = sharing_node("n", 1), share("old", 100, written), share("new", 100)
    assert "new" not in World(*objects, profile=packing()).run().placed


def test_no_share_goes_to_a_node_that_has_lost_one_of_its_busy_cards():
    running = share("a", 100, "0"), share("b", 100, "1")
    world = World(sharing_node("n", 2), *running, profile=packing())
    assert "c" not in world.add(sharing_node("n", 1), share("c", 100)).run().placed


def test_no_card_is_recorded_where_the_kubelet_chooses():
    world = World(node("n", gpu=2), pod("whole", gpu=1), share("part", 100), profile=packing())
    assert cards(world.run()) == {"whole": None}


@pytest.mark.parametrize("asking", [share("p", 1000), pod("p", gpu=1, resources={GPU_SHARE: 1})])
def test_a_share_of_more_than_one_card_is_refused_with_the_fix(asking):
    world = World(sharing_node("n", 4), asking, profile=packing()).run()
    assert f"ask for under 1000 of {GPU_SHARE} alone" in world.why("p")


def test_preemption_frees_one_card_and_holds_it():
    running = [share("a", 500, "0", priority=5), share("b", 300, "0"), share("c", 600, "1")]
    world = World(sharing_node("n", 2), *running, share("high", 800, priority=9), profile=packing())
    assert world.run().evicted == ["c"]
    world.add(share("sneak", 350)).run()
    assert cards(world.finish("c").run(20)) == {"a": "0", "b": "0", "high": "1"}


def test_a_gang_that_does_not_fit_leaves_no_card_taken():
    members = [share(f"g{n}", 600, labels={"scheduling.x-k8s.io/pod-group": "g"}) for n in range(3)]
    world = World(sharing_node("n", 2), pod_group("g", 3), *members, profile=packing()).run()
    assert cards(world.add(pod("two", gpu=2)).run()) == {"two": "0,1"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_card_is_overfilled_and_no_pod_that_fits_waits(strategy):
    random, counts = Random(1), {f"n{n}": n + 1 for n in range(4)}
    nodes = [sharing_node(name, count) for name, count in counts.items()]
    world = World(*nodes, profile=packing(strategy=strategy))
    for number in range(120):
        size, priority = random.choice((130, 250, 470, 810, 1000, 2000)), random.choice((0, 0, 5))
        if size < 1000:
            world.add(share(f"p{number}", size, priority=priority))
        else:
            world.add(pod(f"p{number}", gpu=size // 1000, priority=priority))
        if len(world.pods) > 16:
            world.finish(random.choice(sorted(world.pods)))
        if number % 25 == 24:  # a node goes and comes back, so that every row moves
            world.engine.delete(nodes[number // 25])
            world.add(nodes[number // 25])
        while leaving := [name for name, each in world.run(11).pods.items() if each.terminating]:
            world.finish(*leaving)
        used = Counter()
        for name, text in cards(world).items():
            for card in map(int, text.split(",")):
                assert card < counts[world.placed[name]]
                used[world.placed[name], card] += world.pods[name].requests.get(GPU_SHARE, 1000)
        assert max(used.values()) <= 1000
        for name in world.pods.keys() - world.placed.keys():
            asked = world.pods[name].requests
            for where, count in counts.items():
                room = sum(
                    used[where, n] + asked.get(GPU_SHARE, 1000) <= 1000 for n in range(count)
                )
                assert room < asked.get("nvidia.com/gpu", 1), (number, name, where)
    assert world.evicted


@pytest.mark.parametrize("strategy", ["pack", "best-fit", "random"])
def test_the_plugin_keeps_the_contract_of_any_other(strategy):
    mine = type("Mine", (GpuPacking,), {})
    objects = [sharing_node("n", 2), sharing_node("m", 4), share("a", 300, "1")]
    objects += [share("b", 500), pod("c", gpu=2), pod("d")]
    check_plugin(mine, objects, args={"strategy": strategy, "mix": [{"gpu": 0.5}, {"gpu": 2}]})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"strategy": "worst"}, "strategy: invalid enum value 'worst'"),
        ({"mix": [{"gpu": 1.5}]}, r"mix\[0\]: gpu is 1.5"),
        ({"mix": [{"gpu": 1, "cpu": "-1"}]}, r"mix\[0\]: "),
    ],
)
def test_wrong_arguments_are_named(args, message):
    with pytest.raises(InputError, match=message):
        profiles(profile=packing(**args))
