"""Interruptible pods make way for a job if each has somewhere else to run."""

import pytest

from moorage.engine.making_room.homes import MOVE_SECONDS, Homes
from moorage.engine.making_room.move import MAX_MOVES, Move
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.objects.kinds import PodDisruptionBudget
from tests.support.builders import in_queue, make, members, node, pod, pod_group, queues
from tests.support.world import World, why

INTERRUPTIBLE = {"moorage.dev/interruptible": "true"}


def server(name, on="", annotations=INTERRUPTIBLE, cpu=1, **keywords):
    keywords = {"labels": {"app": "s"}, "owner": "ReplicaSet"} | keywords
    return pod(name, cpu, on=on, annotations=annotations, **keywords)


def scattered(*servers, **options):
    job = pod_group("g", 2), *members("g", 2, cpu=4, labels=in_queue("q"))
    return World(*map(node, "abc"), *servers, *job, **options)


def test_the_fewest_move_and_their_places_are_kept():
    world = scattered(
        server("a1", "a"), server("b1", "b"), server("c1", "c"), server("c2", "c")
    ).run()
    assert world.evicted == ["a1", "b1"]
    world.finish("a1", "b1").add(pod("other", at=10)).run(5)
    assert sorted(world.placed) == ["c1", "c2", "g-0", "g-1"]
    world.add(server("a2", at=20), server("b2", at=20)).run()
    assert (world.placed["a2"], world.placed["b2"], world.reserved) == ("c", "c", {})


def test_a_place_is_not_kept_for_ever():
    world = scattered(server("a1", "a"), server("b1", "b"), server("c1", "c", cpu=2)).run()
    world.finish(*world.evicted).add(pod("other", at=10)).run(30 + MOVE_SECONDS + 1)
    assert "other" in world.placed


def test_a_queue_can_mark_its_pods():
    config = queues({"name": "q"}, {"name": "s", "properties": INTERRUPTIBLE})
    servers = (server(f"{on}1", on, {}, labels=in_queue("s")) for on in "abc")
    assert len(scattered(*servers, queues=config).run().evicted) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": {}},
        {"cpu": 2},
        {"containers": [{"ports": [{"hostPort": 80}], "resources": {"requests": {"cpu": "1"}}}]},
    ],
    ids=["unmarked", "no room in sum", "no node would take them"],
)
def test_nobody_moves_unless_all_can(fields):
    assert scattered(*(server(f"{on}1", on, **fields) for on in "abc")).run(60).evicted == []


def test_a_budget_forbids_a_move_until_it_allows_it():
    def budget(allowed):
        spec = {"selector": {"matchLabels": {"app": "s"}}}
        return make(PodDisruptionBudget, "s", spec=spec, status={"disruptionsAllowed": allowed})

    world = scattered(budget(1), *(server(f"{on}1", on) for on in "abc")).run(60)
    assert world.evicted == []
    assert len(world.add(budget(2)).run(15).evicted) == 2


def test_moves_are_paced():
    running = [each for n in range(40) for each in (node(f"n{n}"), server(f"s{n}", f"n{n}"))]
    world = World(*running, *(pod(f"whole{n}", 4) for n in range(12))).run()
    assert len(world.evicted) == MAX_MOVES
    assert len(world.finish(*world.evicted).run(MOVE_SECONDS - 1).evicted) == MAX_MOVES
    assert len(world.run(2).evicted) == 12


def test_explain_proposes_the_same_moves_for_pods_that_are_not_marked():
    world = scattered(*(server(f"{on}1", on, {}) for on in "abc")).run()
    remedies = [each.description for each in why(world.engine, "uid-g-0").remedies]
    moves = "move pod default/b1 to node a, pod default/c1 to node a"
    assert remedies.index(moves) < remedies.index("add 2 nodes like a")


def test_a_moved_pods_replacement_cannot_take_the_room_back_by_priority():
    world = World(node("a"), node("b"), pod("fixed", 3, on="b"), server("s1", "a", priority=5))
    assert world.add(pod("whole", 4)).run().evicted == ["s1"]
    world.add(server("s2", priority=5, at=10)).run().finish("s1").run(15)
    assert world.placed == {"fixed": "b", "whole": "a", "s2": "b"}


def test_no_pod_moves_whose_queue_would_not_admit_it_again():
    config = queues({"name": "q"}, {"name": "s", "resources": {"max": {"vcore": 2}}})
    servers = (server(f"{on}1", on, labels=in_queue("s")) for on in "abc")
    assert scattered(*servers, queues=config).run(60).evicted == []


