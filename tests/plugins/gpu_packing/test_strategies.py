"""What each strategy chooses, and that its fast arithmetic is the plain arithmetic."""

from random import Random

import numpy as np
import pytest

from moorage.framework.settings import API_VERSION, KIND
from moorage.plugins.gpu_packing.cards import Room
from moorage.plugins.gpu_packing.mix import Demand, Shape, simplified
from moorage.plugins.gpu_packing.plugin import CARDS_ANNOTATION, MODEL_LABEL
from moorage.plugins.gpu_packing.prices import remainder_worth
from moorage.plugins.gpu_packing.ranking import Ranking
from moorage.plugins.gpu_packing.strategies import STRATEGIES, Fgd, Hardware
from moorage.testing import node, pod
from tests.plugins.gpu_packing.tools import packing, share, sharing_node
from tests.support import sandbox
from tests.support.manifests import write
from tests.support.world import World

HARDWARE = Hardware({"A": 8, "B": 8}, 64_000, 8)


def shares(**counts):
    return {Shape(Demand(0, 0, 0, int(name[1:]))): count for name, count in counts.items()}


def room_of(nodes):
    *columns, remainders = zip(*nodes, strict=True)
    padded = [[*sorted(each, reverse=True), *[0] * (9 - len(each))] for each in remainders]
    return Room(*map(np.array, columns), np.array(padded))


def test_fgd_counts_the_gpu_that_each_typical_pod_could_not_use():
    mix = {
        Shape(Demand(1000, 0, 0, 500)): 5,
        Shape(Demand(1000, 0, 2, 0)): 2,
        Shape(Demand(9000, 0, 1, 0)): 2,
        Shape(Demand(1000, 0, 0, 200), ("B",)): 1,
    }
    # A node of model A, with 8 cores, a whole card, and 600 and 300 of two others.
    unusable = 0.5 * 300 + 0.2 * 1900 + 0.2 * 1900 + 0.1 * 1900
    worth = Fgd(mix, HARDWARE).worth(room_of([(0, 8000, 0, 1, [600, 300])]))
    assert worth == pytest.approx([-unusable])


def test_a_remainder_is_worth_what_its_pods_would_otherwise_take():
    # With 700s to spare, every 300 rides free. With 300s to spare, three of them cost a card.
    assert remainder_worth(shares(s700=10, s300=1))[[300, 700]] == pytest.approx([0, 1000])
    worth = remainder_worth(shares(s700=1, s300=10))[[299, 300, 1000]]
    assert worth == pytest.approx([0, 1000 / 3, 1000])


def test_thousands_of_sizes_are_rounded_to_few_and_none_is_lost():
    random = Random(0)
    sizes = (Demand(random.randrange(10**5), random.randrange(2**38), 0, n) for n in range(1, 1000))
    mix = dict.fromkeys(map(Shape, sizes), 1)
    assert len(simplified(mix)) <= 192
    assert sum(simplified(mix).values()) > 0.9 * len(mix)
    assert np.all(np.diff(remainder_worth(mix)) >= -1e-6)


@pytest.mark.parametrize("name", STRATEGIES)
def test_remembered_gains_equal_trying_every_card_afresh(name):
    random = Random(2)
    demands = [Demand(4000, 9, 0, 300), Demand(2000, 5, 0, 650), Demand(8000, 20, 1, 0)]
    strategy = STRATEGIES[name](dict.fromkeys(map(Shape, demands), 1), HARDWARE)

    def some_node(row):
        left = [random.randrange(1, 1000) for _ in range(random.randrange(4))]
        return row % 2, random.randrange(8000, 64_000), random.randrange(20, 99), 1 + row, left

    def best(demand, model, cpu, memory, whole, left):
        ways = [(whole - 1, [*left, 1000 - demand.share] if demand.share else left)]
        for index, free in enumerate(left):
            if free >= demand.share > 0:
                ways.append((whole, [*left[:index], free - demand.share, *left[index + 1 :]]))
        after = [(model, cpu - demand.cpu_milli, memory - demand.memory, *way) for way in ways]
        before = strategy.worth(room_of([(model, cpu, memory, whole, left)]))
        return strategy.gains(before, strategy.worth(room_of(after))).max()

    nodes = [some_node(row) for row in range(5)]
    ranking = Ranking(strategy, room_of(nodes))
    for _ in range(60):
        row, demand = random.randrange(5), random.choice(demands)
        nodes[row] = some_node(row)
        ranking.update(row, *nodes[row][1:4], [*sorted(nodes[row][4], reverse=True), 0])
        rows = random.sample(range(5), 3)
        expected = [best(demand, *nodes[each]) for each in rows]
        assert ranking.gains(demand, np.array(rows)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("strategy", "card"), [("best-fit", "0"), ("pack", "1")])
