"""Nobody is evicted for a pod that an extender would then turn away."""

import pytest

from tests.framework.extenders.stand_in import approve, only
from tests.support.builders import GPU, in_queue, members, node, pod, pod_group, queues

# The node with the lowest priority is the cheapest to clear.
FULL = [
    *(node(f"n{n}", gpu=1) for n in range(5)),
    *(pod(f"low-{n}", 4, gpu=1, on=f"n{n}", priority=n) for n in range(5)),
]
URGENT = pod("urgent", 4, gpu=1, priority=100)


def replying(**victims):
    reply = {
        node: {"Pods": [{"UID": f"uid-{n}"} for n in names]} for node, names in victims.items()
    }
    return lambda request: {"NodeNameToMetaVictims": reply}


async def test_approved_victims_go_and_the_pod_gets_their_node(serve, world):
    extender = await serve(preempt=approve, filter=only("n0", "n1"))
    cluster = await world(*FULL, URGENT, extenders=[extender.entry()])

    assert (await cluster.settle()).evicted == ["low-0"]
    (asked,) = extender.asked("preempt")
    victims = {"n0": {"Pods": [{"UID": "uid-low-0"}], "NumPDBViolations": 0}}
    assert (asked["NodeNameToMetaVictims"], asked["NodeNameToVictims"]) == (victims, None)
    assert (await cluster.finish("low-0").settle()).placed["urgent"] == "n0"


@pytest.mark.parametrize(
    ("reply", "evicted"),
    [(replying(n3=["low-3"]), ["low-3"]), (replying(n0=[]), []), (lambda request: None, [])],
)
async def test_a_veto_moves_on_to_the_next_cheapest_node(serve, world, reply, evicted):
    extender = await serve(preempt=reply)
    cluster = await world(*FULL, URGENT, extenders=[extender.entry()])

    assert (await cluster.settle()).evicted == evicted


@pytest.mark.parametrize(("priority", "evicted"), [(50, ["extra", "low-0"]), (200, ["low-1"])])
async def test_it_may_add_victims_that_the_pod_outranks(serve, world, priority, evicted):
    extender = await serve(preempt=replying(n0=["low-0", "extra"], n1=["low-1"]))
    extra = pod("extra", 0, on="n0", priority=priority)
    cluster = await world(*FULL, extra, URGENT, extenders=[extender.entry()])

    assert (await cluster.settle()).evicted == evicted


@pytest.mark.parametrize(
    ("key", "managed", "evicted"),
    [
        ("FailedNodes", [], "low-4"),
        ("FailedAndUnresolvableNodes", [GPU], "low-4"),
        ("FailedNodes", [GPU], "low-0"),  # it may only be saying that the GPU is in use
    ],
)
async def test_its_filter_is_asked_before_a_node_is_cleared(serve, world, key, managed, evicted):
    extender = await serve(filter=only("n4", key=key))
    cluster = await world(*FULL, URGENT, extenders=[extender.entry(*managed)])

    assert (await cluster.settle()).evicted == [evicted]
    assert len(extender.calls) <= 3


async def test_a_failed_call_evicts_nobody_unless_it_is_ignorable(serve, world):
    extender = await serve(preempt=lambda request: [1])
    strict = await world(*FULL, URGENT, extenders=[extender.entry()])
    lenient = await world(*FULL, URGENT, extenders=[extender.entry(ignorable=True)])

    assert (await strict.settle()).evicted == []
    assert strict.why("urgent").startswith('running PostFilter plugin "Extenders"')
    assert (await lenient.settle()).evicted == ["low-0"]


@pytest.mark.parametrize(("allowed", "evicted"), [("13", ["low-1", "low-3"]), ("3", [])])
async def test_a_gang_evicts_only_if_every_node_is_approved(serve, world, allowed, evicted):
    extender = await serve(preempt=replying(**{f"n{n}": [f"low-{n}"] for n in allowed}))
    gang = pod_group("g", 2), *members("g", 2, cpu=4, priority=100)
    cluster = await world(*FULL, *gang, extenders=[extender.entry()])

    assert (await cluster.settle()).evicted == evicted


@pytest.mark.parametrize(("allowed", "evicted"), [(["empty"], 1), ([], 0)])
async def test_quota_is_reclaimed_only_for_a_pod_that_may_run_somewhere(
    serve, world, allowed, evicted
):
    teams = [{"name": name, "resources": {"guaranteed": {"vcore": 2}}} for name in "ab"]
    config = queues({"name": "org", "resources": {"max": {"vcore": 4}}, "queues": teams})
    borrowers = [pod(f"a{n}", 2, on="full", labels=in_queue("org.a")) for n in range(2)]
    objects = node("full"), node("empty"), *borrowers, pod("b", 2, labels=in_queue("org.b"))
    extender = await serve(filter=only(*allowed))
    cluster = await world(*objects, queues=config, extenders=[extender.entry()], now=100)

    await cluster.settle()

    assert len((await cluster.settle(40)).evicted) == evicted


async def test_cleared_room_is_kept_through_a_failed_call(serve, world):
    extender = await serve(filter=only("n0"))
    cluster = await world(*FULL, URGENT, extenders=[extender.entry(GPU)])
    await cluster.settle()

    extender.verbs["filter"] = lambda request: {"Error": "restarting"}
    await cluster.finish("low-0").add(pod("small")).settle()
    extender.verbs["filter"] = only("n0")

    assert (await cluster.settle(1)).placed["urgent"] == "n0"
    assert cluster.evicted == ["low-0"]


async def test_a_victim_that_is_no_longer_needed_when_the_answer_comes_is_spared(serve, world):
    extender = await serve(preempt=approve)
    running = [pod(f"r{n}", on="a", priority=n) for n in range(4)]
    cluster = await world(
        node("a"), *running, pod("p", 2, priority=9), extenders=[extender.entry()]
    )

    assert (await cluster.run().finish("r3").settle()).evicted == ["r0"]