def test_no_pod_moves_for_one_that_a_declared_total_keeps_out():
    group = make(VolcanoPodGroup, "x", spec={"minMember": 1, "minResources": {"cpu": "7"}})
    driver = pod("driver", on="a", annotations={"scheduling.k8s.io/group-name": "x"})
    world = World(node("a"), node("b"), group, driver, server("s1", "b"), server("s2")).run(60)
    assert (world.evicted, sorted(world.placed)) == ([], ["driver", "s1"])


def test_under_strict_fifo_a_moved_pod_does_not_take_the_turn_of_the_job_that_moved_it():
    config = queues({"name": "q", "properties": {"moorage.dev/strict-fifo": "true"}})
    older = {"labels": in_queue("q", "older"), "at": -10}
    world = scattered(*(server(f"{on}1", on, **older) for on in "abc"), queues=config).run()
    first, second = world.evicted
    replacement = server("again", cpu=3, **older)  # it finds no room, and so stays in line
    world.add(pod("filler", 3, on=({*"abc"} - {first[0], second[0]}).pop())).add(replacement)
    assert "g-0" in world.finish(first, second).run(5).placed
    assert world.evicted == [first, second]


def test_a_leafs_order_may_be_changed_while_a_pod_is_being_moved():
    def sorted_by(policy):
        return queues({"name": "q", "properties": {"application.sort.policy": policy}})

    servers = [server(f"{on}1", on, labels=in_queue("q", "s")) for on in "abc"]
    world = scattered(*servers, queues=sorted_by("fair")).run()
    world.engine.configure(world.engine.profiles, sorted_by("fifo"))
    world.add(pod_group("h", 2), *members("h", 2, cpu=4, labels=in_queue("q", "h"))).run(5)
    assert {"g-0", "g-1"} <= set(world.finish(*world.evicted).run(5).placed)


def test_no_plan_is_made_to_move_pods_that_no_other_node_would_take(monkeypatch):
    plans, rehouse = [], Homes.rehouse
    monkeypatch.setattr(Homes, "rehouse", lambda *args: plans.append(args) or rehouse(*args))
    cluster = [node(f"n{n}", labels={"own": str(n)}) for n in range(20)]
    tied = [server(f"s{n}", f"n{n}", nodeSelector={"own": str(n)}) for n in range(19)]
    world = World(*cluster, *tied, server("free", "n19"), pod("wide", 4)).run()
    assert (world.evicted, len(plans)) == (["free"], 1)


def test_many_pods_that_keep_apart_do_not_hide_the_one_that_can_move():
    term = {"labelSelector": {"matchLabels": {"app": "s"}}, "topologyKey": "host"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster = [node(f"n{n}", labels={"host": str(n)}) for n in range(13)]
    tied = [server(f"s{n}", f"n{n}", affinity=apart, at=1) for n in range(12)]
    last = server("free", "n12", cpu=2, labels={}), server("fixed", "n12", {}, cpu=0)
    assert World(*cluster, *tied, *last, pod("wide", 4, at=2)).run().evicted == ["free"]


@pytest.mark.parametrize(("size", "moves"), [(MAX_MOVES // 2, MAX_MOVES), (MAX_MOVES // 2 + 1, 0)])
def test_no_search_is_made_for_more_moves_than_may_be_made_now(monkeypatch, size, moves):
    searches, search = [], Move._search
    monkeypatch.setattr(Move, "_search", lambda *args: searches.append(args) or search(*args))
    running = [(node(f"n{n}"), *(server(f"{k}{n}", f"n{n}") for k in "st")) for n in range(30)]
    jobs = pod_group("g", size), *members("g", size, cpu=4)
    later = pod_group("h", 5), *members("h", 5, cpu=3, at=1)
    world = World(*(each for own in running for each in own), *jobs, *later[: 6 * bool(moves)])
    assert (len(world.run().evicted), len(searches)) == (moves, bool(moves))


def test_many_pods_that_are_after_one_place_do_not_hide_a_plan():
    large = [each for n in range(14) for each in (node(f"n{n}"), server(f"l{n}", f"n{n}", cpu=3))]
    small = node("d"), server("s1", "d"), server("s2", "d"), node("e"), pod("fixed", on="e")
    world = World(*large, *small, pod_group("g", 2), *members("g", 2, cpu=4)).run()
    assert sorted(name[0] for name in world.evicted) == ["l", "s", "s"]
