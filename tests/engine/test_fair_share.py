"""Turns by past use, and by expected work, on a cluster that is full."""

import json
import math

import msgspec
import pytest

from moorage.cli import main
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.queues.memory import Memory
from tests.engine.test_run_times import finished, of
from tests.support.builders import START, make, members, node, pod, pod_group, queues
from tests.support.world import World

HOUR = 3600
GPU = "nvidia.com/gpu"
REMEMBERS = {"moorage.dev/usage-half-life": "24h"}
SHORTEST = {"moorage.dev/order": "shortest-first"}


def teams(**properties):
    """Two leaves, `ann` and `bob`, under a parent that keeps memory."""
    leaves = [{"name": name, "properties": properties.get(name, {})} for name in ("ann", "bob")]
    return queues({"name": "all", "properties": REMEMBERS, "queues": leaves})


def one_leaf(properties=REMEMBERS, **fields):
    return queues({"name": "all", "properties": properties, **fields})


class Cluster(World):
    def __init__(self, config, nodes=1, gpus=4, **options):
        machines = [node(f"n{index}", cpu=64, gpu=gpus) for index in range(nodes)]
        super().__init__(*machines, queues=config, **options)
        self.made = 0

    @property
    def age(self):
        return self.engine.now - START

    def labels(self, who):
        own = f"root.all.{who}"
        return of(who) | {"queue": own if own in self.engine.view.tree.queues else "root.all"}

    def submit(self, who, count=1, size=1, **keywords):
        for _ in range(count):
            self.made += 1
            name = f"{who}-{self.made}"
            keywords = {"gpu": 1, "labels": self.labels(who), "at": self.age, **keywords}
            if size == 1:
                self.add(pod(name, **keywords))
            else:
                self.add(pod_group(name, size), *members(name, size, **keywords))
        return self

    def end_all(self):
        return self.finish(*self.placed).run(3)

    @property
    def owners(self):
        return sorted(name.partition("-")[0] for name in self.placed)

    def used(self):
        return {use[:2]: use.used[GPU] for use in self.engine.view.memory().usage}


def faded(seconds, ago=0, half_life=24 * HOUR):
    return half_life / math.log(2) * (1 - 0.5 ** (seconds / half_life)) * 0.5 ** (ago / half_life)


CAPPED = {"resources": {"max": {GPU: 4}}}
ARRANGEMENTS = pytest.mark.parametrize(
    ("config", "nodes"),
    [(teams(), 1), (one_leaf(), 1), (one_leaf(**CAPPED), 2)],
    ids=["queues", "users", "users under a maximum"],
)