def test_pack_leaves_remainders_that_the_mix_can_use(strategy, card):
    running = share("a", 500, "0"), share("b", 300, "1")
    settings = packing(strategy=strategy, mix=[{"gpu": 0.5, "count": 9}, {"gpu": 0.2}])
    world = World(sharing_node("n", 2), *running, share("p", 200), profile=settings).run()
    assert world.pods["p"].annotations[CARDS_ANNOTATION] == card


def test_pack_keeps_cpu_beside_free_cards():
    nodes = node("lean", cpu=36, gpu=4), node("rich", cpu=30, gpu=1)
    settings = packing(mix=[{"gpu": 1, "cpu": 8}])
    assert World(*nodes, pod("etl", cpu=20), profile=settings).run().placed == {"etl": "rich"}


def test_pack_learns_which_model_pods_insist_on():
    nodes = [node(name, cpu=64, gpu=4, labels={MODEL_LABEL: name}) for name in ("A", "B")]
    for wanted, other in ("AB", "BA"):
        picky = pod("picky", gpu=1, on=wanted, spec={"nodeSelector": {MODEL_LABEL: wanted}})
        pods = picky, pod("easy", gpu=1, on=other), pod("next", gpu=1)
        assert World(*nodes, *pods, profile=packing()).run().placed["next"] == other


@pytest.mark.parametrize("seed", range(3))
def test_pack_keeps_nodes_whole_for_large_pods_that_it_has_not_yet_seen(seed):
    nodes = [node(f"n{n}", cpu=96, memory="768Gi", gpu=8) for n in range(4)]
    small = [pod(f"s{n}", cpu=8, memory="64Gi", gpu=1) for n in range(16)]
    large = [pod(f"l{n}", cpu=64, gpu=8) for n in range(2)]
    assert len(World(*nodes, *small, *large, seed=seed).run().placed) == 16
    assert len(World(*nodes, *small, *large, seed=seed, profile=packing()).run().placed) == 18


async def test_pack_runs_live_on_whole_gpus_and_shares_outlast_a_restart(cluster, tmp_path):
    def asking(name, resource, amount):
        return sandbox.pod(name, "1", resources={resource: str(amount)})

    settings = {"apiVersion": API_VERSION, "kind": KIND, "profiles": [packing()]}
    flags = "--config", write(tmp_path / "config.yaml", settings), "--scheduler-name", "moorage"
    gpu, milli = "nvidia.com/gpu", "moorage.dev/gpu-milli"
    await cluster.apply(*(sandbox.node(f"n{n}", "64", resources={gpu: "8"}) for n in range(3)))
    moorage = await cluster.run_moorage(*flags)
    await cluster.apply(*(asking(f"s{n}", gpu, 2) for n in range(4)))
    assert len(set((await cluster.wait_bound(*(f"default/s{n}" for n in range(4)))).values())) == 1
    await cluster.apply(asking("l0", gpu, 8), asking("l1", gpu, 8))
    await cluster.wait_bound("default/l0", "default/l1")

    await cluster.apply(sandbox.node("shared", resources={gpu: "2", milli: "2000"}))
    await cluster.apply(asking("a", milli, 600))
    await cluster.wait_bound("default/a")
    assert await moorage.stop() == 0
    await cluster.run_moorage(*flags)
    await cluster.apply(asking("b", milli, 600))
    await cluster.wait_bound("default/b")
    await cluster.apply(asking("c", milli, 600))
    await cluster.wait_unscheduled("default/c", "had no card with room for the share")
    pods = await cluster.pods()
    assert [pods[f"default/{name}"].annotations[CARDS_ANNOTATION] for name in "ab"] == ["0", "1"]
