"""On a full cluster, waiting jobs cost nothing until a change could let them start."""

import random

import pytest

from moorage.engine import actions
from moorage.engine.deciding import Decider
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.reserving.nodes import PLACES, ReserveNodes
from moorage.engine.making_room.reserving.quota import ReserveQuota
from tests.support.builders import GPU, START, in_queue, members, node, pod, pod_group, queues
from tests.support.world import World

TEAMS = "abcd"


class Busy(World):
    """GPU nodes in racks of four, and users who keep a backlog of gangs on them."""

    def __init__(self, seed, nodes, backlog, wake_all=False, **options):
        self.rng, self.wake_all, self.jobs = random.Random(seed), wake_all, 0
        config = queues(*(self.team(name, nodes) for name in TEAMS)) if seed % 2 else None
        cluster = [node(f"n{n}", 32, gpu=8, labels={"rack": f"r{n // 4}"}) for n in range(nodes)]
        super().__init__(*cluster, queues=config, **options)
        for _ in range(nodes * 2 + backlog):
            self.submit()
        self.settle(60)

    def team(self, name, nodes):
        limits = {"guaranteed": {GPU: nodes * 2}, "max": {GPU: nodes * self.rng.choice([3, 8])}}
        outranks = {"moorage.dev/priority-preemption": self.rng.choice(["true", "false"])}
        return {"name": name, "resources": limits, "properties": outranks}

    def submit(self):
        rng, name, size = self.rng, f"j{self.jobs}", self.rng.choice([1, 1, 2, 2, 4])
        self.jobs += 1
        fields = {
            "cpu": rng.choice([2, 8]),
            "gpu": rng.choice([1, 2, 4, 8]),
            "priority": rng.choice([0, 0, 0, 5]),
            "labels": in_queue(rng.choice(TEAMS), name),
            "at": self.engine.now - START + self.jobs / 1e4,
        }
        topology = {"moorage.dev/required-topology": "rack"} if rng.random() < 0.4 else {}
        self.add(
            *[pod_group(name, size, topology), *members(name, size, **fields)]
            if size > 1
            else [pod(f"{name}-0", **fields)]
        )

    def settle(self, seconds):
        for _ in range(20):
            if self.wake_all:
                self.run().engine._backlog.wake_all()
            self.run()
            if not (leaving := [name for name, each in self.pods.items() if each.terminating]):
                if not seconds:
                    return self
                self.run(seconds)
                seconds = 0
            self.finish(*leaving)
        raise AssertionError("the evictions never ended")

    def churn(self):
        job = self.rng.choice(sorted(self.placed)).partition("-")[0]
        self.finish(*(name for name in list(self.pods) if name.startswith(f"{job}-"))).submit()
        return self.settle(40)


@pytest.fixture
def attempts(monkeypatch):
    """The jobs that were tried, not counting those that were answered by one that is alike."""
    tried, assess = [], Decider._assess
    monkeypatch.setattr(
        Decider, "_assess", lambda self, job, want: tried.append(job) or assess(self, job, want)
    )
    return tried


@pytest.mark.parametrize("seed", range(10))
def test_waking_selectively_starts_the_same_jobs_as_waking_all(seed, monkeypatch):
    if seed % 2:  # under queues, which jobs reserve depends on when each was last tried
        monkeypatch.setattr(ReserveNodes, "find", lambda *args: None)
        monkeypatch.setattr(ReserveQuota, "find", lambda *args: None)
        monkeypatch.setattr(Reclaim, "_announce", lambda *args: None)
    some, every = Busy(seed, 12, 30), Busy(seed, 12, 30, wake_all=True)
    for _ in range(25):
        assert (some.churn().placed, some.evicted) == (every.churn().placed, every.evicted)
    assert len(some.pods) > len(some.placed) + 20


@pytest.mark.parametrize("seed", range(1, 10, 2))
def test_beside_reservations_no_job_sleeps_that_could_start_or_evict(seed):
    world = Busy(seed, 12, 30)
    for _ in range(25):
        before = world.churn().placed, world.evicted
        world.engine._backlog.wake_all()
        assert (world.run().placed, world.evicted) == before
    assert world.reserved


@pytest.mark.parametrize("seed", [0, 1], ids=["by priority", "under queues"])
def test_the_work_for_each_event_does_not_grow_with_the_backlog(seed, attempts):
    world = Busy(seed, 40, 500)
    del attempts[:], world.actions[:]
    assert world.run(3600).actions == attempts == []
    assert world.engine.next_time() is None

    world.add(node("n0", 32, gpu=8, labels={"rack": "r0", "unread": "1"})).run(20)
    assert len(attempts) <= 2 * PLACES

    for _ in range(30):
        world.churn()
    started = {each.pod.labels["applicationId"] for each in world.of(actions.Bind)}
    assert len(started) >= 20
    assert len(attempts) <= 30 * (30 if seed else 12)  # each time, one job ends and one arrives
    assert len(world.of(actions.SetCondition)) <= 30 * (30 if seed else 20)


@pytest.mark.parametrize("seed", range(4))
def test_conditions_catch_up_with_causes_and_then_cost_nothing(seed, attempts):
    world = Busy(seed, 12, 30, retells=True)
    for _ in range(10):
        world.churn()
    view = world.settle(600).settle(600).engine.view
    present = view.present_causes()
    for task in filter(view.waits, view.tasks.values()):
        told, now = view.cause(task), present(task)
        assert (type(told), told.outlook, told.details) == (type(now), now.outlook, now.details)
    del attempts[:], world.actions[:]
    assert world.run(3600).actions == attempts == []
    assert world.engine.next_time() is None


def test_a_parked_pod_is_told_when_the_room_that_it_lacked_is_free_but_reserved(attempts):
    busy = [pod(f"busy-{name}", 4, on=name) for name in "ab"]
    waiting = pod_group("g", 2), *members("g", 2, cpu=4), pod("small", at=5)
    world = World(node("a"), node("b"), *busy, *waiting, retells=True).run(30)

    def condition():
        return [each for each in world.of(actions.SetCondition) if each.pod.name == "small"][-1]

    assert "Insufficient cpu" in condition().message
    world.finish("busy-a").run()
    del attempts[:]
    world.run(5)
    assert attempts == []
    assert condition().message == "there is room for it, but that is reserved for gang default/g."
    assert condition().reason == "Unschedulable"


def test_jobs_that_are_alike_share_one_answer_and_keep_their_order(attempts):
    waiting = [
        each
        for n in range(200)
        for each in (pod_group(f"g{n}", 2), *members(f"g{n}", 2, cpu=2, at=n / 100))
    ]
    world = World(node("a"), pod("busy", 4, on="a"), *waiting).run()
    assert len(attempts) <= 3
    assert world.why("g199-1").startswith("gang default/g199 needs 2 pods at once: 0/1 nodes")
    for n in range(3):
        assert sorted(world.finish(*world.placed).run().placed) == [f"g{n}-0", f"g{n}-1"]