@ARRANGEMENTS
@pytest.mark.parametrize("size", [1, 4], ids=["pods", "gangs"])
def test_who_has_used_less_goes_first_though_the_other_came_first(config, nodes, size):
    world = Cluster(config, nodes).submit("ann", 12 // size, size).run(10 * HOUR)
    world.submit("bob", 8 // size, size).run(60)
    assert world.end_all().owners == ["bob"] * 4
    assert world.run(11 * HOUR).submit("bob", 4 // size, size).end_all().owners == ["ann"] * 4


@ARRANGEMENTS
def test_equals_share_a_burst(config, nodes):
    world = Cluster(config, nodes).submit("ann", 8).submit("bob", 8).run()
    assert world.owners == ["ann", "ann", "bob", "bob"]


def test_over_time_use_follows_the_weights():
    world = Cluster(teams(bob={"moorage.dev/weight": "3"}), gpus=1)
    world.submit("ann", 50).submit("bob", 50).run()
    turns = [world.run(HOUR).end_all().owners[0] for _ in range(40)]
    assert turns.count("bob") == 30


def test_use_fades():
    world = Cluster(one_leaf()).submit("ann", 4).run(10 * HOUR).end_all().run(5 * 24 * HOUR)
    world.submit("bob", 4).run(HOUR).submit("bob", 4).submit("ann", 4).run(60)
    assert world.end_all().owners == ["ann"] * 4


def test_dynamic_queues_are_remembered_after_they_have_gone():
    rules = [
        {
            "name": "tag",
            "value": "namespace",
            "create": True,
            "parent": {"name": "fixed", "value": "all"},
        }
    ]
    config = queues({"name": "all", "parent": True, "properties": REMEMBERS}, placementrules=rules)
    world = Cluster(config).submit("ann", 4, namespace="a", labels={}).run(HOUR).end_all().run(60)
    assert "root.all.a" not in world.engine.view.tree.queues
    world.submit("ann", 4, namespace="a", labels={}).submit("bob", 4, namespace="b", labels={})
    assert world.run().owners == ["bob"] * 4


def test_a_reload_counts_nothing_twice_and_time_alone_wakes_nobody():
    world = Cluster(one_leaf()).submit("ann", 9).run(HOUR)
    world.engine.configure(world.engine.profiles, one_leaf(**CAPPED))
    attempts = world.run(60).engine.view.attempts.total()
    assert world.engine.next_time() is None
    assert world.run(HOUR - 60).used() == {
        ("root.all", "ann"): pytest.approx(4 * faded(2 * HOUR))
    } | {("root.all", ""): pytest.approx(4 * faded(2 * HOUR))}
    assert world.engine.view.attempts.total() == attempts


@pytest.mark.parametrize("late", [False, True])
def test_a_restart_adds_what_ran_while_nobody_watched(late):
    first = Cluster(teams(), now=0).submit("ann", 2).submit("bob").run(HOUR)
    stored = msgspec.json.decode(msgspec.json.encode(first.engine.view.memory()), type=Memory)
    second = Cluster(teams(), now=3 * HOUR)
    second.engine.remember(stored)
    second.add(first.pods["ann-1"], first.pods["ann-2"])
    if late:
        second.engine.remember(stored)
    second.add(*[finished("bob-3", 0, 2 * HOUR, gpu=1, labels=first.labels("bob"))] * 2)
    used = second.used()
    assert used["root.all.ann", ""] == pytest.approx(2 * faded(3 * HOUR))
    assert used["root.all.bob", "bob"] == pytest.approx(faded(2 * HOUR, ago=HOUR))


def test_the_order_shown_is_the_order_taken():
    world = Cluster(one_leaf()).submit("eve", 4).run(HOUR).submit("ann", 3).submit("bob", 3).run()
    view, before = world.engine.view, world.used()
    order = view.in_turn({task: [task] for task in view.tasks.values() if not task.placed})
    assert [task.pod.name[:3] for task in order] == ["ann", "bob"] * 3
    assert world.used() == before
    assert set(world.end_all().placed) == {task.pod.name for task in order[:4]}


@pytest.mark.parametrize("size", [1, 4], ids=["pods", "gangs"])
@pytest.mark.parametrize("fields", [{}, CAPPED], ids=["room", "quota"])
def test_shortest_first_goes_by_past_runs(size, fields):
    world = Cluster(one_leaf(SHORTEST, **fields), nodes=2 if fields else 1)
    world.submit("ann", 4 // size, size).run(60).end_all()
    world.submit("bob", 4 // size, size).run(HOUR).end_all()
    world.submit("eve", 4 // size, size).run(3).submit("bob", 8 // size, size).run(60)
    assert world.submit("ann", 4 // size, size).run(3).end_all().owners == ["ann"] * 4


def test_shortest_first_goes_by_limits_times_size():
    world = Cluster(one_leaf(SHORTEST)).submit("eve", gpu=4).run()
    world.submit("wide", gpu=4, activeDeadlineSeconds=100).run(5)
    assert world.submit("long", activeDeadlineSeconds=300).run(5).end_all().owners == ["long"]


def test_a_stream_of_short_jobs_starves_nobody():
    world = Cluster(one_leaf(SHORTEST), gpus=1).submit("eve").run()
    world.submit("long", activeDeadlineSeconds=HOUR)
    passed = 0
    while world.submit("short", activeDeadlineSeconds=600).run(597).end_all().owners == ["short"]:
        passed += 1
        assert passed < 30
    assert passed > 10


@pytest.mark.parametrize(
    ("key", "text"), [("usage-half-life", "a week"), ("usage-half-life", "-1h"), ("order", "sjf")]
)
def test_a_bad_value_is_refused_by_name(key, text):
    with pytest.raises(InputError, match=f"moorage.dev/{key}.*'{text}'"):
        one_leaf({f"moorage.dev/{key}": text})


def test_a_plan_goes_by_the_first_versions_stored_usage(tmp_path, capfd):
    stored = (
        f'{{"version":1,"at":{START},"usage":[["root.all","ann",86400.0,{{"cpu":9e6}}]],'
        '"runTimes":[[["default","ann",1,0.0],[60,90]]]}'
    )
    root = {"name": "root", "submitacl": "*", "queues": [{"name": "all", "properties": REMEMBERS}]}
    maps = {
        "moorage-usage": {"moorage.json": stored},
        "yunikorn-configs": {
            "queues.yaml": json.dumps({"partitions": [{"name": "default", "queues": [root]}]})
        },
    }
    objects = [
        node("n", cpu=1),
        *(make(ConfigMap, name, data=data) for name, data in maps.items()),
        *(pod(who, labels=of(who) | {"queue": "root.all"}) for who in ("ann", "bob")),
    ]
    manifests = ({"apiVersion": "v1", "kind": o.KIND} | msgspec.to_builtins(o) for o in objects)
    (tmp_path / "dump.json").write_text("\n".join(map(json.dumps, manifests)))
    with pytest.raises(SystemExit):
        main(["plan", str(tmp_path / "dump.json"), "-o", "json"])
    assert json.loads(capfd.readouterr().out)["placed"] == {"default/bob": "n"}


def test_a_shortest_first_leaf_reserves_for_its_first_job_alone_and_blocks_no_other_leaf():
    world = Cluster(teams(ann=SHORTEST), nodes=40).submit(
        "eve", 40, gpu=4, labels={"queue": "root.all.ann"}
    )
    world.run().submit("ann", 3, 2, gpu=4, activeDeadlineSeconds=HOUR).run(5)
    assert list(world.reserved) == ["gang default/ann-41"]
    world.submit("ann", 1, 2, gpu=4, activeDeadlineSeconds=60).submit("bob", 2, 2, gpu=4).run(5)
    assert sorted(world.reserved) == [f"gang default/{n}" for n in ("ann-44", "bob-45", "bob-46")]
    world.finish(*list(world.placed)[:6]).run(5)
    assert list(world.reserved) == ["gang default/ann-41"]
