import asyncio
import time

import numpy as np
import pytest

import moorage
from moorage import Allocation, NodeCounter, PodPlugin, Reads, Reject
from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.framework import binding
from moorage.framework.step import PluginError
from moorage.objects.kinds import Service
from tests.support.builders import make, node, pod
from tests.support.world import World, profiles

NODES = [node("hdd"), node("ssd", labels={"disk": "ssd"})]


def plugin(**members):
    return type("Mine", (PodPlugin,), members)


def test_the_public_names():
    assert " ".join(name for name in dir(moorage) if getattr(moorage, name)) == (
        "Allocation Amend Endpoint NodeCounter NodeInfo Nodes Object Pod PodPlugin Preempt Reads "
        "Reject Request RequestPlugin Response"
    )


@pytest.mark.parametrize("reads", [None, Reads(node=["labels"], node_local=True)])
@pytest.mark.parametrize(
    "hooks",
    [
        {"score": lambda self, pod, nodes: 100 * nodes.has_label("disk", "ssd")},
        {"score": lambda self, pod, nodes: [0.0, 99.9]},
        {"score_node": lambda self, pod, node: 100 * ("disk" in node.labels)},
        {
            "score": lambda self, pod, nodes: 1e6 * nodes.has_label("disk"),
            "normalize_score": lambda self, pod, scores: scores / 1e4,
        },
        {"filter": lambda self, pod, nodes: Reject(~nodes.has_label("disk"), "no")},
        {"filter": lambda self, pod, nodes: [None, Reject([n.name == "hdd" for n in nodes], "no")]},
        {"filter_node": lambda self, pod, node: None if "disk" in node.labels else "no"},
        {"pre_filter": lambda self, pod: ["ssd"]},
    ],
)
def test_each_way_of_steering_a_pod(hooks, reads):
    for seed in range(4):
        world = World(*NODES, pod("p"), plugins=[plugin(reads=reads, **hooks)], seed=seed)
        assert world.run().placed == {"p": "ssd"}


def fails(self, pod, nodes):
    raise KeyError("oops")


def spins(self, pod, nodes):
    while True:
        try:
            time.sleep(1)
        except Exception:
            continue


async def awaits(self, pod, nodes):
    return 0


@pytest.mark.parametrize("reads", [None, Reads(pod=["name"], node_local=True)])
@pytest.mark.parametrize(
    ("hook", "body", "message"),
    [
        (
            "filter",
            fails,
            "running Filter plugin \"Mine\": KeyError: 'oops' (test_user_plugins.py, line",
        ),
        ("filter", spins, "did not return within 0.2 s"),
        ("filter", lambda *args: exit(3), "SystemExit"),
        ("filter", lambda *args: np.ones(2, bool), "return Reject(mask, reason)"),
        ("filter", lambda *args: Reject([True], "short"), "one bool for each of 2 nodes"),
        ("score", lambda *args: [0, 101], "returned 101; scores go from 0 to 100"),
        ("score", lambda *args: [0, np.nan], "returned nan"),
        ("score", lambda *args: "high", "one number for each of 2 nodes"),
        ("score", lambda self, pod, nodes: nodes.requested("cpu").fill(1), "read-only"),
        ("score", awaits, "cannot be async"),
    ],
)
def test_a_plugin_that_misbehaves_fails_that_pod_alone(hook, body, message, reads):
    mine = plugin(reads=reads, applies_to=lambda self, pod: pod.name == "bad", **{hook: body})
    engine = Engine(profiles(mine, hook_timeout=0.2))
    for each in (*NODES, pod("bad"), pod("good")):
        engine.apply(each)
    condition, bind = engine.step()
    assert (condition.reason, bind.pod.name) == ("SchedulerError", "good")
    assert message in condition.message


