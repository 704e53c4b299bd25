"""Random histories, checked after every step against slow and obvious arithmetic."""

import contextlib
from random import Random

import pytest

from moorage.objects.errors import InputError
from moorage.queues import Rejected
from moorage.queues.ordering import first_in_turn
from tests.queues.harness import GPU, Harness, config, namespace, pod, queue

PATHS = ["root.a.x", "root.a.y", "root.b", "root.c", "root.c.z", "root.teams.one", "root.teams.two"]


def random_properties(rng):
    choices = {
        "application.sort.policy": "fair",
        "application.sort.priority": "disabled",
        "priority.policy": "fence",
        "priority.offset": rng.randint(-2, 2),
        "moorage.dev/weight": rng.randint(1, 3),
        "moorage.dev/strict-fifo": True,
        "quota.preemption.delay": "10s",
        "moorage.dev/usage-half-life": rng.choice(["1m", "1h"]),
        "moorage.dev/order": "shortest-first",
    }
    return {key: value for key, value in choices.items() if rng.random() < 0.2}


def random_config(rng):
    def one(name, *children, **fields):
        limits = [
            {"users": ["sue"], "maxresources": {"vcore": 3}, "maxapplications": 2},
            {"users": ["*"], "groups": ["dev"], "maxresources": {"vcore": 4, GPU: 2}},
        ]
        return queue(
            name,
            *children,
            most=rng.choice([None, {"vcore": 8 if children else rng.randint(4, 8), GPU: 2}]),
            guaranteed=rng.choice([None, {"vcore": 4 if children else 2}]),
            maxapplications=0 if children else rng.choice([0, 2, 3]),
            properties=random_properties(rng),
            limits=[limit for limit in limits if rng.random() < 0.3],
            **fields,
        )

    while True:
        template = {"resources": {"max": {"vcore": 4}}, "properties": random_properties(rng)}
        queues = [
            one("a", one("x"), one("y")),
            one("b"),
            one("c", one("z")) if rng.random() < 0.3 else one("c"),
            one("teams", parent=True, childtemplate=template),
        ]
        with contextlib.suppress(InputError):
            return config(
                *(each for each in queues if rng.random() < 0.9),
                placementrules=[{"name": "provided", "create": True}],
                preemption={"quotapreemptionenabled": True},
            )


class History:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.world = Harness()
        self.tree = self.world.tree
        self.tree.reconfigure(random_config(self.rng), 0)
        self.live, self.parked = [], []

    def add(self):
        rng = self.rng
        with contextlib.suppress(Rejected):
            ask = self.world.add(
                f"p{len(self.world.asks)}",
                rng.choice(PATHS),
                app=f"app{rng.randrange(14)}",
                cpu=rng.choice([1, 1, 1, 2, 3, 9]),
                requests={GPU: rng.choice([0, 0, 1])},
                priority=rng.choice([0, 0, 1, 5]),
                user=rng.choice(["sue", "bob", "eve"]),
                groups=rng.choice([[], ["dev"]]),
                nodeName=rng.choice([""] * 9 + ["node"]),
            )
            self.live.append(ask)

    def remove(self):
        if self.live:
            ask = self.live.pop(self.rng.randrange(len(self.live)))
            self.tree.remove_pod(ask, self.world.now)
            self.parked = [each for each in self.parked if each is not ask]

    def resize(self):
        if self.live:
            ask = self.rng.choice(self.live)
            newer = pod(ask.pod.name, cpu=self.rng.randint(1, 3), priority=ask.priority)
            self.tree.update_pod(ask, newer, self.world.now)

    def fail_a_bind(self):
        if placed := [ask for ask in self.live if ask.charged]:
            ask = self.rng.choice(placed)
            self.tree.uncharge(ask)
            self.tree.commit(ask, self.world.now)
            self.tree.offer(ask)

    def preempt(self):
        if self.live:
            self.tree.set_preempted(self.rng.choice(self.live), self.rng.random() < 0.7)

    def try_and_undo(self):
        flipped = self.rng.sample(self.live, min(4, len(self.live)))
        for ask in flipped + flipped[::-1]:
            (self.tree.uncharge if ask.charged else self.tree.charge)(ask)

    def reload(self):
        with contextlib.suppress(InputError):
            self.tree.reconfigure(random_config(self.rng), self.world.now)

    def annotate(self):
        quota = f'{{"cpu": "{self.rng.randint(0, 6)}"}}'
        changed = namespace("default", **{"namespace.quota": quota})
        self.world.namespaces["default"] = changed
        self.tree.update_namespace(changed)

    def wait(self):
        self.world.wait(self.rng.choice([1, 31]))
        self.tree.quota_preemptions(self.world.now)
        assert self.tree.next_time() > self.world.now

    def change_nodes(self):
        self.tree.set_capacity({"cpu": self.rng.randint(1, 50) * 1000, "pods": 50, GPU: 4})
        while self.parked:
            self.tree.offer(self.parked.pop())

    def decide(self):
        """Make one decision, and tell whether there was one to make."""
        tree = self.tree
        if not tree.ready:
            return False
        offered = [ask for ask in self.live if ask in ask.application.offered.ranks]
        for meter in tree.usage.meters.values():
            own = (ask for ask in self.live if ask.charged and meter in ask.application.meters)
            assert meter.rate.get("cpu", 0) == sum(ask.resources["cpu"] for ask in own)
        best, _ = first_in_turn(offered, tree.root)
        ask = tree.next()
        assert ask is best
        if blocked := tree.blocked([ask]):
            tree.block(ask, blocked)
        elif self.rng.random() < 0.15:
            self.parked.append(ask)
            tree.set_hopeless([ask], self.rng.random() < 0.7)
        else:
            self.start(ask)
        return True

    def start(self, ask):
        accounts = ask.application.accounts
        before = [account.applications for account in accounts]
        self.tree.charge(ask)
        self.tree.commit(ask, self.world.now)
        for account, running in zip(accounts, before, strict=True):
            for name in ask.resources.keys() & account.max.keys():
                assert account.used[name] <= account.max[name]
            if account.max_applications and account.applications > running:
                assert account.applications <= account.max_applications

    def settle(self):
        while self.decide():
            pass
        waiting = [ask for ask in self.live if not ask.charged and ask not in self.parked]
        assert [ask for ask in waiting if not self.tree.blocked([ask])] == []


STEPS = (
    [History.add] * 12
    + [History.remove] * 7
    + [History.decide] * 8
    + [History.settle] * 4
    + [
        History.resize,
        History.fail_a_bind,
        History.preempt,
        History.try_and_undo,
        History.annotate,
        History.wait,
        History.change_nodes,
    ]
) * 3 + [History.reload]


def play(seed):
    history = History(seed)
    for _ in range(350):
        history.rng.choice(STEPS)(history)
        assert history.tree.recount() == []
    while history.live:
        history.remove()
    history.world.wait(31)
    tree = history.tree
    assert not (tree.applications or tree.ready) and tree.next_time() == float("inf")
    assert set(tree.queues) == {each.path for each in tree.config.partition.root.walk()}
    assert not any(each.limited or each.account.waiting for each in tree.queues.values())


@pytest.mark.parametrize("seed", range(25))
def test_turns_limits_holds_and_totals_stay_right(seed):
    play(seed)


def test_a_recount_notices_a_wrong_total():
    world = Harness(queue("a"))
    world.running("p", "root.a")
    world.tree.queues["root.a"].account.used["cpu"] += 1
    assert world.tree.recount() == [
        "queue root.a in root.a: used is {'cpu': 1001, 'pods': 1}, not {'cpu': 1000, 'pods': 1}"
    ]