def test_a_cached_scorer_is_not_blamed_for_nodes_that_were_ruled_out():
    reads = Reads(node=["allocatable"], node_local=True)
    mine = plugin(reads=reads, score=lambda self, pod, nodes: nodes.allocatable("cpu") // 100 - 10)
    assert World(
        node("a", 0), node("b", 2), node("c", 9), pod("p"), plugins=[mine]
    ).run().placed == {"p": "c"}


def test_declared_answers_are_shared_by_shape_and_recomputed_for_changed_nodes_only():
    sizes = []
    reads = Reads(pod=["requests"], node=["requested"], node_local=True)
    mine = plugin(reads=reads, score=lambda self, pod, nodes: sizes.append(len(nodes)))
    World(*map(node, "abcdef"), pod("p"), pod("q"), pod("r", 2), pod("s"), plugins=[mine]).run()
    assert sizes == [6, 1, 6, 2]


def test_per_node_hooks_see_a_sample_of_the_survivors():
    seen = []
    mine = plugin(filter_node=lambda self, pod, node: seen.append(node.name))
    nodes = [node(f"n{index}", index % 2) for index in range(600)]
    World(*nodes, pod("p"), plugins=[mine], profile={"percentageOfNodesToScore": 20}).run()
    assert len(seen) == 120
    assert all(int(name[1:]) % 2 for name in seen)


def test_a_plugin_reads_and_is_woken_by_the_kinds_it_declares():
    def filter_(self, pod, nodes):
        return None if self.cluster.get("Service", "s", "default") else Reject(True, "no service")

    mine = plugin(reads=Reads(kinds=["Service"], node_local=True), filter=filter_)
    world = World(*NODES, pod("p"), plugins=[mine]).run()
    assert world.why("p").startswith("0/2 nodes are available: 2 no service.")
    assert "p" in world.add(make(Service, "s")).run().placed


class Seats(PodPlugin):
    def __init__(self):
        self.taken = NodeCounter()

    def allocate(self, pod, node):
        return Allocation({"seat": str(self.taken[node.name])})

    def pod_added(self, pod, node):
        self.taken.add(node, "seat" in pod.annotations)

    def pod_removed(self, pod, node):
        self.taken.add(node, -("seat" in pod.annotations))


def test_an_allocation_travels_with_the_binding():
    binds = World(node("a"), pod("p"), pod("q"), plugins=[Seats]).run().of(actions.Bind)
    assert [each.annotations for each in binds] == [{"seat": "0"}, {"seat": "1"}]


def test_a_refused_reservation_unreserves_every_plugin_in_reverse():
    calls = []

    def named(name, reason=None):
        return plugin(
            name=name,
            reserve=lambda self, pod, node: calls.append(f"+{name}") or reason,
            unreserve=lambda self, pod, node: calls.append(f"-{name}"),
        )

    world = World(node("a"), pod("p"), plugins=[named("A"), named("B", "full"), named("C")]).run()
    assert calls == ["+A", "+B", "-C", "-B", "-A"]
    assert world.why("p") == "0/1 nodes are available: 1 full."


def test_a_sort_key_replaces_priority_order():
    mine = plugin(sort_key=lambda self, pod: -pod.requests["cpu"])
    assert list(World(node("a"), pod("small"), pod("big", 4), plugins=[mine]).run().placed) == [
        "big"
    ]


def test_an_error_in_a_state_hook_is_reported_and_stops_nothing():
    world = World(node("a"), pod("p"), plugins=[plugin(pod_added=fails)]).run()
    assert world.placed == {"p": "a"}
    assert "KeyError" in world.add(pod("q")).run().of(actions.Record)[0].note


def binds(*plugins, count=1):
    world = World(node("a"), *(pod(f"p{index}") for index in range(count)), plugins=plugins)
    world.answering = False
    return [bind for action in world.run().actions for bind in getattr(action, "binds", [action])]


async def test_every_permit_comes_before_any_pre_bind_and_pods_can_wait_for_each_other():
    calls, both = [], asyncio.Barrier(2)

    async def permit(self, pod, node):
        await both.wait()
        calls.append("permit")

    mine = plugin(permit=permit, pre_bind=lambda self, pod, node: calls.append("pre_bind"))
    await binding.prepare(binds(mine, count=2))
    assert calls == ["permit", "permit", "pre_bind", "pre_bind"]


async def test_a_permit_that_waits_too_long_refuses():
    mine = plugin(permit=lambda self, pod, node: asyncio.Event().wait(), permit_timeout=0.05)
    with pytest.raises(binding.Refused, match="timeout after waiting 50ms at plugin Mine"):
        await binding.prepare(binds(mine))


async def test_a_failing_pre_bind_is_an_error():
    with pytest.raises(PluginError, match='running PreBind plugin "Mine": KeyError'):
        await binding.prepare(binds(plugin(pre_bind=fails)))


@pytest.mark.parametrize("answer", [True, False])
async def test_a_users_binder_is_asked_before_the_default(answer):
    (bind,) = binds(plugin(bind=lambda self, pod, node: answer))
    assert await binding.bind_by_plugin(bind) is answer


def test_a_post_filter_is_heard_after_the_default_preemption():
    noting = plugin(post_filter=lambda self, pod: "ask the platform team")
    assert "ask the platform team" in World(node("n"), pod("p", 9), plugins=[noting]).run().why("p")

    pods = pod("low", 2, on="n", priority=1), pod("mid", 2, on="n", priority=5)
    gentle = plugin(post_filter=lambda self, pod: moorage.Preempt(below_priority=2))
    for plugins, evicted in (([], ["low", "mid"]), ([gentle], [])):
        world = World(node("n"), *pods, pod("p", 4, priority=9), plugins=plugins)
        assert world.run().evicted == evicted
